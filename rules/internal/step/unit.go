// Package step divides a Service's rules into units, finds those that a change alters, and groups them into
// steps that each take the kernel a moment. It must not know a back end.
package step

import (
	"iter"
	"net/netip"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Kind is a sort of Unit.
type Kind uint8

// The kinds.
const (
	// None is the other side of a unit that comes or goes.
	None Kind = iota
	// Head has what belongs to no port: the cluster IPs, the health port, and the need for the queue's hooks.
	Head
	// Hairpin is one of the hairpins.
	Hairpin
	// Frontend is one of those, with all that it leads to except the later pages of its pools.
	Frontend
	// Page is one of those later pages.
	Page
)

// PageSize is how many slots of a pool are in one unit.
const PageSize = 1024

// A Scheme is what the division of rules depends on in a back end.
type Scheme struct {
	// Place, unless it is nil, is for a pool in which each endpoint has the same chance. It returns other slots, or nil.
	Place func(sorted []netip.AddrPort) []uint32
	Weights
}

// pools are a port's, with the slots that the back end gives them.
type pools struct{ cluster, local rules.Pool }

func (s Scheme) poolsOf(p *rules.Port) *pools {
	placed := func(r rules.Route) rules.Pool {
		pool := p.Balanced(r)
		if s.Place != nil && pool.Slots == nil && pool.Balance == rules.Random {
			pool.Slots = s.Place(pool.Endpoints)
		}
		return pool
	}
	return &pools{placed(rules.ToCluster), placed(rules.ToLocal)}
}

// A Unit is a share of a Service's rules. A back end lays out each by itself, and counts the users of the objects
// that several of them need. So a Service can be written a few units at a time.
type Unit struct {
	Kind    Kind
	Service *rules.Service
	// IP is that of a Hairpin.
	IP netip.Addr
	// Port and Frontend are set for a Frontend, whose Page is 0, and for a Page.
	Port     *rules.Port
	Frontend *rules.Frontend
	Page     int
	pools    *pools
}

// Units yields all the units of a Service, which may be nil.
func (s Scheme) Units(service *rules.Service) iter.Seq[Unit] {
	return func(yield func(Unit) bool) {
		if service == nil || !yield(head(service)) {
			return
		}
		for _, ip := range service.Hairpins {
			if !yield(Unit{Kind: Hairpin, Service: service, IP: ip}) {
				return
			}
		}
		for u := range s.frontends(service) {
			for page := range u.pages() {
				if !yield(u.page(page)) {
					return
				}
			}
		}
	}
}

func head(s *rules.Service) Unit {
	if s == nil {
		return Unit{}
	}
	return Unit{Kind: Head, Service: s}
}

func (s Scheme) frontends(service *rules.Service) iter.Seq[Unit] {
	return func(yield func(Unit) bool) {
		if service == nil {
			return
		}
		for i := range service.Ports {
			p := &service.Ports[i]
			pools := s.poolsOf(p)
			for j := range p.Frontends {
				if !yield(Unit{Kind: Frontend, Service: service, Port: p, Frontend: &p.Frontends[j], pools: pools}) {
					return
				}
			}
		}
	}
}

// pages returns how many units a Frontend has, itself included.
func (u Unit) pages() int {
	if u.Kind == None {
		return 0
	}
	return max(1, Pages(u.pool()), Pages(u.shortcutPool()))
}

// page returns one of the units of a Frontend, or none if it has too few.
func (u Unit) page(number int) Unit {
	if number >= u.pages() {
		return Unit{}
	}
	if number > 0 {
		u.Kind = Page
		u.Page = number
	}
	return u
}

// Slots returns the unit's page of the pool that its frontend's route leads to.
func (u Unit) Slots() rules.Pool { return PageOf(u.pool(), u.Page) }

// ShortcutSlots returns that of the shortcut's pool.
func (u Unit) ShortcutSlots() rules.Pool { return PageOf(u.shortcutPool(), u.Page) }

func (u Unit) pool() rules.Pool {
	if u.Frontend == nil {
		return rules.Pool{}
	}
	return u.Pool(u.Frontend.Route)
}

func (u Unit) shortcutPool() rules.Pool {
	if u.Frontend == nil || !u.Frontend.Shortcut {
		return rules.Pool{}
	}
	return u.pools.cluster
}

// Pool returns all the slots that a route of the unit's port leads to.
func (u Unit) Pool(r rules.Route) rules.Pool {
	switch r {
	case rules.ToCluster:
		return u.pools.cluster
	case rules.ToLocal:
		return u.pools.local
	default:
		return rules.Pool{}
	}
}

// Pages returns how many a pool has.
func Pages(pool rules.Pool) int { return (pool.Size() + PageSize - 1) / PageSize }

// PageOf returns the slots in one page of a pool, which may be none.
func PageOf(pool rules.Pool, page int) rules.Pool {
	from := min(page*PageSize, pool.Size())
	to := min(from+PageSize, pool.Size())
	if pool.Slots == nil {
		pool.Endpoints = pool.Endpoints[from:to]
	} else {
		pool.Slots = pool.Slots[from:to]
	}
	return pool
}
