package iptables

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// layOut adds what one Service or PodSet has in a table.
func (l layout) layOut(to *part, id tableID, fragments iter.Seq[step.Fragment]) {
	made := memo{}
	for u := range fragments {
		l.fragment(to, id, u, made)
	}
}

// fragment adds what one share of a Service has in a table.
func (l layout) fragment(to *part, id tableID, u step.Fragment, made memo) {
	if u.Kind == step.None || !l.uses(id) {
		return
	}
	s := u.Service
	inFamily := func(p rules.Port) bool { return p.Family == l.stack.Family }
	switch {
	case u.Kind == step.Head && id == filter && s.HealthPort != 0 && slices.ContainsFunc(s.Ports, inFamily):
		leaf := to.byPort(healthRoot, rules.TCP, s.HealthPort)
		to.lines = append(to.lines, line{chain: leaf, text: matchPort(rules.TCP, s.HealthPort) + comment(naming.Label(s.Name, "")) + "-j ACCEPT"})
	case u.Kind == step.Hairpin && id == nat && rules.FamilyOf(u.IP) == l.stack.Family:
		leaf := to.byIP(hairpinRoot, u.IP)
		to.lines = append(to.lines, line{chain: leaf, text: matchIP("-s", u.IP) + matchIP("-d", u.IP) + comment(naming.Label(s.Name, "")) + l.mark()})
	case u.Kind == step.Pod:
		l.pod(to, id, u.PodSet.Name, u.IP)
	case u.Port != nil && inFamily(*u.Port):
		portLayout{l, to, made, s.Name, u.Port, comment(naming.Label(s.Name, u.Port.Name))}.fragment(id, u)
	}
}

// A portLayout makes the chains of one Service port.
type portLayout struct {
	layout
	*part
	made    memo
	owner   rules.Name
	port    *rules.Port
	comment string
}

func (l portLayout) fragment(id tableID, u step.Fragment) {
	f := *u.Frontend
	switch {
	case u.Kind == step.Frontend:
		[...]func(rules.Frontend){raw: l.queue, mangle: l.queueInvalid, nat: l.translate, filter: l.fallBack}[id](f)
	case id == nat:
		l.pageChain(f.Route, u.Page)
		if f.Shortcut {
			l.pageChain(rules.ToCluster, u.Page)
		}
	}
}

func chainName(kind string, owner rules.Name, port *rules.Port, detail string) string {
	return prefix + kind + "-" + naming.Digest(owner.String(), port.Name, port.Protocol.String(), detail)
}

// endpointName names both the chain and the recent list of an endpoint with affinity.
func endpointName(owner rules.Name, port *rules.Port, endpoint netip.AddrPort) string {
	return chainName("E", owner, port, endpoint.String())
}

// A memo has the chains that have been made, for as long as one change is being written. Each comes last in
// its part, after all that it needs.
type memo map[chainKey]*part

type chainKey struct {
	port         *rules.Port
	kind, detail string
}

// ownChain makes a chain for this port. All of its frontends that ask for the same kind and detail share it.
func (l portLayout) ownChain(kind, detail string, body func(portLayout) []string) string {
	key := chainKey{l.port, kind, detail}
	made := l.made[key]
	if made == nil {
		made = &part{}
		inner := l
		inner.part = made
		chain := ownChain{chainName(kind, l.owner, l.port, detail), body(inner)}
		made.chains = append(made.chains, chain)
		l.made[key] = made
	}
	l.chains = append(l.chains, made.chains...)
	l.lines = append(l.lines, made.lines...)
	return made.chains[len(made.chains)-1].name
}

// The ranks of one frontend's lines in a leaf, in order.
const (
	waiting = iota - 4
	sparing
	resetting
	counting
	acting
	lastResort
)

// lead adds a frontend to the table's tree, for the clients that match.
func (l portLayout) lead(f rules.Frontend, clients string, rank int, action string) {
	next := line{rank: rank}
	var match string
	if f.IsNodePort() {
		l.lines = append(l.lines, l.toNodePorts()...)
		next.chain = l.byPort(nodePortRoot, f.Protocol, f.Port)
	} else {
		l.lines = append(l.lines, line{chain: services, text: "-j " + addressRoot})
		next.chain = l.byIP(addressRoot, f.IP)
		next.ports = runOf(f.Protocol, f.Port)
		match = matchIP("-d", f.IP)
	}
	next.text = clients + match + matchPort(f.Protocol, f.Port) + l.comment + action
	l.lines = append(l.lines, next)
}

// leadAllowed does so for the frontend's sources. They are in a chain of their own, which keeps the leaf short for
// the Services that share it.
func (l portLayout) leadAllowed(f rules.Frontend, rank int, action string) {
	if len(f.Sources) == 0 {
		l.lead(f, "", rank, action)
		return
	}
	detail := []byte(action)
	for _, source := range f.Sources {
		detail = source.AppendTo(append(detail, ' '))
	}
	l.lead(f, "", rank, "-j "+l.ownChain("R", string(detail), func(portLayout) (body []string) {
		for _, source := range f.Sources {
			body = append(body, fmt.Sprintf("%s-p %s %s", matchPrefix("-s", source), f.Protocol, action))
		}
		return body
	}))
}

// leadOut is for an action that leaves the leaf, and so cannot be in another chain.
func (l portLayout) leadOut(f rules.Frontend, action string) {
	if len(f.Sources) == 0 {
		l.lead(f, "", sparing, action)
	}
	for _, source := range f.Sources {
		l.lead(f, matchPrefix("-s", source), sparing, action)
	}
}

// holdChain returns a chain that applies rules to all but the ignored sources.
func (l portLayout) holdChain(id tableID, hold func(portLayout) []string) string {
	return l.ownChain("H", id.String(), func(l portLayout) (body []string) {
		for _, p := range l.port.IgnoredRanges() {
			body = append(body, matchPrefix("-s", p)+"-j RETURN")
		}
		return slices.Concat(body, l.returnIfIgnoredPod(), hold(l))
	})
}

// fallBack says what becomes of a connection that nat did not translate. Only the filter table can
// refuse, and tables commit one by one. So the rule stands while the Service has endpoints too, and
// a Service that gains or loses them changes nat alone.
func (l portLayout) fallBack(f rules.Frontend) {
	switch {
	case leadsToItself(f, l.port.Pool(f.Route)):
		l.leadOut(f, "-j RETURN")
	case f.Shortcut && leadsToItself(f, l.port.Cluster):
		body := []string{fromNode + "-j RETURN", "-j DROP"}
		if l.stack.Pods.Exists() {
			body = slices.Insert(body, 0, l.fromPod()+"-j RETURN")
		}
		l.leadOut(f, "-g "+l.ownChain("F", "", func(portLayout) []string { return body }))
	}
	l.countConnections(f)
	target := "-j DROP"
	refuses := f.Route == rules.Refuse || f.Route == rules.ToCluster
	if !refuses && l.port.Resets {
		l.leadAllowed(f, resetting, "-j "+l.ownChain("T", "", func(portLayout) []string {
			return []string{"-p tcp -m tcp --tcp-flags SYN NONE -j REJECT --reject-with tcp-reset"}
		}))
	}
	if refuses {
		switch {
		case f.Protocol == rules.TCP:
			target = "-j REJECT --reject-with tcp-reset" // ICMP errors are rate-limited
		case l.port.Family == rules.IPv4:
			target = "-j REJECT --reject-with icmp-port-unreachable"
		default:
			target = "-j REJECT --reject-with icmp6-port-unreachable"
		}
		if len(f.Sources) > 0 {
			l.leadAllowed(f, acting, target)
			target = "-j DROP"
		}
	}
	l.lead(f, "", lastResort, target)
}

// leadsToItself reports whether a pool may have the frontend's own address, as when a pod on the
// host's network has its node's IP as an external one. Conntrack does not count that as translated.
func leadsToItself(f rules.Frontend, pool []netip.AddrPort) bool {
	return slices.ContainsFunc(pool, func(e netip.AddrPort) bool { return e.Port() == f.Port && (f.IsNodePort() || e.Addr() == f.IP) })
}

const fromNode = "-m addrtype --src-type LOCAL "

func (l portLayout) translate(f rules.Frontend) {
	l.queueUntracked(f)
	l.countConnections(f)
	if l.port.Hold != rules.Relay && !f.Shortcut && len(l.port.Pool(f.Route)) == 0 {
		return
	}
	// The name leaves out the address, so that all which are treated alike share the chain.
	detail := fmt.Sprint(f.Route, f.Masquerade, f.Shortcut)
	l.leadAllowed(f, acting, "-j "+l.ownChain("S", detail, func(l portLayout) []string { return l.translation(f) }))
	if f.IsNodePort() && l.stack.LoopbackNodePorts && l.counts {
		text := matchPrefix("-d", l.stack.Family.Loopback()) + matchPort(f.Protocol, f.Port) + localhostNodePorts.match()
		l.lines = append(l.lines, line{chain: l.byPort(nodePortRoot, f.Protocol, f.Port), rank: counting, text: strings.TrimSpace(text)})
	}
}

func (l portLayout) translation(f rules.Frontend) []string {
	var body []string
	if l.port.Hold == rules.Relay {
		body = append(body, "-j "+l.holdChain(nat, func(l portLayout) []string { return []string{l.dnat("", l.stack.Unidler)} }))
	}
	if f.Shortcut {
		toCluster := "-j " + l.poolChain(rules.ToCluster)
		if l.stack.Pods.Exists() {
			body = append(body, l.fromPod()+toCluster)
		}
		body = append(body, fromNode+l.mark(), fromNode+toCluster)
	}
	if len(l.port.Pool(f.Route)) > 0 {
		switch f.Masquerade {
		case rules.Always:
			body = append(body, l.mark())
		case rules.UnlessPod:
			body = append(body, "! "+l.fromPod()+l.mark())
		case rules.Never:
		}
		if len(l.port.Frontends) == 1 {
			body = append(body, l.pool(f.Route)...) // iptables-restore's cost is in the number of chains
		} else {
			body = append(body, "-j "+l.poolChain(f.Route))
		}
	}
	return body
}
