package controller

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// objects are those of one namespace. Nothing that ties Services together reaches beyond it.
type objects struct {
	services  []*corev1.Service
	slices    []*discoveryv1.EndpointSlice
	workloads []*workload
	policies  []*networkingv1.NetworkPolicy
}

// A view is a namespace's objects, with the ties between them worked out.
type view struct {
	Limits
	services  []*service // sorted
	byName    map[string]*service
	workloads map[ref]*workload
	// users has the Services that select, target or have recorded each workload.
	users    map[ref][]*service
	policies []*networkingv1.NetworkPolicy
	// volumeDeleters are the workloads that must never be scaled down, sorted.
	volumeDeleters []*workload
}

type service struct {
	*corev1.Service
	policy *annotation.Policy

	// A step changes only the two fields above, so others may read those below meanwhile.
	key rules.Name
	// headless Services have no address of their own at which a connection could be held.
	headless bool
	// targets are what it would put to sleep; if it has none, noTargets says why.
	targets   []ref
	noTargets error
	// recorded is what its state had when the view was made.
	recorded []annotation.Target
	// uses has targets, and whatever else it selects or has recorded.
	uses         []ref
	ready        bool
	placeholders []*discoveryv1.EndpointSlice
	dependents   []*service
}

func newView(o objects, limits Limits) *view {
	v := &view{Limits: limits, byName: map[string]*service{}, workloads: map[ref]*workload{}, users: map[ref][]*service{}, policies: o.policies}
	index := labelIndex{all: o.workloads, byLabel: map[label][]*workload{}}
	for _, w := range o.workloads {
		v.workloads[w.ref()] = w
		index.add(w)
		if w.deletesVolumes {
			v.volumeDeleters = append(v.volumeDeleters, w)
		}
	}
	slices.SortFunc(v.volumeDeleters, func(a, b *workload) int { return compareRefs(a.ref(), b.ref()) })
	for _, object := range o.services {
		s := &service{Service: object, policy: annotation.Parse(object.Annotations)}
		s.key, s.headless = rules.Name{Namespace: s.Namespace, Name: s.Name}, s.Spec.ClusterIP == "" || s.Spec.ClusterIP == corev1.ClusterIPNone
		v.services, v.byName[s.Name] = append(v.services, s), s
	}
	slices.SortFunc(v.services, func(a, b *service) int { return strings.Compare(a.Name, b.Name) })
	for _, s := range v.services {
		v.findTargets(s, index.candidates(s.Spec.Selector))
		for _, d := range v.dependencies(s) {
			d.dependents = append(d.dependents, s)
		}
	}
	for _, slice := range o.slices {
		if s := v.byName[slice.Labels[discoveryv1.LabelServiceName]]; s == nil {
			continue
		} else if slice.Labels[discoveryv1.LabelManagedBy] == plan.ManagedBy {
			s.placeholders = append(s.placeholders, slice)
		} else if slices.ContainsFunc(slice.Endpoints, isReady) {
			s.ready = true
		}
	}
	return v
}

func isReady(e discoveryv1.Endpoint) bool {
	return ptr.Deref(e.Conditions.Ready, true) && !ptr.Deref(e.Conditions.Terminating, false)
}

func compareRefs(a, b ref) int { return strings.Compare(a.String(), b.String()) }

func (v *view) findTargets(s *service, workloads []*workload) {
	for _, w := range workloads {
		if w.selectedBy(s.Spec.Selector) {
			s.uses = append(s.uses, w.ref())
		}
	}
	slices.SortFunc(s.uses, compareRefs)
	switch {
	case s.policy.NoTargets:
		s.noTargets = errors.New("its targets are none, so scaling is left to others")
	case len(s.policy.Targets) > 0:
		for _, t := range s.policy.Targets {
			r, err := v.refOf(t)
			if err == nil && slices.Contains(builtinKinds, r.kind) && v.workloads[r] == nil {
				err = fmt.Errorf("its target %s does not exist", r)
			}
			if s.targets = append(s.targets, r); err != nil {
				s.targets, s.noTargets = nil, err
				break
			}
		}
	case len(s.uses) == 0:
		s.noTargets = fmt.Errorf("its selector matches no Deployment, StatefulSet or ReplicaSet; name one in %s", annotation.Targets)
	default:
		s.targets = slices.Clone(s.uses)
	}
	s.uses = append(s.uses, s.targets...)
	s.recorded = s.policy.State.Targets
	s.uses = append(s.uses, v.recordedRefs(s)...)
	slices.SortFunc(s.uses, compareRefs)
	s.uses = slices.Compact(s.uses)
	for _, r := range s.uses {
		v.users[r] = append(v.users[r], s)
	}
}

func (v *view) recordedRefs(s *service) (refs []ref) {
	for _, t := range s.recorded {
		if r, err := v.refOf(t); err == nil {
			refs = append(refs, r)
		}
	}
	return refs
}

func (v *view) dependencies(s *service) (found []*service) {
	for _, name := range s.policy.DependsOn {
		if d := v.byName[name]; d != nil && d != s {
			found = append(found, d)
		}
	}
	return found
}

// siblings returns the other Services that use what s would put to sleep, or has.
func (v *view) siblings(s *service) (found []*service) {
	for _, r := range slices.Concat(s.targets, v.recordedRefs(s)) {
		for _, other := range v.users[r] {
			if other != s && !slices.Contains(found, other) {
				found = append(found, other)
			}
		}
	}
	return found
}

// wakesWith returns the Services, and all that wake with them.
func (v *view) wakesWith(start ...*service) []*service {
	all := slices.Clone(start)
	for i := 0; i < len(all); i++ {
		for _, next := range slices.Concat(v.siblings(all[i]), v.dependencies(all[i])) {
			if next.policy.Holds() && !slices.Contains(all, next) {
				all = append(all, next)
			}
		}
	}
	return all
}

// atZero reports whether every target is known to have no replicas.
func (v *view) atZero(s *service) bool {
	return len(s.targets) > 0 && !slices.ContainsFunc(s.targets, func(r ref) bool { return v.workloads[r] == nil || v.workloads[r].replicas > 0 })
}

// holdToChoose returns the value that hold-chosen should have, or "" for none.
func (v *view) holdToChoose(s *service) string {
	if !s.policy.Holds() || s.policy.OwnerChoseHold {
		return ""
	}
	selects := func(p *networkingv1.NetworkPolicy) bool {
		selector, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector)
		// Where the pods' labels are unknown, any policy may select them.
		return err != nil || len(s.uses) == 0 || slices.ContainsFunc(s.uses, func(r ref) bool {
			w := v.workloads[r]
			if w == nil || w.podLabels == nil {
				return true
			}
			both := labels.Set{}
			maps.Copy(both, s.Spec.Selector)
			maps.Copy(both, w.podLabels)
			return selector.Matches(both) || selector.Matches(w.podLabels)
		})
	}
	if slices.ContainsFunc(v.policies, selects) {
		return rules.Packet.String()
	}
	return rules.Relay.String()
}
