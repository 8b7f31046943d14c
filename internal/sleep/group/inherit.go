package group

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// inherit gives each Service its defaults, and the policy that follows.
func (n *Namespace) inherit() {
	leaders := map[workload.Ref]*Service{}
	for _, s := range n.Services {
		for _, r := range n.withPartners(s.Targets) {
			if (leaders[r] == nil || leaders[r].yieldsTo(s)) && s.ownPolicy.TakesPart() && !s.Headless {
				leaders[r] = s
			}
		}
	}
	for _, s := range n.Services {
		s.kept = !slices.ContainsFunc(s.Uses, n.maySleep)
		if settings := n.objects.Settings; settings != nil {
			s.take(n.offeredTo(s, settings.Defaults, leaders))
		} else {
			s.take(annotation.InheritedBy(s.Annotations))
		}
		s.Policy = annotation.ParseWith(s.Annotations, s.inherited)
		s.State = s.Policy.State
		s.Unknown = annotation.Unknown(s.Annotations, s.inherited)
	}
	if n.defaults.TakesPart() {
		for _, s := range n.Services {
			onlyWay := slices.ContainsFunc(s.Targets, func(r workload.Ref) bool { return !n.isServed(r) && n.maySleep(r) })
			isKept := slices.ContainsFunc(s.Targets, func(r workload.Ref) bool { return n.whyKept(r) != nil })
			s.leftOut = s.Operated != "" || s.Headless && onlyWay || !s.Passive && isKept
		}
	}
}

// yieldsTo reports whether a Service only adds its windows to the settings of another, which has opted in by name.
func (s *Service) yieldsTo(other *Service) bool {
	return s.ownPolicy.ScheduleAlone && !other.ownPolicy.ScheduleAlone
}

// offeredTo returns the Namespace's defaults and, for a Service that has not opted in, over them the annotations of
// one that has, for the same workload.
func (n *Namespace) offeredTo(s *Service, defaults annotation.Defaults, leaders map[workload.Ref]*Service) annotation.Defaults {
	if s.kept && !s.ownPolicy.TakesPart() && n.defaults.Together && n.defaults.IdleAfter > 0 && slices.ContainsFunc(s.Targets, n.isKeptByItsPods) {
		// Its use is still its unit's. The nodes watch an observed Service, and do not hold it.
		return defaults.With(map[string]string{annotation.Observe: "true"})
	}
	if s.kept {
		// No default could make it sleep, and one might have its connections held in vain.
		if !s.ownPolicy.TakesPart() {
			return nil
		}
		defaults = maps.Clone(defaults)
		delete(defaults, annotation.Together)
	}
	at := slices.IndexFunc(s.Targets, func(r workload.Ref) bool { return leaders[r] != nil })
	if at < 0 || s.ownPolicy.TakesPart() && !s.yieldsTo(leaders[s.Targets[at]]) {
		return defaults
	}
	leader := leaders[s.Targets[at]]
	following := defaults.With(leader.owners)
	if _, chosen := following[annotation.IgnorePorts]; !chosen && leader.hasOnlyPortsIgnoredBy(leader.ownPolicy) {
		following[annotation.IgnorePorts] = "none" // ports with such names are what this workload is for
	}
	if _, chosen := leader.owners[annotation.IgnorePorts]; chosen && len(leader.ownPolicy.Errors) == 0 {
		following[annotation.IgnorePorts] = s.portsIgnoredAfter(leader)
	}
	// To follow must not put a workload to sleep that nobody has opted in.
	covered := !slices.ContainsFunc(s.Targets, func(r workload.Ref) bool { return leaders[r] == nil })
	if covered || annotation.ParseWith(nil, defaults).TakesPart() || s.hasOnlyPortsIgnoredBy(annotation.ParseWith(s.owners, following)) {
		return following
	}
	return defaults
}

// portsIgnoredAfter returns ignore-ports for a Service that follows another. A name means the same on both. The
// number of one of the leader's ports stands for where that leads: port 80 may be for admins there, and for all here.
func (s *Service) portsIgnoredAfter(leader *Service) string {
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

func (s *Service) hasOnlyPortsIgnoredBy(policy *annotation.Policy) bool {
	return len(s.Spec.Ports) > 0 && !slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return !policy.Ignores(p) })
}

// take makes the defaults a Service's own, unless they would mean nothing to it.
func (s *Service) take(offered annotation.Defaults) {
	policy := s.ownPolicy
	if len(offered) > 0 {
		policy = annotation.ParseWith(s.owners, offered)
	}
	s.Passive = s.Headless || !s.ownPolicy.TakesPart() && s.hasOnlyPortsIgnoredBy(policy)
	faulty := len(policy.Errors) > 0 || annotation.Unknown(nil, offered) != nil
	if !s.Passive && (policy.TakesPart() || policy.Together || faulty) {
		s.inherited = offered
	}
}
