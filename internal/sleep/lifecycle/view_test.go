package lifecycle

import (
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func TestWhatAWakeScales(t *testing.T) {
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	workloads := []*Workload{
		{ObjectMeta: named("blue"), Kind: deployments, PodLabels: labels.Set{"app": "web", "colour": "blue"}},
		{ObjectMeta: named("green"), Kind: deployments, PodLabels: labels.Set{"app": "web", "colour": "green"}},
		{ObjectMeta: named("blue-1"), Kind: replicaSets, PodLabels: nil},
		{ObjectMeta: named("db"), Kind: statefulSets, PodLabels: labels.Set{"app": "db"}},
	}
	for _, c := range []struct {
		selector, annotations map[string]string
		want                  string
	}{
		{labels.Set{"app": "web", "colour": "blue"}, nil, "[deployment/blue 1] <nil>"},
		{labels.Set{appsv1.StatefulSetPodNameLabel: "db-0"}, nil, "[statefulset/db 1] <nil>"},
		{labels.Set{"app": "db", appsv1.PodIndexLabel: "1"}, nil, "[statefulset/db 1] <nil>"},
		{labels.Set{"app": "web"}, nil, "[] its selector matches [deployment/blue deployment/green], and nothing records which to start; name them in wakeproxy.io/targets"},
		{labels.Set{"app": "web"}, labels.Set{annotation.Targets: "deployment/blue,deployment/green"}, "[deployment/blue 1 deployment/green 1] <nil>"},
		{labels.Set{"app": "db"}, labels.Set{annotation.Targets: "none"}, "[] <nil>"},
		{labels.Set{"app": "web"}, labels.Set{annotation.UnidleTargets: `[{"kind":"Deployment","name":"green","replicas":99}]`}, "[deployment/green 10] <nil>"},
		{labels.Set{"app": "db"}, labels.Set{annotation.UnidleTargets: `[{"kind":"Deployment","name":"deleted","replicas":3}]`}, "[statefulset/db 1] <nil>"},
		{labels.Set{"app": "db"}, labels.Set{annotation.UnidleTargets: `[{"kind":"Deployment","group":"evil.io","name":"blue"}]`},
			"[] kind Deployment.evil.io may not be scaled; the controller's --scalable-kinds can allow it"},
	} {
		s := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Annotations: c.annotations}, Spec: corev1.ServiceSpec{Selector: c.selector}}
		v := newView(Objects{Services: []*corev1.Service{s}, Workloads: workloads}, Limits{MaxWakeReplicas: 10})
		goals, err := (&decider{view: v}).goals(v.services[0])
		var names []string
		for _, g := range goals {
			names = append(names, fmt.Sprint(g.Ref, " ", g.replicas))
		}
		if got := fmt.Sprint(names, " ", err); got != c.want {
			t.Errorf("%v %v:\ngot  %s\nwant %s", c.selector, c.annotations, got, c.want)
		}
	}
}

func TestASleepNeverDeletesVolumes(t *testing.T) {
	const refused = "scaling statefulset/db to zero would delete its volumes; set its persistentVolumeClaimRetentionPolicy.whenScaled to Retain"
	type policy = appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy
	for name, c := range map[string]struct {
		policy  *policy
		claims  int
		targets string
		want    string
	}{
		"by its selector":           {&policy{WhenScaled: "Delete"}, 1, "", refused},
		"as a target":               {&policy{WhenScaled: "Delete"}, 1, "statefulset/db", refused},
		"through its owner":         {&policy{WhenScaled: "Delete"}, 1, "database/main", refused},
		"another target":            {&policy{WhenScaled: "Delete"}, 1, "database/other", "<nil>"},
		"with no claims":            {&policy{WhenScaled: "Delete"}, 0, "", "<nil>"},
		"deleted only with the set": {&policy{WhenScaled: "Retain", WhenDeleted: "Delete"}, 1, "", "<nil>"},
		"with no policy":            {nil, 1, "", "<nil>"},
	} {
		set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "db"}}
		if c.targets != "" {
			set.OwnerReferences = []metav1.OwnerReference{{APIVersion: "example.com/v1", Kind: "Database", Name: "main", Controller: new(true)}}
		}
		set.Spec.Template.Labels = labels.Set{"app": "db"}
		set.Spec.PersistentVolumeClaimRetentionPolicy = c.policy
		set.Spec.VolumeClaimTemplates = make([]corev1.PersistentVolumeClaim, c.claims)
		s := &corev1.Service{Spec: corev1.ServiceSpec{ClusterIP: "10.96.0.10", Selector: set.Spec.Template.Labels}}
		s.Annotations = labels.Set{annotation.IdleAfter: "10m", annotation.Targets: c.targets}
		limits := Limits{MaxWakeReplicas: 10, Kinds: []schema.GroupKind{{Group: "example.com", Kind: "Database"}}}
		v := newView(Objects{Services: []*corev1.Service{s}, Workloads: []*Workload{OfStatefulSet(set)}}, limits)
		if got := fmt.Sprint(v.unfit(v.services[0])); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
