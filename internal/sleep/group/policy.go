package group

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// mayBeGuarded reports whether NetworkPolicies may keep some client from a Service's pods.
func (n *Namespace) mayBeGuarded(s *Service) bool {
	// Its neighbours are its likeliest clients, and their way to the relay would be shut too.
	if slices.ContainsFunc(n.objects.Policies, restrictsEgress) {
		return true
	}
	if len(s.Uses) == 0 {
		return n.mayGuard(s, nil)
	}
	return slices.ContainsFunc(s.Uses, func(r workload.Ref) bool { return n.mayGuard(s, n.Workloads[r]) })
}

func restrictsEgress(p *networkingv1.NetworkPolicy) bool {
	allowsAll := func(rule networkingv1.NetworkPolicyEgressRule) bool { return len(rule.To)+len(rule.Ports) == 0 }
	return slices.Contains(p.Spec.PolicyTypes, networkingv1.PolicyTypeEgress) && !slices.ContainsFunc(p.Spec.Egress, allowsAll)
}

// mayGuard takes nil for a workload whose pods are unknown. Policies add up: any that selects a pod shuts
// it, and any that admits everyone opens it again.
func (n *Namespace) mayGuard(s *Service, w *workload.Workload) (guarded bool) {
	for _, p := range n.objects.Policies {
		// The API server always fills the types in.
		if len(p.Spec.PolicyTypes) > 0 && !slices.Contains(p.Spec.PolicyTypes, networkingv1.PolicyTypeIngress) {
			continue
		}
		may, must := selects(p, s, w)
		open := admitsEveryone(p, s.Spec.Ports)
		if must && open {
			return false
		}
		guarded = guarded || may && !open
	}
	return guarded
}

// selects reports whether a policy may select a workload's pods, and whether it must. A pod can have more
// labels than its template, such as those that the Service selects.
func selects(p *networkingv1.NetworkPolicy, s *Service, w *workload.Workload) (may, must bool) {
	selector, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector)
	if err != nil || w == nil || w.PodLabels == nil {
		return true, err == nil && selector.Empty()
	}
	both := labels.Set{}
	maps.Copy(both, s.Spec.Selector)
	maps.Copy(both, w.PodLabels)
	return selector.Matches(both) || selector.Matches(w.PodLabels), selector.Matches(both) && selector.Matches(w.PodLabels)
}

// admitsEveryone looks only at the ports that could be relayed.
func admitsEveryone(p *networkingv1.NetworkPolicy, ports []corev1.ServicePort) bool {
	var open []networkingv1.NetworkPolicyPort
	for _, rule := range p.Spec.Ingress {
		if len(rule.From) > 0 {
			continue
		}
		if len(rule.Ports) == 0 {
			return true
		}
		open = append(open, rule.Ports...)
	}
	for _, port := range ports {
		isOpen := slices.ContainsFunc(open, func(o networkingv1.NetworkPolicyPort) bool { return covers(o, port.TargetPort) })
		if !isOpen && cmp.Or(port.Protocol, corev1.ProtocolTCP) == corev1.ProtocolTCP {
			return false
		}
	}
	return len(open) > 0
}

func covers(open networkingv1.NetworkPolicyPort, target intstr.IntOrString) bool {
	switch {
	case ptr.Deref(open.Protocol, corev1.ProtocolTCP) != corev1.ProtocolTCP:
		return false
	case open.Port == nil || *open.Port == target:
		return true
	}
	return open.EndPort != nil && target.Type == intstr.Int && open.Port.IntVal <= target.IntVal && target.IntVal <= *open.EndPort
}
