package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Plan is all that this node does for one Service. It is never changed once made, though the pods that its Sleep ignores come and go.
type Plan struct {
	rules.Service
	UID types.UID `json:"-"`
	// Health is the answer of the health check port, by family.
	Health [len(rules.Families)]Health `json:"-"`
	// Serving has, for each of Ports, the endpoints to which a flow may go on.
	Serving [][]netip.AddrPort `json:"-"`
	// Present has, if a port resets connections, the IPs of the endpoints that keep theirs, sorted.
	Present []netip.Addr `json:"-"`
	// Sleep is nil unless the Service is held, may be or just was, or its use is watched.
	Sleep *Sleep `json:"-"`
	// Refused is set if the Service is past a limit, and so has no ports.
	Refused  bool      `json:"refused,omitempty"`
	Problems []Problem `json:"problems,omitempty"`
	// LeftToKubeProxy is set if the node has no rules of ours for it. The rest then only says how to find its use.
	LeftToKubeProxy bool `json:"leftToKubeProxy,omitempty"`
	// BeyondKubeProxy is set beside kube-proxy, while that could not serve the Service's clients even if it were up to date.
	BeyondKubeProxy bool `json:"-"`

	// ahead, unless it is nil, has the rules that go ahead of kube-proxy's.
	ahead  *rules.Service
	asleep bool
	// late has the ports that still wait for a pod, although the Service has woken.
	late []familyPort
}

// sleeps reports whether a port is held whatever the annotations say, and has no use for terminating endpoints.
func (p *Plan) sleeps(id familyPort) bool { return p.asleep || slices.Contains(p.late, id) }

// Sleep is what holding a Service's connections and watching its use depend on.
type Sleep struct {
	// IdledAt is when the Service was put to sleep, or zero.
	IdledAt     time.Time
	HoldTimeout time.Duration
	// ReleaseDelay is set while the endpoints that are ready may be about to go. Connections are held all the
	// same, and go to those endpoints only if this much time passes with no news.
	ReleaseDelay time.Duration
	// ProbeTargets are the endpoints for this node to try.
	ProbeTargets []ProbeTarget
	// HTTP is nil unless the node is to answer some requests itself. It is only for passing on to the unidler.
	HTTP *plainhttp.Service
	// Watch is for the agent's own use. What it has may change in any release.
	Watch watched.Service
}

// Rules returns the rules of a plan, which may be nil, or nil if it has none.
func (p *Plan) Rules() *rules.Service {
	if p == nil || p.LeftToKubeProxy {
		return nil
	}
	return cmp.Or(p.ahead, &p.Service)
}

// Held reports whether any port of a plan, which may be nil, is held.
func (p *Plan) Held() bool {
	return p != nil && slices.ContainsFunc(p.Ports, func(port rules.Port) bool { return port.Hold != rules.NoHold })
}

// Health is what a health check port reports in one family.
type Health struct {
	Served bool
	// Endpoints is the weight to report: the local ready endpoints, or 1 while the Service is held.
	Endpoints int
}

// A Problem is something that the Service's owner should be told.
type Problem struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// A Change replaces one Service's plan. Old is nil for a new Service, and New for one that went.
type Change struct {
	Name     rules.Name
	Old, New *Plan
}

// A Commit is what one sync put into the kernel.
type Commit struct {
	Node    rules.Node
	Changes []Change
	// Full is set if everything was written anew, though Changes has only the plans that changed.
	Full bool
	// Unwritten has the plans that came before this commit and are not in it, because a large change takes
	// several. It is set for Committed.
	Unwritten []*Plan
}
