// Package plan makes every decision about the Service API: from Services, slices, the Node and the
// settings to plain rules. It does no I/O and reads no clock, and it must not know how rules are
// installed.
package plan

import (
	"net/netip"
	"reflect"
	"slices"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/rules"
)

// ProxyNameLabel gives a Service to another proxy than the default one.
const ProxyNameLabel = "service.kubernetes.io/service-proxy-name"

// A Service is what planning reads of a Service. Like the other objects it is far smaller than the
// API's form, and is never changed.
type Service struct {
	uid        types.UID
	created    int64
	proxyName  *string
	clusterIPs []netip.Addr
	external   []netip.Addr
	balancers  []netip.Addr
	sources    []netip.Prefix
	ports      []servicePort
	affinity   time.Duration
	policy     *annotation.Policy
	traffic    *annotation.Traffic
	healthPort uint16
	// ignoredPorts has the names of those that are neither use nor a reason to wake.
	ignoredPorts []string
	// settlingVersion is its resourceVersion, while a sleep waits for the nodes.
	settlingVersion string

	internalLocal, externalLocal bool
	// externalRemoved is set if it had external IPs, and this node serves none.
	externalRemoved bool
}

type portID struct {
	name     string
	protocol rules.Protocol
}

type servicePort struct {
	portID
	port, nodePort uint16
}

func parseAll[T any](texts []string, parse func(string) (T, bool)) (values []T) {
	for _, text := range texts {
		if v, ok := parse(text); ok {
			values = append(values, v)
		}
	}
	return values
}

func protocolOf(p corev1.Protocol) rules.Protocol {
	switch p {
	case corev1.ProtocolUDP:
		return rules.UDP
	case corev1.ProtocolSCTP:
		return rules.SCTP
	default:
		return rules.TCP
	}
}

// ServiceOf converts a Service. It returns nil for one that no proxy serves.
func ServiceOf(s *corev1.Service) *Service {
	spec := &s.Spec
	ips := spec.ClusterIPs
	if len(ips) == 0 {
		ips = []string{spec.ClusterIP}
	}
	out := &Service{
		uid: s.UID, created: s.CreationTimestamp.Unix(),
		clusterIPs:    parseAll(ips, apiaddr.ParseIP),
		external:      parseAll(spec.ExternalIPs, apiaddr.ParseIP),
		sources:       parseAll(spec.LoadBalancerSourceRanges, apiaddr.ParseCIDR),
		policy:        annotation.Parse(s.Annotations),
		traffic:       annotation.ParseTraffic(s.Annotations),
		internalLocal: ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		externalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
	}
	_, headless := s.Labels[corev1.IsHeadlessService]
	if headless || len(out.clusterIPs) == 0 || spec.Type == corev1.ServiceTypeExternalName {
		return nil
	}
	out.ignoredPorts = out.policy.IgnoredPorts(spec.Ports)
	if out.policy.State.AwaitsNodes() {
		out.settlingVersion = s.ResourceVersion
	}
	if name, ok := s.Labels[ProxyNameLabel]; ok {
		out.proxyName = &name
	}
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		if ip, ok := apiaddr.ParseIP(ingress.IP); ok && ptr.Deref(ingress.IPMode, "") != corev1.LoadBalancerIPModeProxy {
			out.balancers = append(out.balancers, ip)
		}
	}
	if spec.Type == corev1.ServiceTypeLoadBalancer && out.externalLocal {
		out.healthPort = uint16(spec.HealthCheckNodePort)
	}
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		seconds := corev1.DefaultClientIPServiceAffinitySeconds
		if c := spec.SessionAffinityConfig; c != nil && c.ClientIP != nil {
			seconds = ptr.Deref(c.ClientIP.TimeoutSeconds, seconds)
		}
		out.affinity = time.Duration(seconds) * time.Second
	}
	out.ports = make([]servicePort, len(spec.Ports))
	for i, p := range spec.Ports {
		out.ports[i] = servicePort{portID{p.Name, protocolOf(p.Protocol)}, uint16(p.Port), uint16(p.NodePort)}
	}
	return out
}

// A Slice is what planning reads of an EndpointSlice.
type Slice struct {
	service   string
	Family    rules.Family
	ports     []slicePort
	endpoints []endpoint // sorted by IP
	// weight is that of each endpoint. badWeight is set if an annotation fails to give one.
	weight    uint16
	badWeight error
	// Triggered is when the change that led to this version of the slice happened, if known.
	Triggered time.Time
	// LocalPods has the names of its pods on this node, if the source knows them. Planning does not read it.
	LocalPods map[netip.Addr]string
}

type slicePort struct {
	portID
	port uint16
}

type endpoint struct {
	ip                          netip.Addr
	node                        unique.Handle[string]
	hints                       *hints
	ready, serving, terminating bool
}

var noNode = unique.Make("")

type hints struct{ nodes, zones []string }

// SliceOf converts an EndpointSlice. It returns nil for one that gives no Service an endpoint.
func SliceOf(s *discoveryv1.EndpointSlice) *Slice {
	out := &Slice{service: s.Labels[discoveryv1.LabelServiceName]}
	_, headless := s.Labels[corev1.IsHeadlessService]
	placeholder := s.Labels[discoveryv1.LabelManagedBy] == annotation.PlaceholderManager && !annotation.IsPodList(out.service)
	switch {
	case headless || out.service == "" || placeholder:
		return nil
	case s.AddressType == discoveryv1.AddressTypeIPv6:
		out.Family = rules.IPv6
	case s.AddressType != discoveryv1.AddressTypeIPv4:
		return nil
	}
	if at, ok := s.Annotations[corev1.EndpointsLastChangeTriggerTime]; ok {
		out.Triggered, _ = time.Parse(time.RFC3339Nano, at) // it only feeds a metric
	}
	out.weight, out.badWeight = annotation.ParseWeight(s.Annotations)
	for _, p := range s.Ports {
		// The API server does not check a slice's port numbers.
		if port := ptr.Deref(p.Port, 0); 0 < port && port <= 0xffff {
			out.ports = append(out.ports, slicePort{portID{ptr.Deref(p.Name, ""), protocolOf(ptr.Deref(p.Protocol, ""))}, uint16(port)})
		}
	}
	out.endpoints = make([]endpoint, 0, len(s.Endpoints))
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		if len(e.Addresses) == 0 {
			continue
		}
		if ip, ok := apiaddr.ParseIP(e.Addresses[0]); ok && rules.FamilyOf(ip) == out.Family {
			out.endpoints = append(out.endpoints, endpoint{
				ip: ip, node: unique.Make(ptr.Deref(e.NodeName, "")), hints: hintsOf(e.Hints),
				ready: ptr.Deref(e.Conditions.Ready, true), serving: ptr.Deref(e.Conditions.Serving, true),
				terminating: ptr.Deref(e.Conditions.Terminating, false),
			})
		}
	}
	slices.SortStableFunc(out.endpoints, func(a, b endpoint) int { return a.ip.Compare(b.ip) })
	return out
}

// plansLike reports whether two slices differ in nothing that planning reads.
func (s *Slice) plansLike(other *Slice) bool {
	return s.service == other.service && s.Family == other.Family && slices.Equal(s.ports, other.ports) &&
		s.weight == other.weight && reflect.DeepEqual(s.badWeight, other.badWeight) &&
		slices.EqualFunc(s.endpoints, other.endpoints, func(a, b endpoint) bool {
			sameHints := a.hints == b.hints || reflect.DeepEqual(a.hints, b.hints)
			a.hints = b.hints
			return a == b && sameHints
		})
}

func hintsOf(h *discoveryv1.EndpointHints) *hints {
	if h == nil {
		return nil
	}
	out := &hints{}
	for _, n := range h.ForNodes {
		out.nodes = append(out.nodes, n.Name)
	}
	for _, z := range h.ForZones {
		out.zones = append(out.zones, z.Name)
	}
	return out
}

// A Node is what planning reads of this node's object.
type Node struct {
	uid  types.UID
	zone string
	// ips and podCIDRs are by family.
	ips      [len(rules.Families)]netip.Addr
	podCIDRs [len(rules.Families)]netip.Prefix
	// leaving is set when load balancers should stop using the node.
	leaving bool
}

// NodeOf converts a Node.
func NodeOf(n *corev1.Node) *Node {
	out := &Node{uid: n.UID, zone: n.Labels[corev1.LabelTopologyZone]}
	out.leaving = n.DeletionTimestamp != nil ||
		slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == "ToBeDeletedByClusterAutoscaler" })
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, a := range n.Status.Addresses {
			if ip, ok := apiaddr.ParseIP(a.Address); ok && a.Type == kind && !out.ips[rules.FamilyOf(ip)].IsValid() {
				out.ips[rules.FamilyOf(ip)] = ip
			}
		}
	}
	for _, cidr := range parseAll(append([]string{n.Spec.PodCIDR}, n.Spec.PodCIDRs...), apiaddr.ParseCIDR) {
		out.podCIDRs[rules.FamilyOf(cidr.Addr())] = cidr
	}
	return out
}

// UID returns the node's UID, or "" if it has no object.
func (n *Node) UID() types.UID {
	if n == nil {
		return ""
	}
	return n.uid
}

// Eligible reports whether load balancers should use the node, which may be nil.
func (n *Node) Eligible() bool { return n != nil && !n.leaving }

// A ServiceCIDR is a set of ranges from which cluster IPs come.
type ServiceCIDR struct{ cidrs []netip.Prefix }

// ServiceCIDROf converts a ServiceCIDR.
func ServiceCIDROf(c *networkingv1.ServiceCIDR) *ServiceCIDR {
	return &ServiceCIDR{parseAll(c.Spec.CIDRs, apiaddr.ParseCIDR)}
}
