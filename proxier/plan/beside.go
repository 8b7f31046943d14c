package plan

import (
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/rules"
)

// healthPortName cannot be that of a Service's own port, which has no capitals.
const healthPortName = "healthCheck"

// shareWithKubeProxy decides which of the two proxies serves a Service that has been planned.
func (d *draft) shareWithKubeProxy() {
	out := d.out
	if !d.goesAhead() {
		out.LeftToKubeProxy = true
		for i := range out.Ports {
			out.Ports[i].MayQueue = false
		}
		if s := d.entry.service; !s.policy.Holds() && len(s.policy.Errors) == 0 && !s.traffic.Any() {
			out.Problems = nil // they are not ours to tell
		}
		return
	}
	// The ports that a cluster IP lacks stay kube-proxy's.
	out.ahead = &rules.Service{Name: out.Name, Hairpins: out.Hairpins, Ports: slices.Concat(out.Ports, d.healthPorts())}
}

// goesAhead reports whether the Service needs our rules, or lately did.
func (d *draft) goesAhead() bool {
	g := d.entry.wakeTimers
	if g == nil || d.out.Refused {
		return false
	}
	if g.needsUs {
		g.neededUntil = d.Now
	}
	// The earlier agent may have been in the middle of the time that follows a wake.
	if g.neededUntil.IsZero() && slices.ContainsFunc(d.out.Ports, d.isInherited) {
		g.neededUntil = d.InheritedAt
	}
	// kube-proxy does not use an endpoint that only this node has found ready.
	releasedEarly := slices.ContainsFunc(d.out.Sleep.ProbeTargets, func(t ProbeTarget) bool { return len(t.Passed) > 0 })
	g.needsUs = d.out.asleep || d.out.Held() || releasedEarly
	// Nor can it learn which endpoints we have bound clients to, so those stay ours for as long as was promised.
	grace := max(forwardingAfterWake, d.entry.service.affinity)
	d.out.BeyondKubeProxy = g.needsUs || g.hasWaiters
	return d.out.BeyondKubeProxy || len(g.ports) > 0 || d.Before(g.neededUntil.Add(grace))
}

func (d *draft) isInherited(p rules.Port) bool {
	return slices.ContainsFunc(p.Frontends, func(f rules.Frontend) bool { return rules.Has(d.Inherited, f.IP) })
}

// healthPorts lead a load balancer's checks to the agent. kube-proxy would fail them on every node while the
// Service sleeps, and then no connection would come to wake it.
func (d *draft) healthPorts() (ports []rules.Port) {
	for _, stack := range d.node.Stacks {
		address := rules.Address{IP: stack.Family.Unspecified(), Protocol: rules.TCP, Port: d.out.HealthPort}
		if address.Port == 0 || !d.out.Health[stack.Family].Served || !stack.Unidler.IsValid() || d.claims.winners[address] != nil {
			continue
		}
		ports = append(ports, rules.Port{
			Name: healthPortName, Family: stack.Family, Protocol: rules.TCP, Cluster: []netip.AddrPort{stack.Unidler},
			Frontends: []rules.Frontend{{Address: address, Kind: rules.NodePort, Route: rules.ToCluster}},
		})
	}
	return ports
}
