package iptables

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A tableID is one of the tables that wakeproxy has chains in.
type tableID uint8

const (
	raw tableID = iota
	nat
	filter
	mangle
)

var tableIDs = [...]tableID{raw, mangle, nat, filter}

func (t tableID) String() string { return [...]string{"raw", "nat", "filter", "mangle"}[t] }

// A line is a rule in a chain that Services share. Lines are sorted, so that the chain does not
// depend on the order in which they came.
type line struct {
	chain string
	rank  int
	text  string
	// ports is set in the leaves of the tree of IPs, for when one grows long.
	ports portRun
}

// A portRun is 64 ports of one protocol.
type portRun struct {
	protocol rules.Protocol
	from     uint16
}

func runOf(protocol rules.Protocol, port uint16) portRun { return portRun{protocol, port &^ 63} }

// below returns the step to the run's child of a chain, and the child's name.
func (r portRun) below(parent string) (match, child string) {
	return fmt.Sprintf("-p %[1]s -m %[1]s --dport %d:%d", r.protocol, r.from, r.from+63), fmt.Sprintf("%s-%s-%d", parent, r.protocol, r.from)
}

// A part is what some fragments of Services have in one table. A chain or a line is in it once for each user.
type part struct {
	chains []ownChain
	lines  []line
}

// An ownChain belongs to one Service port. With no body, it only keeps a chain of that name from being deleted.
type ownChain struct {
	name string
	body []string
}

// branch adds a step to a child of a shared chain, and returns the child. It is a goto, so that a
// packet which meets nothing in the child does not try its siblings.
func (p *part) branch(parent, match, child string) string {
	p.lines = append(p.lines, line{chain: parent, text: match + " -g " + child})
	return child
}

// byIP returns the leaf for an address in the tree under root. The tree branches on the low four
// bits and then the low eight, so that a packet meets a few dozen rules and not every Service's.
func (p *part) byIP(root string, ip netip.Addr) string {
	lowBits := func(bits byte) netip.Addr {
		b := make([]byte, ip.BitLen()/8)
		b[len(b)-1] = bits
		a, _ := netip.AddrFromSlice(b)
		return a
	}
	low := ip.As16()[15]
	middle := p.branch(root, fmt.Sprintf("-d %s/%s", lowBits(low&0xf), lowBits(0xf)), fmt.Sprintf("%s-%x", root, low&0xf))
	return p.branch(middle, fmt.Sprintf("-d %s/%s", lowBits(low), lowBits(0xff)), fmt.Sprintf("%s-%02x", root, low))
}

// byPort returns the leaf for a port in the tree under root, which branches on runs of 64.
func (p *part) byPort(root string, protocol rules.Protocol, port uint16) string {
	match, child := runOf(protocol, port).below(root)
	return p.branch(root, match, child)
}

// A table is our chains in one table of one family.
type table struct {
	// chains are the rules of each chain, as installed.
	chains map[string][]string
	// users counts those of each chain that belongs to one Service.
	users map[string]int
	// shared counts the users of each line of each shared chain.
	shared map[string]map[line]int
	// children has the chains that each long leaf is divided into.
	children map[string][]string
	// roots are the shared chains that exist even when they are empty.
	roots []string
}

// An edit is the chains to write, with their rules, and the chains to delete.
type edit struct {
	write  map[string][]string
	remove []string
}

func (e edit) empty() bool { return len(e.write)+len(e.remove) == 0 }

// replace takes the old part out and puts the new one in.
func (t *table) replace(old, now part) edit {
	wanted := map[string][]string{} // nil for a chain that goes
	touched := map[string]bool{}
	count := func(p part, delta int) {
		for _, l := range p.lines {
			if t.shared[l.chain] == nil {
				t.shared[l.chain] = map[line]int{}
			}
			users := t.shared[l.chain]
			before := users[l]
			users[l] += delta
			if users[l] == 0 {
				delete(users, l)
			}
			if before == 0 || users[l] == 0 {
				touched[l.chain] = true
			}
		}
	}
	// In this order, a line that stays does not touch its chain.
	count(now, 1)
	count(old, -1)
	for _, c := range now.chains {
		t.users[c.name]++
		if c.body != nil {
			wanted[c.name] = c.body
		}
	}
	for _, c := range old.chains {
		t.users[c.name]--
		if t.users[c.name] == 0 {
			delete(t.users, c.name)
			wanted[c.name] = nil
		}
	}
	for name := range touched {
		t.writeShared(name, wanted)
	}

	e := edit{write: map[string][]string{}}
	for name, body := range wanted {
		if installed, ok := t.chains[name]; body == nil && ok {
			delete(t.chains, name)
			e.remove = append(e.remove, name)
		} else if body != nil && (!ok || !slices.Equal(installed, body)) {
			t.chains[name] = body
			e.write[name] = body
		}
	}
	slices.Sort(e.remove)
	return e
}

// longestLeaf is the length from which a leaf branches on ports. A Service with thousands of them would
// otherwise slow the packets and the changes of every Service that shares its leaf.
const longestLeaf = 1024

// writeShared sets what a shared chain and its children are to have.
func (t *table) writeShared(name string, wanted map[string][]string) {
	for _, child := range t.children[name] {
		wanted[child] = nil
	}
	delete(t.children, name)
	if len(t.shared[name]) == 0 && !slices.Contains(t.roots, name) {
		delete(t.shared, name)
		wanted[name] = nil
		return
	}
	lines := slices.SortedFunc(maps.Keys(t.shared[name]), func(a, b line) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.text, b.text))
	})
	wanted[name] = []string{}
	children := map[portRun]string{}
	for _, l := range lines {
		chain := name
		if len(lines) > longestLeaf && l.ports != (portRun{}) {
			if children[l.ports] == "" {
				match, child := l.ports.below(name)
				children[l.ports] = child
				t.children[name] = append(t.children[name], child)
				wanted[name] = append(wanted[name], match+" -g "+child)
			}
			chain = children[l.ports]
		}
		wanted[chain] = append(wanted[chain], l.text)
	}
}
