package step

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Table is the slots that a Service's hashed pools share, across its addresses and ports. A hash has a thousand slots
// or more, and gives a pod the same ones on each port. So a Table has only IPs, and is for pools with one target port.
type Table struct {
	// ID names the pools that share it, with their target ports. So no rule can meet its IPs with the port of another time.
	ID     string
	Family rules.Family
	// Pool is the first of them.
	Pool rules.Pool
}

// tables are those of one Service.
type tables []*Table

// join returns the Table for a port's pool, or nil if that is to have slots of its own.
func (all *tables) join(p *rules.Port, route rules.Route, pool rules.Pool) *Table {
	if !pool.Balance.Hashes() {
		return nil
	}
	targetPort := pool.Endpoints[0].Port()
	if slices.ContainsFunc(pool.Endpoints, func(e netip.AddrPort) bool { return e.Port() != targetPort }) {
		return nil
	}
	at := slices.IndexFunc(*all, func(t *Table) bool { return sameIPs(t.Pool, pool) })
	if at < 0 {
		at = len(*all)
		*all = append(*all, &Table{ID: p.Family.String(), Family: p.Family, Pool: pool})
	}
	(*all)[at].ID += fmt.Sprintf(" %q/%s/%s/%d", p.Name, p.Protocol, route, targetPort)
	return (*all)[at]
}

func sameIPs(a, b rules.Pool) bool {
	return slices.EqualFunc(a.Endpoints, b.Endpoints, func(x, y netip.AddrPort) bool { return x.Addr() == y.Addr() }) && slices.Equal(a.Slots, b.Slots)
}

func (all tables) find(id string) *Table {
	if at := slices.IndexFunc(all, func(t *Table) bool { return t.ID == id }); at >= 0 {
		return all[at]
	}
	return nil
}

// page returns one of the fragments of a Table, which may be nil, or none if it has too few.
func (t *Table) page(service *rules.Service, number int) Fragment {
	if t == nil || number >= Pages(t.Pool) {
		return Fragment{}
	}
	return Fragment{Kind: TablePage, Service: service, Table: t, Page: number}
}

// pages yields the fragments of all the Tables.
func (all tables) pages(service *rules.Service) iter.Seq[Fragment] {
	return func(yield func(Fragment) bool) {
		for _, t := range all {
			for number := range Pages(t.Pool) {
				if !yield(t.page(service, number)) {
					return
				}
			}
		}
	}
}

// sameTable compares what a frontend's rule knows of one, which may be nil.
func sameTable(a, b *Table) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.ID == b.ID && a.Pool.Balance == b.Pool.Balance && a.Pool.Size() == b.Pool.Size()
}
