package slots

import (
	"encoding/binary"
	"math"
	"math/bits"
	"net/netip"
	"slices"
)

// Empty is in a slot that has no endpoint.
const Empty = math.MaxUint32

// leastScattered is the size of a pool from which it takes long to move half of its endpoints.
const leastScattered = 65

// mostSteps bounds how far endpoints are, on average, from where they point. In the fullest table it is 1.5 by chance.
const mostSteps = 16

// leastFilled is half of the fewest slots that a connection draws among. Each draw of an empty one costs it a look-up.
const leastFilled = 8

// Placed returns the index of each slot's endpoint, for a pool in which each has the same chance. It is nil where a
// slot for each, in order, is best. A small pool is repeated, so that few draws miss. A large one has empty slots, so that
// an endpoint can come or go without moving the rest. The first is never empty. The result must not be changed.
func Placed(sorted []netip.AddrPort) []uint32 {
	if len(sorted) < leastFilled {
		return repeated[len(sorted)]
	}
	return scattered(sorted)
}

// Dozen repeats the slots of a small pool that takes turns, so that there are twelve if they divide that. The rule that
// counts the turns then stays as it is while the pool moves between two, three and four endpoints.
func Dozen(turns []uint32) []uint32 {
	const dozen = 12
	if len(turns) == 0 || dozen%len(turns) != 0 {
		return turns
	}
	return slices.Repeat(turns, dozen/len(turns))
}

// repeated has, by the size of a pool, its endpoints over and over.
var repeated = func() (tables [leastFilled][]uint32) {
	for size := 1; size < leastFilled; size++ {
		for slot := 0; slot < leastFilled || slot%size != 0; slot++ {
			tables[size] = append(tables[size], uint32(slot%size))
		}
	}
	return tables
}()

// scattered returns nil for a small pool. Otherwise the number of slots is a power of two,
// and from a quarter to five eighths of them are Empty. Each endpoint has one, at or soon after where its address
// points, so few move when another comes or goes. The first endpoint has the first slot.
//
// It also returns nil for addresses that were chosen to point at one place, which would take quadratic time.
func scattered(sorted []netip.AddrPort) []uint32 {
	if len(sorted) < leastScattered {
		return nil
	}
	width := bits.Len(uint(len(sorted) * 4 / 3))
	table := slices.Repeat([]uint32{Empty}, 1<<width)
	table[0] = 0
	stepsLeft := mostSteps * len(sorted)
	for index := 1; index < len(sorted); index++ {
		slot := int(mixed(sorted[index]) >> (64 - width))
		for table[slot] != Empty {
			slot = (slot + 1) & (len(table) - 1)
			stepsLeft--
		}
		if stepsLeft < 0 {
			return nil
		}
		table[slot] = uint32(index)
	}
	return table
}

// mixed returns a number whose high bits depend on all of an endpoint.
func mixed(endpoint netip.AddrPort) uint64 {
	sum := uint64(endpoint.Port()) << 32
	if ip := endpoint.Addr(); ip.Is4() { // As16 would take three times as long
		all := ip.As4()
		return mix(sum ^ uint64(binary.BigEndian.Uint32(all[:])))
	}
	all := endpoint.Addr().As16()
	sum = mix(sum ^ binary.BigEndian.Uint64(all[:8]))
	return mix(sum ^ binary.BigEndian.Uint64(all[8:]))
}
