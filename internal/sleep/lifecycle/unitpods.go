package lifecycle

import (
	"errors"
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
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// jobLinger is how long a Job's pod stays listed after it has ended. The nodes find its connections only then.
	jobLinger = 15 * time.Second
	// The API's limits for one slice.
	maxUnitPods  = 1000
	maxUnitPorts = 100
)

// A Pod is what the lifecycle reads of one in a unit's namespace.
type Pod struct {
	metav1.ObjectMeta
	owner Ref
	node  string
	// ips is empty on the host's network.
	ips []netip.Addr
	// ended is set once it has given up its addresses, and endedAt is when its last container did end.
	ended   bool
	endedAt time.Time
}

// OfPod converts a Pod.
func OfPod(o *corev1.Pod) *Pod {
	p := &Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, ResourceVersion: o.ResourceVersion},
		owner:      ownerOf(&o.ObjectMeta),
		node:       o.Spec.NodeName,
		ended:      hasEnded(o),
	}
	for _, text := range o.Status.PodIPs {
		if ip, ok := apiaddr.ParseIP(text.IP); ok && !o.Spec.HostNetwork {
			p.ips = append(p.ips, ip)
		}
	}
	for _, c := range slices.Concat(o.Status.InitContainerStatuses, o.Status.ContainerStatuses) {
		if c.State.Terminated != nil {
			p.endedAt = later(p.endedAt, c.State.Terminated.FinishedAt.Time)
		}
	}
	return p
}

// UnitObjects are those that belong to no Service or workload. They come with the group that has UnitRef.
type UnitObjects struct {
	// Slices tell the nodes which addresses are the unit's own.
	Slices []*Slice
	// Pods has all of the namespace, if it is a unit and Listed is set.
	Pods   []*Pod
	Listed bool
}

func (u *UnitObjects) slices() (have []*discoveryv1.EndpointSlice) {
	for _, s := range u.Slices {
		if s.Placeholder != nil {
			have = append(have, s.Placeholder)
		}
	}
	return have
}

// publishUnitPods lists a unit's pods for the nodes, which know no pod that is not behind a cluster IP.
func (d *decider) publishUnitPods(u *UnitObjects) {
	var wanted []*discoveryv1.EndpointSlice
	if len(d.unit.members) > 0 {
		if u == nil || !u.Listed {
			d.unitUnknown = errors.New("the controller has not listed the pods of its unit")
			return
		}
		wanted = d.unitSlices(u.Pods)
	}
	if u == nil {
		return
	}
	for _, r := range sliceRequests(u.slices(), wanted) {
		d.unitUnknown = errors.New("the nodes are being told which pods are its unit's")
		if about, _ := r.subject(); d.attempts[about].err != nil {
			d.unitUnknown = refusal{d.attempts[about].err}
		}
		d.do(Action{Request: r})
	}
}

// removeUnitPods is for the command Leave, which does not try again.
func (d *decider) removeUnitPods(u *UnitObjects) {
	if u == nil {
		return
	}
	for _, r := range sliceRequests(u.slices(), nil) {
		if about, _ := r.subject(); d.attempts[about].err != nil {
			d.fail("namespace %s: %w", d.namespace, d.attempts[about].err)
		} else {
			d.do(Action{Request: r})
		}
	}
}

// workloadOf returns the one that a pod's replicas are counted by.
func (v *view) workloadOf(p *Pod) Ref {
	if set := v.workloads[p.owner]; set != nil && set.Kind == replicaSets && set.Owner != (Ref{}) {
		return set.Owner
	}
	return p.owner
}

// unitEndpoints returns the unit's pods. None is ready, or the cluster's DNS would give its address a name.
// One that a headless Service leads to is serving.
func (d *decider) unitEndpoints(pods []*Pod, behindHeadless map[Ref]bool) map[netip.Addr]discoveryv1.Endpoint {
	inside := map[Ref]bool{}
	for _, r := range d.unit.sleepers {
		inside[r] = d.maySleep(r)
	}
	endpoints := map[netip.Addr]discoveryv1.Endpoint{}
	for _, p := range slices.SortedFunc(slices.Values(pods), func(a, b *Pod) int { return strings.Compare(a.Name, b.Name) }) {
		of := d.workloadOf(p)
		ofJob := d.workloads[of] != nil && d.isJobOfUnit(d.workloads[of])
		if ofJob && p.ended && d.before(p.endedAt.Add(jobLinger)) {
			d.unitUnknown = fmt.Errorf("%s has only just ended", of)
		} else if p.ended || !ofJob && !inside[of] {
			continue
		}
		if behindHeadless[of] && len(p.ips) > 0 && !d.fleet.MustReport(p.node) {
			d.unitUnknown = fmt.Errorf("%s has a pod on node %s, where no agent sees its use", of, p.node)
		}
		if err := d.strayIntoUnit(p); err != nil {
			d.unitUnknown = err
		}
		for _, ip := range p.ips {
			endpoints[ip] = discoveryv1.Endpoint{
				Addresses:  []string{ip.String()},
				NodeName:   &p.node,
				Conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(behindHeadless[of])},
			}
		}
	}
	return endpoints
}

// headlessWays returns the unit's workloads that a headless Service leads to, and the ports that are use of them.
func (v *view) headlessWays() (behindHeadless map[Ref]bool, ports []discoveryv1.EndpointPort) {
	behindHeadless = map[Ref]bool{}
	byName := map[string]discoveryv1.EndpointPort{}
	for _, s := range v.services {
		reached := slices.DeleteFunc(slices.Clone(s.selects), func(r Ref) bool { return !slices.Contains(v.unit.sleepers, r) })
		if !s.headless || len(reached) == 0 {
			continue
		}
		for _, r := range reached {
			behindHeadless[r] = true
		}
		policy := annotation.ParseWith(s.owners, v.defaults)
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
	return behindHeadless, ports
}

func (d *decider) unitSlices(pods []*Pod) (wanted []*discoveryv1.EndpointSlice) {
	behindHeadless, ports := d.headlessWays()
	endpoints := d.unitEndpoints(pods, behindHeadless)
	for _, family := range rules.Families {
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Name:   annotation.UnitName + "-" + strings.ToLower(family.String()),
				Labels: map[string]string{discoveryv1.LabelServiceName: annotation.UnitName, discoveryv1.LabelManagedBy: annotation.PlaceholderManager},
			},
			AddressType: discoveryv1.AddressType(family.String()),
			Ports:       ports,
		}
		for _, ip := range slices.SortedFunc(maps.Keys(endpoints), netip.Addr.Compare) {
			if rules.FamilyOf(ip) == family {
				slice.Endpoints = append(slice.Endpoints, endpoints[ip])
			}
		}
		if len(slice.Endpoints) > maxUnitPods || len(ports) > maxUnitPorts {
			d.unitUnknown = refuse("a unit can have at most %d pods, and its headless Services %d ports", maxUnitPods, maxUnitPorts)
			return nil
		}
		if len(slice.Endpoints) > 0 {
			wanted = append(wanted, slice)
		}
	}
	return wanted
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
