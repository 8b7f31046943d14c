package usage

import (
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/keepalive"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// A connection is first checked when it is as old as idle-after, or as longestTrust if that is less. An answer holds as long.
	longestTrust = 2 * time.Minute
	// stalledTimeout is what conntrack gives an established entry in place of its usual timeout, while one side repeats
	// a segment or waits for an ACK.
	stalledTimeout = 5 * time.Minute
)

// clientChecks is the part of a scan that looks for clients which have vanished.
type clientChecks struct {
	// presence is what the checks have found so far, by flow.
	presence map[uint32]keepalive.Presence
	// checked has the flows under a check that are still established.
	checked map[uint32]keepalive.Entry
	// suspects has some of each Service's flows that are due for a check. surelyUsed has the Services that need none.
	suspects   map[*plan.Plan][]keepalive.Connection
	surelyUsed map[*plan.Plan]bool
}

func newClientChecks() clientChecks {
	return clientChecks{checked: map[uint32]keepalive.Entry{}, suspects: map[*plan.Plan][]keepalive.Connection{}, surelyUsed: map[*plan.Plan]bool{}}
}

// A suspicion says whether a flow's client may have vanished. The zero one is for a flow that is use either way.
type suspicion struct {
	exists bool
	// due is set if connection is to be checked now.
	due        bool
	connection keepalive.Connection
}

// suspect is asked once about each flow, with the Services that have its server as an endpoint.
func (s *scan) suspect(f conntrack.Flow, is sighting, atEndpoint []*plan.Plan) (_ suspicion, hasVanished bool) {
	if f.Address.Protocol != rules.TCP || !f.Established || len(atEndpoint) == 0 || s.isLocal(f.Client.Addr()) || s.isLocal(f.Server.Addr()) {
		return suspicion{}, false
	}
	stalled := f.Timeout <= stalledTimeout
	switch presence := s.presence[f.ID]; presence {
	case keepalive.Present:
		return suspicion{}, false
	case keepalive.Checking, keepalive.Silent:
		s.checked[f.ID] = keepalive.Entry{Stalled: stalled}
		// Conntrack must agree, as it also sees the packets that take another link.
		return suspicion{exists: true}, presence == keepalive.Silent && stalled
	case keepalive.Unchecked:
	}

	c := keepalive.Connection{ID: f.ID, Client: f.Client.Addr(), Seen: f.Seen, Server: f.Server, Trust: longestTrust}
	ignoresSilence := false
	for _, p := range atEndpoint {
		c.Trust = min(c.Trust, p.Sleep.Watch.IdleAfter)
		c.PodIsHere = c.PodIsHere || rules.Has(p.Sleep.Watch.Here, f.Server.Addr())
		ignoresSilence = ignoresSilence || p.Sleep.Watch.IgnoreSilent > 0
	}
	if s.now.Sub(is.first) < c.Trust || !c.PodIsHere && !stalled {
		return suspicion{}, false
	}
	// No node can tell our keep-alives from other packets. Under ignore-silent they only follow one of those.
	breaksSilence := c.PodIsHere && ignoresSilence && !is.lastPacket.Equal(s.now)
	return suspicion{exists: true, due: !breaksSilence, connection: c}, false
}

// noteSuspicion is told of each flow that counts as use.
func (s *scan) noteSuspicion(p *plan.Plan, of suspicion) {
	if !of.exists {
		s.surelyUsed[p] = true
	} else if of.due && len(s.suspects[p]) < keepalive.MaxStarts {
		s.suspects[p] = append(s.suspects[p], of.connection)
	}
}

// clientsToCheck returns the suspects of the Services that nothing else keeps up.
func (s *scan) clientsToCheck() (all []keepalive.Connection) {
	for p, suspects := range s.suspects {
		if !s.surelyUsed[p] {
			all = append(all, suspects...)
		}
	}
	return all
}
