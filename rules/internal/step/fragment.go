// Package step divides a Service's rules into fragments, finds those that a change alters, and groups them into
// steps that each take the kernel a moment. It must not know a back end.
package step

import (
	"iter"
	"net/netip"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Kind is a sort of Fragment.
type Kind uint8

// The kinds.
const (
	// None is the other side of a fragment that comes or goes.
	None Kind = iota
	// Head has what belongs to no port: the cluster IPs, the health port, and the need for the queue's hooks.
	Head
	// Hairpin is one of the hairpins.
	Hairpin
	// Frontend is one of those, with all that it leads to except the later pages of its pools.
	Frontend
	// Page is one of those later pages.
	Page
	// Pod is one address of a PodSet, and belongs to no Service.
	Pod
)

// PageSize is how many slots of a pool are in one fragment.
const PageSize = 1024

// A Scheme is what the division of rules depends on in a back end.
type Scheme struct {
	// Place, unless it is nil, is for a pool in which each endpoint has the same chance. It returns other slots, or nil.
	Place func(sorted []netip.AddrPort) []uint32
	// Turns, unless it is nil, is for a pool that takes turns. It returns slots with the same turns.
	Turns func(slots []uint32) []uint32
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
		if s.Turns != nil && pool.Balance == rules.RoundRobin {
			pool.Slots = s.Turns(pool.Slots)
		}
		return pool
	}
	return &pools{placed(rules.ToCluster), placed(rules.ToLocal)}
}

// A Fragment is a share of a Service's rules. A back end lays out each by itself, and counts the users of the objects
// that several of them need. So a Service can be written a few fragments at a time.
type Fragment struct {
	Kind    Kind
	Service *rules.Service
	// PodSet is set for a Pod, in place of Service.
	PodSet *rules.PodSet
	// IP is that of a Hairpin or a Pod.
	IP netip.Addr
	// Port and Frontend are set for a Frontend, whose Page is 0, and for a Page.
	Port     *rules.Port
	Frontend *rules.Frontend
	Page     int
	pools    *pools
}

// All returns the fragments of each PodSet and then of each Service, in order of name.
func (s Scheme) All(set *rules.Set) (all []iter.Seq[Fragment]) {
	for _, pods := range set.SortedPodSets() {
		all = append(all, PodFragments(pods))
	}
	for _, service := range set.Sorted() {
		all = append(all, s.Fragments(service))
	}
	return all
}

// Fragments yields all the fragments of a Service, which may be nil.
func (s Scheme) Fragments(service *rules.Service) iter.Seq[Fragment] {
	return func(yield func(Fragment) bool) {
		if service == nil || !yield(head(service)) {
			return
		}
		for _, ip := range service.Hairpins {
			if !yield(Fragment{Kind: Hairpin, Service: service, IP: ip}) {
				return
			}
		}
		for f := range s.frontends(service) {
			for page := range f.pages() {
				if !yield(f.page(page)) {
					return
				}
			}
		}
	}
}

func head(s *rules.Service) Fragment {
	if s == nil {
		return Fragment{}
	}
	return Fragment{Kind: Head, Service: s}
}

func (s Scheme) frontends(service *rules.Service) iter.Seq[Fragment] {
	return func(yield func(Fragment) bool) {
		if service == nil {
			return
		}
		for i := range service.Ports {
			p := &service.Ports[i]
			pools := s.poolsOf(p)
			for j := range p.Frontends {
				if !yield(Fragment{Kind: Frontend, Service: service, Port: p, Frontend: &p.Frontends[j], pools: pools}) {
					return
				}
			}
		}
	}
}

// pages returns how many fragments a Frontend has, itself included.
func (f Fragment) pages() int {
	if f.Kind == None {
		return 0
	}
	return max(1, Pages(f.pool()), Pages(f.shortcutPool()))
}

// page returns one of the fragments of a Frontend, or none if it has too few.
func (f Fragment) page(number int) Fragment {
	if number >= f.pages() {
		return Fragment{}
	}
	if number > 0 {
		f.Kind = Page
		f.Page = number
	}
	return f
}

// Slots returns the fragment's page of the pool that its frontend's route leads to.
func (f Fragment) Slots() rules.Pool { return PageOf(f.pool(), f.Page) }

// ShortcutSlots returns that of the shortcut's pool.
func (f Fragment) ShortcutSlots() rules.Pool { return PageOf(f.shortcutPool(), f.Page) }

func (f Fragment) pool() rules.Pool {
	if f.Frontend == nil {
		return rules.Pool{}
	}
	return f.Pool(f.Frontend.Route)
}

func (f Fragment) shortcutPool() rules.Pool {
	if f.Frontend == nil || !f.Frontend.Shortcut {
		return rules.Pool{}
	}
	return f.pools.cluster
}

// Pool returns all the slots that a route of the fragment's port leads to.
func (f Fragment) Pool(r rules.Route) rules.Pool {
	switch r {
	case rules.ToCluster:
		return f.pools.cluster
	case rules.ToLocal:
		return f.pools.local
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
