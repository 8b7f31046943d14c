package kubeproxy

import (
	"context"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/dataplane"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

const (
	// lookCost is how many times as long as a look the pause after it grows by, since legacy iptables can only be read whole.
	lookCost = 100
	// MaxCatchUpTime is how long kube-proxy gets to learn of a wake, before an agent that ends leaves the Service to it.
	MaxCatchUpTime = 5 * time.Second
	// otherFamilyWait is how long kube-proxy may have rules in one family, before it is taken to serve that alone.
	otherFamilyWait = 2 * time.Minute
)

// beside is the Relation of an agent that leaves the Services that are awake to kube-proxy, and keeps up with it.
type beside struct {
	*apart
	obstacle dataplane.Obstacle
	// lastChange is when any rules last changed, or nil.
	lastChange atomic.Pointer[time.Time]
	// prepared is set once any rules on the node are this agent's to remove.
	prepared atomic.Bool

	// Only Prepare and Run touch the rest. configured is set once kube-proxy has told its settings.
	facts      facts
	settings   plan.Settings
	configured bool
	complained bool
}

func (b *beside) Obstacle() string { return b.obstacle.Cause() }

// Prepare waits while the rules of an earlier agent may be all that serves the node, which is until kube-proxy's are there.
func (b *beside) Prepare(ctx context.Context, backend Backend) error {
	b.backend = backend
	inherited, err := ourFamilies()
	if err != nil {
		return err
	}
	if len(inherited) > 0 {
		klog.InfoS("Leaving an earlier agent's rules in place until kube-proxy has written its own")
	}
	for lastAbsent := time.Now(); ; {
		b.look()
		b.followSettings(ctx)
		if b.facts.mode == "" {
			lastAbsent = time.Now()
		}
		if len(inherited) == 0 || b.facts.covers(inherited) || time.Since(lastAbsent) > otherFamilyWait {
			b.prepared.Store(true)
			return nil
		}
		if !pause.For(ctx, lookPeriod) {
			return ctx.Err()
		}
	}
}

func (b *beside) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return b.apart.Run(ctx) })
	for took := time.Duration(0); pause.For(ctx, lookPeriod+took*lookCost); {
		began := time.Now()
		b.look()
		took = time.Since(began)
		b.followSettings(ctx)
	}
	return group.Wait()
}

// look brings the facts and the obstacle up to date. A look that fails, as when legacy iptables is written
// meanwhile, changes nothing.
func (b *beside) look() {
	if found, err := look(b.backend.IPTables); err != nil {
		klog.V(2).InfoS("Could not look at kube-proxy's rules", "err", err)
	} else {
		b.facts = found
	}
	b.obstacle.Set(b.facts.obstacle())
}

// followSettings has a Service that has just woken served as kube-proxy will serve it. What kube-proxy last said
// stands while it restarts.
func (b *beside) followSettings(ctx context.Context) {
	settings, err := b.askForSettings(ctx)
	switch {
	case err == nil:
		b.configured = true
	case b.configured:
		return
	default:
		settings = b.Config.Settings
		unset := len(settings.NodePortCIDRs) == 0
		settings.PrimaryNodePorts = settings.PrimaryNodePorts || unset && b.facts.mode != config.IPTables
		if !b.complained && b.facts.mode != "" {
			klog.InfoS("Warning: kube-proxy's settings cannot be read, so the flags stand in for them", "cause", err.Error())
			b.complained = true
		}
	}
	if !reflect.DeepEqual(settings, b.settings) {
		klog.InfoS("Following kube-proxy", "mode", b.facts.mode, "clusterCIDRs", settings.ClusterCIDRs, "fromConfigz", b.configured)
		b.settings = settings
		b.Loop.SetSettings(settings)
	}
}

func (b *beside) askForSettings(ctx context.Context) (plan.Settings, error) {
	page, err := configz(ctx)
	if err != nil {
		return plan.Settings{}, err
	}
	return b.Config.SettingsLike(page)
}

func (b *beside) Committed(c plan.Commit) {
	if slices.ContainsFunc(c.Changes, func(change plan.Change) bool { return change.New.Rules() != nil }) {
		b.lastChange.Store(new(time.Now()))
	}
	b.apart.Committed(c)
}

func (b *beside) CatchUpTime() time.Duration {
	if last := b.lastChange.Load(); last != nil {
		return MaxCatchUpTime - time.Since(*last)
	}
	return 0
}

// HandBack also removes the rules of a Service that sleeps. They would keep its clients from it, once another
// node has woken it.
func (b *beside) HandBack(ctx context.Context) error {
	if !b.prepared.Load() {
		return nil
	}
	return RemoveOurRules(ctx)
}
