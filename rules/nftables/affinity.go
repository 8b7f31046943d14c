package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// An affinity is the map from clients to those endpoints of a pool that share a target port. The
// port is in the map's name and not in its values because nft 1.0.6 cannot load a rule that stores
// an IPv6 address with a port. The timeout is in the rule, so that changing it forgets nobody.
type affinity struct {
	family  *family
	set     *set
	port    uint16
	members []netip.Addr // sorted
}

const affinityPrefix = "affinity-"

func isAffinityMap(name string) bool { return strings.HasPrefix(name, affinityPrefix) }

func affinitiesOf(service rules.Name, p *rules.Port, route rules.Route) []affinity {
	if p.Affinity == 0 {
		return nil
	}
	var all []affinity
	f := families[p.Family]
	for _, endpoint := range p.Pool(route) {
		i := slices.IndexFunc(all, func(a affinity) bool { return a.port == endpoint.Port() })
		if i < 0 {
			name := fmt.Sprintf("%s%s-%s-%d", affinityPrefix, naming.Digest(service.String(), p.Name, p.Protocol.String()), route, endpoint.Port())
			i = len(all)
			all = append(all, affinity{
				family: f, port: endpoint.Port(),
				set: &set{name: name, kind: affinityMap, key: tuple{f.saddr()}, value: tuple{f.daddr()}},
			})
		}
		all[i].members = append(all[i].members, endpoint.Addr())
	}
	slices.SortFunc(all, func(a, b affinity) int { return int(a.port) - int(b.port) })
	return all
}

func (a affinity) has(ip netip.Addr) bool { return rules.Has(a.members, ip) }

// An affinityID names a map across both tables.
type affinityID struct {
	family *family
	name   string
}

func (a affinity) id() affinityID { return affinityID{a.family, a.set.name} }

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

// trackAffinity notes which maps a committed change leaves, and which of them lost an endpoint.
func (b *Backend) trackAffinity(c rules.Change) (shrunk []affinityID) {
	old := affinities(c.Old)
	for _, a := range old {
		delete(b.affinities, a.id())
	}
	for _, a := range affinities(c.New) {
		b.affinities[a.id()] = a
	}
	for _, was := range old {
		if now, ok := b.affinities[was.id()]; ok && slices.ContainsFunc(was.members, func(ip netip.Addr) bool { return !now.has(ip) }) {
			shrunk = append(shrunk, was.id())
		}
	}
	return shrunk
}

// purge frees the clients that are bound to endpoints which have left their pool. It works outside
// the main transaction, and in small batches, because an element can expire at any moment and
// deleting a missing one aborts its batch.
func (b *Backend) purge(maps []affinityID) error {
	const attempts, batchSize = 10, 256
	for _, id := range maps {
		a, ok := b.affinities[id]
		for attempt := 0; ok && attempt < attempts; attempt++ {
			var stale []element
			err := b.bindings(a, netip.Addr{}, func(client, endpoint netip.Addr) {
				if !a.has(endpoint) {
					stale = append(stale, element{set: a.set, address: rules.Address{IP: client}})
				}
			})
			if err != nil {
				return fmt.Errorf("reading map %s: %w", a.set.name, err)
			}
			ok = len(stale) > 0
			for chunk := range slices.Chunk(stale, batchSize) {
				t := newBatch()
				t.deleteElements(a.family, chunk)
				if err := b.commit(t); err != nil && !errors.Is(err, unix.ENOENT) {
					return err
				}
			}
		}
	}
	return nil
}

// bindings reads a map's element for one client, or all of them if client is invalid.
func (b *Backend) bindings(a affinity, client netip.Addr, each func(client, endpoint netip.Addr)) error {
	decode := func(list netfilter.Attrs) {
		for _, e := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			client, _ := netip.AddrFromSlice(e.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE))
			endpoint, _ := netip.AddrFromSlice(e.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VALUE))
			each(client, endpoint)
		}
	}
	if !client.IsValid() {
		return b.dump(a.family, unix.NFT_MSG_GETSETELEM, a.set.name, decode)
	}
	var request netfilter.Buffer
	start := request.Begin(netfilter.Nftables(unix.NFT_MSG_GETSETELEM), unix.NLM_F_ACK, a.family.proto, 0)
	request.Text(unix.NFTA_SET_ELEM_LIST_TABLE, tableName)
	request.Text(unix.NFTA_SET_ELEM_LIST_SET, a.set.name)
	list := request.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	element{set: a.set, address: rules.Address{IP: client}}.encode(&request, keyOnly)
	request.Close(list)
	request.End(start)
	return b.conn.Do(request, func(m netfilter.Message) { decode(m.Attrs()) })
}

// Stick returns the endpoint that a client of a port with affinity is bound to, binding it to candidate
// if it has none. It may be called from any goroutine.
func (b *Backend) Stick(service rules.Name, port *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error) {
	maps := slices.Concat(affinitiesOf(service, port, rules.ToLocal), affinitiesOf(service, port, rules.ToCluster))
	bound := candidate
	err := b.session(func() error {
		for _, a := range maps {
			err := b.bindings(a, client, func(_, ip netip.Addr) {
				if a.has(ip) {
					bound = netip.AddrPortFrom(ip, a.port)
				}
			})
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
		for _, a := range maps {
			// The map is looked up again, as the pool may have changed since the caller saw it.
			if a, ok := b.affinities[a.id()]; ok && a.port == bound.Port() && a.has(bound.Addr()) {
				t := newBatch()
				t.bind(a, client, bound.Addr(), port.Affinity)
				// A packet may have bound the client since it was looked up; that binding stands.
				if err := b.commit(t); err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EBUSY) {
					return err
				}
			}
		}
		return nil
	})
	return bound, err
}
