package lifecycle

import (
	"encoding/json"
	"fmt"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// This file gives the simulated API whole objects, which go through their kinds' real adapters.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// testKinds are the shipped ones, and one that stops by a field.
var testKinds = must(workload.ReadCatalog(fmt.Appendf(nil, `%s
Queue.example.test: {enabled: true, version: v1, resource: queues, stop: {field: spec.nodes.count, value: 0}}`, workload.ShippedKinds)))

// merge creates an object, or applies a merge patch in YAML to it.
func (a *api) merge(name, patch string) {
	old := a.whole[name]
	if old == nil {
		old = fmt.Appendf(nil, `{"metadata":{"name":%q}}`, name)
	}
	a.whole[name] = must(jsonpatch.MergePatch(old, must(yaml.YAMLToJSON([]byte(patch)))))
	o, kind := a.wholeObject(name)
	typed := kind.Example.DeepCopyObject()
	o.SetResourceVersion(a.nextVersion())
	if err := json.Unmarshal(must(o.MarshalJSON()), typed); err != nil {
		panic(err)
	}
	a.workloads[name] = kind.Read(typed)
}

func (a *api) wholeObject(name string) (*unstructured.Unstructured, workload.Kind) {
	o := &unstructured.Unstructured{}
	if err := o.UnmarshalJSON(a.whole[name]); err != nil {
		panic(err)
	}
	kind, _ := limits.KindOf(ref(o.GroupVersionKind().GroupKind(), name))
	return o, kind
}

func (a *api) scaleWhole(r request.Scale) {
	o, kind := a.wholeObject(r.Workload.Name)
	patch := workload.Patch{}
	switch {
	case r.Fence && kind.Switch != nil:
		patch.WithAnnotation(annotation.Fence, r.To.Version)
	case kind.Switch != nil:
		patch = kind.Switch(o, r.To.Replicas)
	case kind.Kind == "Pooler":
		patch.With(r.To.Replicas, "spec", "instances")
	default:
		patch.With(r.To.Replicas, "spec", "replicas")
	}
	a.merge(r.Workload.Name, string(must(json.Marshal(patch))))
}

func (a *api) tidyWhole(r request.Tidy) {
	o, kind := a.wholeObject(r.Workload.Name)
	patch := workload.Patch{}.WithAnnotation(annotation.Fence, "")
	if r.Undo || r.Workload.Leftovers.Marks {
		patch = workload.Undo(o, kind.Settings...)
	}
	a.merge(r.Workload.Name, string(must(json.Marshal(patch))))
}

// holds checks an object's annotations and some of its spec.
func (a *api) holds(t testing.TB, name, annotations string, specFields ...string) {
	t.Helper()
	o, _ := a.wholeObject(name)
	got := fmt.Sprint(o.GetAnnotations())
	for _, field := range specFields {
		got += fmt.Sprintf(" %s=%v", field, o.Object["spec"].(map[string]any)[field])
	}
	if got != annotations {
		t.Errorf("%s has\n%s, want\n%s", name, got, annotations)
	}
}

func (b *bench) replicasAre(name string, want int32) {
	b.t.Helper()
	if got := b.workloads[name].Replicas; got != want {
		b.t.Errorf("%s has %d replicas, want %d", name, got, want)
	}
}

// selectBy makes a Service with any selector.
func (a *api) selectBy(name string, selector map[string]string, annotations ...string) {
	a.addService(name, "", annotations...)
	a.services[name].Spec.Selector = selector
}

// podSlice has one ready pod of an owner.
func podSlice(service string, owner workload.Ref) *group.Slice {
	return group.OfSlice(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: service}},
		Ports:      []discoveryv1.EndpointPort{{}},
		Endpoints:  []discoveryv1.Endpoint{{NodeName: new("node1"), TargetRef: &corev1.ObjectReference{Kind: "Pod", Name: owner.Name + "-0"}}},
	})
}
