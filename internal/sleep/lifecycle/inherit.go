package lifecycle

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A Namespace is what the lifecycle reads of one.
type Namespace struct {
	metav1.ObjectMeta
	Defaults annotation.Defaults
	// Refused is set if it has annotations of ours, and may not.
	Refused bool
}

// OfNamespace converts a Namespace. kube-system has no defaults: they would put the cluster's DNS to sleep, and
// the controller itself.
func OfNamespace(o *corev1.Namespace) *Namespace {
	n := &Namespace{ObjectMeta: metav1.ObjectMeta{Name: o.Name, ResourceVersion: o.ResourceVersion}}
	defaults := annotation.NamespaceDefaults(o.Annotations)
	switch {
	case len(defaults) == 0:
	case o.Name == metav1.NamespaceSystem:
		n.Refused = true
	default:
		n.Defaults = defaults
	}
	return n
}

// inherit gives each Service its defaults, and the policy that follows.
func (v *view) inherit(o Objects) {
	leaders := map[Ref]*service{}
	for _, s := range v.services {
		for _, r := range s.targets {
			if leaders[r] == nil && s.ownPolicy.TakesPart() && !s.headless {
				leaders[r] = s
			}
		}
	}
	for _, s := range v.services {
		offered := annotation.InheritedBy(s.Annotations)
		if !o.DefaultsUnknown {
			offered = v.offeredTo(s, o.Defaults, leaders)
		}
		s.take(offered)
	}
	v.explainHeadless(o.Defaults)
	for _, s := range v.services {
		s.policy = annotation.ParseWith(s.Annotations, s.inherited)
		s.stored = s.policy.State
		s.unknown = annotation.Unknown(s.Annotations, s.inherited)
	}
}

// offeredTo returns the Namespace's defaults and, for a Service that has not opted in, over them the annotations of
// one that has, for the same workload.
func (v *view) offeredTo(s *service, defaults annotation.Defaults, leaders map[Ref]*service) annotation.Defaults {
	if !slices.ContainsFunc(slices.Concat(s.selects, s.targets), v.maySleep) {
		// No default could make it sleep, and one might have its connections held in vain.
		if !s.ownPolicy.TakesPart() {
			return nil
		}
		defaults = maps.Clone(defaults)
		delete(defaults, annotation.Together)
	}
	at := slices.IndexFunc(s.targets, func(r Ref) bool { return leaders[r] != nil })
	if s.ownPolicy.TakesPart() || at < 0 {
		return defaults
	}
	leader := leaders[s.targets[at]]
	following := defaults.With(leader.owners)
	if _, chosen := following[annotation.IgnorePorts]; !chosen && leader.ignoresAllPorts(leader.ownPolicy) {
		following[annotation.IgnorePorts] = "none" // ports with such names are what this workload is for
	}
	if _, chosen := leader.owners[annotation.IgnorePorts]; chosen && len(leader.ownPolicy.Errors) == 0 {
		following[annotation.IgnorePorts] = s.portsIgnoredAfter(leader)
	}
	// To follow must not put a workload to sleep that nobody has opted in.
	covered := !slices.ContainsFunc(s.targets, func(r Ref) bool { return leaders[r] == nil })
	if covered || annotation.ParseWith(nil, defaults).TakesPart() || s.ignoresAllPorts(annotation.ParseWith(s.owners, following)) {
		return following
	}
	return defaults
}

// portsIgnoredAfter returns ignore-ports for a Service that follows another. A name means the same on both. The
// number of one of the leader's ports stands for where that leads: port 80 may be for admins there, and for all here.
func (s *service) portsIgnoredAfter(leader *service) string {
	ignores := leader.ownPolicy.Ignores
	var ignored []string
	for _, port := range s.Spec.Ports {
		alike := slices.DeleteFunc(slices.Clone(leader.Spec.Ports), func(p corev1.ServicePort) bool {
			return p.TargetPort != port.TargetPort || p.Protocol != port.Protocol
		})
		byTarget := len(alike) > 0 && !slices.ContainsFunc(alike, func(p corev1.ServicePort) bool { return !ignores(p) })
		leaderHasNumber := slices.ContainsFunc(leader.Spec.Ports, func(p corev1.ServicePort) bool { return p.Port == port.Port })
		if byTarget || ignores(corev1.ServicePort{Name: port.Name}) || ignores(port) && !leaderHasNumber {
			ignored = append(ignored, cmp.Or(port.Name, fmt.Sprint(port.Port)))
		}
	}
	return cmp.Or(strings.Join(ignored, ","), "none")
}

func (v *view) maySleep(r Ref) bool {
	_, operated := v.operated[r]
	return !operated && (v.workloads[r] == nil || !v.workloads[r].NeverSleeps)
}

func (s *service) ignoresAllPorts(policy *annotation.Policy) bool {
	return len(s.Spec.Ports) > 0 && !slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return !policy.Ignores(p) })
}

// take makes the defaults a Service's own, unless they would mean nothing to it.
func (s *service) take(offered annotation.Defaults) {
	policy := s.ownPolicy
	if len(offered) > 0 {
		policy = annotation.ParseWith(s.owners, offered)
	}
	s.passive = s.headless || !s.ownPolicy.TakesPart() && s.ignoresAllPorts(policy)
	faulty := len(policy.Errors) > 0 || annotation.Unknown(nil, offered) != nil
	if !s.passive && (policy.TakesPart() || policy.Together || faulty) {
		s.inherited = offered
	}
}

// explainHeadless hands the defaults to a headless Service that is the only way to its workload. It will not
// sleep, and with them it says so.
func (v *view) explainHeadless(defaults annotation.Defaults) {
	if !annotation.ParseWith(nil, defaults).TakesPart() || slices.ContainsFunc(v.services, func(s *service) bool { return s.inherited.Together() }) {
		return
	}
	served := v.served()
	for _, s := range v.services {
		if s.headless && slices.ContainsFunc(s.targets, func(r Ref) bool { return !served[r] && v.maySleep(r) }) {
			s.inherited = defaults
		}
	}
}

// served has the workloads behind the Services that can hold a connection.
func (v *view) served() map[Ref]bool {
	served := map[Ref]bool{}
	for _, s := range v.services {
		for _, r := range slices.Concat(s.selects, s.targets) {
			served[r] = served[r] || !s.passive
		}
	}
	return served
}

// inheritance returns what makes a Service's defaults known to the nodes, or takes them back.
func (s *service) inheritance() transition {
	if s.leavesUnit() {
		return transition{} // they are the only record that it has to wake
	}
	t := transition{annotation.Inherited: s.inherited.Encode()}
	if _, had := s.Annotations[annotation.Inherited]; had && !s.policy.TakesPart() {
		t[annotation.AwakeUntil] = ""
		if !s.hasSleepState() {
			t[annotation.UnidleTargets] = ""
		}
	}
	return t
}
