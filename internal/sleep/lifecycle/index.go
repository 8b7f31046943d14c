package lifecycle

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

var serviceKind = schema.GroupKind{Kind: "Service"}

// ServiceRef names a Service as a member of a group.
func ServiceRef(name string) Ref { return Ref{serviceKind, name} }

// IsService reports whether a member of a group is a Service, and not a workload.
func (r Ref) IsService() bool { return r.Kind == serviceKind }

// An Index splits a namespace's Services and workloads into groups that have nothing to do with each
// other. Decide gives the same for a group alone as it would among the rest, so a wake costs what its
// group does, however large the namespace. It is not safe for concurrent use.
type Index struct {
	limits        Limits
	defaults      annotation.Defaults
	defaultsKnown bool
	services      map[Ref]*corev1.Service
	workloads     map[Ref]*Workload
	// ties has what each member may select, names or is owned by, which need not exist. tiedBy is the reverse.
	ties, tiedBy map[Ref][]Ref
}

// NewIndex returns an empty one.
func NewIndex(limits Limits) *Index {
	return &Index{
		limits: limits, services: map[Ref]*corev1.Service{}, workloads: map[Ref]*Workload{},
		ties: map[Ref][]Ref{}, tiedBy: map[Ref][]Ref{},
	}
}

// SetNamespace takes nil while it is not known. If that or its defaults have changed, it returns the Services
// that this matters to.
func (x *Index) SetNamespace(n *Namespace) (affected []Ref) {
	var defaults annotation.Defaults
	if n != nil {
		defaults = n.Defaults
	}
	if x.defaultsKnown == (n != nil) && maps.Equal(x.defaults, defaults) {
		return nil
	}
	x.defaults = defaults
	x.defaultsKnown = n != nil
	for r, s := range x.services {
		if len(defaults) > 0 || Concerns(s) {
			affected = append(affected, r)
		}
	}
	return affected
}

// SetService takes nil for one that has gone. It returns what may no longer be in its group.
func (x *Index) SetService(r Ref, s *corev1.Service) (loosened []Ref) {
	old := x.services[r]
	delete(x.services, r)
	if s == nil {
		return x.tie(r, nil)
	}
	x.services[r] = s
	ties := x.limits.NamedBy(s)
	if old != nil && maps.Equal(old.Spec.Selector, s.Spec.Selector) {
		for _, to := range x.ties[r] {
			if w := x.workloads[to]; w != nil && w.mayBeSelectedBy(s.Spec.Selector) {
				ties = append(ties, to)
			}
		}
		return x.tie(r, ties)
	}
	for to, w := range x.workloads {
		if w.mayBeSelectedBy(s.Spec.Selector) {
			ties = append(ties, to)
		}
	}
	return x.tie(r, ties)
}

// NamedBy returns what a Service's annotations refer to.
func (l Limits) NamedBy(s *corev1.Service) (refs []Ref) {
	policy := annotation.Parse(s.Annotations)
	for _, t := range slices.Concat(policy.Targets, policy.State.Targets) {
		if r, err := l.refOf(t); err == nil {
			refs = append(refs, r)
		}
	}
	for _, name := range policy.DependsOn {
		refs = append(refs, ServiceRef(name))
	}
	return refs
}

// SetWorkload is as SetService.
func (x *Index) SetWorkload(r Ref, w *Workload) (loosened []Ref) {
	old := x.workloads[r]
	delete(x.workloads, r)
	var ties []Ref
	if w != nil {
		x.workloads[r] = w
		if w.speaksForOwner() {
			ties = append(ties, w.Owner)
		}
		if w.Scaler != nil {
			ties = append(ties, w.Scaler.Target)
		}
	}
	loosened = x.tie(r, ties)
	if old != nil && w != nil && maps.Equal(old.PodLabels, w.PodLabels) {
		return loosened
	}
	for _, from := range slices.Clone(x.tiedBy[r]) {
		if s := x.services[from]; s != nil {
			x.SetService(from, s)
			loosened = append(loosened, from)
		}
	}
	if w == nil || w.PodLabels == nil {
		return loosened
	}
	for from, s := range x.services {
		if w.mayBeSelectedBy(s.Spec.Selector) {
			x.tie(from, append(slices.Clone(x.ties[from]), r))
		}
	}
	return loosened
}

// tie replaces a member's ties, and returns those that it has lost.
func (x *Index) tie(from Ref, ties []Ref) (lost []Ref) {
	ties = distinctRefs(ties)
	for _, to := range x.ties[from] {
		if slices.Contains(ties, to) {
			continue
		}
		lost = append(lost, to)
		setOrDelete(x.tiedBy, to, slices.DeleteFunc(x.tiedBy[to], func(r Ref) bool { return r == from }))
	}
	for _, to := range ties {
		if !slices.Contains(x.ties[from], to) {
			x.tiedBy[to] = append(x.tiedBy[to], from)
		}
	}
	setOrDelete(x.ties, from, ties)
	return lost
}

func setOrDelete(m map[Ref][]Ref, key Ref, refs []Ref) {
	m[key] = refs
	if len(refs) == 0 {
		delete(m, key)
	}
}

// Group returns a member and all that are tied to it, however indirectly, with the defaults, and the Services and
// workloads among them that exist. In a unit that is everything.
func (x *Index) Group(first Ref) (members []Ref, o Objects) {
	seen := map[Ref]bool{}
	add := func(refs ...Ref) {
		for _, r := range refs {
			if !seen[r] {
				seen[r] = true
				members = append(members, r)
			}
		}
	}
	add(first)
	if x.defaults.Together() {
		add(UnitRef)
		add(slices.Collect(maps.Keys(x.services))...)
		add(slices.Collect(maps.Keys(x.workloads))...)
	}
	o.Defaults = x.defaults
	o.DefaultsUnknown = !x.defaultsKnown
	for i := 0; i < len(members); i++ {
		member := members[i]
		if s := x.services[member]; s != nil {
			o.Services = append(o.Services, s)
		}
		if w := x.workloads[member]; w != nil {
			o.Workloads = append(o.Workloads, w)
		}
		add(x.ties[member]...)
		add(x.tiedBy[member]...)
	}
	return members, o
}
