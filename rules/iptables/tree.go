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
)

var tableIDs = [...]tableID{raw, nat, filter}

func (t tableID) String() string { return [...]string{"raw", "nat", "filter"}[t] }

// A line is a rule in a chain that Services share. Lines are sorted, so that the chain does not
// depend on the order in which they came.
type line struct {
	chain string
	rank  int
	text  string
}

// A part is what one Service has in one table.
type part struct {
	chains map[string][]string
	lines  []line
}

func (p *part) chain(name string, body []string) {
	if p.chains == nil {
		p.chains = map[string][]string{}
	}
	p.chains[name] = body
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
	from := port &^ 63
	return p.branch(root, fmt.Sprintf("-p %[1]s -m %[1]s --dport %d:%d", protocol, from, from+63), fmt.Sprintf("%s-%s-%d", root, protocol, from))
}

// A table is our chains in one table of one family.
type table struct {
	// chains are the rules of each chain, as installed.
	chains map[string][]string
	// shared counts the users of each line of each shared chain.
	shared map[string]map[line]int
	// roots are the shared chains that exist even when they are empty.
	roots []string
}

// An edit is the chains to write, with their rules, and the chains to delete.
type edit struct {
	write  map[string][]string
	remove []string
}

func (e edit) empty() bool { return len(e.write)+len(e.remove) == 0 }

// replace takes the old parts out and puts the new ones in.
func (t *table) replace(old, now []part) edit {
	wanted := map[string][]string{} // nil for a chain that goes
	touched := map[string]bool{}
	count := func(p part, delta int) {
		for _, l := range p.lines {
			if t.shared[l.chain] == nil {
				t.shared[l.chain] = map[line]int{}
			}
			users := t.shared[l.chain]
			users[l] += delta
			if users[l] == 0 {
				delete(users, l)
			}
			touched[l.chain] = true
		}
	}
	for _, p := range old {
		count(p, -1)
		for name := range p.chains {
			wanted[name] = nil
		}
	}
	for _, p := range now {
		count(p, 1)
		for name, body := range p.chains {
			wanted[name] = append([]string{}, body...)
		}
	}
	for name := range touched {
		wanted[name] = t.sharedChain(name)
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

func (t *table) sharedChain(name string) []string {
	if len(t.shared[name]) == 0 && !slices.Contains(t.roots, name) {
		delete(t.shared, name)
		return nil
	}
	body := []string{}
	for _, l := range slices.SortedFunc(maps.Keys(t.shared[name]), func(a, b line) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.text, b.text))
	}) {
		body = append(body, l.text)
	}
	return body
}
