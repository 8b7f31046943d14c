package group

import (
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// networkPolicyOf returns a NetworkPolicy that may keep some client from a workload's pods behind a Service, or nil.
func (n *Namespace) networkPolicyOf(s *Service, w *workload.Workload) *networkingv1.NetworkPolicy {
	// The Service's neighbours are its likeliest clients, and their way to the relay would be shut too.
	guards := slices.DeleteFunc(slices.Clone(n.objects.Policies), func(p *networkingv1.NetworkPolicy) bool { return !restrictsEgress(p) })
	for _, port := range s.relayablePorts() {
		guards = append(guards, n.policiesThatShut(s, w, port)...)
	}
	return firstByName(guards)
}

func restrictsEgress(p *networkingv1.NetworkPolicy) bool {
	allowsAll := func(rule networkingv1.NetworkPolicyEgressRule) bool { return len(rule.To)+len(rule.Ports) == 0 }
	return slices.Contains(p.Spec.PolicyTypes, networkingv1.PolicyTypeEgress) && !slices.ContainsFunc(p.Spec.Egress, allowsAll)
}

// policiesThatShut returns those that may keep some client from one port. Policies add up: any that selects a pod
// shuts it, and any that admits everyone opens it again.
func (n *Namespace) policiesThatShut(s *Service, w *workload.Workload, port corev1.ServicePort) (shutting []*networkingv1.NetworkPolicy) {
	for _, p := range n.objects.Policies {
		// The API server always fills the types in.
		if len(p.Spec.PolicyTypes) > 0 && !slices.Contains(p.Spec.PolicyTypes, networkingv1.PolicyTypeIngress) {
			continue
		}
		may, must := selects(p, s, w)
		switch open := admitsEveryone(p, w, port); {
		case must && open:
			return nil
		case may && !open:
			shutting = append(shutting, p)
		}
	}
	return shutting
}

// addedLabels are those that Kubernetes gives to pods, and that no template shows.
var addedLabels = []string{appsv1.DefaultDeploymentUniqueLabelKey, appsv1.ControllerRevisionHashLabelKey, appsv1.StatefulSetPodNameLabel, appsv1.PodIndexLabel}

// selects reports whether a policy may select a workload's pods, and whether it must. A pod can have more
// labels than its template, such as those that the Service selects.
func selects(p *networkingv1.NetworkPolicy, s *Service, w *workload.Workload) (may, must bool) {
	selector, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector)
	if err != nil {
		return true, false
	}
	requirements, _ := selector.Requirements()
	if slices.ContainsFunc(requirements, func(r labels.Requirement) bool { return slices.Contains(addedLabels, r.Key()) }) {
		return true, false
	}
	both := labels.Set{}
	maps.Copy(both, s.Spec.Selector)
	maps.Copy(both, w.PodLabels)
	return selector.Matches(both) || selector.Matches(w.PodLabels), selector.Matches(both) && selector.Matches(w.PodLabels)
}

func admitsEveryone(p *networkingv1.NetworkPolicy, w *workload.Workload, port corev1.ServicePort) bool {
	return slices.ContainsFunc(p.Spec.Ingress, func(rule networkingv1.NetworkPolicyIngressRule) bool {
		coversPort := func(open networkingv1.NetworkPolicyPort) bool { return covers(open, w, port.TargetPort) }
		return len(rule.From) == 0 && (len(rule.Ports) == 0 || slices.ContainsFunc(rule.Ports, coversPort))
	})
}

func covers(open networkingv1.NetworkPolicyPort, w *workload.Workload, target intstr.IntOrString) bool {
	target = w.ResolvePort(target, corev1.ProtocolTCP)
	switch {
	case ptr.Deref(open.Protocol, corev1.ProtocolTCP) != corev1.ProtocolTCP:
		return false
	case open.Port == nil || w.ResolvePort(*open.Port, corev1.ProtocolTCP) == target:
		return true
	}
	return open.EndPort != nil && target.Type == intstr.Int && open.Port.IntVal <= target.IntVal && target.IntVal <= *open.EndPort
}
