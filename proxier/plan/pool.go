package plan

import (
	"cmp"
	"net/netip"
	"slices"
)

// A candidate is an endpoint of one Service port.
type candidate struct {
	*endpoint
	port, weight uint16
}

// serves reports whether new connections may go to it.
func (c candidate) serves() bool { return c.ready && c.weight > 0 }

func (c candidate) address() netip.AddrPort { return netip.AddrPortFrom(c.ip, c.port) }

func preferring(a, b bool) int {
	if a == b {
		return 0
	}
	if a {
		return -1
	}
	return 1
}

// distinct sorts candidates and keeps the best copy of each address. Ties go by the order of the
// slices' names, so the order of events has no say.
func (p *place) distinct(candidates []candidate) []candidate {
	if ascending(candidates) {
		return candidates
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		if c := a.address().Compare(b.address()); c != 0 {
			return c
		}
		return cmp.Or(preferring(!a.terminating, !b.terminating), preferring(a.ready, b.ready), preferring(a.node == p.self, b.node == p.self))
	})
	return slices.CompactFunc(candidates, func(a, b candidate) bool { return a.address() == b.address() })
}

// ascending is true of what gather returns, unless an IP is listed twice.
func ascending(candidates []candidate) bool {
	for i := 1; i < len(candidates); i++ {
		if !candidates[i-1].ip.Less(candidates[i].ip) {
			return false
		}
	}
	return true
}

// An Exclusion is why an endpoint is not in a pool. It is empty for one that is.
type Exclusion string

const (
	notReady       Exclusion = "not ready"
	onOtherNode    Exclusion = "on another node"
	forOtherNode   Exclusion = "hinted for another node"
	forOtherZone   Exclusion = "hinted for another zone"
	drained        Exclusion = "its slice has the weight 0"
	notLastResort  Exclusion = "terminating, and others are ready"
	notWhileAsleep Exclusion = "terminating, and the Service is asleep"
)

// A selector decides which candidates are in one pool.
type selector struct {
	*place
	local, asleep            bool
	anyReady, byNode, byZone bool
}

func (p *place) selector(candidates []candidate, local, asleep bool) selector {
	s := selector{place: p, local: local, asleep: asleep}
	var forNode, forZone, lackNodeHint, lackZoneHint bool
	for _, c := range candidates {
		if !c.ready || s.outOfReach(c) != "" {
			continue
		}
		s.anyReady = true
		if c.hints == nil {
			return s
		}
		lackNodeHint = lackNodeHint || len(c.hints.nodes) == 0
		forNode = forNode || slices.Contains(c.hints.nodes, p.NodeName)
		lackZoneHint = lackZoneHint || len(c.hints.zones) == 0
		forZone = forZone || slices.Contains(c.hints.zones, p.zone)
	}
	s.byNode = !local && forNode && !lackNodeHint && !p.NoNodeHints
	s.byZone = !local && forZone && !lackZoneHint && !s.byNode
	return s
}

func (s *selector) outOfReach(c candidate) Exclusion {
	if s.local && c.node != s.self {
		return onOtherNode
	}
	if c.weight == 0 {
		return drained
	}
	if s.asleep && c.terminating {
		return notWhileAsleep
	}
	return ""
}

func (s *selector) excludes(c candidate) Exclusion {
	if why := s.outOfReach(c); why != "" {
		return why
	}
	switch lastResort := c.serving && c.terminating; {
	case !c.ready && !lastResort:
		return notReady
	case !c.ready && s.anyReady:
		return notLastResort
	case s.byNode && !slices.Contains(c.hints.nodes, s.NodeName):
		return forOtherNode
	case s.byZone && !slices.Contains(c.hints.zones, s.zone):
		return forOtherZone
	}
	return ""
}

func (s selector) pool(candidates []candidate) []netip.AddrPort {
	// Most often any endpoint that serves will do, and a large pool is worth not asking more.
	anyWillDo := !s.local && !s.asleep && !s.byNode && !s.byZone
	return addresses(candidates, func(c candidate) bool { return anyWillDo && c.serves() || s.excludes(c) == "" })
}

func addresses(candidates []candidate, keep func(candidate) bool) (kept []netip.AddrPort) {
	for i, c := range candidates {
		if keep(c) {
			if kept == nil {
				kept = make([]netip.AddrPort, 0, len(candidates)-i)
			}
			kept = append(kept, c.address())
		}
	}
	return kept
}
