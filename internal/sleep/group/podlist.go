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
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// jobLinger is how long a Job's pod stays listed after it has ended. The nodes find its connections only then.
	jobLinger = 15 * time.Second
	// MaxListedPods and MaxListedPorts are the API's limits for one slice.
	MaxListedPods, MaxListedPorts = 1000, 100
)

// ListedPods are the pods of a group, which the nodes must know to tell its own traffic from use, and to see the use of
// its headless Services.
type ListedPods struct {
	// Pods are in order of name, with those of Jobs that have only just ended.
	Pods []*Pod
	// Wanted are the slices that list the pods.
	Wanted []*discoveryv1.EndpointSlice
	// BehindHeadless has the workloads that a headless Service leads to.
	BehindHeadless map[workload.Ref]bool
	// Unlisted is set until the controller has listed the pods, and TooLarge if the slices cannot hold them.
	Unlisted, TooLarge bool
}

// ListPods returns no pod for a group that has no PodList.
func (g *Group) ListPods(c *clock.Clock) (u ListedPods) {
	if g.PodList == "" || !g.objects.PodsListed || g.objects.Settings == nil {
		u.Unlisted = g.PodList != ""
		return u
	}
	// A listed pod is refused by a member that sleeps. Until all have begun to wake, a Job is better off as an outsider.
	listsJobs := g.IsUnit && !slices.ContainsFunc(g.Members, func(s *Service) bool { return s.State.Asleep() })
	for _, p := range g.objects.Pods {
		of := g.WorkloadOf(p)
		if listsJobs && g.isJobOfUnit(g.Workloads[of]) && (!p.Ended || c.Within(jobLinger, p.EndedAt)) || !p.Ended && g.Sleeps(of) && g.maySleep(of) {
			u.Pods = append(u.Pods, p)
		}
	}
	slices.SortFunc(u.Pods, func(a, b *Pod) int { return strings.Compare(a.Name, b.Name) })
	ports := g.headlessPorts(&u)
	for _, family := range rules.Families {
		slice := g.podSlice(&u, family)
		slice.Ports = ports
		u.TooLarge = u.TooLarge || len(slice.Endpoints) > MaxListedPods || len(ports) > MaxListedPorts
		if len(slice.Endpoints) > 0 && !u.TooLarge {
			u.Wanted = append(u.Wanted, slice)
		}
	}
	return u
}

// PodSlices returns the slices that list pods, and that are this group's to keep or to remove.
func (g *Group) PodSlices() (present []*discoveryv1.EndpointSlice) {
	if g.ownsUnitSlices {
		present = g.unitSlices()
	}
	for _, s := range g.Services {
		present = append(present, s.PodLists...)
	}
	return present
}

func (n *Namespace) unitSlices() (present []*discoveryv1.EndpointSlice) {
	for _, slice := range n.objects.Slices {
		if slice.Own != nil && slice.Service == annotation.UnitName {
			present = append(present, slice.Own)
		}
	}
	return present
}

// headlessPorts returns the ports that are use of the group's pods, though no cluster IP leads to them. It fills BehindHeadless.
func (g *Group) headlessPorts(u *ListedPods) (ports []discoveryv1.EndpointPort) {
	u.BehindHeadless = map[workload.Ref]bool{}
	byName := map[string]discoveryv1.EndpointPort{}
	for _, s := range g.Bystanders {
		if !s.Headless {
			continue
		}
		for _, r := range s.selects {
			u.BehindHeadless[r] = g.Sleeps(r)
		}
		policy := g.policyOfHeadless(s)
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

// podSlice has no endpoint that is ready, or the cluster's DNS would give its address a name. One that a headless
// Service leads to is serving.
func (g *Group) podSlice(u *ListedPods, family rules.Family) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Name:   g.PodList + "-" + strings.ToLower(family.String()),
			Labels: map[string]string{discoveryv1.LabelServiceName: g.PodList, discoveryv1.LabelManagedBy: annotation.PlaceholderManager},
		},
		AddressType: discoveryv1.AddressType(family.String()),
	}
	if !g.IsUnit {
		owner := g.Members[0]
		slice.Labels[annotation.PodsOfLabel] = owner.Name
		slice.OwnerReferences = owner.asOwner()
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
