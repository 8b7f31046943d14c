package group

import (
	"cmp"
	"hash/maphash"
	"net/netip"
	"slices"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
)

// A Slice is what is kept of an EndpointSlice.
type Slice struct {
	metav1.ObjectMeta
	Service string
	// Own is the whole slice if it is one of ours: a placeholder, unless IsPodList is set. The fields below are then empty.
	Own       *discoveryv1.EndpointSlice
	IsPodList bool
	// Ready is set if some endpoint is, and nodes has those with an endpoint that can be in use.
	Ready bool
	nodes []unique.Handle[string]
	// FirstEndpoint stands for them all, which would take too much memory.
	FirstEndpoint netip.Addr
	podsDigest    uint64
	// targetPorts is kept only for a headless Service.
	targetPorts []targetPort
}

var podsSeed = maphash.MakeSeed()

// PodOf returns the name of an endpoint's pod, or "".
func PodOf(e discoveryv1.Endpoint) string {
	if e.TargetRef == nil || e.TargetRef.Kind != "Pod" {
		return ""
	}
	return e.TargetRef.Name
}

// OfSlice converts an EndpointSlice.
func OfSlice(o *discoveryv1.EndpointSlice) *Slice {
	s := &Slice{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, ResourceVersion: o.ResourceVersion},
		Service:    o.Labels[discoveryv1.LabelServiceName],
	}
	if o.Labels[discoveryv1.LabelManagedBy] == annotation.PlaceholderManager {
		s.Own, s.IsPodList = o, annotation.IsPodList(s.Service)
		s.Service = cmp.Or(o.Labels[annotation.PodsOfLabel], s.Service)
		return s
	}
	if len(o.Ports) == 0 { // Kubernetes puts here the pods that have none of the named target ports
		return s
	}
	if _, headless := o.Labels[corev1.IsHeadlessService]; headless {
		s.targetPorts = targetPortsOf(o)
	}
	if len(o.Endpoints) > 0 && len(o.Endpoints[0].Addresses) > 0 {
		s.FirstEndpoint, _ = apiaddr.ParseIP(o.Endpoints[0].Addresses[0])
	}
	for _, e := range o.Endpoints {
		ready, terminating := ptr.Deref(e.Conditions.Ready, true), ptr.Deref(e.Conditions.Terminating, false)
		s.Ready = s.Ready || ready && !terminating
		if name := PodOf(e); name != "" {
			s.podsDigest += maphash.String(podsSeed, name)
		}
		// A pod that is not ready may still have clients. One that is being deleted too ends whether or not its Service
		// sleeps, and on a node that is down it stays listed for ever.
		if e.NodeName == nil || terminating && !ready && !ptr.Deref(e.Conditions.Serving, true) {
			continue
		}
		if node := unique.Make(*e.NodeName); !slices.Contains(s.nodes, node) {
			s.nodes = append(s.nodes, node)
		}
	}
	return s
}
