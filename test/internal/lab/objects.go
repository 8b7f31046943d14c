package lab

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A Service describes a Service and its slices. It is dual-stack unless Only is set: every address
// is written in IPv4, and has its twin added. It has port 80 in TCP, UDP and SCTP unless Ports is
// set. The target port is 8080.
type Service struct {
	Name, Namespace string
	IP              string
	Only            corev1.IPFamily
	Ports           []corev1.ServicePort

	NodePort, HealthPort int32
	ExternalIP, Balancer string
	Ranges               []string

	InternalLocal, ExternalLocal bool
	// Affinity is the timeout in seconds.
	Affinity            int32
	Annotations, Labels map[string]string

	// Endpoints are each an address, whose third number is its node, and then any of these words:
	//   unready, terminating (and serving), gone (terminating, not serving), nodeless,
	//   zone=HINT, node=HINT, port=TARGET, slice=NAME, on=NODE, weight=WEIGHT
	Endpoints []string

	// Edit and EditSlice make any other change.
	Edit      func(*corev1.Service)
	EditSlice func(*discoveryv1.EndpointSlice)
}

// With returns the Service with other endpoints.
func (s Service) With(endpoints ...string) Service {
	s.Endpoints = endpoints
	return s
}

// Annotated returns the Service with more annotations, given as keys and values.
func (s Service) Annotated(pairs ...string) Service {
	annotations := map[string]string{}
	maps.Copy(annotations, s.Annotations)
	for pair := range slices.Chunk(pairs, 2) {
		annotations[pair[0]] = pair[1]
	}
	s.Annotations = annotations
	return s
}

// TCPOnly is for Service.Ports.
var TCPOnly = TCPOn(80)

// TCPOn returns one TCP port, for Service.Ports.
func TCPOn(port int32) []corev1.ServicePort {
	return []corev1.ServicePort{{Name: "tcp", Protocol: corev1.ProtocolTCP, Port: port}}
}

func (s Service) families() []corev1.IPFamily {
	if s.Only != "" {
		return []corev1.IPFamily{s.Only}
	}
	return []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol}
}

func (s Service) ports() []corev1.ServicePort {
	if s.Ports != nil {
		return slices.Clone(s.Ports)
	}
	return append(slices.Clone(TCPOnly),
		corev1.ServicePort{Name: "udp", Protocol: corev1.ProtocolUDP, Port: 80}, corev1.ServicePort{Name: "sctp", Protocol: corev1.ProtocolSCTP, Port: 80})
}

// InFamily returns an IPv4 address, or for IPv6 its twin.
func InFamily(text string, f corev1.IPFamily) string {
	both := Both(text)
	if f == corev1.IPv6Protocol {
		return both[len(both)-1]
	}
	return text
}

// Object returns the Service.
func (s Service) Object() *corev1.Service {
	o := &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: metav1.ObjectMeta{Namespace: cmp.Or(s.Namespace, "default"), Name: s.Name, Annotations: s.Annotations, Labels: s.Labels},
		Spec:       corev1.ServiceSpec{Ports: s.ports(), IPFamilies: s.families(), IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack), HealthCheckNodePort: s.HealthPort},
	}
	spec := &o.Spec
	if s.Only != "" {
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicySingleStack)
	}
	for _, f := range s.families() {
		spec.ClusterIPs = append(spec.ClusterIPs, InFamily(s.IP, f))
	}
	spec.ClusterIP = spec.ClusterIPs[0]
	for i := range spec.Ports {
		spec.Ports[i].NodePort, spec.Ports[i].TargetPort = s.NodePort, cmp.Or(spec.Ports[i].TargetPort, intstr.FromInt32(8080))
	}
	if s.NodePort != 0 {
		spec.Type = corev1.ServiceTypeNodePort
	}
	if s.ExternalIP != "" {
		spec.ExternalIPs = Both(s.ExternalIP)
	}
	if s.Balancer != "" {
		spec.Type, spec.AllocateLoadBalancerNodePorts = corev1.ServiceTypeLoadBalancer, new(false)
		for _, ip := range Both(s.Balancer) {
			o.Status.LoadBalancer.Ingress = append(o.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: ip})
		}
	}
	for _, r := range s.Ranges {
		spec.LoadBalancerSourceRanges = append(spec.LoadBalancerSourceRanges, Both(r)...)
	}
	if s.InternalLocal {
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	if s.ExternalLocal {
		spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}
	if s.Affinity != 0 {
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &s.Affinity}}
	}
	if s.Edit != nil {
		s.Edit(o)
	}
	return o
}

// Slices returns the Service's slices: one for each family, target port, slice name and weight.
func (s Service) Slices() []*discoveryv1.EndpointSlice {
	byName := map[string]*discoveryv1.EndpointSlice{}
	for _, f := range s.families() {
		for _, text := range s.Endpoints {
			e, options := parseEndpoint(text, f)
			port := cmp.Or(options["port"], "8080")
			name := strings.ToLower(fmt.Sprintf("%s-%s-%s%s%s", s.Name, f, port, options["slice"], options["weight"]))
			if byName[name] == nil {
				byName[name] = s.slice(name, f, port)
			}
			if weight := options["weight"]; weight != "" {
				byName[name].Annotations = map[string]string{annotation.Weight: weight}
			}
			byName[name].Endpoints = append(byName[name].Endpoints, e)
		}
	}
	all := slices.SortedFunc(maps.Values(byName), func(a, b *discoveryv1.EndpointSlice) int { return strings.Compare(a.Name, b.Name) })
	for _, slice := range all {
		if s.EditSlice != nil {
			s.EditSlice(slice)
		}
	}
	return all
}

func (s Service) slice(name string, f corev1.IPFamily, port string) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		TypeMeta:    metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
		ObjectMeta:  metav1.ObjectMeta{Namespace: cmp.Or(s.Namespace, "default"), Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: s.Name}},
		AddressType: discoveryv1.AddressType(f),
	}
	maps.Copy(slice.Labels, s.Labels)
	number, _ := strconv.Atoi(port)
	for _, p := range s.ports() {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: new(cmp.Or(p.TargetPort.IntVal, int32(number)))})
	}
	return slice
}

func parseEndpoint(text string, f corev1.IPFamily) (discoveryv1.Endpoint, map[string]string) {
	words := strings.Fields(text)
	options := map[string]string{}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		options[key] = cmp.Or(value, "yes")
	}
	node := cmp.Or(options["on"], fmt.Sprint("node", netip.MustParseAddr(words[0]).As4()[2]))
	e := discoveryv1.Endpoint{Addresses: []string{InFamily(words[0], f)}, NodeName: &node}
	if options["nodeless"] != "" {
		e.NodeName = nil
	}
	if terminating := options["terminating"]+options["gone"] != ""; terminating || options["unready"] != "" {
		e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(options["terminating"] != ""), Terminating: &terminating}
	}
	if options["zone"]+options["node"] != "" {
		e.Hints = &discoveryv1.EndpointHints{}
	}
	if zone := options["zone"]; zone != "" {
		e.Hints.ForZones = []discoveryv1.ForZone{{Name: zone}}
	}
	if node := options["node"]; node != "" {
		e.Hints.ForNodes = []discoveryv1.ForNode{{Name: node}}
	}
	return e, options
}

// NodeObject returns the Node of a number: 1 is in zone a, and 2 in zone b.
func NodeObject(number int) *corev1.Node {
	n := &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("node", number), Labels: map[string]string{corev1.LabelTopologyZone: string(rune('a' + number - 1)), corev1.LabelOSStable: "linux"}},
		Spec:       corev1.NodeSpec{PodCIDRs: Both(fmt.Sprintf("10.244.%d.0/24", number))},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}
	n.Spec.PodCIDR = n.Spec.PodCIDRs[0]
	for _, ip := range Both(fmt.Sprint("192.168.10.", 10+number)) {
		n.Status.Addresses = append(n.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: ip})
	}
	return n
}

// Bulk returns the address with an offset from the start of a range.
func Bulk(cidr string, offset int) string {
	b := netip.MustParsePrefix(cidr).Addr().As4()
	return netip.AddrFrom4([4]byte{b[0], b[1] + byte(offset>>16), b[2] + byte(offset>>8), byte(offset)}).String()
}

// Definition returns a custom resource definition that leaves the fields open. It has a scale subresource, unless
// replicasField is "".
func Definition(kind, plural, apiVersion, replicasField string) string {
	group, version, _ := strings.Cut(apiVersion, "/")
	scale := ""
	if replicasField != "" {
		scale = fmt.Sprintf(", scale: {specReplicasPath: .spec.%s, statusReplicasPath: .status.%[1]s}", replicasField)
	}
	return fmt.Sprintf(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %[2]s.%[3]s}
spec:
  group: %[3]s
  names: {kind: %[1]s, plural: %[2]s}
  scope: Namespaced
  versions:
    - name: %[4]s
      served: true
      storage: true
      subresources: {status: {}%[5]s}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}`, kind, plural, group, version, scale)
}

// KEDADefinition has the names of KEDA's.
var KEDADefinition = Definition("ScaledObject", "scaledobjects", "keda.sh/v1alpha1", "")
