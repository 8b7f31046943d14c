package group

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// ServiceKind is that of a ServiceRef.
var ServiceKind = schema.GroupKind{Kind: "Service"}

// ServiceRef names a Service, and the group whose record has that name.
func ServiceRef(name string) workload.Ref { return workload.Ref{Kind: ServiceKind, Name: name} }

// RecordRef names a record.
func RecordRef(name string) workload.Ref {
	return workload.Ref{Kind: record.Kind.GroupKind(), Name: name}
}

// An Index splits a namespace's Services, workloads and records into components that have nothing to do with each
// other. Resolve gives the same for a component alone as it would among the rest, so a wake costs what its
// component does, however large the namespace. An Index is not safe for concurrent use.
type Index struct {
	limits   workload.Limits
	settings *Settings
	objects  map[workload.Ref]metav1.Object
	// ties has what each object may select, names or is owned by, which need not exist. tiedBy is the reverse.
	ties, tiedBy map[workload.Ref][]workload.Ref
}

// NewIndex returns an empty one.
func NewIndex(limits workload.Limits) *Index {
	return &Index{limits: limits, objects: map[workload.Ref]metav1.Object{}, ties: map[workload.Ref][]workload.Ref{}, tiedBy: map[workload.Ref][]workload.Ref{}}
}

// Set takes a Service, a workload, a record, the Settings under UnitRef, or nil for an object that has gone.
// It returns what the change matters to, and may not be in that object's component.
func (x *Index) Set(r workload.Ref, object metav1.Object) (affected []workload.Ref) {
	if r == UnitRef {
		settings, _ := object.(*Settings)
		return x.setSettings(settings)
	}
	old := x.objects[r]
	x.objects[r] = object
	// Whether the Namespace's defaults have an effect goes by which records there are.
	if r.Kind == record.Kind.GroupKind() && x.settings.Any() && (object == nil || old == nil && x.objects[RecordRef(annotation.UnitName)] != nil) {
		affected = []workload.Ref{UnitRef}
	}
	switch object := object.(type) {
	case *corev1.Service:
		was, _ := old.(*corev1.Service)
		return x.tieService(object, was != nil && maps.Equal(was.Spec.Selector, object.Spec.Selector) && isHeadless(was) == isHeadless(object))
	case *workload.Workload:
		was, _ := old.(*workload.Workload)
		return x.tieWorkload(object, was != nil && maps.Equal(was.PodLabels, object.PodLabels) && slices.Equal(was.Hosts, object.Hosts))
	case *record.SleepGroup:
		return append(affected, x.tie(r, append(x.limits.CountsOf(object.Spec.Restore).Refs(), ServiceRef(r.Name)))...)
	}
	delete(x.objects, r)
	return slices.Concat(affected, x.tie(r, nil), x.tieSelectorsAgain(r))
}

func (x *Index) setSettings(settings *Settings) (affected []workload.Ref) {
	old := x.settings
	x.settings = settings
	if old.sameAs(settings) {
		return nil
	}
	for r, object := range x.objects {
		w, isWorkload := object.(*workload.Workload)
		if isWorkload && MayNeedRecord(w) || r.Kind == ServiceKind && (settings.Any() || annotation.Any(object.GetAnnotations())) {
			affected = append(affected, r)
		}
	}
	return affected
}

func (x *Index) tieService(s *corev1.Service, sameSelector bool) (loosened []workload.Ref) {
	policy := annotation.Parse(s.Annotations)
	ties := x.limits.CountsOf(slices.Concat(policy.Targets, policy.State.Targets, annotation.WorkloadsOf(s))).Refs()
	for _, name := range policy.DependsOn {
		ties = append(ties, ServiceRef(name))
	}
	candidates := maps.Keys(x.objects)
	if sameSelector {
		candidates = slices.Values(x.ties[ServiceRef(s.Name)])
	}
	for r := range candidates {
		if w, ok := x.objects[r].(*workload.Workload); ok && concerns(s, w) {
			ties = append(ties, r)
		}
	}
	return x.tie(ServiceRef(s.Name), ties)
}

// concerns reports whether a workload may be behind a Service, or is a client that could not wake it.
func concerns(s *corev1.Service, w *workload.Workload) bool {
	return w.MayBeSelectedBy(s.Spec.Selector) || isHeadless(s) && w.Dials(s)
}

func (x *Index) tieWorkload(w *workload.Workload, sameLabelsAndHosts bool) (loosened []workload.Ref) {
	var ties []workload.Ref
	if w.SpeaksForOwner() || w.Kind == workload.Job && w.Replicas > 0 {
		ties = append(ties, w.Owner)
	}
	if w.Scaler != nil {
		ties = append(ties, w.Scaler.Target)
	}
	if MayNeedRecord(w) {
		ties = append(ties, ServiceRef(noEffectName(w.Ref())))
	}
	ties = slices.DeleteFunc(append(ties, w.Needs, w.TemplateFrom), func(r workload.Ref) bool { return r == workload.Ref{} })
	loosened = x.tie(w.Ref(), ties)
	if sameLabelsAndHosts {
		return loosened
	}
	loosened = append(loosened, x.tieSelectorsAgain(w.Ref())...)
	if w.PodLabels == nil && w.Hosts == nil {
		return loosened
	}
	for from, object := range x.objects {
		if s, ok := object.(*corev1.Service); ok && concerns(s, w) {
			x.tie(from, append(slices.Clone(x.ties[from]), w.Ref()))
		}
	}
	return loosened
}

// tieSelectorsAgain looks again at the Services that are tied to an object, and returns them.
func (x *Index) tieSelectorsAgain(r workload.Ref) (services []workload.Ref) {
	for _, from := range slices.Clone(x.tiedBy[r]) {
		if s, ok := x.objects[from].(*corev1.Service); ok {
			x.tieService(s, true)
			services = append(services, from)
		}
	}
	return services
}

// tie replaces an object's ties, and returns those that it has lost.
func (x *Index) tie(from workload.Ref, ties []workload.Ref) (lost []workload.Ref) {
	has := func(sorted []workload.Ref, r workload.Ref) bool {
		_, found := slices.BinarySearchFunc(sorted, r, workload.CompareRefs)
		return found
	}
	ties = workload.Distinct(ties)
	for _, to := range x.ties[from] {
		if !has(ties, to) {
			lost = append(lost, to)
			setOrDelete(x.tiedBy, to, slices.DeleteFunc(x.tiedBy[to], func(r workload.Ref) bool { return r == from }))
		}
	}
	for _, to := range ties {
		if !has(x.ties[from], to) {
			x.tiedBy[to] = append(x.tiedBy[to], from)
		}
	}
	setOrDelete(x.ties, from, ties)
	return lost
}

func setOrDelete(m map[workload.Ref][]workload.Ref, key workload.Ref, refs []workload.Ref) {
	m[key] = refs
	if len(refs) == 0 {
		delete(m, key)
	}
}

// Component returns a name and all that are tied to it, however indirectly, and the objects among them that
// exist. In a unit that is everything.
func (x *Index) Component(first workload.Ref) (refs []workload.Ref, o Objects) {
	seen := map[workload.Ref]bool{}
	add := func(more ...workload.Ref) {
		for _, r := range more {
			if !seen[r] {
				seen[r] = true
				refs = append(refs, r)
			}
		}
	}
	add(first)
	o.Settings = x.settings
	if x.settings != nil && x.settings.Defaults.Together() {
		add(UnitRef)
		add(slices.Collect(maps.Keys(x.objects))...)
	}
	for i := 0; i < len(refs); i++ {
		o.Add(x.objects[refs[i]])
		add(x.ties[refs[i]]...)
		add(x.tiedBy[refs[i]]...)
	}
	if o.LeavesOutNamespace = !seen[UnitRef]; !o.LeavesOutNamespace {
		for r := range x.objects {
			o.HasOtherGroups = o.HasOtherGroups || r.Kind == record.Kind.GroupKind() && isNamedForService(r.Name) && !seen[r]
		}
	}
	return refs, o
}
