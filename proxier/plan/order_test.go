package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/wakeproxy/wakeproxy/rules"
)

func TestTheOrderOfEndpointsDependsOnlyOnThePresentSlices(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		versions := []*Slice{nil}
		for range 6 {
			s := &Slice{service: web.Name}
			for _, last := range slices.Sorted(slices.Values(rapid.SliceOf(rapid.ByteMax(9)).Draw(t, "endpoints"))) {
				s.endpoints = append(s.endpoints, endpoint{ip: netip.AddrFrom4([4]byte{10, 0, 0, last})})
			}
			versions = append(versions, s)
		}
		p := planner(func(*Settings, *rules.Abilities) {})
		e := p.touch(web)
		for range 30 {
			for _, number := range rapid.SliceOfN(rapid.IntRange(0, 4), 1, 3).Draw(t, "names") {
				p.setSlice(rules.Name{Namespace: web.Namespace, Name: fmt.Sprint(number)}, rapid.SampledFrom(versions).Draw(t, "version"))
			}
			var want []listing
			for i, s := range e.slices {
				want = append(want, listingsOf(s.Slice, i)...)
			}
			slices.SortStableFunc(want, func(a, b listing) int { return cmp.Or(a.ip.Compare(b.ip), a.slice-b.slice) })
			if got := e.listings(); !slices.Equal(got, want) {
				t.Fatalf("got %v, want %v", got, want)
			}
		}
	})
}
