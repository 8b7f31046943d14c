package step

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A weight is about the number of rules or elements that something takes.
const (
	frontendWeight = 4
	// affinityWeight is for a port's maps or lists of clients, which the kernel is slow to make.
	affinityWeight = 40
)

// Split returns a change as steps that each weigh about so much. It returns nil for a change of less than two.
func Split(c rules.Change, stepWeight int) (steps [][]Swap) {
	// This spares an ordinary change the work of being compared twice.
	if weightOf(c.Old)+weightOf(c.New) < 2*stepWeight {
		return nil
	}
	swaps := Diff(nil, c)
	// Shared chains come with the first unit that needs them, and go with the last.
	weights := make([]int, len(swaps))
	added := scale{}
	for i, s := range swaps {
		weights[i] = added.weigh(s.New)
	}
	removed := scale{}
	for i, s := range slices.Backward(swaps) {
		weights[i] += removed.weigh(s.Old)
	}
	from := 0
	weight := 0
	for i := range swaps {
		weight += weights[i]
		if weight >= stepWeight || i == len(swaps)-1 {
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

func weightOf(s *rules.Service) (weight int) {
	seen := scale{}
	for u := range Units(s) {
		weight += seen.weigh(u)
	}
	return weight
}

// A scale has the ports that it has weighed. Their own chains count once, however many frontends share them.
type scale map[sharedChains]bool

type sharedChains struct {
	port    *rules.Port
	sources int
}

func (seen scale) weigh(u Unit) int {
	if u.Port == nil {
		return 1
	}
	p := u.Port
	weight := len(PageOf(p.Pool(u.Frontend.Route), u.Page)) + len(PageOf(u.shortcutPool(), u.Page))
	if u.Kind == Page {
		return weight
	}
	weight += frontendWeight
	sticky := 0
	if p.Affinity > 0 {
		sticky = len(p.Cluster) + len(p.Local)
	}
	chains := sharedChains{p, len(u.Frontend.Sources)}
	if !seen[chains] {
		seen[chains] = true
		weight += 2 * (len(p.Ignore) + chains.sources + sticky + min(sticky, 1)*affinityWeight)
	}
	return weight + sticky
}
