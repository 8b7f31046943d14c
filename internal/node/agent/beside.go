package agent

import (
	"context"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
)

const (
	// lookPeriod is the pause between two looks at kube-proxy. Legacy iptables can only be read whole, so the
	// pause grows by lookCost times what a look took.
	lookPeriod = 2 * time.Second
	lookCost   = 100
	// catchUpTime is how long kube-proxy gets to learn of a wake, before an agent that ends leaves the Service to it.
	catchUpTime = 5 * time.Second
	// otherFamilyWait is how long kube-proxy may have rules in one family, before it is taken to serve that alone.
	otherFamilyWait = 2 * time.Minute
)

// A follower keeps up with the kube-proxy that the agent runs beside.
type follower struct {
	config *config.Config
	// setSettings is the sync loop's.
	setSettings func(plan.Settings)

	// Only begin and run touch these. ours is nil unless the agent writes iptables, and configured is set once
	// kube-proxy has told its settings.
	ours       *iptables.Backend
	facts      kubeproxy.Facts
	settings   plan.Settings
	configured bool
	complained bool

	// begun is set once any rules on the node are this agent's to remove.
	begun atomic.Bool

	mu       sync.Mutex
	obstacle string
	// lastChange is that of any rules.
	lastChange time.Time
}

func (a *agent) newFollower() *follower {
	f := &follower{config: a.config, settings: a.config.Settings, setSettings: a.loop.SetSettings}
	options := prometheus.GaugeOpts{Name: "wakeproxy_obstructed", Help: "1 while the node's other proxy keeps it from holding connections."}
	promauto.With(a.registry).NewGaugeFunc(options, func() float64 {
		if f.currentObstacle() != "" {
			return 1
		}
		return 0
	})
	return f
}

// currentObstacle returns "" if there is none, or if f is nil.
func (f *follower) currentObstacle() string {
	if f == nil {
		return ""
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.obstacle
}

// begin returns once the first rules can be written. Those of an earlier agent may be all that serves the
// node, so they stay until kube-proxy's are there.
func (f *follower) begin(ctx context.Context, b *backend) error {
	f.ours, _ = b.kernelBackend.(*iptables.Backend)
	inherited, err := kubeproxy.OurFamilies()
	if err != nil {
		return err
	}
	if len(inherited) > 0 {
		klog.InfoS("Leaving an earlier agent's rules in place until kube-proxy has written its own")
	}
	for lastAbsent := time.Now(); ; {
		facts := f.look()
		f.followSettings(ctx, facts)
		if facts.Mode == "" {
			lastAbsent = time.Now()
		}
		if len(inherited) == 0 || facts.Covers(inherited) || time.Since(lastAbsent) > otherFamilyWait {
			f.begun.Store(true)
			return nil
		}
		if !pause.For(ctx, lookPeriod) {
			return ctx.Err()
		}
	}
}

func (f *follower) run(ctx context.Context) error {
	for took := time.Duration(0); pause.For(ctx, lookPeriod+took*lookCost); {
		began := time.Now()
		facts := f.look()
		took = time.Since(began)
		f.followSettings(ctx, facts)
	}
	return nil
}

// look brings the obstacle up to date. A look that fails, as when legacy iptables is written meanwhile, changes nothing.
func (f *follower) look() kubeproxy.Facts {
	facts, err := kubeproxy.Look(f.ours)
	if err != nil {
		klog.V(2).InfoS("Could not look at kube-proxy's rules", "err", err)
		facts = f.facts
	}
	f.facts = facts
	obstacle := facts.Obstacle()
	f.mu.Lock()
	changed := obstacle != f.obstacle
	f.obstacle = obstacle
	f.mu.Unlock()
	switch {
	case changed && obstacle != "":
		klog.InfoS("Warning: nothing will sleep while this node cannot hold connections", "cause", obstacle)
	case changed:
		klog.InfoS("Connections can be held ahead of kube-proxy again", "mode", facts.Mode)
	}
	return facts
}

// followSettings has a Service that has just woken served as kube-proxy will serve it. What kube-proxy last said
// stands while it restarts.
func (f *follower) followSettings(ctx context.Context, facts kubeproxy.Facts) {
	settings, err := f.askForSettings(ctx)
	switch {
	case err == nil:
		f.configured = true
	case f.configured:
		return
	default:
		settings = f.config.Settings
		unset := len(settings.NodePortCIDRs) == 0
		settings.PrimaryNodePorts = settings.PrimaryNodePorts || unset && facts.Mode != config.IPTables
		if !f.complained && facts.Mode != "" {
			klog.InfoS("Warning: kube-proxy's settings cannot be read, so the flags stand in for them", "cause", err.Error())
			f.complained = true
		}
	}
	if !reflect.DeepEqual(settings, f.settings) {
		klog.InfoS("Following kube-proxy", "mode", facts.Mode, "clusterCIDRs", settings.ClusterCIDRs, "fromConfigz", f.configured)
		f.settings = settings
		f.setSettings(settings)
	}
}

func (f *follower) askForSettings(ctx context.Context) (plan.Settings, error) {
	page, err := kubeproxy.Configz(ctx)
	if err != nil {
		return plan.Settings{}, err
	}
	return f.config.SettingsLike(page)
}

func (f *follower) committed(c plan.Commit) {
	for _, change := range c.Changes {
		if change.New.Rules() != nil {
			f.mu.Lock()
			f.lastChange = time.Now()
			f.mu.Unlock()
			return
		}
	}
}

// untilCaughtUp returns how long it is until kube-proxy can be expected to know of the last change. f may be nil.
func (f *follower) untilCaughtUp() time.Duration {
	if f == nil {
		return 0
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return catchUpTime - time.Since(f.lastChange)
}
