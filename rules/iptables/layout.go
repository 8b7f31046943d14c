package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// prefix starts the name of every chain of ours.
const prefix = "WAKE-"

// The roots of the trees. Each table has a pair for frontends, under the same names.
const (
	addressRoot  = prefix + "IP"
	nodePortRoot = prefix + "NODEPORT"
	hairpinRoot  = prefix + "HAIRPIN"
	healthRoot   = prefix + "HEALTH"
)

// services leads to a table's trees of frontends.
const services = prefix + "SERVICES"

// markMasq is the one chain of kube-proxy's that other programs use, such as plugins for host ports. They
// jump to it to have a connection masqueraded.
const markMasq = "KUBE-MARK-MASQ"

// A layout translates the model into the chains of one family. Rules are written as iptables-save
// prints them. This file has the part that every Service shares.
type layout struct {
	node  rules.Node
	stack rules.Stack
	// counts is set if the packet counters exist.
	counts bool
}

// uses reports whether a table has chains of ours.
func (l layout) uses(id tableID) bool {
	return (id != raw || l.node.Queue != 0) && (id != mangle || l.node.HandshakeQueue != 0)
}

// newTable returns a table with the chains that exist with no Service.
func (l layout) newTable(id tableID) *table {
	t := &table{chains: map[string][]string{}, users: map[string]int{}, children: map[string][]string{}, shared: map[string]map[line]int{}, roots: []string{services}}
	if !l.uses(id) {
		return t
	}
	mark := fmt.Sprintf("%#[1]x/%#[1]x", l.node.Mark)
	switch id {
	case nat:
		t.roots = append(t.roots, hairpinRoot)
		t.chains[prefix+"POSTROUTING"] = []string{
			"-m conntrack --ctstate DNAT -j " + hairpinRoot,
			"-m mark ! --mark " + mark + " -j RETURN",
			// The mark is cleared so that a packet which comes by again, encapsulated, is left alone.
			l.unmark(),
			"-j MASQUERADE --random-fully",
		}
		if l.stack.MasqueradeNode {
			t.chains[prefix+"POSTROUTING"] = slices.Insert(t.chains[prefix+"POSTROUTING"], 0, "-m conntrack --ctstate DNAT "+fromNode+l.mark())
		}
		if !l.node.SharesNode {
			t.chains[markMasq] = []string{l.mark()}
		}
	case filter:
		t.roots = append(t.roots, healthRoot)
		// A confirmed packet is the retry of one that came before its Service, and nat has not seen
		// it. Refusing it would fail a client that is served once that entry has been deleted.
		untranslated := "-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT ! --ctstatus CONFIRMED -j " + services
		t.chains[prefix+"OUTPUT"] = []string{untranslated}
		t.chains[prefix+"INPUT"] = append(l.input(), "-j "+healthRoot, untranslated)
		established := "-m conntrack --ctstate RELATED,ESTABLISHED"
		if l.node.SharesNode {
			established += " -m conntrack --ctstate DNAT"
		}
		forward := []string{established + " -j ACCEPT"} // first, as nearly every packet ends here
		if l.node.DropInvalid {
			// An invalid reply is not translated back, and would draw a reset for the whole connection.
			forward = append(forward, "-m conntrack --ctstate INVALID "+l.count(invalidDropped)+"-j DROP")
		}
		t.chains[prefix+"FORWARD"] = append(forward, untranslated, "-m mark --mark "+mark+" -j ACCEPT")
	case raw, mangle:
	}
	for _, root := range t.roots {
		t.chains[root] = []string{}
	}
	return t
}

// toNodePorts returns the lines that lead to a table's NodePorts. They cost a look-up of the route,
// in raw for every packet, so they exist only while it has any.
func (l layout) toNodePorts() (lines []line) {
	if !l.stack.LoopbackNodePorts {
		lines = append(lines, line{chain: services, rank: 1, text: fmt.Sprintf("-d %s -j RETURN", l.stack.Family.Loopback())})
	}
	const ifLocal = "-m addrtype --dst-type LOCAL -j " + nodePortRoot
	if len(l.stack.NodePorts) == 0 {
		return append(lines, line{chain: services, rank: 2, text: ifLocal})
	}
	for _, cidr := range l.stack.NodePorts {
		lines = append(lines, line{chain: services, rank: 2, text: matchPrefix("-d", cidr) + ifLocal})
	}
	return lines
}

// loopbackGuard undoes what route_localnet would open to the neighbours (CVE-2020-8558).
const loopbackGuard = "! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"

func (l layout) input() (body []string) {
	if l.stack.LoopbackNodePorts {
		body = append(body, loopbackGuard)
	}
	if to := l.stack.Unidler; to.IsValid() {
		body = append(body, matchIP("-d", to.Addr())+matchPort(rules.TCP, to.Port())+"-m conntrack --ctstate DNAT -j ACCEPT")
	}
	return body
}

// Each match ends in a space, or is empty.

func matchPrefix(option string, p netip.Prefix) string {
	if p.Bits() == 0 {
		return "" // iptables-save omits it
	}
	return option + " " + p.String() + " "
}

func matchIP(option string, ip netip.Addr) string {
	return matchPrefix(option, netip.PrefixFrom(ip, ip.BitLen()))
}

func matchPort(p rules.Protocol, port uint16) string {
	return fmt.Sprintf("-p %[1]s -m %[1]s --dport %d ", p, port)
}

func atMost(l rate.Limit) string {
	return fmt.Sprintf("-m limit --limit %d/sec --limit-burst %d ", l.PerSecond, l.Burst)
}

// from matches packets once a time has come.
func from(t time.Time) string {
	return "-m time --datestart " + t.UTC().Format("2006-01-02T15:04:05") + " --datestop 2038-01-19T03:14:07 "
}

func (l layout) count(c counter) string {
	if !l.counts {
		return ""
	}
	return c.match()
}

func comment(label string) string { return `-m comment --comment "` + label + `" ` }

// fromPod matches what the detector calls a pod.
func (l layout) fromPod() string {
	switch d := l.stack.Pods; {
	case d.CIDR.IsValid():
		return "-s " + d.CIDR.String() + " "
	case d.Wildcard:
		return "-i " + d.Interface + "+ "
	default:
		return "-i " + d.Interface + " "
	}
}

func (l layout) mark() string { return fmt.Sprintf("-j MARK --set-xmark %#[1]x/%#[1]x", l.node.Mark) }

func (l layout) unmark() string { return fmt.Sprintf("-j MARK --set-xmark 0x0/%#x", l.node.Mark) }
