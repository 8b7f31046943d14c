package usage

import (
	"iter"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/tap"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// sightings has how each relevant flow looked in one scan. An entry outlives its connection by up
// to two minutes, and only a comparison with the last scan tells whether it has seen a packet since.
type sightings map[uint32]sighting

type sighting struct {
	expires     time.Time
	established bool
	// first is the scan that found the entry new, and lastPacket the last one that found it new or renewed.
	first, lastPacket time.Time
}

// tunnelPorts are where service meshes deliver to a pod, whatever the target port: Istio's ambient mode,
// Linkerd's opaque ports, and Consul.
var tunnelPorts = []uint16{15008, 4143, 20000}

// maxSightings bounds memory. A flow that is not remembered looks new, which errs towards awake.
const maxSightings = 200_000

// A scan is one pass over the conntrack table.
type scan struct {
	node  rules.Node
	local []netip.Addr
	now   time.Time
	// sockets reads the node's own, when they are first needed.
	sockets func() *nodeSockets
	// frontends and targets say whose each address is. Services can share a pod.
	frontends map[rules.Address]*plan.Plan
	targets   map[rules.Address][]*plan.Plan
	members   map[member]bool
	// pods says whose each pod is, for what comes through a tunnel.
	pods map[netip.Addr][]*plan.Plan

	before, sightings sightings
	// used has a client of each Service that is in use.
	used map[*plan.Plan]netip.Addr
	// clients has up to maxNewcomers of them, for each member of a unit.
	clients map[*plan.Plan][]netip.Addr
	// shifts has the window scale of each endpoint that has had a TCP connection.
	shifts map[netip.AddrPort]uint8
	clientChecks
	// handshakes has the flows that were caught before their client's ACK.
	handshakes []handshake
	// doubts has the flows that wait for a tap's classification, and states all that the taps are asked about.
	doubts map[tap.Connection][]doubt
	states map[tap.Connection]tap.State
}

type member struct {
	of *plan.Plan
	ip netip.Addr
}

func newScan(node rules.Node, plans []*plan.Plan, local []netip.Addr, before sightings, now time.Time) *scan {
	s := &scan{
		node: node, local: local, now: now, before: before, sightings: sightings{}, used: map[*plan.Plan]netip.Addr{},
		frontends: map[rules.Address]*plan.Plan{}, targets: map[rules.Address][]*plan.Plan{}, members: map[member]bool{},
		pods: map[netip.Addr][]*plan.Plan{}, clients: map[*plan.Plan][]netip.Addr{}, sockets: sync.OnceValue(readNodeSockets),
		clientChecks: newClientChecks(),
		shifts:       map[netip.AddrPort]uint8{}, doubts: map[tap.Connection][]doubt{}, states: map[tap.Connection]tap.State{},
	}
	for _, p := range plans {
		for _, port := range p.Ports {
			if slices.Contains(p.Sleep.Watch.IgnoredPorts, port.Name) {
				continue
			}
			for _, f := range port.Frontends {
				s.frontends[f.Address] = p
			}
		}
		for _, at := range p.Sleep.Watch.Endpoints {
			s.addTarget(p, at)
		}
		for _, at := range p.Sleep.Watch.Headless {
			s.addTarget(p, at)
		}
	}
	return s
}

func (s *scan) addTarget(p *plan.Plan, at rules.Address) {
	s.targets[at] = append(s.targets[at], p)
	if m := (member{p, at.IP}); !s.members[m] {
		s.members[m] = true
		s.pods[m.ip] = append(s.pods[m.ip], p)
	}
}

// walk goes through the conntrack table.
func (s *scan) walk() error {
	if families, onlyTCP := s.tcpFamilies(); onlyTCP {
		return conntrack.WalkTCP(families, s.see)
	}
	return conntrack.Walk(s.see)
}

// tcpFamilies returns the families of the addresses that are watched, if those are all TCP.
func (s *scan) tcpFamilies() (families []rules.Family, onlyTCP bool) {
	for _, addresses := range []iter.Seq[rules.Address]{maps.Keys(s.frontends), maps.Keys(s.targets)} {
		for a := range addresses {
			if a.Protocol != rules.TCP {
				return nil, false
			}
			if f := rules.FamilyOf(a.IP); !slices.Contains(families, f) {
				families = append(families, f)
			}
		}
	}
	return families, true
}

func (s *scan) see(f conntrack.Flow) {
	viaService := s.frontends[f.Address]
	if nodePort, ok := s.node.NodePortOf(f.Address, s.local); ok && viaService == nil {
		viaService = s.frontends[nodePort]
	}
	owners := s.targets[rules.AddressOf(f.Address.Protocol, f.Server)]
	if f.Address.Protocol == rules.TCP && slices.Contains(tunnelPorts, f.Server.Port()) {
		owners = s.pods[f.Server.Addr()]
	}
	atEndpoint := owners
	toEndpoint := len(atEndpoint) > 0
	if viaService != nil {
		owners = []*plan.Plan{viaService}
	} else if !toEndpoint {
		return
	}

	if toEndpoint && f.Scales {
		s.shifts[f.Server] = f.ServerShift
	}

	if f.Aborted {
		return
	}

	was, seen := s.before[f.ID]
	is := sighting{expires: s.now.Add(f.Timeout), established: f.Established, first: s.now, lastPacket: s.now}
	if seen {
		is.first = was.first
	}
	// The kernel gives whole seconds, so only a larger step is a renewal. Smaller ones add up.
	renewed := is.expires.Sub(was.expires).Abs() > 1500*time.Millisecond
	if seen && !renewed {
		is.expires = was.expires
		is.lastPacket = was.lastPacket
	}
	if len(s.sightings) < maxSightings {
		s.sightings[f.ID] = is
	}
	client := f.Client.Addr()
	// The entry of a connection to a pod that has vanished stays open for a day.
	relayed := s.isLocal(f.Server.Addr())
	active := !seen || renewed || (f.Established || f.HalfClosed) && (toEndpoint || relayed)
	if active && slices.ContainsFunc(owners, func(p *plan.Plan) bool { return len(p.Sleep.Watch.Tapped) > 0 }) {
		s.noteState(f)
	}
	fromNode := s.isLocal(client) && !f.Translated && f.Address.Protocol == rules.TCP && rules.Has(owners[0].Sleep.Watch.Here, f.Server.Addr())
	lasts := was.established && f.Established
	likeKubelets := fromNode && (!lasts || s.sockets().isProbe(f, s.now.Sub(is.first)))
	suspicion, hasVanished := s.suspect(f, is, atEndpoint)
	for _, p := range owners {
		silent := p.Sleep.Watch.IgnoreSilent > 0 && s.now.Sub(is.lastPacket) >= p.Sleep.Watch.IgnoreSilent
		if !active || silent || hasVanished || s.ignores(p, client) {
			continue
		}
		d := doubt{of: p, client: client, lastPacket: is.lastPacket, likeKubelets: likeKubelets, suspicion: suspicion}
		if f.Opening && !likeKubelets && len(s.handshakes) < maxHandshakes {
			s.handshakes = append(s.handshakes, handshake{d, f, toEndpoint})
		} else {
			s.weigh(d, f, toEndpoint)
		}
	}
}

func (s *scan) ignores(p *plan.Plan, client netip.Addr) bool {
	// A host-network endpoint has the node's address, which all of the node's clients share.
	internal := s.members[member{p, client}] && !s.isLocal(client)
	return internal || p.Sleep.Watch.Ignores(client)
}

func (s *scan) count(d doubt) {
	p, client := d.of, d.client
	s.noteSuspicion(p, d.suspicion)
	// A client that has just sent something says more than one that is merely connected.
	if _, named := s.used[p]; !named || d.lastPacket.Equal(s.now) {
		s.used[p] = client
	}
	if p.Sleep.Watch.Together && len(s.clients[p]) < maxNewcomers && !slices.Contains(s.clients[p], client) {
		s.clients[p] = append(s.clients[p], client)
	}
}

// tellShifts passes on the window scale of one endpoint of each port.
func (s *scan) tellShifts(plans []*plan.Plan, tell func(service rules.Name, port string, shift uint8)) {
	for _, p := range plans {
		for i, port := range p.Ports {
			for _, endpoint := range p.Serving[i] {
				if shift, known := s.shifts[endpoint]; known && port.Protocol == rules.TCP {
					tell(p.Name, port.Name, shift)
					break
				}
			}
		}
	}
}

func (s *scan) isLocal(ip netip.Addr) bool { return rules.Has(s.local, ip) }
