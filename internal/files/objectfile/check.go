package objectfile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
)

var spec = field.NewPath("spec")

func (c *checker) invalid(at *field.Path, value any, problems ...string) {
	if len(problems) > 0 {
		c.errors = append(c.errors, field.Invalid(at, value, strings.Join(problems, "; ")))
	}
}

// oneOf accepts an empty value too, which stands for the default.
func oneOf[T ~string](c *checker, at *field.Path, value T, allowed ...T) {
	if value != "" && !slices.Contains(allowed, value) {
		c.errors = append(c.errors, field.NotSupported(at, string(value), allowed))
	}
}

func (c *checker) port(at *field.Path, port int32) {
	c.invalid(at, port, validation.IsValidPortNum(int(port))...)
}

func (c *checker) protocol(at *field.Path, p corev1.Protocol) {
	oneOf(c, at.Child("protocol"), p, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
}

// ip reports whether the address is IPv4.
func (c *checker) ip(at *field.Path, text string) bool {
	ip, ok := apiaddr.ParseIP(text)
	if !ok {
		c.invalid(at, text, "must be an IP address")
	}
	return ip.Is4()
}

func (c *checker) cidrs(at *field.Path, texts []string) {
	for i, text := range texts {
		if _, ok := apiaddr.ParseCIDR(text); !ok {
			c.invalid(at.Index(i), text, "must be a CIDR, such as 10.0.0.0/8")
		}
	}
}

// meta checks an object's name, and applies the default namespace.
func (c *checker) meta(m *metav1.ObjectMeta, validName func(string) []string) {
	at := field.NewPath("metadata")
	m.Namespace = cmp.Or(m.Namespace, metav1.NamespaceDefault)
	c.invalid(at.Child("name"), m.Name, validName(m.Name)...)
	c.invalid(at.Child("namespace"), m.Namespace, validation.IsDNS1123Label(m.Namespace)...)
}

func checkService(c *checker, s *corev1.Service) {
	c.meta(&s.ObjectMeta, validation.IsDNS1123Label)
	oneOf(c, spec.Child("type"), s.Spec.Type, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	oneOf(c, spec.Child("externalTrafficPolicy"), s.Spec.ExternalTrafficPolicy, "Cluster", "Local")
	oneOf(c, spec.Child("internalTrafficPolicy"), ptr.Deref(s.Spec.InternalTrafficPolicy, ""), "Cluster", "Local")
	oneOf(c, spec.Child("sessionAffinity"), s.Spec.SessionAffinity, corev1.ServiceAffinityNone, corev1.ServiceAffinityClientIP)
	if a := s.Spec.SessionAffinityConfig; a != nil && a.ClientIP != nil && a.ClientIP.TimeoutSeconds != nil {
		seconds := *a.ClientIP.TimeoutSeconds
		c.invalid(spec.Child("sessionAffinityConfig", "clientIP", "timeoutSeconds"), seconds, validation.IsInRange(int(seconds), 1, 86400)...)
	}
	if s.Spec.HealthCheckNodePort != 0 {
		c.port(spec.Child("healthCheckNodePort"), s.Spec.HealthCheckNodePort)
	}
	checkClusterIPs(c, &s.Spec)
	for i, ip := range s.Spec.ExternalIPs {
		c.ip(spec.Child("externalIPs").Index(i), ip)
	}
	c.cidrs(spec.Child("loadBalancerSourceRanges"), s.Spec.LoadBalancerSourceRanges)
	for i, ingress := range s.Status.LoadBalancer.Ingress {
		at := field.NewPath("status", "loadBalancer", "ingress").Index(i)
		if ingress.IP != "" {
			c.ip(at.Child("ip"), ingress.IP)
		}
		oneOf(c, at.Child("ipMode"), ptr.Deref(ingress.IPMode, ""), corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
	}
	checkServicePorts(c, &s.Spec)
}

func checkClusterIPs(c *checker, s *corev1.ServiceSpec) {
	if len(s.ClusterIPs) > 0 && s.ClusterIP != "" && s.ClusterIP != s.ClusterIPs[0] {
		c.invalid(spec.Child("clusterIPs"), s.ClusterIPs, "must start with spec.clusterIP")
	}
	if s.ClusterIP != "" && s.ClusterIP != corev1.ClusterIPNone {
		c.ip(spec.Child("clusterIP"), s.ClusterIP)
	}
	families := map[bool]bool{}
	for i, ip := range s.ClusterIPs {
		if ip == corev1.ClusterIPNone {
			continue
		}
		is4 := c.ip(spec.Child("clusterIPs").Index(i), ip)
		if families[is4] {
			c.invalid(spec.Child("clusterIPs"), s.ClusterIPs, "must have at most one address of each family")
		}
		families[is4] = true
	}
}

func checkServicePorts(c *checker, s *corev1.ServiceSpec) {
	if len(s.Ports) == 0 && s.Type != corev1.ServiceTypeExternalName && s.ClusterIP != corev1.ClusterIPNone && !slices.Contains(s.ClusterIPs, corev1.ClusterIPNone) {
		c.errors = append(c.errors, field.Required(spec.Child("ports"), ""))
	}
	seen := map[string]bool{}
	unique := func(at *field.Path, kind, value string) {
		if seen[kind+value] {
			c.errors = append(c.errors, field.Duplicate(at.Child(kind), value))
		}
		seen[kind+value] = true
	}
	for i, p := range s.Ports {
		at := spec.Child("ports").Index(i)
		protocol := cmp.Or(p.Protocol, corev1.ProtocolTCP)
		if p.Name != "" || len(s.Ports) > 1 {
			c.invalid(at.Child("name"), p.Name, validation.IsDNS1123Label(p.Name)...)
		}
		c.protocol(at, p.Protocol)
		c.port(at.Child("port"), p.Port)
		unique(at, "name", p.Name)
		unique(at, "port", fmt.Sprintf("%d/%s", p.Port, protocol))
		if p.NodePort != 0 {
			c.port(at.Child("nodePort"), p.NodePort)
			unique(at, "nodePort", fmt.Sprintf("%d/%s", p.NodePort, protocol))
			if s.Type != corev1.ServiceTypeNodePort && s.Type != corev1.ServiceTypeLoadBalancer {
				c.invalid(at.Child("nodePort"), p.NodePort, "needs spec.type NodePort or LoadBalancer")
			}
		}
	}
}

func checkSlice(c *checker, s *discoveryv1.EndpointSlice) {
	c.meta(&s.ObjectMeta, validation.IsDNS1123Subdomain)
	if s.Labels[discoveryv1.LabelServiceName] == "" {
		c.warnings = append(c.warnings, fmt.Errorf("it belongs to no Service without the label %s", discoveryv1.LabelServiceName))
	}
	if s.AddressType == "" {
		c.errors = append(c.errors, field.Required(field.NewPath("addressType"), ""))
	}
	oneOf(c, field.NewPath("addressType"), s.AddressType, discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6, discoveryv1.AddressTypeFQDN)
	for i, p := range s.Ports {
		at := field.NewPath("ports").Index(i)
		c.protocol(at, ptr.Deref(p.Protocol, ""))
		if p.Port != nil {
			c.port(at.Child("port"), *p.Port)
		}
	}
	for i, e := range s.Endpoints {
		at := field.NewPath("endpoints").Index(i).Child("addresses")
		if len(e.Addresses) == 0 {
			c.errors = append(c.errors, field.Required(at, ""))
		} else if s.AddressType != discoveryv1.AddressTypeFQDN && c.ip(at.Index(0), e.Addresses[0]) != (s.AddressType == discoveryv1.AddressTypeIPv4) {
			c.invalid(at.Index(0), e.Addresses[0], fmt.Sprintf("must be an %s address", s.AddressType))
		}
	}
}

func checkEndpoints(c *checker, e *v1Endpoints) {
	c.meta(&e.ObjectMeta, validation.IsDNS1123Subdomain)
	for i, subset := range e.Subsets {
		at := field.NewPath("subsets").Index(i)
		for j, a := range subset.Addresses {
			c.ip(at.Child("addresses").Index(j).Child("ip"), a.IP)
		}
		for j, a := range subset.NotReadyAddresses {
			c.ip(at.Child("notReadyAddresses").Index(j).Child("ip"), a.IP)
		}
		for j, p := range subset.Ports {
			c.protocol(at.Child("ports").Index(j), p.Protocol)
			c.port(at.Child("ports").Index(j).Child("port"), p.Port)
		}
	}
}

func checkNode(c *checker, n *corev1.Node) {
	c.meta(&n.ObjectMeta, validation.IsDNS1123Subdomain)
	c.cidrs(spec.Child("podCIDRs"), n.Spec.PodCIDRs)
	if _, ok := apiaddr.ParseCIDR(n.Spec.PodCIDR); !ok && n.Spec.PodCIDR != "" {
		c.invalid(spec.Child("podCIDR"), n.Spec.PodCIDR, "must be a CIDR")
	}
	for i, a := range n.Status.Addresses {
		if a.Type == corev1.NodeInternalIP || a.Type == corev1.NodeExternalIP {
			c.ip(field.NewPath("status", "addresses").Index(i).Child("address"), a.Address)
		}
	}
}

func checkServiceCIDR(c *checker, s *networkingv1.ServiceCIDR) {
	c.meta(&s.ObjectMeta, validation.IsDNS1123Subdomain)
	c.cidrs(spec.Child("cidrs"), s.Spec.CIDRs)
}
