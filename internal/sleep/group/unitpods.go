package group

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// jobLinger is how long a Job's pod stays listed after it has ended. The nodes find its connections only then.
	jobLinger = 15 * time.Second
	// MaxUnitPods and MaxUnitPorts are the API's limits for one slice.
	MaxUnitPods, MaxUnitPorts = 1000, 100
)

// A Pod is what is kept of one in a unit's namespace.
type Pod struct {
	metav1.ObjectMeta
	owner workload.Ref
	Node  string
	// IPs is empty on the host's network.
	IPs []netip.Addr
	// Ended is set once it has given up its addresses, and EndedAt is when its last container did end.
	Ended   bool
	EndedAt time.Time
}

// OfPod converts a Pod.
func OfPod(o *corev1.Pod) *Pod {
	p := &Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, ResourceVersion: o.ResourceVersion},
		owner:      workload.OwnerOf(o),
		Node:       o.Spec.NodeName,
		Ended:      workload.HasEnded(o),
	}
	for _, text := range o.Status.PodIPs {
		if ip, ok := apiaddr.ParseIP(text.IP); ok && !o.Spec.HostNetwork {
			p.IPs = append(p.IPs, ip)
		}
	}
	for _, c := range slices.Concat(o.Status.InitContainerStatuses, o.Status.ContainerStatuses) {
		if c.State.Terminated != nil {
			p.EndedAt = clock.Later(p.EndedAt, c.State.Terminated.FinishedAt.Time)
		}
	}
	return p
}

// UnitPods are the pods of a unit, which the nodes must know to tell its own traffic from use.
type UnitPods struct {
	// Pods are in order of name, with those of Jobs that have only just ended.
	Pods []*Pod
	// Present and Wanted are the slices that list the pods.
	Present, Wanted []*discoveryv1.EndpointSlice
	// BehindHeadless has the workloads that a headless Service leads to.
	BehindHeadless map[workload.Ref]bool
	// Unlisted is set until the controller has listed the pods, and TooLarge if the slices cannot hold them.
	Unlisted, TooLarge bool
}

// UnitPods returns no pod for a group that is no unit.
func (g *Group) UnitPods(c *clock.Clock) (u UnitPods) {
	if g.OwnsUnitSlices {
		u.Present = g.UnitSlices()
	}
	if !g.IsUnit || !g.objects.PodsListed || g.objects.Settings == nil {
		u.Unlisted = g.IsUnit
		return u
	}
	for _, p := range slices.SortedFunc(slices.Values(g.objects.Pods), func(a, b *Pod) int { return strings.Compare(a.Name, b.Name) }) {
		of := g.WorkloadOf(p)
		if g.isJobOfUnit(g.Workloads[of]) && (!p.Ended || c.Within(jobLinger, p.EndedAt)) || !p.Ended && g.Sleeps(of) && g.maySleep(of) {
			u.Pods = append(u.Pods, p)
		}
	}
	ports := g.headlessPorts(&u)
	for _, family := range rules.Families {
		slice := g.unitSlice(&u, family)
		slice.Ports = ports
		u.TooLarge = u.TooLarge || len(slice.Endpoints) > MaxUnitPods || len(ports) > MaxUnitPorts
		if len(slice.Endpoints) > 0 && !u.TooLarge {
			u.Wanted = append(u.Wanted, slice)
		}
	}
	return u
}

// UnitSlices returns the slices that list a unit's pods, as they are.
func (n *Namespace) UnitSlices() (present []*discoveryv1.EndpointSlice) {
	for _, slice := range n.objects.Slices {
		if slice.Placeholder != nil && slice.Service == annotation.UnitName {
			present = append(present, slice.Placeholder)
		}
	}
	return present
}

// WorkloadOf returns the one that a pod's replicas are counted by.
func (n *Namespace) WorkloadOf(p *Pod) workload.Ref {
	if set := n.Workloads[p.owner]; set != nil && set.Kind == workload.ReplicaSet && set.Owner != (workload.Ref{}) {
		return set.Owner
	}
	return p.owner
}

// headlessPorts returns the ports that are use of the unit's pods, though no cluster IP leads to them. It fills BehindHeadless.
func (g *Group) headlessPorts(u *UnitPods) (ports []discoveryv1.EndpointPort) {
	u.BehindHeadless = map[workload.Ref]bool{}
	byName := map[string]discoveryv1.EndpointPort{}
	for _, s := range g.Bystanders {
		if !s.Headless {
			continue
		}
		for _, r := range s.selects {
			u.BehindHeadless[r] = g.Sleeps(r)
		}
		policy := annotation.ParseWith(s.owners, g.objects.Settings.Defaults)
		for _, port := range s.Spec.Ports {
			for _, target := range s.targetPorts {
				if target.Name == port.Name && !policy.Ignores(port) {
					name := strings.ToLower(fmt.Sprint(target.Protocol, "-", target.Port))
					byName[name] = discoveryv1.EndpointPort{Name: &name, Protocol: &target.Protocol, Port: &target.Port}
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		ports = append(ports, byName[name])
	}
	return ports
}

// unitSlice has no endpoint that is ready, or the cluster's DNS would give its address a name. One that a headless
// Service leads to is serving.
func (g *Group) unitSlice(u *UnitPods, family rules.Family) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Name:   annotation.UnitName + "-" + strings.ToLower(family.String()),
			Labels: map[string]string{discoveryv1.LabelServiceName: annotation.UnitName, discoveryv1.LabelManagedBy: annotation.PlaceholderManager},
		},
		AddressType: discoveryv1.AddressType(family.String()),
	}
	byAddress := map[netip.Addr]*Pod{}
	for _, p := range u.Pods {
		for _, ip := range p.IPs {
			if rules.FamilyOf(ip) == family {
				byAddress[ip] = p
			}
		}
	}
	for _, ip := range slices.SortedFunc(maps.Keys(byAddress), netip.Addr.Compare) {
		p := byAddress[ip]
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses:  []string{ip.String()},
			NodeName:   &p.Node,
			Conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(u.BehindHeadless[g.WorkloadOf(p)])},
		})
	}
	return slice
}

// A targetPort is a port of a headless Service's endpoints.
type targetPort struct {
	Name     string
	Protocol corev1.Protocol
	Port     int32
}

func targetPortsOf(o *discoveryv1.EndpointSlice) (ports []targetPort) {
	for _, p := range o.Ports {
		if p.Port != nil && *p.Port > 0 {
			ports = append(ports, targetPort{ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, corev1.ProtocolTCP), *p.Port})
		}
	}
	return ports
}
