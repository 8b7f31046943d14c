package nftables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
)

// An affinity binds clients to those endpoints of a pool that share a target port. The port is not in its map's values
// because nft 1.0.6 cannot load a rule that stores an IPv6 address with a port. The timeout is in the rule, so that
// changing it forgets nobody.
//
// The kernel finds a map by a linear search, so the clients of cluster IPs share a few maps, and a tag in each key tells
// the affinities apart. Those clients are few, as they are the node's own pods. The clients of external addresses can
// fill a map, which then takes long to read, so they have one for each pool. So have all clients in IPv6, where
// nft 1.0.6 cannot load a rule that stores a tag. A connection to any address looks in both maps.
type affinity struct {
	affinityID
	set *set
	// ownMap is the name of the pool's own map, whether or not it has one.
	ownMap  string
	port    uint16
	members []netip.Addr // sorted
}

// An affinityID tells one affinity from all others in both tables.
type affinityID struct {
	mapID
	// tag is 0 in a map that is not shared.
	tag tag
}

type mapID struct {
	family *family
	name   string
}

// These, and how a Service's name leads to its map and its tags, are a stored format.
const (
	affinityPrefix   = "affinity-"
	sharedAffinities = 256
)

func isAffinityMap(name string) bool { return strings.HasPrefix(name, affinityPrefix) }

func hasOwnMaps(p *rules.Port) bool { return p.Family == rules.IPv6 || len(p.Frontends) > 1 }

// bindsInSharedMaps reports where the clients of one of a port's addresses are recorded.
func bindsInSharedMaps(p *rules.Port, at rules.Kind) bool {
	return p.Family == rules.IPv4 && (at == rules.ClusterIP || !hasOwnMaps(p))
}

// affinitiesOf returns all in which a pool's clients may be, in the order in which they count.
func affinitiesOf(service rules.Name, p *rules.Port, route rules.Route) (all []affinity) {
	if p.Affinity == 0 {
		return nil
	}
	if hasOwnMaps(p) {
		all = affinitiesIn(false, service, p, route)
	}
	if p.Family == rules.IPv4 {
		all = append(all, affinitiesIn(true, service, p, route)...)
	}
	return all
}

// affinitiesIn returns one for each target port, in the shared maps or else in the pool's own.
func affinitiesIn(shared bool, service rules.Name, p *rules.Port, route rules.Route) (all []affinity) {
	for _, endpoint := range p.Pool(route) {
		i := slices.IndexFunc(all, func(a affinity) bool { return a.port == endpoint.Port() })
		if i < 0 {
			i = len(all)
			all = append(all, newAffinity(shared, service, p, route, endpoint.Port()))
		}
		all[i].members = append(all[i].members, endpoint.Addr())
	}
	slices.SortFunc(all, func(a, b affinity) int { return int(a.port) - int(b.port) })
	return all
}

func newAffinity(shared bool, service rules.Name, p *rules.Port, route rules.Route, port uint16) affinity {
	f := families[p.Family]
	a := affinity{port: port}
	a.ownMap = fmt.Sprintf("%s%s-%s-%d", affinityPrefix, naming.Digest(service.String(), p.Name, p.Protocol.String()), route, port)
	if shared {
		a.set = sharedAffinityMaps()[naming.Number(service.String())%sharedAffinities]
		a.tag = tag(naming.Number(a.ownMap))
	} else {
		a.set = ownAffinityMap(f, a.ownMap)
	}
	a.mapID = mapID{f, a.set.name}
	return a
}

func ownAffinityMap(f *family, name string) *set {
	return &set{name: name, kind: affinityMap, key: tuple{f.saddr()}, value: tuple{f.daddr()}}
}

var sharedAffinityMaps = sync.OnceValue(func() (all [sharedAffinities]*set) {
	f := families[rules.IPv4]
	key := tuple{f.saddr(), random(1), random(1)}
	for i := range all {
		all[i] = &set{name: fmt.Sprint(affinityPrefix, i), kind: affinityMap, key: key, value: tuple{f.daddr()}}
	}
	return all
})

func (s *set) isSharedAffinityMap() bool { return s.kind == affinityMap && len(s.key) > 1 }

// key loads a packet's key in the affinity's map.
func (a affinity) key() tuple {
	if !a.set.isSharedAffinityMap() {
		return a.set.key
	}
	return append(tuple{a.family.saddr()}, a.tag.fields()...)
}

func (a affinity) has(ip netip.Addr) bool { return rules.Has(a.members, ip) }

// affinities returns every affinity map of a Service, which may be nil.
func affinities(s *rules.Service) (all []affinity) {
	if s == nil {
		return nil
	}
	for i := range s.Ports {
		all = append(all, affinitiesOf(s.Name, &s.Ports[i], rules.ToCluster)...)
		all = append(all, affinitiesOf(s.Name, &s.Ports[i], rules.ToLocal)...)
	}
	return all
}

// trackAffinity notes which affinities a committed change leaves. It returns those that have lost an endpoint, or have gone.
func (b *Backend) trackAffinity(c rules.Change) (shrunk []affinity) {
	old := affinities(c.Old)
	for _, a := range old {
		delete(b.affinities, a.affinityID)
	}
	for _, a := range affinities(c.New) {
		b.affinities[a.affinityID] = a
	}
	return slices.DeleteFunc(old, func(was affinity) bool {
		now := b.affinities[was.affinityID]
		return !slices.ContainsFunc(was.members, func(ip netip.Addr) bool { return !now.has(ip) })
	})
}
