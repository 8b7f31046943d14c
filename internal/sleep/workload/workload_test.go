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
	for text, want := range map[string]string{
		`spec: {scaleTargetRef: {name: web}}`: "1 Deployment.apps {deployment/web false false false true}",
		`spec: {scaleTargetRef: {name: web, kind: Rollout, apiVersion: example.com/v1}, minReplicaCount: 1}`:         "1 Rollout.example.com {rollout/web false false false false}",
		`spec: {scaleTargetRef: {name: db, kind: StatefulSet}, minReplicaCount: 2, idleReplicaCount: 0}`:             "1 StatefulSet.apps {statefulset/db false false false true}",
		`{metadata: {annotations: {autoscaling.keda.sh/paused-replicas: "0"}}, spec: {scaleTargetRef: {name: web}}}`: "0 Deployment.apps {deployment/web false false false true}",
		`{metadata: {annotations: {autoscaling.keda.sh/paused-replicas: "2"}}, spec: {scaleTargetRef: {name: web}}}`: "1 Deployment.apps {deployment/web true false false true}",
		`{metadata: {annotations: {wakeproxy.io/paused-for-sleep: "true"}}, spec: {scaleTargetRef: {name: web}}}`:    "0 Deployment.apps {deployment/web false true false true}",
		`{metadata: {annotations: {autoscaling.keda.sh/paused: "true"}}, spec: {scaleTargetRef: {name: web}}}`:       "1 Deployment.apps {deployment/web true false false true}",
		`metadata: {annotations: {wakeproxy.io/paused-for-sleep: "true", autoscaling.keda.sh/paused-replicas: "2"}}`: "1 Deployment.apps {deployment/ true false true true}",
	} {
		var o unstructured.Unstructured
		if err := utilyaml.Unmarshal([]byte(text), &o.Object); err != nil {
			t.Fatal(err)
		}
		w := OfScaledObject(&o)
		if got := fmt.Sprintf("%d %v %v", w.Replicas, w.Scaler.Target.Kind, *w.Scaler); got != want {
			t.Errorf("%s:\ngot  %s\nwant %s", text, got, want)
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
