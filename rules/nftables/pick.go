package nftables

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// shards is how many maps the endpoints are spread over. The kernel walks a whole map for each new
// chain that names it, and reading one back takes quadratic time.
const shards = 64

// shardOf goes by the last bits of the IP, or of a NodePort's number, so that a rule can tell it from the packet.
func shardOf(a rules.Address) int {
	if a.IsNodePort() {
		return int(a.Port) % shards
	}
	return int(a.IP.As16()[15]) % shards
}

// routes are the maps that lead from a frontend to an endpoint, for one kind of client.
type routes struct {
	prefix string
	key    tuple
	// recalls has the frontends with affinity, and exceptions those that their shard's own chain cannot serve. Most are in
	// neither, and so need no verdict, for which the kernel would validate the whole table.
	recalls, exceptions *set
	byShard             *set
	pools               [shards]*set
	turns               map[int]*set
}

func newRoutes(prefix string, key tuple, shardedBy field) *routes {
	return &routes{
		prefix: prefix, key: key, turns: map[int]*set{},
		recalls:    &set{name: prefix + "recalls", kind: verdictMap, key: key},
		exceptions: &set{name: prefix + "exceptions", kind: verdictMap, key: key},
		byShard:    &set{name: prefix + "shards", kind: shardMap, key: tuple{shardedBy}},
	}
}

func (r *routes) pick() verdict { return goTo(r.prefix + "pick") }

// base makes the chain that a frontend's packets enter by.
func (r *routes) base(to sink, otherwise ...piece) {
	to.set(r.recalls)
	to.set(r.exceptions)
	to.set(r.byShard)
	body := []piece{r.key.vmap(r.recalls), r.key.vmap(r.exceptions), r.byShard.key[0].maskedVmap(shards-1, r.byShard)}
	to.chain(&chain{name: r.pick().chain, rules: append(body, otherwise...)})
}

func (r *routes) keyWith(slot field) tuple { return append(r.key[:len(r.key):len(r.key)], slot) }

// pools returns the map that has the slots of a shard's pools.
func (l *layout) pools(r *routes, shard int) *set {
	if r.pools[shard] == nil {
		r.pools[shard] = l.newSlotMap(r, "pools", shard)
	}
	return r.pools[shard]
}

// turnShards is how many maps have the slots of pools that take turns. Each such pool has a rule of its own, and for
// each new element the kernel goes through all the rules that name its map.
const turnShards = 1024

// turns returns the map that has the slots of an address's pool, if that takes turns.
func (l *layout) turns(r *routes, a rules.Address) *set {
	ip := a.IP.As16()
	shard := int(binary.BigEndian.Uint16(ip[14:])+a.Port) % turnShards
	if r.turns[shard] == nil {
		r.turns[shard] = l.newSlotMap(r, "turns", shard)
	}
	return r.turns[shard]
}

func (l *layout) newSlotMap(r *routes, kind string, shard int) *set {
	return &set{
		name: fmt.Sprintf("%s%s-%d", r.prefix, kind, shard), kind: endpointMap,
		key: r.keyWith(random(2)), value: tuple{l.daddr(), dport},
	}
}

// A pick is all that picking from a pool depends on. Pools with the same one share a chain. One that takes turns has none.
type pick struct {
	routes *routes
	shard  int
	// size is the pool's, or if it is picked from at random, its capacity.
	size    int
	balance rules.Balance
}

// ordinary is the capacity of a shard's own chain.
const ordinary = 16

func pickFrom(r *routes, shard int, pool rules.Pool) pick {
	if pool.Balance == rules.Random {
		return pick{routes: r, shard: shard, size: capacityFor(pool.Size())}
	}
	return pick{r, shard, pool.Size(), pool.Balance}
}

// capacityFor rounds up to a power of two, so that a pool can grow and shrink in the chain that it has.
func capacityFor(size int) int { return 1 << bits.Len(uint(max(size, ordinary)-1)) }

func (p pick) isOrdinary() bool { return p.balance == rules.Random && p.size == ordinary }

// tries returns among how many slots each rule of a chain draws. A draw that finds its slot empty leaves the packet to
// the next, and the last of a large pool leaves it to the shard's own chain. That narrows down to the first slot, which
// no pool lacks, and tries it twice, as a look-up can miss an element that is being replaced. A draw among fewer slots
// than a pool has favours the first ones, so there are enough before it to make that rare.
func tries(capacity int) []int {
	if capacity == ordinary {
		return []int{16, 16, 16, 16, 16, 16, 16, 16, 8, 8, 8, 4, 4, 2, 1, 1}
	}
	return slices.Repeat([]int{capacity}, 2*bits.Len(uint(capacity)))
}

// maxCachedPicks bounds the memory of pick chains that were built once and are no longer used.
const maxCachedPicks = 8192

func (l *layout) pickChain(p pick) *chain {
	if c := l.picks[p]; c != nil {
		return c
	}
	name := fmt.Sprintf("%s%s-%d-of-%d", p.routes.prefix, p.balance, p.shard, p.size)
	c := &chain{name: name, rules: l.pickRules(p)}
	if len(l.picks) >= maxCachedPicks {
		clear(l.picks)
	}
	l.picks[p] = c
	return c
}

func (l *layout) pickRules(p pick) []piece {
	translate := func(slot field) piece { return l.dnatByMap(p.routes.keyWith(slot), l.pools(p.routes, p.shard)) }
	if p.balance.Hashes() {
		return []piece{translate(l.hashOf(p.balance, p.size))}
	}
	return drawAmong(tries(p.size), translate)
}

// drawAmong returns a rule for each try. Those that are alike share their memory.
func drawAmong(tries []int, translate func(slot field) piece) []piece {
	body := make([]piece, len(tries))
	for i, among := range tries {
		if i > 0 && among == tries[i-1] {
			body[i] = body[i-1]
		} else {
			body[i] = translate(random(among))
		}
	}
	return body
}
