package lifecycle

import (
	"errors"
	"fmt"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func (v *view) findTargets(s *service, candidates []*Workload) {
	selected, doubt := s.selected(candidates)
	s.selects = selected
	if len(s.ownPolicy.Targets) == 0 && !s.ownPolicy.NoTargets {
		s.targetsInDoubt = doubt
		selected, s.keptByOperator = v.withoutOperated(selected)
	}
	s.targets, s.noTargets = v.targetsOf(s, selected)
	s.atZero = len(s.targets) > 0 && !slices.ContainsFunc(s.targets, func(r Ref) bool { return !v.knownAtZero(r) })
}

// selected returns the workloads whose pods are a Service's endpoints. A pod with none of the named target
// ports is not, as a worker that has the web pods' labels. doubt names one that may be such a worker all the same.
func (s *service) selected(candidates []*Workload) (refs []Ref, doubt error) {
	matched := slices.DeleteFunc(slices.Clone(candidates), func(w *Workload) bool { return !w.selectedBy(s.Spec.Selector) })
	slices.SortFunc(matched, func(a, b *Workload) int { return compareRefs(a.Ref(), b.Ref()) })
	most := 0
	for _, w := range matched {
		most = max(most, w.portsServed(s.Spec.Ports))
	}
	for _, w := range matched {
		served := w.portsServed(s.Spec.Ports)
		// If none has a port, it may be that of a sidecar which is added to each pod.
		if served == 0 && most > 0 {
			continue
		}
		refs = append(refs, w.Ref())
		if served < most || served == 0 && len(s.Spec.Ports) > 0 {
			doubt = refuse("%s lacks a port that the Service names; say which workloads are to sleep in %s", w.Ref(), annotation.Targets)
		}
	}
	return refs, doubt
}

func (v *view) targetsOf(s *service, selected []Ref) (targets []Ref, err error) {
	switch {
	case s.ownPolicy.NoTargets:
		return nil, errors.New("its targets are none, so scaling is left to others")
	case s.keptByOperator != nil && len(selected) == 0:
		return nil, s.keptByOperator
	case len(s.ownPolicy.Targets) == 0 && len(selected) == 0:
		return nil, fmt.Errorf("its selector matches no Deployment, StatefulSet or ReplicaSet; name one in %s", annotation.Targets)
	case len(s.ownPolicy.Targets) == 0:
		return selected, nil
	}
	for _, t := range s.ownPolicy.Targets {
		r, err := v.refOf(t)
		if err != nil {
			return nil, err
		}
		if r.Watched() && v.workloads[r] == nil {
			return nil, fmt.Errorf("its target %s does not exist", r)
		}
		targets = append(targets, r)
	}
	return targets, nil
}

func (v *view) knownAtZero(r Ref) bool { return v.workloads[r] != nil && v.workloads[r].Replicas == 0 }

// addUser finds a Service's companions, and notes all that it has to do with.
func (v *view) addUser(s *service) {
	for _, t := range s.stored.Targets {
		if r, err := v.refOf(t); err == nil {
			s.recorded = append(s.recorded, r)
		}
	}
	if s.sleepsWithUnit() {
		s.companions = slices.DeleteFunc(slices.Clone(v.unit.sleepers), func(r Ref) bool { return slices.Contains(s.targets, r) })
	}
	s.companions = slices.Concat(s.companions, v.scalersOf(s.sleepers()))
	for _, r := range distinctRefs(slices.Concat(s.selects, s.sleepers(), s.recorded)) {
		v.users[r] = append(v.users[r], s)
		if slices.Contains(s.selects, r) || !slices.Contains(s.companions, r) {
			s.uses = append(s.uses, r)
		}
	}
}
