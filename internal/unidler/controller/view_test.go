package controller

import (
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

func TestWhatAWakeScales(t *testing.T) {
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
	workloads := []*workload{
		{named("blue"), deployments, labels.Set{"app": "web", "colour": "blue"}, 0},
		{named("green"), deployments, labels.Set{"app": "web", "colour": "green"}, 0},
		{named("blue-1"), replicaSets, nil, 0},
		{named("db"), statefulSets, labels.Set{"app": "db"}, 0},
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
		v := newView(objects{services: []*corev1.Service{s}, workloads: workloads}, Limits{MaxWakeReplicas: 10})
		goals, err := v.goals(v.services[0])
		var names []string
		for _, g := range goals {
			names = append(names, fmt.Sprint(g.ref, " ", g.replicas))
		}
		if got := fmt.Sprint(names, " ", err); got != c.want {
			t.Errorf("%v %v:\ngot  %s\nwant %s", c.selector, c.annotations, got, c.want)
		}
	}
}
