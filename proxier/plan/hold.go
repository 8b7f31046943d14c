package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// wakeGrace is how long after a wake a node without a local endpoint still forwards
	// connections from outside. Load balancers are slow to notice its health port.
	wakeGrace = time.Minute
	// drainGrace is how long after a wake packets still pass through the queue. It keeps new
	// datagrams from overtaking those that are being released.
	drainGrace = 250 * time.Millisecond
)

// graces are the only memory that planning has: what happened around a Service's last wake.
type graces struct {
	wasIdled bool
	// holdUntil is set when idled-at goes before an endpoint has come.
	holdUntil time.Time
	ports     map[familyPort]portGrace
}

type familyPort struct {
	portID
	family rules.Family
}

type portGrace struct {
	// held is how the port is held, or last was.
	held rules.Hold
	// released is when it stopped being held, or zero if it still is.
	released time.Time
}

// before reports whether it is earlier than t, and if so has the Service planned again at t.
func (d *draft) before(t time.Time) bool {
	if !d.now.Before(t) {
		return false
	}
	if d.alarm.IsZero() || t.Before(d.alarm) {
		d.alarm = t
	}
	return true
}

func (e *entry) hasReadyEndpoint() bool {
	return slices.ContainsFunc(e.slices, func(s namedSlice) bool {
		return slices.ContainsFunc(s.endpoints, func(e endpoint) bool { return e.ready && !e.terminating })
	})
}

// decideHolding decides whether the Service is held when it has no endpoints.
func (d *draft) decideHolding() {
	e, policy := d.entry, d.entry.service.policy
	if d.Unidle == UnidleOff {
		if policy.IdleAfter > 0 { // the controller is told, so that it leaves the Service awake
			d.out.Policy, d.out.CannotHold = policy, true
		}
		return
	}
	for _, err := range policy.Errors {
		d.problem("InvalidAnnotation", "%v", err)
	}
	d.out.asleep, d.holding = policy.State.Idled(), policy.Holds() || d.Unidle == UnidleAll
	if e.graces == nil {
		if !d.holding {
			return
		}
		e.graces = &graces{}
	}
	g := e.graces
	// OpenShift's controller clears the state as it scales up, well before a pod is ready.
	if g.wasIdled && !d.out.asleep {
		g.holdUntil = d.now.Add(policy.HoldTimeout)
	}
	if g.wasIdled = d.out.asleep; e.hasReadyEndpoint() {
		g.holdUntil = time.Time{}
	}
	if d.before(g.holdUntil) {
		d.out.asleep, d.holding = true, true
	}
	for id, p := range g.ports {
		gone := !slices.ContainsFunc(e.service.ports, func(sp servicePort) bool { return sp.portID == id.portID })
		if gone || !p.released.IsZero() && !d.before(p.released.Add(wakeGrace)) {
			delete(g.ports, id)
		}
	}
	if d.holding || len(g.ports) > 0 {
		d.out.Policy = policy
	} else {
		e.graces = nil
	}
}

// waits reports whether connections to a port that has been planned wait for a wake.
func (d *draft) waits(id portID, family rules.Family) bool {
	if d.entry.graces == nil {
		return false
	}
	g, ok := d.entry.graces.ports[familyPort{id, family}]
	return ok && g.released.IsZero()
}

// decideHold sets how a port is held, and reports whether it is held or lately was.
func (d *draft) decideHold(p *rules.Port, candidates []candidate) (lenient bool) {
	g := d.entry.graces
	if g == nil {
		return false
	}
	policy := d.entry.service.policy
	id := familyPort{portID{p.Name, p.Protocol}, p.Family}
	way := rules.NoHold
	if d.holding {
		way = d.wayToHold(p)
	}
	grace, remembered := g.ports[id]
	// While our own state is set, the endpoints that are still ready may be about to go.
	if way != rules.NoHold && (len(p.Cluster) == 0 || policy.State.Own) {
		p.Hold, grace, remembered = way, portGrace{held: way}, true
	} else if remembered {
		if grace.released.IsZero() {
			grace.released = d.now
			d.before(d.now.Add(wakeGrace))
		}
		if grace.held == rules.Packet && d.before(grace.released.Add(drainGrace)) {
			p.Hold = rules.Packet
		}
	}
	if remembered {
		if g.ports == nil {
			g.ports = map[familyPort]portGrace{}
		}
		g.ports[id] = grace
	}
	p.MayQueue = way == rules.Packet || grace.held == rules.Packet
	if p.Hold != rules.NoHold {
		p.Ignore = p.Family.Select(policy.Ignore)
		// Its own pods' calls are not use, and would call off each sleep or wake it as they end.
		for _, c := range candidates {
			if policy.State.Own && c.node == d.self && c.ip != d.ips[p.Family] {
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
	d.out.CannotHold = true
	return rules.NoHold
}
