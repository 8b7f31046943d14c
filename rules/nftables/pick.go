package nftables

import (
	"fmt"
	"hash/fnv"

	"github.com/wakeproxy/wakeproxy/rules"
)

// shards is how many maps the endpoints are spread over. The kernel walks a whole map for each new
// chain that names it, and reading one back takes quadratic time.
const shards = 128

func shardOf(n rules.Name) int {
	h := fnv.New32a()
	h.Write([]byte(n.String()))
	return int(h.Sum32() % shards)
}

func (r *routes) slotOf(size int) tuple { return append(r.key[:len(r.key):len(r.key)], random(size)) }

// slots returns the map that has the pools of a shard.
func (l *layout) slots(r *routes, shard int) *set {
	if r.endpoints[shard] == nil {
		r.endpoints[shard] = &set{
			name: fmt.Sprintf("%sslots-%d", r.prefix, shard), kind: endpointMap,
			key: r.slotOf(2), value: tuple{l.daddr(), dport},
		}
	}
	return r.endpoints[shard]
}

// A pick identifies the chain that is shared by all pools of one size in one shard.
type pick struct {
	routes      *routes
	shard, size int
}

// maxCachedPicks bounds the memory of pick chains that were built once and are no longer used.
const maxCachedPicks = 8192

func (l *layout) pickChain(p pick) *chain {
	if c := l.picks[p]; c != nil {
		return c
	}
	r := p.routes
	endpoints := l.slots(r, p.shard)
	c := &chain{name: fmt.Sprintf("%spick-%d-of-%d", r.prefix, p.shard, p.size), rules: []piece{l.dnatByMap(r.slotOf(p.size), endpoints)}}
	// A commit can land after a packet has been sent here. If the pool shrank, the first slot is
	// still there. If it emptied, the packet must not leave untranslated; its retry gets the new rules.
	if p.size > 1 {
		c.rules = append(c.rules, l.dnatByMap(r.slotOf(1), endpoints))
	}
	c.rules = append(c.rules, drop.now())
	if len(l.picks) >= maxCachedPicks {
		clear(l.picks)
	}
	l.picks[p] = c
	return c
}
