package workload

import (
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

func TestOfScaledObject(t *testing.T) {
	const queue = "triggers: [{type: cpu}, {type: kafka}]"
	web := Ref{Deployment, "web"}
	for _, c := range []struct {
		annotations, spec, status string
		replicas                  int32
		want                      Scaler
	}{
		{replicas: 1},
		{spec: queue, want: Scaler{HasTriggers: true, GoesToZero: true, HidesTriggers: true}},
		{spec: queue + ", minReplicaCount: 2, idleReplicaCount: 0", status: "triggersActivity: {a: {isActive: false}, b: {isActive: true}}", want: Scaler{HasTriggers: true, GoesToZero: true, Triggered: true}},
		{spec: queue + ", minReplicaCount: 1", status: `conditions: [{type: Active, status: "True"}]`, replicas: 1, want: Scaler{HasTriggers: true, Triggered: true}},
		{spec: queue, status: `conditions: [{type: Active, status: "True"}], triggersActivity: {a: {isActive: false}}`, want: Scaler{HasTriggers: true, GoesToZero: true}},
		{spec: "scaleTargetRef: {name: web, kind: Rollout, apiVersion: example.com/v1}", replicas: 1, want: Scaler{Target: Ref{schema.GroupKind{Group: "example.com", Kind: "Rollout"}, "web"}}},
		{annotations: `autoscaling.keda.sh/paused-replicas: "0"`, want: Scaler{PausedByOwner: true}},
		{annotations: `autoscaling.keda.sh/paused-replicas: "2"`, replicas: 1, want: Scaler{PausedByOwner: true, Pinned: true}},
		{annotations: `autoscaling.keda.sh/paused: "true"`, replicas: 1, want: Scaler{PausedByOwner: true, Pinned: true}},
		{annotations: `wakeproxy.io/paused-for-sleep: "true"`, want: Scaler{SetForSleep: true}},
		{annotations: `wakeproxy.io/paused-for-sleep: "true", autoscaling.keda.sh/paused-replicas: "2"`, replicas: 1, want: Scaler{PausedByOwner: true, Pinned: true}},
	} {
		var o unstructured.Unstructured
		text := fmt.Sprintf("{metadata: {annotations: {%s}}, spec: {%s}, status: {%s}}", c.annotations, c.spec, c.status)
		if c.want.Target == (Ref{}) {
			text, c.want.Target = strings.Replace(text, "spec: {", "spec: {scaleTargetRef: {name: web}, ", 1), web
		}
		if err := utilyaml.Unmarshal([]byte(text), &o.Object); err != nil {
			t.Fatal(err)
		}
		if w := OfScaledObject(&o); w.Replicas != c.replicas || *w.Scaler != c.want {
			t.Errorf("%s:\ngot  %d %+v\nwant %d %+v", text, w.Replicas, *w.Scaler, c.replicas, c.want)
		}
	}
}

func TestRequestsOfAPod(t *testing.T) {
	var pod corev1.PodSpec
	err := yaml.Unmarshal([]byte(`
initContainers:
  - {name: migrate, resources: {requests: {cpu: 100m}}}
  - {name: sidecar, restartPolicy: Always, resources: {requests: {cpu: 50m, memory: 1Ki}}}
containers:
  - {name: app, resources: {requests: {cpu: 200m}, limits: {cpu: "2", memory: 2Ki}}}`), &pod)
	if got, want := requestsOf(&pod), (record.Resources{Pods: 1, MilliCPU: 250, MemoryBytes: 3072}); err != nil || got != want {
		t.Errorf("got %v, want %v (%v)", got, want, err)
	}
}

func TestAnOwnersNameStaysText(t *testing.T) {
	o := Workload{Kind: Deployment, Owner: Ref{schema.GroupKind{Kind: "Ca\x1b[2Jche"}, "a\nb" + strings.Repeat("c", 1000)}}
	if got := o.ControlledBy(); strings.ContainsAny(got, "\x1b\n") || len(got) > 400 {
		t.Errorf("got %q", got)
	}
}

func TestWhichStatefulSetsWouldLoseTheirVolumes(t *testing.T) {
	for spec, want := range map[string]bool{
		"{volumeClaimTemplates: [{}], persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}}":                      true,
		"{volumeClaimTemplates: [{}], persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Delete}}": false,
		"{persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}}":                                                  false,
		"{volumeClaimTemplates: [{}]}": false,
	} {
		var set appsv1.StatefulSet
		if err := yaml.UnmarshalStrict([]byte(spec), &set.Spec); err != nil {
			t.Fatal(err)
		}
		if got := OfStatefulSet(&set).Hazard != nil; got != want {
			t.Errorf("%s: got %v", spec, got)
		}
	}
}
