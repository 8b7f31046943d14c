package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

const (
	namespace = "shop"
	prefix    = "wakeproxy.io/"
)

var (
	start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	// rollouts are a kind that is not watched. The workload named rollout is of it.
	rollouts = schema.GroupKind{Group: "example.com", Kind: "Rollout"}
	limits   = Limits{Kinds: []schema.GroupKind{rollouts}, MaxWakeReplicas: 10}

	errConflict = apierrors.NewConflict(schema.GroupResource{}, "", errors.New("stale"))
	errNotFound = apierrors.NewNotFound(schema.GroupResource{}, "")
	errDenied   = errors.New("denied")
)

// An api simulates one namespace of an API server. It never changes an object, but replaces it.
type api struct {
	version      int
	services     map[string]*corev1.Service
	parsed       map[string]annotation.State
	workloads    map[string]*Workload
	placeholders map[string]*discoveryv1.EndpointSlice
	policies     []*networkingv1.NetworkPolicy
	bindings     []*TargetGroupBinding
	defaults     annotation.Defaults
	// otherPods are those beside the one of each workload that is ready.
	otherPods []*Pod
	// otherSlices are those that no selector has made.
	otherSlices []*Slice
	// ready has the workloads that have a ready endpoint, and denied the objects that cannot be written.
	ready, denied map[string]bool
	// placed has the node of each workload's endpoints, if that is not node1.
	placed map[string]string
	pods   Pods
}

func newAPI() *api {
	return &api{
		services: map[string]*corev1.Service{}, workloads: map[string]*Workload{}, placeholders: map[string]*discoveryv1.EndpointSlice{},
		ready: map[string]bool{}, denied: map[string]bool{}, parsed: map[string]annotation.State{}, placed: map[string]string{},
	}
}

func (a *api) nextVersion() string {
	a.version++
	return fmt.Sprint(a.version)
}

func (a *api) editWorkload(name string, edit func(*Workload)) {
	w := Workload{ObjectMeta: metav1.ObjectMeta{Name: name}, Kind: deployments, PodLabels: map[string]string{"app": name}}
	if name == "rollout" {
		w.Kind = rollouts
	}
	if old := a.workloads[name]; old != nil {
		w = *old
	}
	edit(&w)
	w.ResourceVersion = a.nextVersion()
	a.workloads[name] = &w
}

func (a *api) scale(name string, replicas int32) {
	a.editWorkload(name, func(w *Workload) { w.Replicas = replicas })
}

// add makes a workload of a kind that has no pods of its own.
func (a *api) add(kind schema.GroupKind, name string, replicas int32) {
	a.editWorkload(name, func(w *Workload) { *w = *withoutPods(&w.ObjectMeta, kind, replicas) })
}

// addScaler makes the ScaledObject keda.
func (a *api) addScaler(scaler Scaler) {
	a.add(scaledObjects, "keda", 1)
	a.editWorkload("keda", func(w *Workload) { w.Scaler = &scaler })
}

// annotateNamespace takes annotations as annotate does.
func (a *api) annotateNamespace(pairs ...string) {
	a.nextVersion()
	a.defaults = copyOf(a.defaults)
	maps.Copy(a.defaults, changesOf(pairs))
	maps.DeleteFunc(a.defaults, func(_, value string) bool { return value == "" })
}

// addService takes annotations as annotate does.
func (a *api) addService(name, selects string, annotations ...string) {
	a.services[name] = &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(a.nextVersion())},
		Spec:       corev1.ServiceSpec{ClusterIP: "10.96.0.1", ClusterIPs: []string{"10.96.0.1"}, Selector: map[string]string{"app": selects}},
	}
	a.annotate(name, annotations...)
}

// annotate takes NAME=VALUE, without our prefix. An empty value removes the annotation.
func (a *api) annotate(service string, pairs ...string) { a.change(service, changesOf(pairs)) }

func changesOf(pairs []string) map[string]string {
	changes := map[string]string{}
	for _, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		if !strings.Contains(key, "/") {
			key = prefix + key
		}
		changes[key] = value
	}
	return changes
}

func (a *api) change(service string, changes map[string]string) {
	s := *a.services[service]
	s.Annotations = copyOf(s.Annotations)
	maps.Copy(s.Annotations, changes)
	maps.DeleteFunc(s.Annotations, func(_, value string) bool { return value == "" })
	s.ResourceVersion = a.nextVersion()
	a.services[service] = &s
	a.parsed[service] = annotation.Parse(s.Annotations).State
}

func (a *api) stored(service string) annotation.State {
	return a.parsed[service]
}

func (a *api) isReady(service string) bool { return a.ready[a.services[service].Spec.Selector["app"]] }

func (a *api) nodeOf(service string) string {
	return cmp.Or(a.placed[a.services[service].Spec.Selector["app"]], "node1")
}

func sortedValues[V any](m map[string]V) (values []V) {
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}

func (a *api) objects() Objects {
	o := Objects{Namespace: namespace, Services: sortedValues(a.services), Policies: a.policies, Bindings: a.bindings, Defaults: a.defaults}
	o.Unit = &UnitObjects{Listed: true, Pods: slices.Clone(a.otherPods)}
	o.Workloads = slices.DeleteFunc(sortedValues(a.workloads), func(w *Workload) bool { return w.Kind == rollouts })
	for _, slice := range sortedValues(a.placeholders) {
		if s := OfSlice(slice); s.Service == annotation.UnitName {
			o.Unit.Slices = append(o.Unit.Slices, s)
		} else {
			o.Slices = append(o.Slices, s)
		}
	}
	o.Slices = append(o.Slices, a.otherSlices...)
	for i, w := range sortedValues(a.workloads) {
		if a.ready[w.Name] {
			o.Unit.Pods = append(o.Unit.Pods, podOf(w.Ref(), fmt.Sprint("10.244.1.", i+1)))
		}
	}
	for _, s := range o.Services {
		if a.isReady(s.Name) {
			o.Slices = append(o.Slices, OfSlice(&discoveryv1.EndpointSlice{
				ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: s.Name}},
				Ports:      []discoveryv1.EndpointPort{{}},
				Endpoints:  []discoveryv1.Endpoint{{NodeName: new(a.nodeOf(s.Name))}},
			}))
		}
	}
	return o
}

func podOf(owner Ref, ip string) *Pod {
	return &Pod{ObjectMeta: metav1.ObjectMeta{Name: owner.Name + "-" + ip}, owner: owner, node: "node1", ips: []netip.Addr{netip.MustParseAddr(ip)}}
}

// guard is the check that the executor makes before it sends a request.
func (a *api) guard(request Request) error {
	if r, ok := request.(Scale); ok && r.Service != "" && (a.services[r.Service] == nil || a.services[r.Service].ResourceVersion != r.ServiceVersion) {
		return errConflict
	}
	return nil
}

// send makes a request with the API server's preconditions.
func (a *api) send(request Request) (Count, error) {
	switch r := request.(type) {
	case Annotate:
		switch s := a.services[r.Service]; {
		case s == nil:
			return Count{}, errNotFound
		case s.ResourceVersion != r.Version:
			return Count{}, errConflict
		case a.denied["service/"+r.Service]:
			return Count{}, errDenied
		}
		a.change(r.Service, r.Changes)
	case ReadScale:
		if w := a.workloads[r.Workload.Name]; w != nil {
			return Count{w.Replicas, w.ResourceVersion}, nil
		}
		return Count{}, errNotFound
	case Scale:
		switch w := a.workloads[r.Workload.Name]; {
		case w == nil:
			return Count{}, errNotFound
		case w.ResourceVersion != r.To.Version:
			return Count{}, errConflict
		case a.denied[w.Name]:
			return Count{}, fmt.Errorf("%s is %w", w.Name, errDenied)
		}
		a.editWorkload(r.Workload.Name, func(w *Workload) {
			w.Replicas = r.To.Replicas
			if w.Scaler != nil {
				w.Scaler = new(*w.Scaler)
				w.Scaler.PausedForSleep = w.Replicas == 0
			}
		})
		return a.send(ReadScale{r.Workload})
	case RemoveMark:
		a.editWorkload(r.ScaledObject.Name, func(w *Workload) {
			w.Scaler = new(*w.Scaler)
			w.Scaler.StaleMark = false
		})
	case WritePlaceholder:
		if old := a.placeholders[r.Slice.Name]; old != nil && old.ResourceVersion != r.Slice.ResourceVersion {
			return Count{}, errConflict
		}
		if a.denied["placeholders"] {
			return Count{}, errDenied
		}
		slice := *r.Slice
		slice.ResourceVersion = a.nextVersion()
		a.placeholders[slice.Name] = &slice
	case DeletePlaceholder:
		if old := a.placeholders[r.Slice.Name]; old != nil && old.ResourceVersion != r.Slice.ResourceVersion {
			return Count{}, errConflict
		}
		a.nextVersion()
		delete(a.placeholders, r.Slice.Name)
	}
	return Count{}, nil
}

func (a *api) do(action Action) Result {
	result := Result{Action: action, Err: a.guard(action.Request), Pods: a.pods}
	if result.Err == nil {
		result.Count, result.Err = a.send(action.Request)
	}
	return result
}

// brief puts a write in a few words, and a read in none.
func brief(request Request) string {
	switch r := request.(type) {
	case Annotate:
		words := []string{r.Service + ":"}
		for _, key := range slices.Sorted(maps.Keys(r.Changes)) {
			name := key[strings.Index(key, "/")+1:]
			switch value := r.Changes[key]; {
			case key == annotation.SavingsKey && len(r.Changes) > 1: // it goes with each sleep and wake
			case value == "":
				words = append(words, "-"+name)
			case key == annotation.PhaseKey || key == annotation.HoldChosen:
				words = append(words, value)
			default:
				words = append(words, "+"+name)
			}
		}
		return strings.Join(words, " ")
	case Scale:
		return fmt.Sprint(r.Workload.Name, " to ", r.To.Replicas)
	case RemoveMark:
		return r.ScaledObject.Name + ": -mark"
	case WritePlaceholder:
		return "+" + kindOfSlice(r.Slice)
	case DeletePlaceholder:
		return "-" + kindOfSlice(r.Slice)
	}
	return ""
}

func kindOfSlice(slice *discoveryv1.EndpointSlice) string {
	if OfSlice(slice).Service == annotation.UnitName {
		return "pods"
	}
	return "placeholder"
}

var longAgo = start.Add(-48 * time.Hour)

func node(name string, joined time.Time) *reports.Node {
	return reports.NodeOf(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.NewTime(joined)},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}, nil)
}

// received returns a report as it comes to the controller, from a node that first reported at a time.
func received(text string, first, now time.Time) *reports.Report {
	meta := metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(first), Annotations: map[string]string{report.Annotation: text}}
	return reports.ReportIn(&coordinationv1.Lease{ObjectMeta: meta}, false, now)
}

func (a *api) viewOf(aggregator *reports.Aggregator, now time.Time) reports.View {
	var keys []string
	for name := range a.services {
		keys = append(keys, namespace+"/"+name)
	}
	aggregator.Sum(now)
	return aggregator.View(keys, now)
}
