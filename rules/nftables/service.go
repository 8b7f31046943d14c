package nftables

import (
	"fmt"
	"hash/fnv"
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// shards is how many maps the endpoints are spread over. The kernel walks a whole map for each new
// chain that names it, and reading one back takes quadratic time.
const shards = 128

// service makes one Service's objects. s may be nil.
func (l *layout) service(to sink, s *rules.Service) {
	if s == nil {
		return
	}
	for _, ip := range s.ClusterIPs {
		if rules.FamilyOf(ip) == l.stack.Family {
			to.element(element{set: l.clusterIPs, address: rules.Address{IP: ip}, label: naming.Label(s.Name, "")})
		}
	}
	for _, ip := range s.Hairpins {
		if rules.FamilyOf(ip) == l.stack.Family {
			to.element(element{set: l.hairpins, address: rules.Address{IP: ip}, label: naming.Label(s.Name, "")})
		}
	}
	for i := range s.Ports {
		p := &s.Ports[i]
		if p.MayQueue {
			l.queueHooks(to)
		}
		if p.Family == l.stack.Family {
			portLayout{l, to, s.Name, p, naming.Label(s.Name, p.Name)}.make()
		}
	}
}

// A portLayout makes the objects of one Service port.
type portLayout struct {
	*layout
	to    sink
	owner rules.Name
	port  *rules.Port
	label string
}

func (l portLayout) make() {
	var remember verdict
	if l.port.Affinity > 0 && len(l.port.Cluster)+len(l.port.Local) > 0 {
		remember = goTo(l.rememberChain())
	}
	for _, f := range l.port.Frontends {
		n := l.lane(f.Address)
		add := func(s *set, v verdict) {
			l.to.element(element{set: s, address: f.Address, verdict: v, label: l.label})
		}
		var guard []piece
		if len(f.Sources) > 0 {
			allow := jump(l.ownChain("allow", append(l.each(l.saddr(), f.Sources, back), drop.now())))
			add(n.sources, allow)
			guard = []piece{allow.now()}
		}
		refuse := goTo(n.prefix + "refuse")
		switch l.port.Hold {
		case rules.Relay:
			ignored := back
			if f.Route == rules.Refuse {
				ignored = refuse
			}
			add(n.held, l.holdChain(nil, ignored, l.toUnidler()))
		case rules.Packet:
			add(n.queued, l.holdChain(guard, back, l.toQueue()))
			if f.Route == rules.Refuse {
				add(n.held, refuse)
			}
		case rules.NoHold:
		}
		if f.Shortcut {
			add(n.shortcuts, verdict{})
			add(n.shortcut.verdicts, l.toPool(n.shortcut, f.Address, rules.ToCluster))
		}
		switch f.Masquerade {
		case rules.Always:
			add(n.always, verdict{})
		case rules.UnlessPod:
			add(n.unlessPod, verdict{})
		case rules.Never:
		}
		switch f.Route {
		case rules.Refuse:
			if l.port.Hold == rules.NoHold {
				add(n.general.verdicts, refuse)
			} else {
				// The held map decides, and this waits for the first pod. So a wake adds no verdict,
				// for which the kernel would validate the whole table. And a packet that misses the
				// hold as it is being committed is dropped, not refused, and held when it comes again.
				picker, _ := l.picker(n.general, 1)
				add(n.general.verdicts, goTo(picker.name))
			}
		case rules.Drop:
			add(n.general.verdicts, drop)
		case rules.ToCluster, rules.ToLocal:
			add(n.general.verdicts, l.toPool(n.general, f.Address, f.Route))
		}
		if remember != (verdict{}) {
			add(n.sticky, remember)
			var last netip.Addr
			for _, endpoint := range l.port.Endpoints() {
				if ip := endpoint.Addr(); ip != last {
					l.to.element(element{set: n.members, address: f.Address, endpoint: netip.AddrPortFrom(ip, 0), label: l.label})
					last = ip
				}
			}
		}
	}
}

// ownChain makes a chain for this port, and names it for its content.
func (l portLayout) ownChain(kind string, body []piece) string {
	parts := []string{l.label}
	for _, r := range body {
		parts = append(parts, r.text)
	}
	c := &chain{name: kind + "-" + naming.Digest(parts...), label: l.label, rules: body}
	l.to.chain(c)
	return c.name
}

func (l portLayout) holdChain(guard []piece, ignored verdict, hold []piece) verdict {
	return jump(l.ownChain("hold", slices.Concat(guard, l.each(l.saddr(), l.port.Ignore, ignored), hold)))
}

func (l portLayout) toUnidler() (body []piece) {
	if l.node.LogGroup != 0 {
		shared := &chain{name: "attempt-" + naming.Digest(l.owner.Namespace)}
		shared.rules = []piece{rule(atMost(rate.LoggedInNamespace), logTo(l.node.LogGroup))}
		l.to.chain(shared)
		body = append(body, rule(atMost(rate.Logged), jump(shared.name).now()))
	}
	return append(body, l.dnatTo(rules.TCP, l.stack.Unidler))
}

// toQueue leaves a datagram past the limits to its route. A SYN may be the retry of one that is held, and
// so is dropped, not refused.
func (l portLayout) toQueue() []piece {
	shared := &chain{name: "enqueue-" + naming.Digest(l.owner.Namespace)}
	for _, limit := range rate.QueuedInNamespace {
		shared.rules = append(shared.rules, rule(atMost(limit), enqueue(l.node.Queue, l.queueViaXtables)))
	}
	l.to.chain(shared)
	opens := opensConnection(l.port.Protocol)
	body := []piece{rule(opens, atMost(rate.Queued), jump(shared.name).now())}
	if l.port.Protocol != rules.UDP {
		body = append(body, rule(opens, drop.now()))
	}
	return body
}

// toPool puts a pool into the slots of an address, and returns the verdict that picks one.
func (l portLayout) toPool(r *routes, address rules.Address, route rules.Route) verdict {
	pool := l.port.Pool(route)
	picker, slots := l.picker(r, len(pool))
	for slot, endpoint := range pool {
		l.to.element(element{set: slots, address: address, slot: uint32(slot), endpoint: endpoint, label: l.label})
	}
	if l.port.Affinity > 0 {
		return goTo(l.recallChain(route, goTo(picker.name)))
	}
	return goTo(picker.name)
}

// picker makes the chain that picks from a pool of a size, and the map that it looks in.
func (l portLayout) picker(r *routes, size int) (*chain, *set) {
	shard := shardOf(l.owner)
	c := l.pickChain(pick{r, shard, size})
	l.to.set(r.endpoints[shard])
	l.to.chain(c)
	return c, r.endpoints[shard]
}

func shardOf(n rules.Name) int {
	h := fnv.New32a()
	h.Write([]byte(n.String()))
	return int(h.Sum32() % shards)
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
	slot := func(of int) tuple { return append(r.key[:len(r.key):len(r.key)], random(of)) }
	if r.endpoints[p.shard] == nil {
		r.endpoints[p.shard] = &set{
			name: fmt.Sprintf("%sendpoints-%d", r.prefix, p.shard), kind: endpointMap,
			key: slot(2), value: tuple{l.daddr(), dport},
		}
	}
	endpoints := r.endpoints[p.shard]
	c := &chain{name: fmt.Sprintf("%spick-%d-of-%d", r.prefix, p.shard, p.size), rules: []piece{l.dnatByMap(slot(p.size), endpoints)}}
	// A commit can land after a packet has been sent here. If the pool shrank, the first slot is
	// still there. If it emptied, the packet must not leave untranslated; its retry gets the new rules.
	if p.size > 1 {
		c.rules = append(c.rules, l.dnatByMap(slot(1), endpoints))
	}
	c.rules = append(c.rules, drop.now())
	if len(l.picks) >= maxCachedPicks {
		clear(l.picks)
	}
	l.picks[p] = c
	return c
}

// recallChain sends a known client to its endpoint, and others on to pick one.
func (l portLayout) recallChain(route rules.Route, otherwise verdict) string {
	var body []piece
	for _, m := range affinitiesOf(l.owner, l.port, route) {
		body = append(body, l.recall(l.port.Protocol, m.set, m.port))
	}
	return l.ownChain("recall", append(body, otherwise.now()))
}

// rememberChain binds the client of a translated connection in each pool that has its endpoint,
// so that it keeps the endpoint whichever of the port's addresses it uses.
func (l portLayout) rememberChain() string {
	p := l.port
	cluster := affinitiesOf(l.owner, p, rules.ToCluster)
	local := affinitiesOf(l.owner, p, rules.ToLocal)
	for _, m := range append(cluster, local...) {
		l.to.set(m.set)
	}
	var body []piece
	record := func(m affinity, only piece) {
		body = append(body, rule(only, portIs(m.port), l.remember(m.set, p.Affinity)))
	}
	if len(cluster) == 0 {
		cluster = local
		local = nil
	}
	for _, m := range local {
		for _, ip := range m.members {
			record(m, l.daddr().is(ip))
			if !rules.InPool(p.Cluster, netip.AddrPortFrom(ip, m.port)) {
				body = append(body, rule(l.daddr().is(ip), portIs(m.port), back.now()))
			}
		}
	}
	for _, m := range cluster {
		record(m, piece{})
	}
	return l.ownChain("remember", body)
}
