package nftables

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables/expr"

	"github.com/wakeproxy/wakeproxy/internal/node/slots"
	"github.com/wakeproxy/wakeproxy/rules"
)

func emptyTable() *table {
	return newTable(newLayout(rules.Node{Mark: 1, Queue: 1}, rules.Stack{Unidler: netip.MustParseAddrPort("192.0.2.1:10276")}, false))
}

func fragmentsOf(services ...*rules.Service) (all []fragments) {
	for _, s := range services {
		all = append(all, scheme.Fragments(s))
	}
	return all
}

// web returns a Service with an address in each lane.
func web(route rules.Route, hold rules.Hold, affinity time.Duration) *rules.Service {
	ranges := []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}
	address := rules.AddressOf(rules.TCP, netip.MustParseAddrPort("10.96.0.10:80"))
	p := rules.Port{
		Protocol: rules.TCP, Affinity: affinity, Hold: hold, MayQueue: true, Ignore: ranges,
		Frontends: []rules.Frontend{{Address: address, Route: route, Sources: ranges}, {Address: address.AsNodePort(), Route: route}},
	}
	if route == rules.ToCluster {
		p.Cluster = []netip.AddrPort{netip.MustParseAddrPort("10.244.1.10:8080")}
	}
	return &rules.Service{Name: rules.Name{Namespace: "default", Name: "web"}, Ports: []rules.Port{p}}
}

// To validate a table, the kernel follows every verdict of a map each time that it meets the map.
// So a verdict map behind another's elements takes the product of their sizes, under its lock.
func TestNoVerdictMapIsBehindAnother(t *testing.T) {
	for _, route := range []rules.Route{rules.Refuse, rules.ToCluster} {
		for _, hold := range []rules.Hold{rules.NoHold, rules.Relay, rules.Packet} {
			var behind []string
			all := emptyTable().fill(fragmentsOf(web(route, hold, time.Minute)), func(e element) {
				if e.verdict.chain != "" {
					behind = append(behind, e.verdict.chain)
				}
			})
			if len(behind) == 0 {
				t.Fatalf("%v, %v: no element leads to a chain", route, hold)
			}
			for i := 0; i < len(behind); i++ {
				c := all.chains[slices.IndexFunc(all.chains, func(c *chain) bool { return c.name == behind[i] })]
				for _, r := range c.rules {
					switch last := r.exprs[len(r.exprs)-1].(type) {
					case *expr.Lookup:
						t.Errorf("%v, %v: elements lead to chain %s, which has %q", route, hold, c.name, r.text)
					case *expr.Verdict:
						if last.Chain != "" {
							behind = append(behind, last.Chain)
						}
					}
				}
			}
		}
	}
}

// A new rule or verdict has the kernel validate the whole table, while connections wait.
func TestAWakeAddsNoRuleOrVerdict(t *testing.T) {
	// Packets go on through the queue for a moment after a wake.
	for asleep, awake := range map[rules.Hold]rules.Hold{rules.Relay: rules.NoHold, rules.Packet: rules.Packet} {
		table, old := emptyTable(), web(rules.Refuse, asleep, 0)
		table.fill(fragmentsOf(old), func(element) {})
		e := table.apply(scheme.Diff(rules.Change{Old: old, New: web(rules.ToCluster, awake, 0)}), memo{})
		var added []setKind
		for _, el := range e.newElements {
			added = append(added, el.set.kind)
		}
		const lanes, repeats = 2, 8
		if want := slices.Repeat([]setKind{endpointMap}, lanes*repeats); !slices.Equal(added, want) || len(e.newChains) > 0 {
			t.Errorf("%v: the wake adds chains %v and elements of the kinds %v; want only %v", asleep, chainNames(e.newChains), added, want)
		}
	}
}

// withPool returns a Service of one port with some endpoints.
func withPool(ip string, endpoints int) *rules.Service {
	address := rules.AddressOf(rules.TCP, netip.MustParseAddrPort(ip+":80"))
	p := rules.Port{Protocol: rules.TCP, Frontends: []rules.Frontend{{Address: address, Route: rules.ToCluster}}}
	for at := netip.MustParseAddr("10.244.0.1"); len(p.Cluster) < endpoints; at = at.Next() {
		p.Cluster = append(p.Cluster, netip.AddrPortFrom(at, 8080))
	}
	return &rules.Service{Name: rules.Name{Name: ip}, Ports: []rules.Port{p}}
}

func inTurns(endpoints int) *rules.Service {
	s := withPool("10.96.0.10", endpoints)
	s.Ports[0].Balancing = &rules.Balancing{Balance: rules.RoundRobin}
	for slot := range uint32(endpoints) {
		s.Ports[0].Balancing.Cluster = append(s.Ports[0].Balancing.Cluster, slot)
	}
	return s
}

func TestAnOrdinaryChangeAddsNoRuleOrVerdict(t *testing.T) {
	const ip, inTheSameShard = "10.96.0.10", "10.96.1.10"
	lessOne := withPool(ip, 5000)
	lessOne.Ports[0].Cluster = slices.Delete(lessOne.Ports[0].Cluster, 7, 8)
	for name, test := range map[string]struct {
		rules.Change
		mostElements int
	}{
		"a second endpoint": {rules.Change{Old: withPool(ip, 1), New: withPool(ip, 2)}, 8},
		"a surge":           {rules.Change{Old: withPool(ip, 10), New: withPool(ip, 16)}, 6},
		"scaling down":      {rules.Change{Old: withPool(ip, 16), New: withPool(ip, 1)}, 22},
		"a larger pool":     {rules.Change{Old: withPool(ip, 50), New: withPool(ip, 51)}, 1},
		"one of thousands":  {rules.Change{Old: withPool(ip, 5000), New: lessOne}, 20},
		"a third in turn":   {rules.Change{Old: inTurns(2), New: inTurns(3)}, 16},
		"a new Service":     {rules.Change{New: withPool(ip, 3)}, 11},
	} {
		table := emptyTable()
		table.fill(fragmentsOf(withPool(inTheSameShard, 1), test.Old), func(element) {})
		e := table.apply(scheme.Diff(test.Change), memo{})
		if len(e.newChains) > 0 || slices.ContainsFunc(e.newElements, func(e element) bool { return e.set.hasVerdicts() }) {
			t.Errorf("%s adds a verdict, or the chains %v", name, chainNames(e.newChains))
		}
		if written := len(e.newElements) + len(e.oldElements); written == 0 || written > test.mostElements {
			t.Errorf("%s writes %d elements; want from 1 to %d", name, written, test.mostElements)
		}
	}
}

// This works the chances out from the draws that a packet goes through.
func TestEachEndpointIsWithinAPercentOfItsShare(t *testing.T) {
	sizes := []int{1535, 1536, 1537, 5000, 6143, 6144, 98_304}
	for size := 1; size <= 800; size++ {
		sizes = append(sizes, size)
	}
	for _, size := range sizes {
		endpoints := withPool("10.96.0.10", size).Ports[0].Cluster
		for _, pool := range []rules.Pool{{Endpoints: endpoints}, {Endpoints: endpoints, Slots: slots.Placed(endpoints)}} {
			draws := tries(ordinary)
			if capacity := capacityFor(pool.Size()); capacity != ordinary {
				draws = append(tries(capacity), draws...)
			}
			byEndpoint := map[netip.AddrPort]float64{}
			unserved := 1.0
			for _, among := range draws {
				each := unserved / float64(among)
				for slot := range min(among, pool.Size()) {
					if pool.At(slot).IsValid() {
						byEndpoint[pool.At(slot)] += each * float64(size)
						unserved -= each
					}
				}
			}
			chances := slices.Collect(maps.Values(byEndpoint))
			if len(chances) != size || unserved > 1e-9 || slices.Min(chances) < 0.99 || slices.Max(chances) > 1.01 {
				t.Errorf("of %d endpoints in %d slots, %d get from %.4f to %.4f of their share, and %g of the connections none",
					size, pool.Size(), len(chances), slices.Min(chances), slices.Max(chances), unserved)
			}
		}
	}
}

// nft 1.0.2 aborts when it lists the elements of a concatenation with a plain integer in it.
func TestNoSetHasAPlainInteger(t *testing.T) {
	const integer = 4
	for _, s := range emptyTable().fill(fragmentsOf(web(rules.ToCluster, rules.Packet, time.Minute)), func(element) {}).sets {
		if slices.ContainsFunc(slices.Concat(s.key, s.value), func(f field) bool { return f.typ.id == integer }) {
			t.Errorf("%s has one", s.name)
		}
	}
}
