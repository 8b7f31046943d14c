package lifecycle

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A placeholderNeed says which placeholders a Service is to have.
type placeholderNeed int

const (
	noPlaceholders placeholderNeed = iota
	// remainingPlaceholders are those that it has. A command removes them one by one, and none may return.
	remainingPlaceholders
	allPlaceholders
)

func (v *view) placeholderNeed(s *service) placeholderNeed {
	switch {
	case s.policy.NoPlaceholder || s.policy.Paused:
		return noPlaceholders
	case s.stored.Own:
		return allPlaceholders
	case !s.policy.OptedIn || s.ready:
		return noPlaceholders
	case v.seemsScaledDown(s):
		return allPlaceholders
	case len(s.placeholders) > 0:
		// Pods may start more slowly than a wake's time-out. Their clients must be held, and counted, until then.
		return remainingPlaceholders
	}
	return noPlaceholders
}

// seemsScaledDown reports whether something else has scaled a Service down, as far as can be seen.
func (v *view) seemsScaledDown(s *service) bool {
	someUp := slices.ContainsFunc(s.uses, func(r Ref) bool { return v.workloads[r] != nil && v.workloads[r].Replicas > 0 })
	return s.atZero || !someUp && (len(s.targets) > 0 || s.policy.NoTargets)
}

// placeholderNode returns the node for a placeholder to name, or nil. Under the policy Local, MetalLB announces
// an address only from a node that an endpoint names, so one of those that it may be using is best.
func (d *decider) placeholderNode(s *service) *string {
	var named []string
	for _, slice := range s.placeholders {
		for _, e := range slice.Endpoints {
			if e.NodeName != nil {
				named = append(named, *e.NodeName)
			}
		}
	}
	slices.Sort(named)
	if node := d.fleet.ReadyNode(s.key(), slices.Concat(named, s.nodes)); node != "" {
		return &node
	}
	if len(named) > 0 {
		return &named[0]
	}
	return nil
}

// wantedPlaceholders returns, for a Service with no pods, a slice for each of its cluster IPs with
// that IP as the one endpoint. An ingress controller dials endpoints, and is so led to the hold.
func (d *decider) wantedPlaceholders(s *service) (wanted []*discoveryv1.EndpointSlice) {
	need := d.placeholderNeed(s)
	if need == noPlaceholders {
		return nil
	}
	node := d.placeholderNode(s)
	ignored := s.policy.IgnoredPorts(s.Spec.Ports)
	for _, text := range s.Spec.ClusterIPs {
		ip, ok := apiaddr.ParseIP(text)
		if !ok {
			continue
		}
		family := rules.FamilyOf(ip).String()
		name := s.Name + "-wakeproxy-" + strings.ToLower(family)
		exists := slices.ContainsFunc(s.placeholders, func(have *discoveryv1.EndpointSlice) bool { return have.Name == name })
		if need == remainingPlaceholders && !exists {
			continue
		}
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Name:            name,
				Labels:          placeholderLabels(s.Name),
				OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Service", Name: s.Name, UID: s.UID, Controller: new(true)}},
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

// placeholderLabels hide a placeholder from kube-proxy, which lists no slice that is labelled headless. It
// would otherwise give a share of the connections to that address, and lose them.
func placeholderLabels(service string) map[string]string {
	return map[string]string{
		discoveryv1.LabelServiceName: service,
		discoveryv1.LabelManagedBy:   annotation.PlaceholderManager,
		corev1.IsHeadlessService:     "",
	}
}

func samePlaceholder(have, want *discoveryv1.EndpointSlice) bool {
	same := equality.Semantic.DeepEqual
	_, hidden := have.Labels[corev1.IsHeadlessService]
	_, toHide := want.Labels[corev1.IsHeadlessService]
	return hidden == toHide && same(have.Ports, want.Ports) && same(have.Endpoints, want.Endpoints) && same(have.OwnerReferences, want.OwnerReferences)
}

// sliceRequests returns what leads from some slices of ours to the wanted ones.
func sliceRequests(present, wanted []*discoveryv1.EndpointSlice) (requests []Request) {
	for _, have := range present {
		i := slices.IndexFunc(wanted, func(want *discoveryv1.EndpointSlice) bool { return want.Name == have.Name })
		switch {
		case i < 0:
			requests = append(requests, DeletePlaceholder{have})
		case samePlaceholder(have, wanted[i]):
			wanted = slices.Delete(wanted, i, i+1)
		default:
			wanted[i].ResourceVersion = have.ResourceVersion
		}
	}
	for _, slice := range wanted {
		requests = append(requests, WritePlaceholder{slice})
	}
	return requests
}

func (d *decider) placeholdersAreCurrent(s *service) bool {
	return len(sliceRequests(s.placeholders, d.wantedPlaceholders(s))) == 0
}

// setPlaceholders reports whether the Service has the wanted ones already.
func (d *decider) setPlaceholders(s *service, wanted []*discoveryv1.EndpointSlice) bool {
	requests := sliceRequests(s.placeholders, wanted)
	for _, r := range requests {
		d.do(Action{Request: r, service: s.Name})
	}
	return len(requests) == 0
}

func (d *decider) removePlaceholders(s *service) bool { return d.setPlaceholders(s, nil) }
