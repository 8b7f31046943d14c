package cluster

import (
	"net/netip"
	"sync"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// localPods knows the pods on this node that are endpoints, so that a client can be named with no right to read pods.
type localPods struct {
	node string

	mu      sync.Mutex
	bySlice map[rules.Name]map[netip.Addr]string
}

// convert is plan.SliceOf, with the slice's pods on this node.
func (l *localPods) convert(slice *discoveryv1.EndpointSlice) *plan.Slice {
	converted := plan.SliceOf(slice)
	if converted == nil {
		return nil
	}
	for i := range slice.Endpoints {
		e := &slice.Endpoints[i]
		if ptr.Deref(e.NodeName, "") != l.node || e.TargetRef == nil || e.TargetRef.Kind != "Pod" || len(e.Addresses) == 0 {
			continue
		}
		// The API server does not check the name, which may go into another namespace's Event.
		ip, ok := apiaddr.ParseIP(e.Addresses[0])
		if !ok || len(validation.IsDNS1123Subdomain(e.TargetRef.Name)) > 0 {
			continue
		}
		if converted.LocalPods == nil {
			converted.LocalPods = map[netip.Addr]string{}
		}
		converted.LocalPods[ip] = e.TargetRef.Name
	}
	return converted
}

func (l *localPods) update(slices map[rules.Name]*plan.Slice) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, slice := range slices {
		delete(l.bySlice, name)
		if slice != nil && slice.LocalPods != nil {
			l.bySlice[name] = slice.LocalPods
		}
	}
}

// PodAt returns the pod on this node that has an address, if it is some Service's endpoint and no other
// pod is said to have that address too.
func (s *Source) PodAt(ip netip.Addr) (pod rules.Name, found bool) {
	s.pods.mu.Lock()
	defer s.pods.mu.Unlock()
	for slice, pods := range s.pods.bySlice {
		name, has := pods[ip]
		if !has {
			continue
		}
		this := rules.Name{Namespace: slice.Namespace, Name: name}
		if found && this != pod {
			return rules.Name{}, false
		}
		pod = this
		found = true
	}
	return pod, found
}
