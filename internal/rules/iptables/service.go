package iptables

import (
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/rules"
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
		pl := portLayout{l, &p, s.Name, port, comment(rules.Label(s.Name, port.Name))}
		for _, f := range port.Frontends {
			[...]func(rules.Frontend){raw: pl.queue, nat: pl.translate, filter: pl.fallBack}[id](f)
		}
	}
	label := comment(rules.Label(s.Name, ""))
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

func chainName(kind string, owner rules.Name, port *rules.Port, detail fmt.Stringer) string {
	return prefix + kind + "-" + rules.Digest(owner.String(), port.Name, port.Protocol.String(), detail.String())
}

// endpointName names both the chain and the recent list of an endpoint with affinity.
func endpointName(owner rules.Name, port *rules.Port, endpoint netip.AddrPort) string {
	return chainName("E", owner, port, endpoint)
}

func (l portLayout) ownChain(kind string, detail fmt.Stringer, body []string) string {
	name := chainName(kind, l.owner, l.port, detail)
	l.chain(name, body)
	return name
}

// lead adds a frontend to the table's tree, for the given sources or, with none, for all.
func (l portLayout) lead(f rules.Frontend, sources []netip.Prefix, rank int, target string) {
	var leaf, match string
	if f.IsNodePort() {
		l.lines = append(l.lines, l.toNodePorts()...)
		leaf = l.byPort(nodePortRoot, f.Protocol, f.Port)
	} else {
		l.lines = append(l.lines, line{services, 0, "-j " + addressRoot})
		leaf, match = l.byIP(addressRoot, f.IP), matchIP("-d", f.IP)
	}
	text := match + matchPort(f.Protocol, f.Port) + l.comment + "-j " + target
	if len(sources) == 0 {
		l.lines = append(l.lines, line{leaf, rank, text})
	}
	for _, source := range sources {
		l.lines = append(l.lines, line{leaf, rank, matchPrefix("-s", source) + text})
	}
}

// holdChain returns a chain that applies a rule to all but the ignored sources.
func (l portLayout) holdChain(hold string) string {
	var body []string
	for _, p := range l.port.Ignore {
		body = append(body, matchPrefix("-s", p)+"-j RETURN")
	}
	return l.ownChain("H", l.port.Hold, append(body, hold))
}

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
	l.lead(f, f.Sources, 0, l.holdChain(fmt.Sprintf("%s-j NFQUEUE --queue-num %d", opens, l.node.Queue)))
}

// fallBack says what becomes of a connection that nat did not translate. Only the filter table can
// refuse, and tables commit one by one. So the rule stands while the Service has endpoints too, and
// a Service that gains or loses them changes nat alone.
func (l portLayout) fallBack(f rules.Frontend) {
	target := "DROP"
	if f.Route == rules.Refuse || f.Route == rules.ToCluster {
		switch {
		case f.Protocol == rules.TCP:
			target = "REJECT --reject-with tcp-reset" // ICMP errors are rate-limited
		case l.port.Family == rules.IPv4:
			target = "REJECT --reject-with icmp-port-unreachable"
		default:
			target = "REJECT --reject-with icmp6-port-unreachable"
		}
		if len(f.Sources) > 0 {
			l.lead(f, f.Sources, 0, target)
			target = "DROP"
		}
	}
	l.lead(f, nil, 1, target)
}

func (l portLayout) translate(f rules.Frontend) {
	var body []string
	if l.port.Hold == rules.Relay {
		body = append(body, "-j "+l.holdChain(l.dnat("", l.stack.Unidler)))
	}
	if f.Shortcut {
		const fromNode = "-m addrtype --src-type LOCAL "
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
		l.lead(f, f.Sources, 0, l.ownChain("S", f.Address, body))
	}
}

func (l portLayout) poolChain(route rules.Route) string { return l.ownChain("P", route, l.pool(route)) }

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
