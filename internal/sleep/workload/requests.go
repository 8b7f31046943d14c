package workload

import (
	"maps"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

// requestsOf returns what one pod of a template requests.
func requestsOf(template *corev1.PodSpec) record.Resources {
	pod := &corev1.Pod{Spec: *template.DeepCopy()}
	// A pod gets a limit as its request, where its template has none.
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			resources := &containers[i].Resources
			requests := corev1.ResourceList{}
			maps.Copy(requests, resources.Limits)
			maps.Copy(requests, resources.Requests)
			resources.Requests = requests
		}
	}
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	return record.Resources{Pods: 1, MilliCPU: requests.Cpu().MilliValue(), MemoryBytes: requests.Memory().Value()}
}
