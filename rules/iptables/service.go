package iptables

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// service returns what a Service, which may be nil, has in a table.
func (l layout) service(id tableID, s *rules.Service) (p part) {
	if s == nil || !l.uses(id) {
		return p
	}
	served := false
	for i := range s.Ports {
		port := &s.Ports[i]
		if port.Family != l.stack.Family {
			continue
		}
		served = true
		pl := portLayout{l, &p, s.Name, port, comment(naming.Label(s.Name, port.Name))}
		for _, f := range port.Frontends {
			[...]func(rules.Frontend){raw: pl.queue, nat: pl.translate, filter: pl.fallBack}[id](f)
		}
	}
	label := comment(naming.Label(s.Name, ""))
	if id == filter && served && s.HealthPort != 0 {
		leaf := p.byPort(healthRoot, rules.TCP, s.HealthPort)
		p.lines = append(p.lines, line{chain: leaf, text: matchPort(rules.TCP, s.HealthPort) + label + "-j ACCEPT"})
	}
	for _, ip := range s.Hairpins {
		if id == nat && rules.FamilyOf(ip) == l.stack.Family {
			leaf := p.byIP(hairpinRoot, ip)
			p.lines = append(p.lines, line{chain: leaf, text: matchIP("-s", ip) + matchIP("-d", ip) + label + l.mark()})
		}
	}
	return p
}

// A portLayout makes the chains of one Service port.
type portLayout struct {
	layout
	*part
	owner   rules.Name
	port    *rules.Port
	comment string
}

func chainName(kind string, owner rules.Name, port *rules.Port, detail string) string {
	return prefix + kind + "-" + naming.Digest(owner.String(), port.Name, port.Protocol.String(), detail)
}

// endpointName names both the chain and the recent list of an endpoint with affinity.
func endpointName(owner rules.Name, port *rules.Port, endpoint netip.AddrPort) string {
	return chainName("E", owner, port, endpoint.String())
}

func (l portLayout) ownChain(kind string, detail string, body []string) string {
	name := chainName(kind, l.owner, l.port, detail)
	l.chain(name, body)
	return name
}

// lead adds a frontend to the table's tree, for the given sources or, with none, for all.
func (l portLayout) lead(f rules.Frontend, sources []netip.Prefix, rank int, action string) {
	var leaf, match string
	if f.IsNodePort() {
		l.lines = append(l.lines, l.toNodePorts()...)
		leaf = l.byPort(nodePortRoot, f.Protocol, f.Port)
	} else {
		l.lines = append(l.lines, line{services, 0, "-j " + addressRoot})
		leaf = l.byIP(addressRoot, f.IP)
		match = matchIP("-d", f.IP)
	}
	text := match + matchPort(f.Protocol, f.Port) + l.comment + action
	if len(sources) == 0 {
		l.lines = append(l.lines, line{leaf, rank, text})
	}
	for _, source := range sources {
		l.lines = append(l.lines, line{leaf, rank, matchPrefix("-s", source) + text})
	}
}

// holdChain returns a chain that applies rules to all but the ignored sources.
func (l portLayout) holdChain(hold []string) string {
	var body []string
	for _, p := range l.port.Ignore {
		body = append(body, matchPrefix("-s", p)+"-j RETURN")
	}
	return l.ownChain("H", l.port.Hold.String(), append(body, hold...))
}

func (l portLayout) toUnidler() (body []string) {
	if l.node.LogGroup != 0 {
		shared := prefix + "A-" + naming.Digest(l.owner.Namespace)
		l.lines = append(l.lines, line{shared, 0, fmt.Sprintf("%s-j NFLOG --nflog-group %d", atMost(rate.LoggedInNamespace), l.node.LogGroup)})
		body = append(body, atMost(rate.Logged)+"-j "+shared)
	}
	return append(body, l.dnat("", l.stack.Unidler))
}

// queue leaves a datagram past the limits to its route. A SYN may be the retry of one that is held, and so is
// dropped, not refused.
func (l portLayout) queue(f rules.Frontend) {
	if l.port.Hold != rules.Packet {
		return
	}
	var opens string
	switch f.Protocol {
	case rules.TCP:
		opens = "-p tcp -m tcp --tcp-flags SYN,ACK SYN "
	case rules.SCTP:
		opens = "-p sctp -m sctp --chunk-types any INIT "
	case rules.UDP:
	}
	shared := prefix + "Q-" + naming.Digest(l.owner.Namespace)
	for rank, limit := range rate.QueuedInNamespace {
		l.lines = append(l.lines, line{shared, rank, fmt.Sprintf("%s-j NFQUEUE --queue-num %d", atMost(limit), l.node.Queue)})
	}
	body := []string{opens + atMost(rate.Queued) + "-j " + shared}
	if f.Protocol != rules.UDP {
		body = append(body, opens+"-j DROP")
	}
	l.lead(f, f.Sources, 0, "-j "+l.holdChain(body))
}

// fallBack says what becomes of a connection that nat did not translate. Only the filter table can
// refuse, and tables commit one by one. So the rule stands while the Service has endpoints too, and
// a Service that gains or loses them changes nat alone.
func (l portLayout) fallBack(f rules.Frontend) {
	switch {
	case leadsToItself(f, l.port.Pool(f.Route)):
		l.lead(f, f.Sources, -1, "-j RETURN")
	case f.Shortcut && leadsToItself(f, l.port.Cluster):
		body := []string{fromNode + "-j RETURN", "-j DROP"}
		if l.stack.Pods.Exists() {
			body = slices.Insert(body, 0, l.fromPod()+"-j RETURN")
		}
		l.lead(f, f.Sources, -1, "-g "+l.ownChain("F", "", body))
	}
	target := "-j DROP"
	if f.Route == rules.Refuse || f.Route == rules.ToCluster {
		switch {
		case f.Protocol == rules.TCP:
			target = "-j REJECT --reject-with tcp-reset" // ICMP errors are rate-limited
		case l.port.Family == rules.IPv4:
			target = "-j REJECT --reject-with icmp-port-unreachable"
		default:
			target = "-j REJECT --reject-with icmp6-port-unreachable"
		}
		if len(f.Sources) > 0 {
			l.lead(f, f.Sources, 0, target)
			target = "-j DROP"
		}
	}
	l.lead(f, nil, 1, target)
}

// leadsToItself reports whether a pool may have the frontend's own address, as when a pod on the
// host's network has its node's IP as an external one. Conntrack does not count that as translated.
func leadsToItself(f rules.Frontend, pool []netip.AddrPort) bool {
	return slices.ContainsFunc(pool, func(e netip.AddrPort) bool { return e.Port() == f.Port && (f.IsNodePort() || e.Addr() == f.IP) })
}

func anyLeadsToItself(p rules.Port) bool {
	return slices.ContainsFunc(p.Frontends, func(f rules.Frontend) bool { return leadsToItself(f, p.Cluster) || leadsToItself(f, p.Local) })
}

const fromNode = "-m addrtype --src-type LOCAL "

func (l portLayout) translate(f rules.Frontend) {
	var body []string
	if l.port.Hold == rules.Relay {
		body = append(body, "-j "+l.holdChain(l.toUnidler()))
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
	if len(body) > 0 {
		// The name leaves out the address, so that all which are treated alike share the chain.
		l.lead(f, f.Sources, 0, "-j "+l.ownChain("S", fmt.Sprint(f.Route, f.Masquerade, f.Shortcut), body))
	}
}

func (l portLayout) poolChain(route rules.Route) string {
	return l.ownChain("P", route.String(), l.pool(route))
}

// pool returns the rules that pick an endpoint: of n that are left, the next with chance 1/n.
func (l portLayout) pool(route rules.Route) []string {
	var recall, pick []string
	pool := l.port.Pool(route)
	for i, endpoint := range pool {
		chance := probability(len(pool) - i)
		if l.port.Affinity == 0 {
			pick = append(pick, l.dnat(chance, endpoint))
			continue
		}
		name := endpointName(l.owner, l.port, endpoint)
		l.chain(name, []string{l.dnat(l.recent("--set", name), endpoint)})
		recall = append(recall, l.recent(fmt.Sprintf("--rcheck --seconds %d --reap", l.port.Affinity/time.Second), name)+"-j "+name)
		pick = append(pick, chance+"-j "+name)
	}
	return append(recall, pick...)
}

func probability(oneIn int) string {
	if oneIn == 1 {
		return ""
	}
	const scale = 1 << 31 // the kernel's unit
	return fmt.Sprintf("-m statistic --mode random --probability %.11f ", math.Round(scale/float64(oneIn))/scale)
}

func (l portLayout) recent(action, name string) string {
	mask := "255.255.255.255"
	if l.port.Family == rules.IPv6 {
		mask = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"
	}
	return fmt.Sprintf("-m recent %s --name %s --mask %s --rsource ", action, name, mask)
}

func (l portLayout) dnat(match string, to netip.AddrPort) string {
	return fmt.Sprintf("-p %s %s-j DNAT --to-destination %s", l.port.Protocol, match, to)
}
