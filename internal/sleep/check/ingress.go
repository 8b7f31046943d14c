package check

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

// ingressThatCannotWake finds the ingress controllers that miss a placeholder. The controller reads no Ingress, and
// would put such a Service to sleep.
func (f *NamespaceFacts) ingressThatCannotWake(s *group.Service) *group.Refusal {
	const never = "give the Service " + annotation.IdleAfter + ": " + annotation.Never
	for _, ingress := range f.Ingresses {
		class := cmp.Or(ptr.Deref(ingress.Spec.IngressClassName, ""), ingress.Annotations["kubernetes.io/ingress.class"])
		controller := cmp.Or(f.IngressControllers[class], class)
		for _, port := range portsBehind(ingress, s.Service) {
			switch {
			case controller == "azure/application-gateway":
				return &group.Refusal{
					Cause:  fmt.Sprintf("it would sleep, and Azure's Application Gateway could not wake it (ingress/%s)", ingress.Name),
					Remedy: "put another ingress controller between, or " + never,
				}
			case controller == "nginx.org/ingress-controller" && port.TargetPort.IntVal != port.Port && ingress.Annotations["nginx.org/use-cluster-ip"] != "true":
				return &group.Refusal{
					Cause:  fmt.Sprintf("it would sleep, and F5's NGINX Ingress could not wake it, as its port %d has another targetPort (ingress/%s)", port.Port, ingress.Name),
					Remedy: `give the Ingress nginx.org/use-cluster-ip: "true", or ` + never,
				}
			}
		}
	}
	return nil
}

// portsBehind returns those of a Service to which an Ingress sends.
func portsBehind(ingress *networkingv1.Ingress, s *corev1.Service) []corev1.ServicePort {
	backends := []*networkingv1.IngressBackend{ingress.Spec.DefaultBackend}
	for _, rule := range ingress.Spec.Rules {
		for _, path := range ptr.Deref(rule.HTTP, networkingv1.HTTPIngressRuleValue{}).Paths {
			backends = append(backends, &path.Backend)
		}
	}
	return slices.DeleteFunc(slices.Clone(s.Spec.Ports), func(port corev1.ServicePort) bool {
		return !slices.ContainsFunc(backends, func(b *networkingv1.IngressBackend) bool {
			return b != nil && b.Service != nil && b.Service.Name == s.Name && (b.Service.Port.Number == port.Port || b.Service.Port.Name != "" && b.Service.Port.Name == port.Name)
		})
	})
}
