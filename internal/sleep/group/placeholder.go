package group

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/rules"
)

// placeholderNode returns the node for a placeholder to name, or nil. Under the policy Local, MetalLB announces
// an address only from a node that an endpoint names, so one of those that it may be using is best.
func (s *Service) placeholderNode(fleet reports.View) *string {
	var named []string
	for _, slice := range s.Placeholders {
		for _, e := range slice.Endpoints {
			if e.NodeName != nil {
				named = append(named, *e.NodeName)
			}
		}
	}
	slices.Sort(named)
	if node := fleet.ReadyNode(s.Key(), slices.Concat(named, s.Nodes)); node != "" {
		return &node
	}
	if len(named) > 0 {
		return &named[0]
	}
	return nil
}

// WantedPlaceholders returns a slice for each of a Service's cluster IPs, with that IP as the one endpoint. An
// ingress controller dials endpoints, and is so led to the hold. With onlyPresent, it leaves out the slices that the
// Service lacks: a command removes them one by one, and none may return.
func (s *Service) WantedPlaceholders(fleet reports.View, onlyPresent bool) (wanted []*discoveryv1.EndpointSlice) {
	node := s.placeholderNode(fleet)
	ignored := s.Policy.IgnoredPorts(s.Spec.Ports)
	for _, text := range s.Spec.ClusterIPs {
		ip, ok := apiaddr.ParseIP(text)
		if !ok {
			continue
		}
		family := rules.FamilyOf(ip).String()
		name := s.Name + "-wakeproxy-" + strings.ToLower(family)
		exists := slices.ContainsFunc(s.Placeholders, func(have *discoveryv1.EndpointSlice) bool { return have.Name == name })
		if onlyPresent && !exists {
			continue
		}
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Name:            name,
				Labels:          placeholderLabels(s.Name),
				OwnerReferences: s.asOwner(),
			},
			AddressType: discoveryv1.AddressType(family),
			Endpoints: []discoveryv1.Endpoint{{
				Addresses:  []string{ip.String()},
				NodeName:   node,
				Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
			}},
		}
		for _, p := range s.Spec.Ports {
			if slices.Contains(ignored, p.Name) {
				continue
			}
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Port, AppProtocol: p.AppProtocol})
		}
		wanted = append(wanted, slice)
	}
	return wanted
}

func (s *Service) asOwner() []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "Service", Name: s.Name, UID: s.UID, Controller: new(true)}}
}

// placeholderLabels hide a placeholder from kube-proxy, which lists no slice that is labelled headless. It
// would otherwise give a share of the connections to that address, and lose them.
func placeholderLabels(service string) map[string]string {
	return map[string]string{
		discoveryv1.LabelServiceName: service,
		discoveryv1.LabelManagedBy:   annotation.PlaceholderManager,
		corev1.IsHeadlessService:     "",
	}
}
