package controller

import (
	"fmt"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// startPod makes a pod as kubelet shows one that has started, and whose readiness probe has not passed.
func (n *tenant) startPod(name, app string) {
	pods, template := n.CoreV1().Pods(n.namespace), lab.Deployment(app, 1, map[string]string{"team": "shop"}).Spec.Template
	template.Name = name
	template.Spec.Containers[0].ReadinessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"false"}}}}
	pod, err := pods.Create(n.t.Context(), &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, lab.Create)
	lab.Must(n.t, err)
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "server", Started: new(true), State: running}}
	_, err = pods.UpdateStatus(n.t.Context(), pod, lab.Update)
	lab.Must(n.t, err)
}

func (n *tenant) reprobes(name string) int {
	pod, err := n.CoreV1().Pods(n.namespace).Get(n.t.Context(), name, lab.Get)
	lab.Must(n.t, err)
	count, _ := strconv.Atoi(pod.Annotations[annotation.Reprobe]) // none is 0
	return count
}

var reprobeTests = map[string]func(*tenant){
	"only the pods that a client waits for are annotated": func(n *tenant) {
		n.startPod("unrelated", "other")
		n.sleepingWeb()
		n.callForWeb()
		n.awaitReplicas("web", 2)
		n.startPod("awaited", "web")
		lab.Eventually(n.t, func() error {
			return lab.Equal("whether it was annotated again and again", n.reprobes("awaited") >= 3, true)
		})
		lab.Must(n.t, lab.Equal("the changes to another Service's pod", n.reprobes("unrelated"), 0))

		n.kubectl("", "annotate", "--overwrite", "service/web", annotation.IdleAfter+"="+annotation.Never)
		n.PutSlices(n.t, lab.Service{Name: "web", Namespace: n.namespace}.With("10.244.1.10"))
		n.awaitConditionOfWeb("Awake")
		n.startPod("late", "web")
		lab.Throughout(n.t, time.Second, func() error { return lab.Equal("the changes to a pod after the wake", n.reprobes("late"), 0) })
	},
	"the controller may change nothing of a pod but one annotation": func(n *tenant) {
		n.startPod("web", "web")
		pods := kubernetes.NewForConfigOrDie(n.controllerConfig(n.t)).CoreV1().Pods(n.namespace)
		for patch, want := range map[string]string{
			`{"metadata":{"annotations":{"wakeproxy.io/reprobe":"1"}}}`:             "<nil>",
			`{"metadata":{"annotations":{"wakeproxy.io/reprobe":"1","other":"x"}}}`: "no annotation",
			`{"metadata":{"annotations":{"wakeproxy.io/paused-for-sleep":"x"}}}`:    "no annotation",
			`{"metadata":{"annotations":{"team":"ours"}}}`:                          "no annotation",
			`{"metadata":{"annotations":{"team":null}}}`:                            "no annotation",
			`{"metadata":{"labels":{"app":"other"}}}`:                               "labels, owners or finalizers",
			`{"metadata":{"finalizers":["example.test/keep"]}}`:                     "labels, owners or finalizers",
			`{"metadata":{"ownerReferences":[` + lab.JSON(operator) + `]}}`:         "labels, owners or finalizers",
			`{"spec":{"containers":[{"name":"server","image":"another"}]}}`:         "nothing of the spec",
			`{"spec":{"activeDeadlineSeconds":1}}`:                                  "nothing of the spec",
		} {
			lab.Eventually(n.t, func() error {
				_, err := pods.Patch(n.t.Context(), "web", types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
				return lab.Has(fmt.Sprint(err), want)
			})
		}
		n.kubectl("", "label", "pod/web", "by=another-account")
	},
}
