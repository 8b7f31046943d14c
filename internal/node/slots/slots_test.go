package slots

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// pods returns members of equal weight, at addresses that follow from the seed.
func pods(seed uint64, count int) (members []Member) {
	r := rand.New(rand.NewPCG(seed, 0))
	for _, n := range r.Perm(20 * count)[:count] {
		ip := netip.AddrFrom4([4]byte{10, byte(seed) + byte(n>>16), byte(seed>>8) + byte(n>>8), byte(n)})
		if seed%2 == 1 {
			ip = netip.AddrFrom16([16]byte(append([]byte{0xfd, 11: 0}, ip.AsSlice()...)))
		}
		members = append(members, Member{netip.AddrPortFrom(ip, 8080), 100})
	}
	slices.SortFunc(members, func(a, b Member) int { return a.Endpoint.Compare(b.Endpoint) })
	return members
}

func weighing(weights ...uint16) []Member {
	members := pods(0, len(weights))
	for i, w := range weights {
		members[i].Weight = w
	}
	return members
}

func countsOf(table []uint32, members int) []int {
	counts := make([]int, members)
	for _, member := range table {
		counts[member]++
	}
	return counts
}

// unevenness returns how far the member that is farthest from its due is from it, as a part of that.
func unevenness(members []Member) (worst float64) {
	table := Consistent(members)
	for i, count := range countsOf(table, len(members)) {
		due := float64(len(table)) * float64(members[i].Weight) / float64(totalWeight(members))
		worst = max(worst, math.Abs(float64(count)/due-1))
	}
	return worst
}

// disturbance returns the part of the other members' clients that move when one member leaves.
func disturbance(members []Member, leaves int) float64 {
	rest := slices.Delete(slices.Clone(members), leaves, leaves+1)
	before := Consistent(members)
	after := Consistent(rest)
	others := 0
	moved := 0
	for slot, member := range before {
		if int(member) == leaves {
			continue
		}
		others++
		if members[member] != rest[after[slot*len(after)/len(before)]] {
			moved++
		}
	}
	return float64(moved) / float64(others)
}

func TestOneOfTenLeaves(t *testing.T) {
	var mostMoved, mostUneven float64
	for seed := range uint64(2000) {
		members := pods(seed, 10)
		mostMoved = max(mostMoved, disturbance(members, int(seed/2%10)))
		mostUneven = max(mostUneven, unevenness(members))
	}
	t.Logf("at worst %.1f%% of the others move, and a share is %.1f%% from even", 100*mostMoved, 100*mostUneven)
	if mostMoved > 0.03 || mostUneven > 0.15 {
		t.Error("want at most 3% and 15%")
	}
}

func TestPoolsOfAnySizeAreConsistentAndEven(t *testing.T) {
	// The table halves from 65, 129 and 1025.
	for _, size := range []int{2, 3, 7, 30, 63, 64, 65, 100, 129, 500, 1025, 5000} {
		var mostMoved, mostUneven float64
		for seed := range uint64(4) {
			members := pods(seed, size)
			mostMoved = max(mostMoved, disturbance(members, int(seed)*size/4))
			mostUneven = max(mostUneven, unevenness(members))
		}
		t.Logf("of %d: %.1f%% of the others move, and a share is %.1f%% from even", size, 100*mostMoved, 100*mostUneven)
		if mostMoved > 0.15 || mostUneven > 0.15 {
			t.Errorf("of %d: want at most 15%% of each", size)
		}
	}
}

func TestConsistentFollowsTheWeights(t *testing.T) {
	for _, weights := range [][]uint16{{70, 30}, {90, 90, 90, 10}, {1, 2, 3, 4, 5}} {
		if off := unevenness(weighing(weights...)); off > 0.15 {
			t.Errorf("%v: a share is %.0f%% from its due", weights, 100*off)
		}
	}
	if counts := countsOf(Consistent(weighing(65535, 1, 1)), 3); !slices.Equal(counts, []int{1022, 1, 1}) {
		t.Errorf("the lightest must keep a slot each, and the counts are %v", counts)
	}
}

func TestAPodHasTheSameSlotsOnEachPort(t *testing.T) {
	members := pods(2, 10)
	want := Consistent(members)
	for i, m := range members {
		members[i].Endpoint = netip.AddrPortFrom(m.Endpoint.Addr(), uint16(9000-i))
	}
	if !slices.Equal(Consistent(members), want) {
		t.Error("the tables differ")
	}
}

func TestEndpointsThatShareAnIPAreConsistent(t *testing.T) {
	var members []Member
	for port := range uint16(10) {
		members = append(members, Member{netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), 8000+port), 1})
	}
	if moved := disturbance(members, 0); moved > 0.03 {
		t.Errorf("%.1f%% of the others move", 100*moved)
	}
}

// Nodes of different releases must agree, so these digests never change.
func TestConsistentIsAStoredFormat(t *testing.T) {
	row := func(first string, count int, weights ...uint16) (members []Member) {
		ip := netip.MustParseAddr(first)
		for i := range count {
			members = append(members, Member{netip.AddrPortFrom(ip, 8080), weights[i%len(weights)]})
			ip = ip.Next()
		}
		return members
	}
	sharing := []Member{{netip.MustParseAddrPort("10.0.0.1:80"), 1}, {netip.MustParseAddrPort("10.0.0.1:81"), 1}}
	for want, members := range map[string][]Member{
		"e1cbc7e0ad734e8a": row("10.244.1.10", 10, 100),
		"87be06b1a91997bb": row("fd00::10", 3, 100),
		"4bca8f00709ef6af": row("10.244.1.10", 7, 70, 30, 1),
		"6ebc841689c237f9": row("10.244.1.10", 2000, 100),
		"c64c66d2f090e6e4": sharing,
	} {
		if got := fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, Consistent(members)))); got != want {
			t.Errorf("the table of %d members from %s has the digest %s, want %s", len(members), members[0].Endpoint, got, want)
		}
	}
}

func TestInterleaved(t *testing.T) {
	for want, weights := range map[string][]uint16{
		"[0 1 2]":               {100, 100, 100},
		"[0 1 0]":               {200, 100},
		"[0 1 0 0 0 1 0 0 1 0]": {70, 30},
	} {
		if got := fmt.Sprint(Interleaved(weighing(weights...))); got != want {
			t.Errorf("%v: got %s, want %s", weights, got, want)
		}
	}
}

func TestWeightsThatDoNotFitAreRounded(t *testing.T) {
	for want, weights := range map[string][]uint16{
		"[512 512]":   {65535, 65534},
		"[1023 1]":    {65535, 1},
		"[682 341 1]": {60000, 30001, 7},
	} {
		if got := fmt.Sprint(countsOf(Interleaved(weighing(weights...)), len(weights))); got != want {
			t.Errorf("%v: the counts are %s, want %s", weights, got, want)
		}
	}
}

func BenchmarkConsistent(b *testing.B) {
	for _, size := range []int{10, 5000} {
		members := pods(0, size)
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			for b.Loop() {
				Consistent(members)
			}
		})
	}
}
