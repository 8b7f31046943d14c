// Package kubeproxy is how the agent lives with the node's kube-proxy: beside it, or in its place after taking the
// node over. It also removes the rules that an earlier agent has left. It must not decide anything about a Service.
package kubeproxy

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
)

// lookPeriod is the pause between two looks at kube-proxy.
const lookPeriod = 2 * time.Second

// A Relation is the agent's way of living with kube-proxy. The agent calls its methods in the order given here.
type Relation interface {
	// Prepare returns once the agent may write its first rules.
	Prepare(context.Context, Backend) error
	// Committed is told of each commit.
	Committed(plan.Commit)
	// Run works from the first commit until ctx ends.
	Run(context.Context) error
	// Obstacle says why kube-proxy keeps this node from holding connections, or returns "".
	Obstacle() string
	// CatchUpTime returns how long kube-proxy still needs to learn of the last wake, before the agent may end.
	CatchUpTime() time.Duration
	// Part readies the rules for the time without an agent. The sync loop is still running.
	Part(context.Context)
	// HandBack removes the rules of an agent that has ended, if kube-proxy can serve the node without them.
	HandBack(context.Context) error
}

// Agent is what a Relation needs of the agent.
type Agent struct {
	Config *config.Config
	// InCluster is false for an agent that reads manifests.
	InCluster  bool
	Loop       *proxier.Loop
	Ports      *Ports
	Registerer prometheus.Registerer
	// Warn writes a Warning about the node.
	Warn func(reason string, err error)
}

// Ports says what the agent has learnt from opening the ports that kube-proxy has too.
type Ports struct {
	// Freed is set when a port that was in use has been opened, which is a sign that kube-proxy has ended.
	Freed atomic.Bool
	// MetricsOpen is set once the agent has its metrics port.
	MetricsOpen atomic.Bool
}

// Backend describes the back end that the agent has opened.
type Backend struct {
	Families []rules.Family
	// Expiry is set if the rules can be made to expire.
	Expiry bool
	// InstalledIPs returns those that the rules of an earlier agent serve.
	InstalledIPs func(context.Context) ([]netip.Addr, error)
	// IPTables is nil if the agent writes nftables.
	IPTables *iptables.Backend
}

// New returns the Relation that the agent's configuration asks for.
func New(a Agent) Relation {
	switch {
	case a.Config.Settings.BesideKubeProxy:
		return &beside{apart: newApart(a), followed: a.Config.Settings, settings: a.Config.Settings, ahead: map[rules.Name]bool{}, expiring: make(chan struct{})}
	case a.InCluster && !a.Config.Settings.SharesNode():
		return newTakeover(a)
	}
	return newApart(a)
}

// apart is the Relation of an agent that leaves kube-proxy alone, because it serves manifests or only the Services
// that name it as their proxy. The other Relations build on it.
type apart struct {
	Agent
	backend Backend
	// firstCommit gets the node's rules once.
	firstCommit chan rules.Node
	committed   bool
}

func newApart(a Agent) *apart { return &apart{Agent: a, firstCommit: make(chan rules.Node, 1)} }

func (a *apart) Prepare(_ context.Context, b Backend) error {
	a.backend = b
	return nil
}

func (a *apart) Committed(c plan.Commit) {
	if !a.committed {
		a.committed = true
		a.firstCommit <- c.Node
	}
}

func (a *apart) Run(ctx context.Context) error {
	if _, serving := a.awaitFirstCommit(ctx); serving {
		removePatiently(ctx, a.backend.leftovers())
	}
	return nil
}

func (*apart) Obstacle() string               { return "" }
func (*apart) CatchUpTime() time.Duration     { return 0 }
func (*apart) Part(context.Context)           {}
func (*apart) HandBack(context.Context) error { return nil }

// awaitFirstCommit reports false if ctx ends first. No other rules may be removed before ours serve.
func (a *apart) awaitFirstCommit(ctx context.Context) (node rules.Node, serving bool) {
	select {
	case node = <-a.firstCommit:
		return node, true
	case <-ctx.Done():
		return node, false
	}
}
