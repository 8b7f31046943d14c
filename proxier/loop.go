// Package proxier is the sync loop: one goroutine that takes objects from a source, has them
// planned, and has a back end install what changed. It must not know where objects come from or
// how rules are written.
package proxier

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Source sends objects until ctx ends. Its first update is the whole initial state.
type Source interface {
	Run(ctx context.Context, send func(plan.Update)) error
}

// Config is the parts of a Loop.
type Config struct {
	Settings plan.Settings
	Source   Source
	// SyncPeriod is how long a change may wait, twice over, before the loop counts as stuck.
	SyncPeriod time.Duration
	// MinSyncPeriod spaces out commits, except those for a Service that is or was held.
	MinSyncPeriod time.Duration
	// NodeWait is how long the first sync waits for the Node.
	NodeWait time.Duration
	// Before is told of changes ahead of each attempt to commit them, and After once it succeeded.
	// They run in the loop, and must not block.
	Before, After []func(plan.Commit)
}

const (
	firstRetry, longestRetry = 50 * time.Millisecond, 5 * time.Second
	// repairDelay lets the other program finish. repairPause keeps a fight with one cheap.
	repairDelay, repairPause = 20 * time.Millisecond, 500 * time.Millisecond
)

// A Loop keeps the kernel's rules in step with the objects.
type Loop struct {
	Config
	inbox   inbox
	status  Status
	metrics *metrics
	planner *plan.Planner

	listed, installed bool
	awaited           string
	// pending has the changes since the last commit; rewrite is set if they are not enough.
	pending map[rules.Name]plan.Change
	rewrite bool
	// notBefore holds back every commit, after a failure or ahead of a repair.
	notBefore              time.Time
	retry                  time.Duration
	lastCommit, lastRepair time.Time
}

// New returns a Loop, whose Status can be read before it runs.
func New(c Config) *Loop {
	l := &Loop{Config: c, inbox: inbox{bell: make(chan struct{}, 1)}, pending: map[rules.Name]plan.Change{}, rewrite: true}
	l.status = Status{inbox: &l.inbox, patience: 2 * c.SyncPeriod, behindSince: time.Now(), plans: map[rules.Name]*plan.Plan{}}
	return l
}

// Status returns the loop's status, which any goroutine may read.
func (l *Loop) Status() *Status { return &l.status }

// Run syncs until ctx ends, and leaves the rules in place. The source starts at once, while open
// readies the back end and finds out what the host has.
func (l *Loop) Run(ctx context.Context, open func(context.Context, *plan.Settings) (rules.Backend, error)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return l.Source.Run(ctx, l.inbox.putObjects) })
	group.Go(func() error {
		backend, err := open(ctx, &l.Settings)
		if err != nil {
			return err
		}
		defer backend.Close()
		l.planner, l.metrics = plan.New(l.Settings), newMetrics(l.Settings)
		group.Go(func() error { return backend.Watch(ctx, l.inbox.putDamage) })
		return l.run(ctx, backend)
	})
	return group.Wait()
}

func (l *Loop) run(ctx context.Context, backend rules.Backend) error {
	nodeDeadline := time.Now().Add(l.NodeWait)
	timer := time.NewTimer(l.SyncPeriod)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-l.inbox.bell:
		case <-timer.C:
		}
		start := time.Now()
		l.receive(start)
		next := start.Add(l.SyncPeriod)
		wakeAt := func(t time.Time) {
			if t.After(start) && t.Before(next) {
				next = t
			}
		}
		if wakeAt(nodeDeadline); l.ready(start.After(nodeDeadline)) {
			l.plan(start)
			if !start.Before(l.due()) {
				if err := l.sync(ctx, backend, start); err != nil {
					return err
				}
			}
			wakeAt(l.due())
			wakeAt(l.planner.NextAlarm())
		}
		timer.Reset(time.Until(next))
	}
}

func (l *Loop) receive(now time.Time) {
	n := l.status.takeNews()
	if n.objects != nil {
		l.listed = true
		l.rewrite = l.planner.Apply(*n.objects) || l.rewrite
		l.status.setNode(l.planner.Node())
		l.metrics.received(*n.objects, n.since)
	}
	if n.damage != "" && !l.rewrite {
		klog.InfoS("Repairing the rules", "reason", n.damage)
		repairs.Inc()
		l.rewrite, l.notBefore = true, now.Add(max(repairDelay, repairPause-now.Sub(l.lastRepair)))
		l.lastRepair = l.notBefore
	}
}

// ready reports whether enough is known to write rules. Writing sooner would delete what the last
// agent left serving.
func (l *Loop) ready(waitedForNode bool) bool {
	if !l.listed {
		return false
	}
	what, needed := l.planner.Awaited()
	wait := needed || what != "" && !waitedForNode && !l.installed
	if wait && what != l.awaited {
		klog.InfoS("Waiting before writing rules", "for", what, "node", l.Settings.NodeName)
	}
	l.awaited = what
	// A Node that loses its pod CIDR must not stop the Services from being synced.
	return !wait || l.installed
}

func (l *Loop) plan(now time.Time) {
	for _, c := range l.planner.Plan(now) {
		if earlier, ok := l.pending[c.Name]; ok {
			c.Old = earlier.Old
		}
		if l.pending[c.Name] = c; c.Old == nil && c.New == nil {
			delete(l.pending, c.Name)
		}
	}
}

// due returns the earliest time for the next commit.
func (l *Loop) due() time.Time {
	spaced := l.lastCommit.Add(l.MinSyncPeriod)
	if l.MinSyncPeriod == 0 || l.rewrite || len(l.pending) == 0 || spaced.Before(l.notBefore) {
		return l.notBefore
	}
	for _, c := range l.pending {
		if c.Old.Held() || c.New.Held() {
			return l.notBefore
		}
	}
	return spaced
}

// sync commits what is pending. It returns only an error that cannot pass.
func (l *Loop) sync(ctx context.Context, backend rules.Backend, start time.Time) error {
	commit := plan.Commit{Node: l.planner.NodeRules(), Changes: slices.Collect(maps.Values(l.pending)), Full: l.rewrite}
	if !commit.Full && len(commit.Changes) == 0 {
		l.status.committed(commit)
		l.metrics.upToDate()
		return nil
	}
	for _, tell := range l.Before {
		tell(commit)
	}
	if err := l.write(ctx, backend, commit); ctx.Err() != nil {
		return nil
	} else if errors.Is(err, rules.ErrUnusable) && !l.installed {
		return err
	} else if err != nil {
		// The write may have happened, in whole or in part, so the next one assumes nothing.
		l.retry = min(cmp.Or(2*l.retry, firstRetry), longestRetry)
		l.rewrite, l.notBefore = true, time.Now().Add(l.retry)
		l.status.failed(err, start)
		l.metrics.failed(commit.Full)
		klog.ErrorS(err, "Sync failed; the earlier rules go on serving", "retryIn", l.retry)
		return nil
	}
	took := time.Since(start)
	l.pending, l.rewrite, l.retry, l.lastCommit = map[rules.Name]plan.Change{}, false, 0, time.Now()
	l.status.committed(commit)
	for _, tell := range l.After {
		tell(commit)
	}
	l.metrics.committed(commit, took)
	if !l.installed {
		klog.InfoS("Serving", "mode", l.Settings.Mode, "node", l.Settings.NodeName, "services", len(commit.Changes), "took", took)
	} else {
		klog.V(2).InfoS("Synced", "services", len(commit.Changes), "full", commit.Full, "took", took)
	}
	l.installed = true
	return nil
}

func (l *Loop) write(ctx context.Context, backend rules.Backend, commit plan.Commit) error {
	if commit.Full {
		return backend.Replace(ctx, l.planner.Rules())
	}
	changes := make([]rules.Change, len(commit.Changes))
	for i, c := range commit.Changes {
		changes[i] = rules.Change{Old: c.Old.Rules(), New: c.New.Rules()}
	}
	return backend.Update(ctx, changes)
}
