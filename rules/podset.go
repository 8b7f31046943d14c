package rules

import (
	"context"
	"net/netip"
)

// A PodSet is the addresses of some pods that Services ignore. Ports refer to it by name, so a pod that comes or goes changes
// the PodSet and no Service. It is never changed once made.
type PodSet struct {
	// Name is that of the Service or the group whose pods these are, as in monitoring/prometheus. With only a
	// namespace, they are the pods of all Services there.
	Name
	// IPs are of both families, sorted, and each is there once.
	IPs []netip.Addr `json:"ips,omitempty"`
}

// A PodSetChange replaces one PodSet. Old is nil for a new one, and New for one that no Port names any more.
type PodSetChange struct{ Old, New *PodSet }

// A PodSetWriter is a Backend that acts on Port.IgnorePods. A PodSet that it has not been given counts as empty.
type PodSetWriter interface {
	// UpdatePodSets writes what differs for the changed PodSets. It may be called whenever Update may.
	UpdatePodSets(ctx context.Context, changes []PodSetChange) error
}
