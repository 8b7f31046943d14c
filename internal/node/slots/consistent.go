package slots

import (
	"encoding/binary"
	"math"
)

// Everything in this file is a stored format. Nodes of different releases must make the same table, or a
// client would get another endpoint on each.

const (
	// slackPercent is how far a member's count may be from its due. With none, the slots of a member that
	// leaves could not simply go to whoever asks next, and five times as many of the others would move.
	slackPercent = 8
	// wishesPerSlot is how many are made in all before the table is finished by other means.
	wishesPerSlot = 6

	free = math.MaxUint32
)

// Consistent returns the index of each slot's member, in a table that changes little when a member comes or goes.
//
// Each member has an endless list of wishes that follows from its address. They take turns, and each gets the slot
// that it wishes for if that is free. A larger table is the smaller one with each slot split in two and the counts
// set right, so a pool that outgrows its table keeps most of its clients too.
func Consistent(members []Member) []uint32 {
	var table []uint32
	for size := leastTable; size <= TableSize(len(members)); size *= 2 {
		d := newDeal(members, size)
		d.inherit(table)
		d.fill()
		d.finish()
		table = d.table
	}
	return table
}

// DealtAlike reports whether Consistent is sure to give two pools the same table, as it does the ports of the same pods.
func DealtAlike(a, b []Member) bool {
	if len(a) != len(b) {
		return false
	}
	for i := range a {
		if a[i].Weight != b[i].Weight || seedOf(a, i) != seedOf(b, i) {
			return false
		}
	}
	return true
}

// A deal is one table being filled.
type deal struct {
	table []uint32
	hands []hand
	// left is how many slots are free, and owed how many of those must go to members that have too few.
	left, owed int
}

// A hand is one member's part in a deal.
type hand struct {
	seed             uint64
	weight           int
	has, least, most int
	tries            int
}

func newDeal(members []Member, size int) *deal {
	d := &deal{table: make([]uint32, size), hands: make([]hand, len(members)), left: size}
	for slot := range d.table {
		d.table[slot] = free
	}
	for i, due := range apportion(members, size) {
		slack := due * slackPercent / 100
		d.hands[i] = hand{seed: seedOf(members, i) + uint64(size), weight: int(members[i].Weight), least: due - slack, most: due + slack}
		d.owed += due - slack
	}
	return d
}

// seedOf leaves the port out, so that a pod has the same slots for each of its ports. Only members that share an
// IP are told apart by it.
func seedOf(members []Member, i int) uint64 {
	ip := members[i].Endpoint.Addr()
	bytes := ip.As16()
	seed := mix(mix(binary.BigEndian.Uint64(bytes[:8])) ^ binary.BigEndian.Uint64(bytes[8:]))
	if i > 0 && members[i-1].Endpoint.Addr() == ip || i+1 < len(members) && members[i+1].Endpoint.Addr() == ip {
		seed = mix(seed ^ uint64(members[i].Endpoint.Port()))
	}
	return seed
}

// mix is the last step of the generator SplitMix64, by Steele, Lea and Flood.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (d *deal) mayTake(h *hand) bool { return h.has < h.least || h.has < h.most && d.left > d.owed }

func (d *deal) give(slot int, member uint32) {
	h := &d.hands[member]
	if h.has < h.least {
		d.owed--
	}
	h.has++
	d.left--
	d.table[slot] = member
}

// inherit leaves members as much of the table of half the size as they may have.
func (d *deal) inherit(smaller []uint32) {
	for half := range 2 {
		for slot, member := range smaller {
			if d.mayTake(&d.hands[member]) {
				d.give(2*slot+half, member)
			}
		}
	}
}

// fill has a member of average weight wish once in each round.
func (d *deal) fill() {
	total := 0
	for _, h := range d.hands {
		total += h.weight
	}
	members := len(d.hands)
	for round := 1; round*members <= wishesPerSlot*len(d.table); round++ {
		for member := range d.hands {
			h := &d.hands[member]
			for d.mayTake(h) && h.tries < round*h.weight*members/total {
				if slot := d.nextWish(h); d.table[slot] == free {
					d.give(slot, uint32(member))
				}
			}
		}
	}
}

// finish gives out the few slots that are left, each to the member that wishes for one just before it.
func (d *deal) finish() {
	for d.left > 0 {
		for member := range d.hands {
			if h := &d.hands[member]; d.mayTake(h) {
				slot := d.nextWish(h)
				for d.table[slot] != free {
					slot = (slot + 1) % len(d.table)
				}
				d.give(slot, uint32(member))
			}
		}
	}
}

func (d *deal) nextWish(h *hand) int {
	h.tries++
	return int(mix(h.seed+uint64(h.tries)*0x9e3779b97f4a7c15) % uint64(len(d.table)))
}
