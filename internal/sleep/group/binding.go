package group

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// A TargetGroupBinding is what is kept of one. AWS makes one for each Service behind a load balancer,
// whether a Service, an Ingress, a Gateway or the cluster's default has asked for it.
type TargetGroupBinding struct {
	metav1.ObjectMeta
	Service string
	// SendsToPods is set unless the targets are known to be nodes.
	SendsToPods bool
}

// OfTargetGroupBinding converts one of the AWS Load Balancer Controller's, or of EKS Auto Mode's.
func OfTargetGroupBinding(o *unstructured.Unstructured) *TargetGroupBinding {
	// The definition's schema has checked the types.
	service, _, _ := unstructured.NestedString(o.Object, "spec", "serviceRef", "name")
	targetType, _, _ := unstructured.NestedString(o.Object, "spec", "targetType")
	return &TargetGroupBinding{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.GetNamespace(), Name: o.GetName(), ResourceVersion: o.GetResourceVersion()},
		Service:    service, SendsToPods: targetType != "instance",
	}
}
