package plan

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unique"
)

// candidateOf reads an endpoint such as "1 here terminating zone=a": the last byte of its address, and
// then how it differs from one that is ready, on another node, with no hints.
func candidateOf(text string) candidate {
	words := strings.Fields(text)
	e := &endpoint{ip: netip.MustParseAddr("10.244.0." + words[0]), node: unique.Make("node2"), ready: true, serving: true}
	weight := uint16(1)
	for _, word := range words[1:] {
		key, value, isHint := strings.Cut(word, "=")
		if isHint && e.hints == nil {
			e.hints = &hints{}
		}
		switch key {
		case "here":
			e.node = unique.Make("node1")
		case "unready":
			e.ready = false
			e.serving = false
		case "drained":
			weight = 0
		case "terminating":
			e.ready = false
			e.terminating = true
		case "node":
			e.hints.nodes = strings.Split(value, "+")
		case "zone":
			e.hints.zones = strings.Split(value, "+")
		default:
			panic(word)
		}
	}
	return candidate{e, 8080, weight}
}

func TestPools(t *testing.T) {
	const in Exclusion = ""
	for name, test := range map[string]struct {
		local, asleep, noZone bool
		endpoints             string
		// want has an item for each address, in order.
		want []Exclusion
	}{
		"the ready ones":                       {endpoints: "2, 3 unready, 1 here", want: []Exclusion{in, in, notReady}},
		"terminating beside ready":             {endpoints: "1, 2 terminating", want: []Exclusion{in, notLastResort}},
		"terminating as a last resort":         {endpoints: "1 unready, 2 terminating, 3 terminating unready", want: []Exclusion{notReady, in, notReady}},
		"no last resort while asleep":          {asleep: true, endpoints: "1 terminating", want: []Exclusion{notWhileAsleep}},
		"drained":                              {endpoints: "1, 2 drained", want: []Exclusion{in, drained}},
		"the last resort, beside drained ones": {endpoints: "1 drained, 2 terminating, 3 terminating drained", want: []Exclusion{drained, in, drained}},
		"this zone's are drained":              {endpoints: "1 zone=a drained, 2 zone=b", want: []Exclusion{drained, in}},
		"local":                                {local: true, endpoints: "1 here, 2", want: []Exclusion{in, onOtherNode}},
		"local has its own last resort":        {local: true, endpoints: "1 here terminating, 2", want: []Exclusion{in, onOtherNode}},
		"local takes no hints":                 {local: true, endpoints: "1 here zone=a node=node1, 2 here zone=b node=node2", want: []Exclusion{in, in}},
		"zone hints":                           {endpoints: "1 zone=a, 2 zone=b, 3 zone=b+a", want: []Exclusion{in, forOtherZone, in}},
		"none for this zone":                   {endpoints: "1 zone=b, 2 zone=c", want: []Exclusion{in, in}},
		"a node with no zone":                  {noZone: true, endpoints: "1 zone=a, 2 zone=b", want: []Exclusion{in, in}},
		"one without hints":                    {endpoints: "1 zone=a, 2 zone=b, 3", want: []Exclusion{in, in, in}},
		"one without hints, and unready":       {endpoints: "1 zone=a, 2 zone=b, 3 unready", want: []Exclusion{in, forOtherZone, notReady}},
		"this zone's are not ready":            {endpoints: "1 zone=a unready, 2 zone=b", want: []Exclusion{notReady, in}},
		"the last resort takes no hints":       {endpoints: "1 zone=a terminating, 2 zone=b terminating", want: []Exclusion{in, in}},
		"node hints before zone hints":         {endpoints: "1 node=node1 zone=b, 2 node=node2 zone=a", want: []Exclusion{in, forOtherNode}},
		"none for this node":                   {endpoints: "1 node=node3 zone=b, 2 node=node2 zone=a", want: []Exclusion{forOtherZone, in}},
		"one without a node hint":              {endpoints: "1 node=node1 zone=b, 2 zone=a", want: []Exclusion{forOtherZone, in}},
		"neither kind of hint on all":          {endpoints: "1 node=node1, 2 zone=a", want: []Exclusion{in, in}},
		"of two copies, the ready one":         {endpoints: "1 unready, 1, 2, 2 unready", want: []Exclusion{in, in}},
		"of two copies, the one to stay":       {endpoints: "1 terminating, 1 unready", want: []Exclusion{notReady}},
		"of two copies, the one here":          {local: true, endpoints: "1, 1 here", want: []Exclusion{in}},
		"of two equal copies, the former":      {endpoints: "1 zone=b, 1 zone=a, 2 zone=a", want: []Exclusion{forOtherZone, in}},
	} {
		p := &place{Settings: &Settings{NodeName: "node1"}, self: unique.Make("node1"), zone: "a"}
		if test.noZone {
			p.zone = ""
		}
		var candidates []candidate
		for text := range strings.SplitSeq(test.endpoints, ",") {
			candidates = append(candidates, candidateOf(text))
		}
		candidates = p.distinct(candidates)
		s := p.selector(candidates, test.local, test.asleep)
		var got []Exclusion
		var members []netip.AddrPort
		for _, c := range candidates {
			got = append(got, s.excludes(c))
			if s.excludes(c) == in {
				members = append(members, c.address())
			}
		}
		if pool := s.pool(candidates); !slices.Equal(got, test.want) || !slices.Equal(pool, members) {
			t.Errorf("%s: got %q and the pool %v, want %q", name, got, pool, test.want)
		}
	}
}
