package lifecycle

import (
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// A TargetGroupBinding is what the lifecycle reads of one. AWS makes one for each Service behind a load balancer,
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

// behindFrontEnd says which load balancer keeps a Service awake, or returns nil. Such a one sends only to pods. It
// passes by both the nodes' rules and the placeholder, so its clients could not wake the Service.
func (s *service) behindFrontEnd() error {
	for _, behind := range s.withPassiveSiblings() {
		if frontEnd, remedy := behind.frontEnd(); frontEnd != "" {
			return fmt.Errorf("Service %s is behind %s, whose clients could not wake it; %s", behind.Name, frontEnd, remedy)
		}
	}
	return nil
}

func (s *service) frontEnd() (frontEnd, remedy string) {
	const (
		awsPrefix = "service.beta.kubernetes.io/aws-load-balancer-"
		awsRemedy = "use the target type instance, or put an ingress controller between"
	)
	a := s.Annotations
	toPods, toNodes := gkeEndpointGroups(a["cloud.google.com/neg-status"])
	switch {
	case len(s.podBindings) > 0:
		return fmt.Sprintf("an AWS load balancer with IP targets (TargetGroupBinding %s)", slices.Min(s.podBindings)), awsRemedy
	case a[awsPrefix+"nlb-target-type"] == "ip" || a[awsPrefix+"type"] == "nlb-ip" || a["alb.ingress.kubernetes.io/target-type"] == "ip":
		return "an AWS load balancer with IP targets", awsRemedy
	case toPods:
		return "a GKE network endpoint group", "put an ingress controller between"
	case toNodes && s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal:
		return "a GKE load balancer that sends only to the nodes with its pods", "set externalTrafficPolicy to Cluster"
	}
	return "", ""
}

// gkeEndpointGroups reads the annotation in which GKE lists a Service's groups by port. The group of an L4 load
// balancer has nodes, and stands under the port 0. A value that cannot be read may hide a group of pods.
func gkeEndpointGroups(annotation string) (toPods, toNodes bool) {
	if annotation == "" {
		return false, false
	}
	var status struct {
		Groups map[uint16]string `json:"network_endpoint_groups"`
	}
	err := json.Unmarshal([]byte(annotation), &status)
	_, toNodes = status.Groups[0]
	delete(status.Groups, 0)
	return err != nil || len(status.Groups) > 0, toNodes
}
