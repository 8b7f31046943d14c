// Package clienthash hashes a client as nftables' jhash does, so that user space picks the slot that the kernel
// would. The seed and the fields are a stored format: nodes of different releases must agree.
package clienthash

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"
)

// Seed is the one that the rules name. With none, the kernel would draw its own.
const Seed = 0x77616b65

// OfSource returns the slot, of so many, for a client's address.
func OfSource(client netip.Addr, slots int) int { return scale(jenkins(client.AsSlice()), slots) }

// OfFlow returns the slot for a client's address and port. The port fills half of a register.
func OfFlow(client netip.AddrPort, slots int) int {
	key := binary.BigEndian.AppendUint16(client.Addr().AsSlice(), client.Port())
	return scale(jenkins(append(key, 0, 0)), slots)
}

// scale is what the kernel does for mod. So in a table of twice the size, a client gets one of the two halves of its slot.
func scale(hash uint32, slots int) int { return int(uint64(hash) * uint64(slots) >> 32) }

// jenkins is Bob Jenkins' lookup3, for a key of whole words.
func jenkins(key []byte) uint32 {
	start := uint32(0xdeadbeef) + uint32(len(key))
	start += Seed
	state := [3]uint32{start, start, start}
	for i, word := range slices.Collect(slices.Chunk(key, 4)) {
		if i > 0 && i%3 == 0 {
			stir(&state)
		}
		state[i%3] += binary.LittleEndian.Uint32(word)
	}
	for step, turn := range []int{14, 11, 25, 16, 4, 14, 24} {
		from := state[(step+1)%3]
		to := &state[(step+2)%3]
		*to = (*to ^ from) - bits.RotateLeft32(from, turn)
	}
	return state[2]
}

func stir(state *[3]uint32) {
	for step, turn := range []int{4, 6, 8, 16, 19, 4} {
		from := &state[(step+2)%3]
		to := &state[step%3]
		*to = (*to - *from) ^ bits.RotateLeft32(*from, turn)
		*from += state[(step+1)%3]
	}
}
