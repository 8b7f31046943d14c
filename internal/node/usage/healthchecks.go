package usage

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/tap"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// longestRest bounds how long a busy pod's health checks go on counting as use after its last real request.
const longestRest = time.Minute

// podsToTap returns those on this node whose requests say more than conntrack can.
func podsToTap(plans []*plan.Plan) map[netip.Addr]tap.Pod {
	pods := map[netip.Addr]tap.Pod{}
	local := sync.OnceValue(host.Addresses)
	for _, p := range plans {
		for _, endpoint := range p.Sleep.Watch.Tapped {
			pod, known := pods[endpoint.Addr()]
			if !known {
				pod = tap.Pod{HealthChecks: map[uint16][]plainhttp.HealthChecks{}, Rest: longestRest, Node: local()}
			}
			pod.HealthChecks[endpoint.Port()] = append(pod.HealthChecks[endpoint.Port()], p.Sleep.HTTP.HealthChecks)
			pod.Rest = min(pod.Rest, p.Sleep.Watch.IdleAfter/10)
			pod.Urgent = pod.Urgent || p.Sleep.Watch.SettlingVersion != ""
			pods[endpoint.Addr()] = pod
		}
	}
	return pods
}

// A doubt is a flow that may be use of a Service.
type doubt struct {
	of     *plan.Plan
	client netip.Addr
	// lastPacket is that of its sighting.
	lastPacket time.Time
	// likeKubelets is set if it is use only if it has surely carried a real request. Any other is unless it is harmless.
	likeKubelets bool
	suspicion    suspicion
}

// A judge is who says whether a flow is use.
type judge int

const (
	conntrackAlone judge = iota
	tapHere
	// otherNode is that of the pod. It also sees what a relay passes on.
	otherNode
)

func (s *scan) judgeOf(p *plan.Plan, f conntrack.Flow, toEndpoint bool) judge {
	// A unit's members share the use of what a headless Service leads to.
	shared := slices.Contains(p.Sleep.Watch.Headless, rules.AddressOf(rules.TCP, f.Server))
	server := f.Server.Addr()
	seenAs := f.Seen.Addr()
	switch {
	case f.Address.Protocol != rules.TCP || slices.Contains(tunnelPorts, f.Server.Port()) || !p.Sleep.Watch.HealthChecksAreNotUse && !shared:
		return conntrackAlone
	case s.isLocal(server) && !toEndpoint && !slices.Contains(p.Sleep.Watch.Tapped, f.Server): // it is held
		if slices.ContainsFunc(s.local, p.Sleep.Watch.Ignores) {
			return conntrackAlone // the pod's node may ignore the relay
		}
		return otherNode
	case rules.Has(p.Sleep.Watch.Here, server) && len(s.doubts) < maxSightings:
		return tapHere
	case rules.Has(p.Sleep.Watch.Here, server) || !toEndpoint:
		return conntrackAlone
	case s.members[member{p, seenAs}] || p.Sleep.Watch.Ignores(seenAs):
		return conntrackAlone // it is masqueraded as a client that the pod's node ignores
	}
	return otherNode
}

// weigh counts a flow that is active, or leaves it to a tap.
func (s *scan) weigh(d doubt, f conntrack.Flow, toEndpoint bool) {
	switch s.judgeOf(d.of, f, toEndpoint) {
	case conntrackAlone:
		if !d.likeKubelets {
			s.count(d)
		}
	case tapHere:
		c := tap.Connection{Client: f.Seen, Server: f.Server}
		s.doubts[c] = append(s.doubts[c], d)
	case otherNode:
	}
}

// noteState has a tap asked about a flow, whoever its client is.
func (s *scan) noteState(f conntrack.Flow) {
	if len(s.states) >= maxSightings {
		return
	}
	state := tap.Closed
	if f.Established {
		state = tap.Open
	}
	s.states[tap.Connection{Client: f.Seen, Server: f.Server}] = state
}

// resolveDoubts follows the pass over the table, so that the taps have seen all that conntrack had.
func (s *scan) resolveDoubts(v tap.Classification) {
	for c, doubts := range s.doubts {
		for _, d := range doubts {
			if v.Requested[c] || !v.Harmless[c] && !d.likeKubelets {
				s.count(d)
			}
		}
	}
	// Some network plugins deliver past conntrack, and the client's node has left these to this one.
	for _, c := range v.AlsoUsed {
		for _, p := range s.targets[rules.AddressOf(rules.TCP, c.Server)] {
			if client := c.Client.Addr(); !s.isLocal(client) && !s.ignores(p, client) {
				s.count(doubt{of: p, client: client, lastPacket: s.now})
			}
		}
	}
}
