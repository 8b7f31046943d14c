package rules

import (
	"net/netip"

	"github.com/wakeproxy/wakeproxy/internal/node/slots"
	"github.com/wakeproxy/wakeproxy/rules/internal/clienthash"
)

// A Balance is a way to pick one of a pool's slots.
type Balance uint8

// The ways to balance.
const (
	Random Balance = iota
	// RoundRobin takes the slots in turn, from the first.
	RoundRobin
	// SourceHash goes by the client's address, and FlowHash by its address and port.
	SourceHash
	FlowHash
)

func (b Balance) String() string {
	return [...]string{"random", "round-robin", "source-hash", "flow-hash"}[b]
}

// MarshalText implements encoding.TextMarshaler.
func (b Balance) MarshalText() ([]byte, error) { return []byte(b.String()), nil }

// Hashes reports whether the client decides the slot.
func (b Balance) Hashes() bool { return b == SourceHash || b == FlowHash }

// Balancing is for a Port that does not simply pick among its endpoints at random.
type Balancing struct {
	Balance Balance `json:"balance"`
	// Cluster and Local are the Slots of those pools.
	Cluster []uint32 `json:"clusterSlots,omitempty"`
	Local   []uint32 `json:"localSlots,omitempty"`
}

// A Pool is some endpoints, and how a connection gets one of them: it picks a slot.
type Pool struct {
	Balance Balance
	// Endpoints are sorted.
	Endpoints []netip.AddrPort
	// Slots has the index of each slot's endpoint. If it is nil, each endpoint is one slot.
	Slots []uint32
}

// Balanced returns the pool that a route leads to. One with no choice to make is always Random.
func (p *Port) Balanced(r Route) Pool {
	pool := Pool{Endpoints: p.Pool(r)}
	if p.Balancing == nil || len(pool.Endpoints) < 2 {
		return pool
	}
	pool.Balance = p.Balancing.Balance
	pool.Slots = p.Balancing.Cluster
	if r == ToLocal {
		pool.Slots = p.Balancing.Local
	}
	return pool
}

// Size returns the number of slots.
func (p Pool) Size() int {
	if p.Slots == nil {
		return len(p.Endpoints)
	}
	return len(p.Slots)
}

// At returns the endpoint of a slot.
func (p Pool) At(slot int) netip.AddrPort {
	if p.Slots == nil {
		return p.Endpoints[slot]
	}
	if p.Slots[slot] == slots.Empty { // only a back end leaves one so
		return netip.AddrPort{}
	}
	return p.Endpoints[p.Slots[slot]]
}

// Choose returns a connection's endpoint, from a pool that is not empty. With a hash it is the one that the
// rules pick. Otherwise it follows from turn, which the caller counts up.
func (p Pool) Choose(client netip.AddrPort, turn uint64) netip.AddrPort {
	switch p.Balance {
	case SourceHash:
		return p.At(clienthash.OfSource(client.Addr(), p.Size()))
	case FlowHash:
		return p.At(clienthash.OfFlow(client, p.Size()))
	default:
		return p.At(int(turn % uint64(p.Size())))
	}
}

// Shares returns each endpoint's part of all connections.
func (p Pool) Shares() map[netip.AddrPort]float64 {
	shares := make(map[netip.AddrPort]float64, len(p.Endpoints))
	for slot := range p.Size() {
		shares[p.At(slot)]++
	}
	for endpoint := range shares {
		shares[endpoint] /= float64(p.Size())
	}
	return shares
}
