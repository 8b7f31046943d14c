package step

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// Weights are a back end's, in about the time that one rule or element takes.
type Weights struct {
	// Step is what one may weigh.
	Step int
	// StickyPort and StickyEndpoint are for the chains and the lists of clients that affinity needs.
	StickyPort, StickyEndpoint int
}

const (
	frontendWeight = 4
	sourceWeight   = 2
)

// Split returns a change as steps. It returns nil for a change that would take two or fewer.
func (w Weights) Split(c rules.Change) (steps [][]Swap) {
	// This spares an ordinary change the work of being compared twice.
	if w.total(c.Old)+w.total(c.New) < 2*w.Step {
		return nil
	}
	swaps := Diff(c)
	// Shared chains come with the first unit that needs them, and go with the last.
	weights := make([]int, len(swaps))
	added := w.scale()
	for i, s := range swaps {
		weights[i] = added.weigh(s.New)
	}
	removed := w.scale()
	for i, s := range slices.Backward(swaps) {
		weights[i] += removed.weigh(s.Old)
	}
	from := 0
	weight := 0
	for i := range swaps {
		weight += weights[i]
		if weight >= w.Step || i == len(swaps)-1 {
			steps = append(steps, swaps[from:i+1])
			from = i + 1
			weight = 0
		}
	}
	if len(steps) <= 2 {
		return nil
	}
	return steps
}

func (w Weights) total(s *rules.Service) (weight int) {
	all := w.scale()
	for u := range Units(s) {
		weight += all.weigh(u)
	}
	return weight
}

// A scale has the ports that it has weighed. Their own chains count once, however many frontends share them.
type scale struct {
	Weights
	seen map[sharedChains]bool
}

func (w Weights) scale() scale { return scale{w, map[sharedChains]bool{}} }

type sharedChains struct {
	port    *rules.Port
	sources int
}

func (s scale) weigh(u Unit) int {
	if u.Port == nil {
		return 1
	}
	p := u.Port
	weight := u.Slots().Size() + u.ShortcutSlots().Size()
	if u.Kind == Page {
		return weight
	}
	weight += frontendWeight
	sticky := 0
	if p.Affinity > 0 {
		sticky = len(p.Cluster) + len(p.Local)
	}
	chains := sharedChains{p, len(u.Frontend.Sources)}
	if !s.seen[chains] {
		s.seen[chains] = true
		weight += (len(p.Ignore)+chains.sources)*sourceWeight + sticky*s.StickyEndpoint + min(sticky, 1)*s.StickyPort
	}
	return weight + sticky
}
