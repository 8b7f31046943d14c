package group

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A client finds the pods of a headless Service in DNS, where a workload that sleeps has no address. No connection can
// wake that workload, so it must be up whenever its clients are. This file finds them.

// findDialers notes the workloads whose pod templates name each headless Service.
func (n *Namespace) findDialers() {
	for _, s := range n.Services {
		if !s.Headless || len(s.selects) == 0 {
			continue
		}
		for _, w := range n.ordered {
			if w.Dials(s.Service) {
				s.Dialers = append(s.Dialers, w)
			}
		}
	}
}

// tiePeers joins the workloads that are behind a headless Service with each other, and with those that dial it.
func (n *Namespace) tiePeers(sets disjointSets) {
	for _, s := range n.Services {
		if peers := n.peersOf(s); len(peers) > 1 {
			for _, r := range peers {
				sets.join(peers[0], r)
			}
			n.peers = append(n.peers, peers...)
		}
	}
	n.peers = workload.Distinct(n.peers)
}

// peersOf leaves out the workloads that may not sleep, and returns none for a Service that is only for metrics.
func (n *Namespace) peersOf(s *Service) (peers []workload.Ref) {
	if !s.Headless || s.hasOnlyPortsIgnoredBy(n.policyOfHeadless(s)) {
		return nil
	}
	peers = slices.DeleteFunc(slices.Clone(s.selects), func(r workload.Ref) bool { return !n.mayBePeer(r) })
	if len(peers) == 0 {
		return nil
	}
	for _, w := range s.Dialers {
		if r := n.TopOf(w.Ref()); n.mayBePeer(r) {
			peers = append(peers, r)
		}
	}
	return workload.Distinct(peers)
}

// mayBePeer admits a workload that has only headless Services if its Namespace has opted in.
func (n *Namespace) mayBePeer(r workload.Ref) bool {
	isHeadless := func(s *Service) bool { return s.Headless }
	return n.maySleep(r) && (n.isTarget(r) || n.defaults.TakesPart() && !n.isServed(r) && slices.ContainsFunc(n.users[r], isHeadless))
}

func (n *Namespace) policyOfHeadless(s *Service) *annotation.Policy {
	if n.objects.Settings == nil {
		return s.ownPolicy
	}
	return annotation.ParseWith(s.owners, n.objects.Settings.Defaults)
}

// findHeadlessClients finds what a group that is no unit must do for its headless Services.
func (g *Group) findHeadlessClients() {
	// The pods of an operator's kind talk to each other through its Services, as a database's replicas do.
	needsPodList := slices.ContainsFunc(g.peers, g.Sleeps) || slices.ContainsFunc(g.Sleepers, func(r workload.Ref) bool {
		return g.Workloads[r] != nil && g.Workloads[r].IsOperators && !g.Workloads[r].HasTemplate
	})
	for _, s := range g.Bystanders {
		if !s.Headless {
			continue
		}
		policy := g.policyOfHeadless(s)
		needsPodList = needsPodList || slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return !policy.Ignores(p) && !g.seesUseOf(s, p) })
		for _, w := range s.Dialers {
			if (w.Kind == workload.Job || w.Kind == workload.CronJob) && !g.Sleeps(w.Ref()) && !slices.Contains(g.Jobs, w) {
				g.Jobs = append(g.Jobs, w)
			}
		}
	}
	if needsPodList && !g.IsUnit {
		g.PodList = annotation.PodListOf(g.Members[0].Name)
	}
}

// seesUseOf reports whether the nodes watch a headless Service's port on each of its workloads, because a member leads there too.
func (g *Group) seesUseOf(headless *Service, port corev1.ServicePort) bool {
	for _, w := range headless.templates {
		r := g.TopOf(w.Ref())
		target := func(p corev1.ServicePort) (_ corev1.ServicePort) {
			protocol := cmp.Or(p.Protocol, corev1.ProtocolTCP)
			return corev1.ServicePort{Protocol: protocol, TargetPort: w.ResolvePort(p.TargetPort, protocol)}
		}
		leadsThere := func(s *Service) bool {
			return g.IsMember(s) && slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return target(p) == target(port) })
		}
		if g.Sleeps(r) && !slices.ContainsFunc(g.users[r], leadsThere) {
			return false
		}
	}
	return len(headless.templates) > 0
}
