package reports

import (
	"hash/fnv"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
)

// A View is what the nodes say of a few Services at one moment. It never changes.
type View struct {
	Summary
	// Err is set if the Nodes or their reports could not be read.
	Err error
	// Services is keyed by namespace/name.
	Services map[string]Evidence
	// ready has the nodes that must report, and balanced those of them that load balancers use. Both are sorted.
	ready, balanced []string
}

// Evidence is what the nodes say of one Service.
type Evidence struct {
	// Usage has an entry for each node that lists the Service, in order of name. Each would have reported again if the
	// Service had since fallen idle there, or come into use.
	Usage []NodeUsage
	// Last is the latest use that any node has told of lately, or zero.
	Last Use
	// Callers are the clients for which some node has lately called for its pods, in no order.
	Callers []netip.Addr
}

// A NodeUsage is what one node reports of one Service.
type NodeUsage struct {
	report.Service
	Node string
	// Newcomer is set if the node has watched the Service ever since it joined, and seen no use.
	Newcomer bool
}

// A Use is one time that a Service was used.
type Use struct {
	At   time.Time
	Node string
	// Client is invalid if the node did not say.
	Client netip.Addr
}

// Holds reports whether every node has had rules to hold a Service for a whole scan. The sleep began at
// idledAt, which gave the Service this version. A node that became ready after that is not waited for, just
// as one that joins while the Service sleeps.
func (v View) Holds(idledAt time.Time, version report.ServiceVersion) bool {
	return v.Err == nil && version != 0 && v.confirmed >= version && (v.awaitedSince.IsZero() || v.awaitedSince.After(idledAt))
}

// ReadyNode returns a node that can take a Service's connections from a load balancer, or "" if none is
// known. It is the first of preferred that can, and otherwise one that depends on the key.
func (v View) ReadyNode(key string, preferred []string) string {
	candidates := v.balanced
	if len(candidates) == 0 {
		candidates = v.ready
	}
	for _, name := range preferred {
		if _, found := slices.BinarySearch(candidates, name); found {
			return name
		}
	}
	if len(candidates) == 0 {
		return ""
	}
	hash := fnv.New32a()
	hash.Write([]byte(key))
	return candidates[hash.Sum32()%uint32(len(candidates))]
}

// MustReport reports whether a node is ready, and is meant to run an agent.
func (v View) MustReport(node string) bool {
	_, found := slices.BinarySearch(v.ready, node)
	return found
}
