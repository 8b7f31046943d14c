package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// maxProbeTargets is how many endpoints of a Service a node tries. The first to pass is all that a wake needs.
const maxProbeTargets = 16

// A ProbeTarget is an endpoint that is starting, and that this node may use before Kubernetes calls it ready.
type ProbeTarget struct {
	IP netip.Addr
	// Addresses are its ports. One passes if every probe does and, for TCP, it accepts a connection.
	Addresses []rules.Address
	Probes    []annotation.Probe
	// Passed are those last given to SetPassed.
	Passed []rules.Address
}

// A startup is what is remembered of an endpoint of a Service that is released on a probe.
type startup struct {
	// seen is when it first was, and idledAt is the Service's at that time.
	seen, idledAt time.Time
	// wasReady ends its startup: if it is unready after that, it is meant to be.
	wasReady bool
	// starting is set while passed counts, as of the last plan.
	starting bool
	passed   []rules.Address
}

// SetPassed says which addresses of a ProbeTarget pass now. It ignores an endpoint that is no longer starting.
func (p *Planner) SetPassed(service rules.Name, ip netip.Addr, passed []rules.Address) {
	e := p.entries[service]
	if e == nil || e.wakeTimers == nil {
		return
	}
	if s := e.wakeTimers.startups[ip]; s != nil && s.starting {
		s.passed = passed
		p.mark(e)
	}
}

// passes reports whether an endpoint counts as ready on this node's word alone.
func (e *entry) passes(protocol rules.Protocol, c candidate) bool {
	if e.wakeTimers == nil || c.terminating {
		return false
	}
	s := e.wakeTimers.startups[c.ip]
	return s != nil && s.starting && slices.Contains(s.passed, rules.AddressOf(protocol, c.address()))
}

// followStartups decides which endpoints are starting. It reports whether a pod of this wake is known to
// serve, which shows that those of before the sleep have left the slices.
func (d *draft) followStartups() (serves bool) {
	g := d.entry.wakeTimers
	policy := d.entry.service.policy
	known := g.startups
	g.startups = nil
	if !policy.ReleaseOnProbe || !d.holding {
		return false
	}
	g.startups = map[netip.Addr]*startup{}
	state := policy.State
	// An endpoint that was there before this node looked may have been ready, unless the Service has slept since.
	unwatched := known == nil && !state.Idled()
	for _, slice := range d.entry.slices {
		for _, e := range slice.endpoints {
			if e.terminating {
				continue
			}
			s := cmp.Or(g.startups[e.ip], known[e.ip], &startup{seen: d.Now, idledAt: state.IdledAt, wasReady: unwatched})
			g.startups[e.ip] = s
			s.wasReady = s.wasReady || e.ready
			// Around a sleep of ours, any other pod may be about to end.
			ofThisWake := !state.Own || state.Phase == annotation.Waking && s.idledAt.Equal(state.IdledAt)
			s.starting = ofThisWake && !s.wasReady && d.Before(s.seen.Add(policy.HoldTimeout))
			if !ofThisWake || !s.starting && !e.ready {
				s.passed = nil
			}
			serves = serves || len(s.passed) > 0
		}
	}
	return serves
}

// addProbeTargets lists the endpoints of a planned port that are worth trying: all that are starting while it is
// held, and those that are in use on this node's word, which must go on passing.
func (d *draft) addProbeTargets(port portID, family rules.Family, candidates []candidate) {
	g := d.entry.wakeTimers
	if g == nil || g.startups == nil {
		return
	}
	probes := d.entry.service.policy.Probes
	if port.protocol != rules.TCP && len(probes) == 0 {
		return // there is nothing to go by
	}
	waits := d.waits(port, family)
	for _, c := range candidates {
		s := g.startups[c.ip]
		if s == nil || !s.starting || !waits && len(s.passed) == 0 {
			continue
		}
		targets := &d.out.Sleep.ProbeTargets
		at := slices.IndexFunc(*targets, func(t ProbeTarget) bool { return t.IP == c.ip })
		if at < 0 {
			if len(*targets) >= maxProbeTargets && len(s.passed) == 0 {
				continue
			}
			at = len(*targets)
			*targets = append(*targets, ProbeTarget{IP: c.ip, Probes: probes, Passed: s.passed})
		}
		target := &(*targets)[at]
		if address := rules.AddressOf(port.protocol, c.address()); !slices.Contains(target.Addresses, address) {
			target.Addresses = append(target.Addresses, address)
		}
	}
}
