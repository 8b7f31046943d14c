package nftables

import (
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// service makes one Service's objects. s may be nil.
func (l *layout) service(to sink, s *rules.Service) {
	made := memo{}
	for u := range step.Units(s) {
		l.unit(to, u, made)
	}
}

// unit makes the objects of one share of a Service.
func (l *layout) unit(to sink, u step.Unit, made memo) {
	switch u.Kind {
	case step.Head:
		for _, ip := range u.Service.ClusterIPs {
			l.addIP(to, l.clusterIPs, ip, u.Service.Name)
		}
		if slices.ContainsFunc(u.Service.Ports, func(p rules.Port) bool { return p.MayQueue }) {
			l.queueHooks(to)
		}
	case step.Hairpin:
		l.addIP(to, l.hairpins, u.IP, u.Service.Name)
	case step.Frontend, step.Page:
		if u.Port.Family == l.stack.Family {
			frontendLayout{l, to, u, l.lane(u.Frontend.Address), naming.Label(u.Service.Name, u.Port.Name)}.make(made)
		}
	case step.None:
	}
}

func (l *layout) addIP(to sink, s *set, ip netip.Addr, owner rules.Name) {
	if rules.FamilyOf(ip) == l.stack.Family {
		to.element(element{set: s, address: rules.Address{IP: ip}, label: naming.Label(owner, "")})
	}
}

// A frontendLayout makes the objects of one address of a Service port. This file has its elements.
type frontendLayout struct {
	*layout
	to sink
	step.Unit
	lane  *lane
	label string
}

func (l frontendLayout) add(s *set, v verdict) {
	l.to.element(element{set: s, address: l.Frontend.Address, verdict: v, label: l.label})
}

func (l frontendLayout) make(made memo) {
	f := l.Frontend
	n := l.lane
	if f.Shortcut {
		l.fillSlots(n.shortcut, rules.ToCluster)
	}
	l.fillSlots(n.general, f.Route)
	if l.Kind == step.Page {
		return
	}

	to := l.targets(made)
	if len(f.Sources) > 0 {
		l.add(n.sources, to.allow)
	}
	switch l.Port.Hold {
	case rules.Relay:
		l.add(n.held, to.hold)
	case rules.Packet:
		l.add(n.queued, to.hold)
		if f.Route == rules.Refuse {
			l.add(n.held, n.refuse())
		}
	case rules.NoHold:
	}
	if f.Shortcut {
		l.add(n.shortcuts, verdict{})
		l.add(n.shortcut.verdicts, to.shortcut)
	}
	switch f.Masquerade {
	case rules.Always:
		l.add(n.always, verdict{})
	case rules.UnlessPod:
		l.add(n.unlessPod, verdict{})
	case rules.Never:
	}
	l.add(n.general.verdicts, to.general)
	// A commit can land between any two look-ups. So these stand while there are endpoints too, and an address
	// that is dropped is among the refused as well: in moving from one set to the other, it could be missed in both.
	if f.Route == rules.Drop || f.Route == rules.ToLocal {
		l.add(n.dropped, verdict{})
	}
	if !slices.Contains(l.Service.ClusterIPs, f.IP) {
		l.add(n.refused, verdict{})
	}
	if to.remember != (verdict{}) {
		l.add(n.sticky, to.remember)
		l.addMembers()
	}
}

// fillSlots puts the unit's page of a pool into the slots of its address.
func (l frontendLayout) fillSlots(r *routes, route rules.Route) {
	page := step.PageOf(l.Port.Pool(route), l.Page)
	if len(page) == 0 {
		return
	}
	slots := l.slots(r, shardOf(l.Service.Name))
	l.to.set(slots)
	for i, endpoint := range page {
		slot := uint32(l.Page*step.PageSize + i)
		l.to.element(element{set: slots, address: l.Frontend.Address, slot: slot, endpoint: endpoint, label: l.label})
	}
}

func (l frontendLayout) addMembers() {
	var last netip.Addr
	for _, endpoint := range l.Port.Endpoints() {
		if ip := endpoint.Addr(); ip != last {
			l.to.element(element{set: l.lane.members, address: l.Frontend.Address, endpoint: netip.AddrPortFrom(ip, 0), label: l.label})
			last = ip
		}
	}
}
