// Package mesh tells from labels and annotations whether pods are in a service mesh. It must not know what follows from that.
package mesh

import (
	"cmp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// meshes has a row for each way in which pods join one.
var meshes = []struct {
	name string
	// keys are the labels or annotations by which a Namespace or a pod joins, with any value but one of offValues.
	keys []string
	// optsOut reports whether a pod stays out, whatever its Namespace says. It is nil if only the pod has a say.
	optsOut func(pod *metav1.ObjectMeta) bool
}{
	{"Istio's ambient mesh", []string{"istio.io/dataplane-mode"}, func(pod *metav1.ObjectMeta) bool { return pod.Labels["istio.io/dataplane-mode"] == "none" }},
	{"Istio's sidecar", []string{"istio-injection", "istio.io/rev", "sidecar.istio.io/inject"}, func(pod *metav1.ObjectMeta) bool {
		return cmp.Or(pod.Labels["sidecar.istio.io/inject"], pod.Annotations["sidecar.istio.io/inject"]) == "false"
	}},
	{"Istio's sidecar", []string{"sidecar.istio.io/status"}, nil},
	{"Linkerd's sidecar", []string{"linkerd.io/inject"}, func(pod *metav1.ObjectMeta) bool { return pod.Annotations["linkerd.io/inject"] == "disabled" }},
	{"Linkerd's sidecar", []string{"linkerd.io/proxy-version"}, nil},
	{"Kuma's sidecar", []string{"kuma.io/sidecar-injection"}, func(pod *metav1.ObjectMeta) bool { return pod.Labels["kuma.io/sidecar-injection"] == "disabled" }},
	{"Consul's sidecar", []string{"consul.hashicorp.com/connect-inject"}, nil},
}

var offValues = []string{"", "none", "disabled", "false"}

// Marks are what a Namespace or a pod template says. Each field has a bit for each row of meshes.
type Marks struct{ joins, optsOut uint16 }

// MarksOf reads a Namespace or a pod template.
func MarksOf(m *metav1.ObjectMeta) (marks Marks) {
	isOn := func(key string) bool {
		return !slices.Contains(offValues, m.Labels[key]) || !slices.Contains(offValues, m.Annotations[key])
	}
	for i, mesh := range meshes {
		if slices.ContainsFunc(mesh.keys, isOn) {
			marks.joins |= 1 << i
		}
		if mesh.optsOut != nil && mesh.optsOut(m) {
			marks.optsOut |= 1 << i
		}
	}
	return marks
}

// Of names the mesh that stands in front of a template's pods, as in "Istio's sidecar", or returns "".
func Of(namespace, template Marks) string {
	joined := (namespace.joins | template.joins) &^ template.optsOut
	for i, mesh := range meshes {
		if joined&(1<<i) != 0 {
			return mesh.name
		}
	}
	return ""
}
