package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// forwardingAfterWake is how long after a wake a node without a local endpoint still forwards
	// connections from outside. Load balancers are slow to notice its health port.
	forwardingAfterWake = time.Minute
	// queueingAfterWake is how long after a wake packets still pass through the queue. It keeps new
	// datagrams from overtaking those that are being released.
	queueingAfterWake = 250 * time.Millisecond
	// shortReleaseDelay is how long connections wait for a controller to say that the ready endpoints will stay.
	shortReleaseDelay = 5 * time.Second
	// forcedReleaseDelay replaces it during a sleep by hand, when they are sure to go. It covers the controller's
	// wait for the nodes, and a change of leader.
	forcedReleaseDelay = 30 * time.Second
)

// wakeTimers are what planning remembers of what happened around a Service's last wake.
type wakeTimers struct {
	wasIdled bool
	// holdUntil is set when idled-at goes before an endpoint has come.
	holdUntil time.Time
	// cameAt is when one first did after that, which ends the holding. It is zero until then.
	cameAt time.Time
	ports  map[familyPort]portTimer
	// needsUs is set while kube-proxy could not serve the Service as we do, and neededUntil is when it last could not.
	needsUs     bool
	neededUntil time.Time
	// hasWaiters is set while connections wait with a finished handshake. They need their rules, however long a ready pod refuses them.
	hasWaiters bool
	// relayedUntil is when a port last stopped being held by relay.
	relayedUntil time.Time
	// startups is nil unless the Service is released on a probe.
	startups map[netip.Addr]*startup
}

type familyPort struct {
	portID
	family rules.Family
}

type portTimer struct {
	// held is how the port is held, or last was.
	held rules.Hold
	// released is when it stopped being held, or zero if it still is.
	released time.Time
}

func (e *entry) hasReadyEndpoint() bool {
	return e.hasEndpoint(func(e endpoint) bool { return e.ready && !e.terminating })
}

// releaseDelay is the one decision of whether a Service's ready endpoints are to be used yet.
func releaseDelay(policy *annotation.Policy) time.Duration {
	switch {
	case policy.Paused:
		return 0
	case policy.State.Forced():
		return max(shortReleaseDelay, min(forcedReleaseDelay, policy.HoldTimeout/2))
	case policy.State.Own:
		return shortReleaseDelay
	}
	return 0
}

func reporting(policy *annotation.Policy) watched.Reporting {
	switch {
	case policy.Paused:
		return watched.NeverReport
	case policy.State.Forced():
		return watched.ReportAtOnce
	case policy.IdleAfter == 0 && !policy.State.AwaitsNodes():
		return watched.NeverReport
	case policy.State.Asleep():
		return watched.ReportLater
	}
	return watched.ReportRegularly
}

func sleepOf(s *Service) *Sleep {
	policy := s.policy
	watch := watched.Service{
		Report: reporting(policy),
		// To say nothing of a Service that settles is to agree, and this node has not watched one with no idle-after.
		CannotHold:      policy.IdleAfter == 0 && policy.State.Phase == annotation.Settling,
		SettlingVersion: s.settlingVersion,
		IdleAfter:       policy.IdleAfter,
		IgnoredSources:  policy.Ignore,
		IgnoredPorts:    s.ignoredPorts,
		IgnoreSilent:    policy.IgnoreSilent,
		Together:        policy.PodList != "",
	}
	return &Sleep{IdledAt: policy.State.IdledAt, HoldTimeout: policy.HoldTimeout, ReleaseDelay: releaseDelay(policy), Watch: watch}
}

// cannotSleep is for a Service that this node never holds. The controller is told, so that it leaves it awake.
func cannotSleep(s *Service) *Sleep {
	if reporting(s.policy) == watched.NeverReport {
		return nil
	}
	sleep := sleepOf(s)
	sleep.Watch.CannotHold = true
	return sleep
}

// decideHolding decides whether the Service is held when it has no endpoints.
func (d *draft) decideHolding() {
	e := d.entry
	policy := d.entry.service.policy
	if d.Unidle == UnidleOff {
		e.wakeTimers = nil
		d.out.Sleep = cannotSleep(e.service)
		return
	}
	for _, err := range policy.Errors {
		d.problem("InvalidAnnotation", "%v", err)
	}
	d.out.asleep = policy.State.Idled() && !policy.Paused
	d.holding = (policy.Holds() || d.Unidle == UnidleAll) && !policy.Paused
	if policy.Observe {
		d.out.Sleep = sleepOf(e.service)
	}
	if e.wakeTimers == nil {
		if !d.holding {
			return
		}
		e.wakeTimers = &wakeTimers{}
	}
	g := e.wakeTimers
	// OpenShift's controller clears the state as it scales up, well before a pod is ready.
	if g.wasIdled && !d.out.asleep {
		g.holdUntil = d.Now.Add(policy.HoldTimeout)
		g.cameAt = time.Time{}
	}
	g.wasIdled = d.out.asleep
	if policy.Paused {
		g.holdUntil = time.Time{}
	}
	if g.cameAt.IsZero() && !g.holdUntil.IsZero() && e.hasReadyEndpoint() {
		g.cameAt = d.Now
	}
	if g.cameAt.IsZero() && d.Before(g.holdUntil) {
		d.out.asleep = true
		d.holding = true
	}
	for id, p := range g.ports {
		gone := !slices.ContainsFunc(e.service.ports, func(sp servicePort) bool { return sp.portID == id.portID })
		if gone || e.service.ignores(id.name) || !p.released.IsZero() && !d.Before(p.released.Add(forwardingAfterWake)) && !g.hasWaiters {
			delete(g.ports, id)
		}
	}
	newPodServes := d.followStartups()
	// The unidler must know the Service's pods for as long as it may keep a connection on which it has answered a probe.
	if !d.holding && len(g.ports) == 0 && !d.Before(g.relayedUntil.Add(plainhttp.KeepAliveTime+forwardingAfterWake)) {
		e.wakeTimers = nil
		return
	}
	d.out.Sleep = sleepOf(e.service)
	if newPodServes {
		d.out.Sleep.ReleaseDelay = 0
	}
}

// SetWaiters says whether connections with a finished handshake wait for a Service.
func (p *Planner) SetWaiters(service rules.Name, some bool) {
	if e := p.entries[service]; e != nil && e.wakeTimers != nil {
		e.wakeTimers.hasWaiters = some
		p.mark(e)
	}
}

// RestartWakeTimers is for when the plans made since a time have yet to be committed. The timers that follow a
// release must outlast the commit that makes it, and an endpoint that goes again before that has released nothing.
func (p *Planner) RestartWakeTimers(since, now time.Time) {
	for e := range p.alarms {
		p.restartWakeTimers(e, since, now)
	}
}

// RestartWakeTimersOf does the same for one Service, whose change has taken so long that they may have run out.
func (p *Planner) RestartWakeTimersOf(name rules.Name, since, now time.Time) {
	if e := p.entries[name]; e != nil && p.restartWakeTimers(e, since, now) {
		p.mark(e)
	}
}

// restartWakeTimers reports whether a port has been released since then.
func (p *Planner) restartWakeTimers(e *entry, since, now time.Time) (released bool) {
	if e.wakeTimers == nil {
		return false
	}
	if e.wakeTimers.cameAt.After(since) {
		e.wakeTimers.cameAt = time.Time{}
		p.mark(e)
	}
	for id, timer := range e.wakeTimers.ports {
		if timer.released.After(since) {
			timer.released = now
			e.wakeTimers.ports[id] = timer
			released = true
		}
	}
	return released
}

// waits reports whether connections to a port that has been planned wait for a wake.
func (d *draft) waits(id portID, family rules.Family) bool {
	if d.entry.wakeTimers == nil {
		return false
	}
	g, ok := d.entry.wakeTimers.ports[familyPort{id, family}]
	return ok && g.released.IsZero()
}

// isLate reports whether a port has yet to get a pod from a wake that has ended. Families, and some ports, have
// slices of their own, so this one's may still list a pod of before the sleep as terminating and serving.
func (d *draft) isLate(id familyPort, candidates []candidate) bool {
	if !d.waits(id.portID, id.family) {
		return false
	}
	hasPod := slices.ContainsFunc(candidates, func(c candidate) bool { return c.ready && !c.terminating })
	return !hasPod && d.Before(d.entry.wakeTimers.holdUntil)
}

// decideHold sets how a port is held, and reports whether it is held or lately was.
func (d *draft) decideHold(p *rules.Port, candidates []candidate) (lenient bool) {
	g := d.entry.wakeTimers
	if g == nil || d.entry.service.ignores(p.Name) {
		return false
	}
	id := familyPort{portID{p.Name, p.Protocol}, p.Family}
	way := rules.NoHold
	if d.holding || d.out.sleeps(id) {
		way = d.wayToHold(p)
	}
	timer, remembered := g.ports[id]
	delayed := d.out.Sleep.ReleaseDelay > 0
	if way != rules.NoHold && (len(p.Cluster) == 0 || delayed) {
		p.Hold = way
		timer = portTimer{held: way}
		remembered = true
	} else if remembered {
		if timer.released.IsZero() {
			timer.released = d.Now
			d.Before(d.Now.Add(forwardingAfterWake))
		}
		if timer.held == rules.Relay {
			g.relayedUntil = timer.released
		}
		if timer.held == rules.Packet && d.Before(timer.released.Add(queueingAfterWake)) {
			p.Hold = rules.Packet
		}
	}
	if remembered {
		if g.ports == nil {
			g.ports = map[familyPort]portTimer{}
		}
		g.ports[id] = timer
	}
	p.MayQueue = d.node.Queue != 0 && (way != rules.NoHold || timer.held != rules.NoHold)
	if p.Hold != rules.NoHold {
		p.Ignore = p.Family.Select(d.entry.service.policy.Ignore)
		p.IgnorePods = d.notHeld
		// Its own pods' calls are not use, and would call off each sleep or wake it as they end.
		for _, c := range candidates {
			if delayed && c.node == d.self && c.ip != d.ips[p.Family] {
				p.Ignore = append(p.Ignore, netip.PrefixFrom(c.ip, c.ip.BitLen()))
			}
		}
		p.Ignore = tidy(p.Ignore)
	}
	return remembered
}

func (d *draft) wayToHold(p *rules.Port) rules.Hold {
	way := rules.Packet
	if p.Protocol == rules.TCP {
		way = d.entry.service.policy.Hold
	}
	switch {
	case way == rules.Packet && d.node.Queue == 0:
		// Relaying instead would take the connection past its NetworkPolicy.
		d.problem("CannotHold", "Node %s cannot hold %s packets: its kernel has neither nftables' queue nor the NFQUEUE target", d.NodeName, p.Protocol)
	case way == rules.Relay && !d.node.Stack(p.Family).Unidler.IsValid():
		d.problem("CannotHold", "Node %s cannot hold connections: it has no %s address", d.NodeName, p.Family)
	default:
		return way
	}
	d.out.Sleep.Watch.CannotHold = true
	return rules.NoHold
}
