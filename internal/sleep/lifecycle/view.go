package lifecycle

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A view is a namespace's objects, with the ties between them worked out.
type view struct {
	Limits
	namespace string
	services  []*service // sorted
	byName    map[string]*service
	workloads map[Ref]*Workload
	// users has the Services that select, target or have recorded each workload.
	users map[Ref][]*service
	// owned has the workloads that speak for each owner.
	owned map[Ref][]*Workload
	// operated has the workloads that are left to their operators.
	operated map[Ref]Operated
	policies []*networkingv1.NetworkPolicy
	// volumeDeleters are the workloads that must never be scaled down, sorted.
	volumeDeleters []*Workload
	// scalers has the ScaledObject of each workload that has one.
	scalers  map[Ref]*Workload
	strays   []*service
	defaults annotation.Defaults
	unit     unit
}

func newView(o Objects, limits Limits) *view {
	v := &view{
		Limits: limits, namespace: o.Namespace, policies: o.Policies, defaults: o.Defaults, scalers: map[Ref]*Workload{}, operated: map[Ref]Operated{},
		byName: map[string]*service{}, workloads: map[Ref]*Workload{}, users: map[Ref][]*service{}, owned: map[Ref][]*Workload{},
	}
	index := labelIndex{all: o.Workloads, byLabel: map[label][]*Workload{}}
	for _, w := range o.Workloads {
		v.workloads[w.Ref()] = w
		index.add(w)
		if w.speaksForOwner() {
			v.owned[w.Owner] = append(v.owned[w.Owner], w)
		}
		if w.DeletesVolumes {
			v.volumeDeleters = append(v.volumeDeleters, w)
		}
		// KEDA admits only one for a workload.
		if w.Scaler != nil && (v.scalers[w.Scaler.Target] == nil || w.Name < v.scalers[w.Scaler.Target].Name) {
			v.scalers[w.Scaler.Target] = w
		}
	}
	slices.SortFunc(v.volumeDeleters, func(a, b *Workload) int { return compareRefs(a.Ref(), b.Ref()) })
	for _, object := range o.Services {
		s := &service{Service: object, owners: annotation.OwnersOf(object.Annotations)}
		s.ownPolicy = annotation.ParseWith(s.owners, nil)
		_, labelled := s.Labels[corev1.IsHeadlessService]
		s.headless = labelled || s.Spec.ClusterIP == "" || s.Spec.ClusterIP == corev1.ClusterIPNone
		v.services = append(v.services, s)
		v.byName[s.Name] = s
	}
	slices.SortFunc(v.services, func(a, b *service) int { return strings.Compare(a.Name, b.Name) })
	v.findOperated()
	for _, s := range v.services {
		v.findTargets(s, index.candidates(s.Spec.Selector))
	}
	v.inherit(o)
	v.findUnit()
	for _, s := range v.services {
		v.addUser(s)
		for _, d := range v.dependencies(s) {
			d.dependents = append(d.dependents, s)
		}
	}
	for _, slice := range o.Slices {
		if s := v.byName[slice.Service]; s != nil {
			s.addSlice(slice)
		}
	}
	for _, binding := range o.Bindings {
		if s := v.byName[binding.Service]; s != nil && binding.SendsToPods {
			s.podBindings = append(s.podBindings, binding.Name)
		}
	}
	for _, s := range v.services {
		slices.Sort(s.nodes)
		s.nodes = slices.Compact(s.nodes)
		s.siblings = v.siblingsOf(s)
		s.pausedBy = s.pauser()
		if s.isStray() {
			v.strays = append(v.strays, s)
		}
	}
	return v
}
