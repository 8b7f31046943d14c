// Package slots deals the slots of a pool out to its endpoints. A connection then picks a slot, and an endpoint's
// share of the slots is its share of the connections. It must not know how a slot is picked.
package slots

import (
	"cmp"
	"net/netip"
	"slices"
)

// A Member is an endpoint with its weight, which is not 0. Members are always sorted by endpoint.
type Member struct {
	Endpoint netip.AddrPort
	Weight   uint16
}

const (
	// leastTable and leastForEach decide the size of a table, and so belong to the stored format of Consistent.
	leastTable   = 1024
	leastForEach = 16
)

// TableSize returns how many slots Consistent deals out, which is also the most that Interleaved does.
func TableSize(members int) int {
	size := leastTable
	for size < leastForEach*members {
		size *= 2
	}
	return size
}

func totalWeight(members []Member) (total int) {
	for _, m := range members {
		total += int(m.Weight)
	}
	return total
}

// InterleavedSize returns how many slots Interleaved deals out: the fewest that are true to the weights, if
// those fit in a table.
func InterleavedSize(members []Member) int {
	divisor := 0
	for _, m := range members {
		for rest := int(m.Weight); rest != 0; {
			divisor, rest = rest, divisor%rest
		}
	}
	return min(totalWeight(members)/divisor, TableSize(len(members)))
}

// Interleaved returns the index of each slot's member. A member's slots are spread out, so that any run of
// slots is true to the weights too.
func Interleaved(members []Member) []uint32 {
	type place struct {
		member     uint32
		nth, outOf int
	}
	size := InterleavedSize(members)
	places := make([]place, 0, size)
	for member, count := range apportion(members, size) {
		for nth := range count {
			places = append(places, place{uint32(member), nth, count})
		}
	}
	// A place lies at (nth + ½) / outOf of the way through.
	slices.SortStableFunc(places, func(a, b place) int { return cmp.Compare((2*a.nth+1)*b.outOf, (2*b.nth+1)*a.outOf) })
	table := make([]uint32, size)
	for slot, p := range places {
		table[slot] = p.member
	}
	return table
}

// apportion divides slots by weight, and by the largest remainders. If there are enough, everyone gets one.
func apportion(members []Member, size int) []int {
	counts := make([]int, len(members))
	order := make([]int, len(members))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(members[a].Weight, members[b].Weight) })
	total := totalWeight(members)
	for size >= len(order) && int(members[order[0]].Weight)*size < total {
		counts[order[0]] = 1
		size--
		total -= int(members[order[0]].Weight)
		order = order[1:]
	}
	left := size
	for _, i := range order {
		counts[i] = int(members[i].Weight) * size / total
		left -= counts[i]
	}
	remainder := func(i int) int { return int(members[i].Weight) * size % total }
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(remainder(b), remainder(a)) })
	for _, i := range order[:left] {
		counts[i]++
	}
	return counts
}
