package kubeproxy

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/dataplane"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// lookCost is how many times as long as a look the pause after it grows by, since legacy iptables can only be read whole.
	lookCost = 100
	// otherFamilyWait is how long kube-proxy may have rules in one family, before it is taken to serve that alone.
	otherFamilyWait = 2 * time.Minute
)

// beside is the Relation of an agent that leaves the Services that are awake to kube-proxy, and keeps up with it.
type beside struct {
	*apart
	obstacle dataplane.Obstacle
	// prepared is set once any rules on the node are this agent's to remove.
	prepared atomic.Bool

	// expiring is closed once the rules in the kernel expire.
	expiring chan struct{}

	// Only Prepare and Run touch these. configured is set once kube-proxy has told its settings.
	facts      facts
	followed   plan.Settings
	configured bool
	complained bool

	mu sync.Mutex
	// settings are the sync loop's.
	settings plan.Settings
	// ahead has the Services with rules of ours, and says whether each is beyond kube-proxy. lastChange is when any of those rules last changed.
	ahead      map[rules.Name]bool
	lastChange time.Time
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
			if len(inherited) > 0 {
				b.inherit(ctx)
			}
			return nil
		}
		if !pause.For(ctx, lookPeriod) {
			return ctx.Err()
		}
	}
}

// inherit has the Services that an earlier agent served stay ours, for the time that follows a wake.
func (b *beside) inherit(ctx context.Context) {
	ips, err := b.backend.InstalledIPs(ctx)
	if err != nil {
		klog.ErrorS(err, "Could not read an earlier agent's rules, so kube-proxy serves at once what has just woken")
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	b.changeSettings(func(s *plan.Settings) {
		s.Inherited = ips
		s.InheritedAt = time.Now()
	})
}

func (b *beside) changeSettings(change func(*plan.Settings)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change(&b.settings)
	b.Loop.SetSettings(b.settings)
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
	if !reflect.DeepEqual(settings, b.followed) {
		klog.InfoS("Following kube-proxy", "mode", b.facts.mode, "clusterCIDRs", settings.ClusterCIDRs, "fromConfigz", b.configured)
		b.followed = settings
		b.changeSettings(func(s *plan.Settings) {
			settings.Inherited, settings.InheritedAt, settings.RulesExpire = s.Inherited, s.InheritedAt, s.RulesExpire
			*s = settings
		})
	}
}

func (b *beside) askForSettings(ctx context.Context) (plan.Settings, error) {
	page, err := configz(ctx)
	if err != nil {
		return plan.Settings{}, err
	}
	return b.Config.SettingsLike(page)
}
