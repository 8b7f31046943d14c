package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/rules"
)

// The limits of one Service. The API server accepts Services whose rules would take gigabytes, or
// hold the kernel's lock for minutes.
const (
	maxAddresses    = 65_536  // ports × addresses
	maxEntries      = 500_000 // ports × addresses × (endpoints + source ranges)
	maxAffinityMaps = 2_000   // ports × target ports, with affinity
	maxSticky       = 20_000  // ports × endpoints, with affinity
	maxProblems     = 10
)

// A draft is one Service being planned.
type draft struct {
	*place
	claims  claims
	ignored ignoredPods
	scratch *scratch
	entry   *entry
	// Clock learns when the Service is to be planned again.
	clock.Clock

	out     *Plan
	entries int
	// holding is set if ports with no endpoints are held.
	holding bool
	// notHeld names the pods that are not, even then.
	notHeld []rules.Name

	// balance and affinity are what this node does, whatever was asked. weighted is set if any slice has a weight.
	balance  rules.Balance
	affinity time.Duration
	weighted bool
	// members has those of each port of out, if it may need slots.
	members []portMembers
	// lastHashed most often has the slots of the next port too.
	lastHashed hashedPool
}

func (d *draft) problem(reason, format string, args ...any) {
	p := Problem{reason, fmt.Sprintf(format, args...)}
	if len(d.out.Problems) < maxProblems && !slices.Contains(d.out.Problems, p) {
		d.out.Problems = append(d.out.Problems, p)
	}
}

func (d *draft) make() *Plan {
	s := d.entry.service
	d.out = &Plan{Service: rules.Service{Name: d.entry.name}, UID: s.uid}
	for _, ip := range s.clusterIPs {
		if d.node.Stack(rules.FamilyOf(ip)) != nil {
			d.out.ClusterIPs = append(d.out.ClusterIPs, ip)
		}
	}
	d.out.HealthPort = s.healthPort
	if s.externalRemoved {
		d.problem("ExternalIPsNotAllowed", "spec.externalIPs is not served, as the feature gate AllowServiceExternalIPs is off")
	}
	d.decideBalance()
	d.decidePresent()
	d.decideHolding()
	if d.out.Sleep != nil {
		d.decideIgnored()
		d.decideHTTP()
	}
	if err := d.planPorts(); err != nil {
		d.out = &Plan{Service: rules.Service{Name: d.entry.name, ClusterIPs: d.out.ClusterIPs}, UID: s.uid, Refused: true, Sleep: cannotSleep(s)}
		d.entry.order = nil // it may keep slices that have gone
		d.problem("ServiceTooLarge", "%s: %v", d.whenTooLarge(), err)
	}
	d.decideStage()
	d.decideHosted()
	d.out.Hairpins = distinctIPs(d.out.Hairpins)
	if sleep := d.out.Sleep; sleep != nil {
		sleep.Watch.Here = distinctIPs(sleep.Watch.Here)
	}
	if d.BesideKubeProxy {
		d.shareWithKubeProxy()
	}
	return d.out
}

func (d *draft) whenTooLarge() string {
	if d.BesideKubeProxy {
		return "It cannot sleep"
	}
	return "Connections are refused"
}

func distinctIPs(ips []netip.Addr) []netip.Addr {
	slices.SortFunc(ips, netip.Addr.Compare)
	return slices.Compact(ips)
}

func (d *draft) planPorts() error {
	s := d.entry.service
	if s.addressCount() > maxAddresses {
		return fmt.Errorf("its ports times its addresses exceed %d", maxAddresses)
	}
	d.out.Ports = slices.Grow(d.out.Ports, len(s.ports)*len(d.out.ClusterIPs))
	d.out.Serving = slices.Grow(d.out.Serving, len(s.ports)*len(d.out.ClusterIPs))
	affinityMaps := 0
	sticky := 0
	for _, clusterIP := range d.out.ClusterIPs {
		family := rules.FamilyOf(clusterIP)
		candidates, ok := d.gather(d.entry, family, d.scratch)
		if !ok {
			return errTooManyEntries
		}
		sources := d.sources(family)
		var local []netip.Addr
		held := 0
		for i, port := range s.ports {
			members := d.distinct(candidates[i])
			p := d.planPort(port, clusterIP, members, sources)
			if d.entries > maxEntries {
				return errTooManyEntries
			}
			if d.affinity > 0 {
				affinityMaps += targetPorts(p.Cluster) + targetPorts(p.Local)
				if affinityMaps > maxAffinityMaps {
					return fmt.Errorf("with affinity, its ports times their target ports exceed %d", maxAffinityMaps)
				}
				sticky += len(p.Endpoints())
				if sticky > maxSticky {
					return fmt.Errorf("with affinity, its ports times its endpoints exceed %d", maxSticky)
				}
			}
			if d.waits(port.portID, family) {
				held++
			}
			d.addProbeTargets(port.portID, family, members)
			d.addTapped(port.portID, members)
			d.addWatched(port.portID, members)
			if s.healthPort != 0 {
				local = d.appendLocal(local, members)
			}
		}
		d.out.Health[family] = Health{Served: true, Endpoints: len(distinctIPs(local))}
		if held > 0 && held == len(s.ports)-len(s.ignoredPorts) {
			// Otherwise no load balancer would deliver the connection that wakes it.
			d.out.Health[family].Endpoints = 1
		}
	}
	if len(d.out.Ports) == 0 {
		d.out.Ports, d.out.Serving = nil, nil
	}
	d.dealSlots()
	return nil
}

// appendLocal adds the IPs of the endpoints that count for the health check port.
func (d *draft) appendLocal(ips []netip.Addr, candidates []candidate) []netip.Addr {
	for _, c := range candidates {
		if c.serves() && c.node == d.self {
			ips = append(ips, c.ip)
		}
	}
	return ips
}

func (d *draft) sleepsByItself() bool {
	return d.out.Sleep != nil && d.entry.service.policy.IdleAfter > 0
}

// decideHosted reads the slices themselves. The controller waits for the node of every endpoint that they list, even
// one that gives the Service no port, or is of a family that this node does not serve.
func (d *draft) decideHosted() {
	if d.sleepsByItself() && d.entry.hasEndpoint(func(e endpoint) bool { return d.mayBeHere(candidate{endpoint: &e}) }) {
		d.out.Sleep.Watch.Hosted = true
	}
}

// addWatched lists a port's endpoints, whatever their conditions. A pod that is not ready may still have clients.
func (d *draft) addWatched(port portID, candidates []candidate) {
	if !d.sleepsByItself() {
		return
	}
	watch := &d.out.Sleep.Watch
	ignored := d.entry.service.ignores(port.name)
	for _, c := range candidates {
		if !ignored {
			watch.Endpoints = append(watch.Endpoints, rules.AddressOf(port.protocol, c.address()))
		}
		if c.node == d.self {
			watch.Here = append(watch.Here, c.ip)
		}
	}
}

var errTooManyEntries = fmt.Errorf("its ports times its addresses times its endpoints and source ranges exceed %d", maxEntries)

func targetPorts(pool []netip.AddrPort) int {
	ports := map[uint16]bool{}
	for _, e := range pool {
		ports[e.Port()] = true
	}
	return len(ports)
}

// sources returns who may reach the load balancer IPs of a family. None means anyone.
func (d *draft) sources(family rules.Family) []netip.Prefix {
	s := d.entry.service
	allowed := family.Select(s.sources)
	if slices.ContainsFunc(allowed, func(p netip.Prefix) bool { return p.Bits() == 0 }) {
		return nil
	}
	fromNode := rules.Contains(allowed, d.ips[family])
	for _, ip := range s.balancers {
		if rules.FamilyOf(ip) != family {
			continue
		}
		if len(allowed) == 0 && len(s.sources) > 0 {
			d.problem("SourceRangesLeaveFamilyOpen", "loadBalancerSourceRanges has no %[1]s range, so anyone can reach the %[1]s load balancer IPs", family)
		} else if fromNode {
			// A node that owns the load balancer's IP uses it as its source.
			allowed = append(allowed, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	return tidy(allowed)
}

// planPort adds a port to the plan, unless other Services have all of its addresses.
func (d *draft) planPort(port servicePort, clusterIP netip.Addr, candidates []candidate, sources []netip.Prefix) rules.Port {
	s := d.entry.service
	p := rules.Port{Name: port.name, Family: rules.FamilyOf(clusterIP), Protocol: port.protocol, Affinity: d.affinity}
	p.Resets = d.resets() && p.Protocol == rules.TCP
	id := familyPort{port.portID, p.Family}
	if d.isLate(id, candidates) {
		d.out.late = append(d.out.late, id)
	}
	asleep := d.out.sleeps(id)
	p.Cluster = d.selector(candidates, false, asleep).pool(candidates)
	if s.internalLocal || s.externalLocal {
		p.Local = d.selector(candidates, true, asleep).pool(candidates)
	}
	lenient := d.decideHold(&p, candidates)

	var usesCluster, usesLocal, shortcut bool
	taken := map[rules.Address]bool{}
	for address, kind := range s.frontends(port, clusterIP) {
		if winner := d.claims.winners[address]; winner != d.entry {
			d.problem("AddressConflict", "%s %s is served for Service %s, which claims it too", kind, address, winner.name)
			continue
		}
		if taken[address] {
			continue
		}
		taken[address] = true
		f := d.frontend(&p, kind, lenient)
		f.Address = address
		if kind == rules.LoadBalancerIP {
			f.Sources = sources
		}
		p.Frontends = append(p.Frontends, f)
		usesCluster = usesCluster || f.Route == rules.ToCluster
		usesLocal = usesLocal || f.Route == rules.ToLocal
		shortcut = shortcut || f.Shortcut
		d.entries += 1 + len(p.Cluster) + len(f.Sources)
	}
	if len(p.Frontends) == 0 {
		return rules.Port{}
	}
	d.entries += len(p.Ignore)
	if !usesCluster && !shortcut {
		p.Cluster = nil
	}
	if !usesLocal {
		p.Local = nil
	}
	d.addHairpins(&p, candidates, shortcut)
	d.addMembers(&p, candidates)

	d.out.Ports = append(d.out.Ports, p)
	d.out.Serving = append(d.out.Serving, serving(candidates, p.Cluster, asleep))
	return p
}

// serving returns the endpoints to which a flow may go on. They include the pool, and most often are no more than that.
func serving(candidates []candidate, pool []netip.AddrPort, asleep bool) []netip.AddrPort {
	keepsFlows := func(c candidate) bool { return (c.ready || c.serving) && (!c.terminating || !asleep) }
	count := 0
	for _, c := range candidates {
		if keepsFlows(c) {
			count++
		}
	}
	if count == len(pool) {
		return pool
	}
	return addresses(candidates, keepsFlows)
}

// frontend decides where a kind of address leads. lenient is set while load balancers may still
// send this node connections that it has no endpoint for.
func (d *draft) frontend(p *rules.Port, kind rules.Kind, lenient bool) rules.Frontend {
	s := d.entry.service
	f := rules.Frontend{Kind: kind, Route: rules.ToCluster, Masquerade: rules.Always}
	local := s.externalLocal
	if kind == rules.ClusterIP {
		local = s.internalLocal
		if !d.MasqueradeAll {
			f.Masquerade = rules.Never
			if d.node.Stack(p.Family).Pods.Exists() {
				f.Masquerade = rules.UnlessPod
			}
		}
	}
	switch {
	case len(p.Cluster) == 0:
		return rules.Frontend{Kind: kind, Route: rules.Refuse}
	case !local:
		return f
	case len(p.Local) > 0:
		f.Route = rules.ToLocal
	case kind == rules.ClusterIP || !lenient:
		f.Route = rules.Drop
	}
	f.Shortcut = kind != rules.ClusterIP
	if f.Route == rules.Drop || f.Shortcut && f.Route == rules.ToLocal {
		f.Masquerade = rules.Never
	}
	return f
}

// mayBeHere reports whether an endpoint is on this node, or names none.
func (p *place) mayBeHere(c candidate) bool { return c.node == p.self || c.node == noNode }

// addHairpins lists the endpoints that can reach themselves through this node without being
// masqueraded otherwise: those that are or may be here, and any pod that takes a shortcut.
func (d *draft) addHairpins(p *rules.Port, candidates []candidate, shortcut bool) {
	for _, c := range candidates {
		if (shortcut || d.mayBeHere(c)) && (rules.InPool(p.Cluster, c.address()) || rules.InPool(p.Local, c.address())) {
			d.out.Hairpins = append(d.out.Hairpins, c.ip)
		}
	}
}
