package group

import (
	"errors"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// ErrLeftToOthers is NoTargets of a Service with targets: none.
var ErrLeftToOthers = errors.New("its targets are none, so scaling is left to others")

func (n *Namespace) findTargets(s *Service, candidates []*workload.Workload) {
	var lacksPort *workload.Workload
	s.templates, lacksPort = s.selected(candidates)
	s.remembered = n.CountsOf(annotation.WorkloadsOf(s.Service)).Refs()
	unknownOwner := n.findSelected(s)
	switch {
	case s.ownPolicy.NoTargets:
		s.NoTargets = ErrLeftToOthers
	case len(s.ownPolicy.Targets) > 0:
		s.Targets, s.NoTargets = n.namedTargets(s)
	default:
		if s.LacksPort = lacksPort; unknownOwner != (workload.Ref{}) {
			s.Operated = "its pods are controlled by " + unknownOwner.InFull()
		}
		for _, r := range s.selects {
			if w := n.Workloads[r]; w != nil && w.Owner != (workload.Ref{}) && !n.named[r] {
				s.Operated = w.ControlledBy()
			} else {
				s.Targets = append(s.Targets, r)
			}
		}
		if len(s.Targets) == 0 {
			s.NoTargets = errors.New("its selector matches no workload that may be scaled")
		}
	}
	s.Uses = workload.Distinct(slices.Concat(s.selects, s.Targets))
	for _, r := range s.Uses {
		n.users[r] = append(n.users[r], s)
	}
}

// findSelected goes by the pod templates that a Service selects or else by what it remembers, and follows their owners.
// It returns an owner of its pods whose kind cannot be stopped, or zero.
func (n *Namespace) findSelected(s *Service) (unknownOwner workload.Ref) {
	for _, w := range s.templates {
		s.selects = append(s.selects, n.TopOf(w.Ref()))
	}
	remembered := s.remembered
	if len(s.templates) > 0 {
		remembered = nil
	}
	for _, r := range remembered {
		switch {
		case n.Allows(r) != nil:
			unknownOwner = r
		case n.Workloads[r] != nil || !n.Watches(r):
			s.selects = append(s.selects, n.TopOf(r))
		}
	}
	s.selects = workload.Distinct(s.selects)
	return unknownOwner
}

// selected returns the workloads whose pods are a Service's endpoints. A pod with none of the named target
// ports is not, as a worker that has the web pods' labels. lacksPort may be such a worker all the same.
func (s *Service) selected(candidates []*workload.Workload) (selected []*workload.Workload, lacksPort *workload.Workload) {
	matched := slices.DeleteFunc(slices.Clone(candidates), func(w *workload.Workload) bool { return !w.SelectedBy(s.Spec.Selector) })
	slices.SortFunc(matched, func(a, b *workload.Workload) int { return workload.CompareRefs(a.Ref(), b.Ref()) })
	most := 0
	for _, w := range matched {
		most = max(most, w.PortsServed(s.Spec.Ports))
	}
	for _, w := range matched {
		served := w.PortsServed(s.Spec.Ports)
		// If none has a port, it may be that of a sidecar which is added to each pod.
		if served == 0 && most > 0 {
			continue
		}
		selected = append(selected, w)
		if served < most || served == 0 && len(s.Spec.Ports) > 0 {
			lacksPort = w
		}
	}
	return selected, lacksPort
}

func (n *Namespace) namedTargets(s *Service) (targets []workload.Ref, err error) {
	for _, t := range s.ownPolicy.Targets {
		r, err := n.RefOf(t)
		if err != nil {
			return nil, err
		}
		if n.Watches(r) && n.Workloads[r] == nil {
			return nil, fmt.Errorf("its target %s does not exist", r)
		}
		targets = append(targets, r)
	}
	return targets, nil
}

type label struct{ key, value string }

// A labelIndex spares matching every Service against every workload.
type labelIndex struct {
	all     []*workload.Workload
	byLabel map[label][]*workload.Workload
	// added has the keys that pods may have, though their templates do not.
	added map[string]bool
}

func newLabelIndex(all []*workload.Workload) labelIndex {
	x := labelIndex{all, map[label][]*workload.Workload{}, map[string]bool{appsv1.PodIndexLabel: true, appsv1.StatefulSetPodNameLabel: true}}
	for _, w := range all {
		for _, key := range w.AddedLabels {
			x.added[key] = true
		}
		for key, value := range w.PodLabels {
			x.byLabel[label{key, value}] = append(x.byLabel[label{key, value}], w)
		}
	}
	return x
}

// candidates returns at least the workloads that a selector matches.
func (x labelIndex) candidates(selector map[string]string) []*workload.Workload {
	fewest := x.all
	for key, value := range selector {
		with := x.byLabel[label{key, value}]
		if !x.added[key] && len(with) < len(fewest) {
			fewest = with
		}
	}
	return fewest
}
