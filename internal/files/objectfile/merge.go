package objectfile

import (
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// NodeNames returns the names of the Nodes in the files.
func NodeNames(files []*File) (names []string) {
	for _, f := range files {
		for _, n := range f.nodes {
			names = append(names, n.Name)
		}
	}
	return names
}

// Merge returns the files' objects for one node, and notices for the user. With standIns, a
// Service that has no cluster IP yet is given one; otherwise it is left out.
func Merge(files []*File, nodeName string, standIns bool) (plan.Update, []string) {
	m := merger{Update: plan.NewUpdate(), origins: map[origin]string{}, standIn: [...]netip.Addr{
		netip.MustParseAddr("198.18.0.0"), netip.MustParseAddr("2001:db8::"), // set aside for tests and examples
	}}
	sliced := map[rules.Name]bool{}
	for _, f := range files {
		for _, s := range f.services {
			if name, ok := m.first(f, "Service", s); ok {
				m.Services[name] = plan.ServiceOf(m.allocated(s, name, standIns))
			}
		}
		for _, s := range f.slices {
			if name, ok := m.first(f, "EndpointSlice", s); ok {
				m.Slices[name] = plan.SliceOf(s)
				sliced[rules.Name{Namespace: s.Namespace, Name: s.Labels[discoveryv1.LabelServiceName]}] = true
			}
		}
		for _, n := range f.nodes {
			if name, ok := m.first(f, "Node", n); ok && n.Name == nodeName {
				m.Nodes[name] = plan.NodeOf(n)
			}
		}
		for _, c := range f.serviceCIDRs {
			if name, ok := m.first(f, "ServiceCIDR", c); ok {
				m.ServiceCIDRs[name] = plan.ServiceCIDROf(c)
			}
		}
	}
	// Endpoints count only for a Service without slices, which say more.
	for _, f := range files {
		for _, e := range f.endpoints {
			if name, ok := m.first(f, "Endpoints", e); ok && !sliced[name] {
				for i, s := range mirror(e) {
					m.Slices[rules.Name{Namespace: e.Namespace, Name: fmt.Sprintf("%s/%d", e.Name, i)}] = plan.SliceOf(s)
				}
			}
		}
	}
	return m.Update, m.notices
}

type merger struct {
	plan.Update
	origins map[origin]string
	standIn [len(rules.Families)]netip.Addr
	notices []string
}

type origin struct {
	kind string
	name rules.Name
}

// first reports whether an object has not been seen yet.
func (m *merger) first(f *File, kind string, object metav1.Object) (rules.Name, bool) {
	name := rules.Name{Namespace: object.GetNamespace(), Name: object.GetName()}
	earlier, seen := m.origins[origin{kind, name}]
	if seen {
		m.notices = append(m.notices, fmt.Sprintf("%s: %s %s is ignored, as %s has it already", f.Name, kind, name, earlier))
	} else {
		m.origins[origin{kind, name}] = f.Name
	}
	return name, !seen
}

// allocated returns a Service as it would be once the API server has given it addresses.
func (m *merger) allocated(s *corev1.Service, name rules.Name, standIns bool) *corev1.Service {
	if s.Spec.Type == corev1.ServiceTypeNodePort && slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return p.NodePort == 0 }) {
		m.notices = append(m.notices, fmt.Sprintf("Service %s has a port with no nodePort yet, which gets no NodePort rules", name))
	}
	if s.Spec.ClusterIP != "" || len(s.Spec.ClusterIPs) > 0 || s.Spec.Type == corev1.ServiceTypeExternalName {
		return s
	}
	if !standIns {
		m.notices = append(m.notices, fmt.Sprintf("Service %s is ignored: set spec.clusterIP, as no API server will", name))
		return s
	}
	s = s.DeepCopy()
	both := ptr.Deref(s.Spec.IPFamilyPolicy, corev1.IPFamilyPolicySingleStack) != corev1.IPFamilyPolicySingleStack
	for _, f := range rules.Families {
		if both || slices.Contains(s.Spec.IPFamilies, corev1.IPFamily(f.String())) || len(s.Spec.IPFamilies) == 0 && f == rules.IPv4 {
			m.standIn[f] = m.standIn[f].Next()
			s.Spec.ClusterIPs = append(s.Spec.ClusterIPs, m.standIn[f].String())
			m.notices = append(m.notices, fmt.Sprintf("Service %s has no cluster IP yet; %s stands in", name, m.standIn[f]))
		}
	}
	return s
}

// mirror returns the slices that the control plane would make of an Endpoints object.
func mirror(e *v1Endpoints) (out []*discoveryv1.EndpointSlice) {
	for _, subset := range e.Subsets {
		s := discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: e.Name}, Annotations: e.Annotations}}
		for _, p := range subset.Ports {
			s.Ports = append(s.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Port})
		}
		for i, a := range slices.Concat(subset.Addresses, subset.NotReadyAddresses) {
			ready := i < len(subset.Addresses)
			s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{a.IP}, NodeName: a.NodeName, Conditions: discoveryv1.EndpointConditions{Ready: &ready, Serving: &ready},
			})
		}
		// Each keeps the addresses of its own family.
		v4 := s
		v6 := s
		v4.AddressType = discoveryv1.AddressTypeIPv4
		v6.AddressType = discoveryv1.AddressTypeIPv6
		out = append(out, &v4, &v6)
	}
	return out
}
