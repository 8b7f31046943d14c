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

// A Splitter is for the one goroutine that writes changes.
type Splitter struct {
	Scheme
	// unsplit has the swaps of the changes that Split has found small, so that Whole need not find them again.
	unsplit map[rules.Change][]Swap
}

// Split returns a change as steps. It returns nil for a change that would take two or fewer.
func (s *Splitter) Split(c rules.Change) [][]Swap {
	swaps := s.Diff(c)
	if steps := s.group(swaps); len(steps) > 2 {
		return steps
	}
	if s.unsplit == nil {
		s.unsplit = map[rules.Change][]Swap{}
	}
	s.unsplit[c] = swaps
	return nil
}

// Whole returns the swaps of changes that are written together.
func (s *Splitter) Whole(changes []rules.Change) (all []Swap) {
	for _, c := range changes {
		swaps, known := s.unsplit[c]
		if !known {
			swaps = s.Diff(c)
		}
		all = append(all, swaps...)
	}
	s.Forget()
	return all
}

// Forget is for when the changes that Split was asked about have been overtaken.
func (s *Splitter) Forget() { s.unsplit = nil }

func (w Weights) group(swaps []Swap) (steps [][]Swap) {
	// Shared chains come with the first fragment that needs them, and go with the last.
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
	return steps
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

func (s scale) weigh(f Fragment) int {
	if f.Port == nil {
		return max(1, f.Slots().Size())
	}
	p := f.Port
	weight := f.Slots().Size() + f.ShortcutSlots().Size()
	if f.Kind == Page {
		return weight
	}
	weight += frontendWeight
	sticky := 0
	if p.Affinity > 0 {
		sticky = len(p.Cluster) + len(p.Local)
	}
	chains := sharedChains{p, len(f.Frontend.Sources)}
	if !s.seen[chains] {
		s.seen[chains] = true
		weight += (len(p.Ignore)+len(p.IgnorePods)+chains.sources)*sourceWeight + sticky*s.StickyEndpoint + min(sticky, 1)*s.StickyPort
	}
	return weight + sticky
}
