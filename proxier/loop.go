// Package proxier is the sync loop: one goroutine that takes objects from a source, has them
// planned, and has a back end install what changed. It must not know where objects come from or
// how rules are written.
//
// The package plan has the planner, which can also be used alone. The packages cluster and manifest have
// the sources.
package proxier

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Source sends objects until ctx ends. Its first update is the whole initial state.
type Source interface {
	Run(ctx context.Context, send func(plan.Update)) error
}

// An Observer is told of each commit. Its methods run in the loop, so a sync waits for them.
type Observer interface {
	// Committing is called ahead of each attempt, as packets can meet the new rules before it has returned.
	Committing(plan.Commit)
	// Committed is called once an attempt has succeeded. If that is a large change which a rules.Stepper writes,
	// there may be other Services' commits between the two calls.
	Committed(plan.Commit)
}

// Config is the parts of a Loop. It needs a Source and Open; the rest may be zero.
type Config struct {
	Source Source
	// Open readies the back end, which the Loop closes. The Source is read meanwhile.
	Open     func(context.Context) (rules.Backend, error)
	Settings plan.Settings
	// Host, if it is set, is called after Open, and its result takes the place of Settings.Host.
	Host     func() plan.Host
	Observer Observer
	// Registerer gets the metrics.
	Registerer prometheus.Registerer

	// SyncPeriod is how long a change may wait, twice over, before the loop counts as stuck. The default is 30 s.
	SyncPeriod time.Duration
	// MinSyncPeriod spaces out commits, except those for a Service that is or was held.
	MinSyncPeriod time.Duration
	// NodeWait is how long the first sync waits for the Node.
	NodeWait time.Duration
}

const (
	defaultSyncPeriod = 30 * time.Second

	// repairDelay lets the other program finish. repairPause keeps a fight with one cheap.
	repairDelay = 20 * time.Millisecond
	repairPause = 500 * time.Millisecond
)

var retryBackoff = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Cap: 5 * time.Second, Steps: math.MaxInt}

// A Loop keeps the kernel's rules in step with the objects.
type Loop struct {
	config  Config
	inbox   inbox
	status  Status
	metrics *metrics
	planner *plan.Planner

	listed, installed bool
	// empty is set if the last write of everything left no rules at all.
	empty   bool
	awaited string
	// pending has the changes since the last commit; rewrite is set if they are not enough.
	pending map[rules.Name]plan.Change
	rewrite bool
	podSets pendingPodSets
	// longWrites are in the order of their turns. Their Services' later changes wait in pending.
	longWrites []*longWrite
	// notBefore holds back every commit, after a failure or ahead of a repair.
	notBefore              time.Time
	retry                  wait.Backoff
	lastCommit, lastRepair time.Time
}

// New returns a Loop, whose Status can be read before it runs.
func New(c Config) *Loop {
	c.SyncPeriod = cmp.Or(c.SyncPeriod, defaultSyncPeriod)
	l := &Loop{config: c, inbox: inbox{notify: make(chan struct{}, 1)}, pending: map[rules.Name]plan.Change{}, podSets: pendingPodSets{}, rewrite: true, retry: retryBackoff}
	l.status = Status{inbox: &l.inbox, stuckAfter: 2 * c.SyncPeriod, behindSince: time.Now(), plans: map[rules.Name]*plan.Plan{}, podSets: map[rules.Name]*rules.PodSet{}}
	l.metrics = newMetrics(c.Registerer, &l.status)
	return l
}

// Status returns the loop's status, which any goroutine may read.
func (l *Loop) Status() *Status { return &l.status }

// SetPassed says which addresses of a plan.ProbeTarget pass now. Any goroutine may call it.
func (l *Loop) SetPassed(service rules.Name, ip netip.Addr, passed []rules.Address) {
	l.inbox.post(func(n *news) { n.passes = append(n.passes, pass{service, ip, passed}) })
}

// SetWaiters says whether connections with a finished handshake wait for a Service. Any goroutine may call it.
func (l *Loop) SetWaiters(service rules.Name, some bool) {
	l.inbox.post(func(n *news) {
		if n.waiters == nil {
			n.waiters = map[rules.Name]bool{}
		}
		n.waiters[service] = some
	})
}

// SetSettings takes the place of Config.Settings, apart from the facts about the host. Any goroutine may call it.
func (l *Loop) SetSettings(s plan.Settings) { l.inbox.post(func(n *news) { n.settings = &s }) }

// Run syncs until ctx ends, and leaves the rules in place.
func (l *Loop) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return l.config.Source.Run(ctx, l.inbox.putObjects) })
	group.Go(func() error { return l.useBackend(ctx) })
	return group.Wait()
}

// useBackend opens the back end, and closes it once both the syncs and its Watch have ended.
func (l *Loop) useBackend(ctx context.Context) error {
	backend, err := l.config.Open(ctx)
	if err != nil {
		return err
	}
	defer backend.Close()
	if l.config.Host != nil {
		l.config.Settings.Host = l.config.Host()
	}
	l.planner = plan.New(l.config.Settings, backend.Abilities())
	l.metrics.start(backend)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return backend.Watch(ctx, l.inbox.putDrift) })
	group.Go(func() error { return l.run(ctx, backend) })
	return group.Wait()
}

func (l *Loop) run(ctx context.Context, backend rules.Backend) error {
	nodeDeadline := time.Now().Add(l.config.NodeWait)
	timer := time.NewTimer(l.config.SyncPeriod)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-l.inbox.notify:
		case <-timer.C:
		}
		start := time.Now()
		l.receive(start)
		next := start.Add(l.config.SyncPeriod)
		wakeAt := func(t time.Time) {
			if t.After(start) && t.Before(next) {
				next = t
			}
		}
		wakeAt(nodeDeadline)
		if l.ready(start.After(nodeDeadline)) {
			if l.rewrite {
				l.abandonLongWrites()
			}
			l.plan(start)
			if !start.Before(l.due()) {
				if err := l.sync(ctx, backend, start); err != nil {
					return err
				}
			}
			if len(l.longWrites) > 0 && !l.rewrite {
				l.step(ctx)
				next = start
			}
			if len(l.pending)+len(l.podSets) > 0 && !start.Before(l.due()) {
				next = start // what they waited for has been written
			}
			wakeAt(l.due())
			wakeAt(l.planner.NextAlarm())
		}
		timer.Reset(time.Until(next))
	}
}

func (l *Loop) receive(now time.Time) {
	n := l.status.takeNews()
	if n.settings != nil {
		l.rewrite = l.planner.SetSettings(*n.settings) || l.rewrite
	}
	if n.objects != nil {
		l.listed = true
		l.rewrite = l.planner.Apply(*n.objects) || l.rewrite
		l.status.setNode(l.planner.Node())
		l.metrics.received(*n.objects, n.since)
	}
	for _, p := range n.passes {
		l.planner.SetPassed(p.service, p.ip, p.passed)
	}
	for service, some := range n.waiters {
		l.planner.SetWaiters(service, some)
	}
	if n.drift != "" && !l.rewrite {
		klog.InfoS("Repairing the rules", "reason", n.drift)
		l.metrics.repairs.Inc()
		l.rewrite = true
		l.notBefore = now.Add(max(repairDelay, repairPause-now.Sub(l.lastRepair)))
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
	waits := needed || what != "" && !waitedForNode && !l.installed
	if waits && what != l.awaited {
		klog.InfoS("Waiting before writing rules", "for", what, "node", l.config.Settings.NodeName)
	}
	l.awaited = what
	// A Node that loses its pod CIDR must not stop the Services from being synced.
	return !waits || l.installed
}

func (l *Loop) plan(now time.Time) {
	if len(l.pending) > 0 {
		l.planner.RestartWakeTimers(l.lastCommit, now)
	}
	changes := l.planner.Plan(now)
	if len(l.pending) == 0 {
		l.pending = make(map[rules.Name]plan.Change, len(changes))
	}
	for _, c := range changes {
		l.addPending(c)
	}
	for _, c := range l.planner.PodSetChanges() {
		l.podSets.add(c)
	}
	if l.planner.Empty() != l.empty {
		l.rewrite = true
		l.abandonLongWrites()
	}
}

func (l *Loop) addPending(c plan.Change) {
	if earlier, ok := l.pending[c.Name]; ok {
		c.Old = earlier.Old
	}
	l.pending[c.Name] = c
	if c.Old == nil && c.New == nil {
		delete(l.pending, c.Name)
	}
}

// due returns the earliest time for the next commit.
func (l *Loop) due() time.Time {
	spaced := l.lastCommit.Add(l.config.MinSyncPeriod)
	if l.config.MinSyncPeriod == 0 || l.rewrite || len(l.pending) == 0 || spaced.Before(l.notBefore) {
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
//
// A PodSet is written before the Services that name it, and removed only once the kernel has no rule that does.
func (l *Loop) sync(ctx context.Context, backend rules.Backend, start time.Time) error {
	if !l.rewrite && !l.writePodSets(ctx, backend, l.podSets.next(isWanted), start) {
		return nil
	}
	err := l.syncServices(ctx, backend, start)
	if !l.rewrite && len(l.pending)+len(l.longWrites) == 0 {
		l.writePodSets(ctx, backend, l.podSets.next(isRemoval), start)
	}
	return err
}

func (l *Loop) syncServices(ctx context.Context, backend rules.Backend, start time.Time) error {
	commit := plan.Commit{Node: l.planner.NodeRules(), Changes: l.takeWritable(backend, start), Full: l.rewrite}
	if !commit.Full && len(commit.Changes) == 0 {
		if len(l.longWrites) == 0 {
			l.status.committed(commit)
			l.metrics.upToDate()
		}
		return nil
	}
	l.committing(commit)
	err := l.write(ctx, backend, commit)
	if errors.Is(err, rules.ErrUnusable) && !l.installed && ctx.Err() == nil {
		return err
	}
	if err != nil || ctx.Err() != nil {
		l.failed(ctx, err, start, commit.Full)
		return nil
	}
	if commit.Full {
		l.podSetsCommitted(slices.Collect(maps.Values(l.podSets)))
	}
	l.pending = without(l.pending, commit.Changes)
	l.rewrite = false
	l.empty = l.planner.Empty()
	l.retry = retryBackoff
	l.lastCommit = time.Now()
	l.committed(commit, start)
	if !l.installed {
		klog.InfoS("Serving", "mode", backend.Name(), "node", l.config.Settings.NodeName, "services", len(commit.Changes), "took", l.lastCommit.Sub(start))
	}
	l.installed = true
	return nil
}

// without returns a new map if it can, because one that has held every Service stays slow to walk.
func without(pending map[rules.Name]plan.Change, written []plan.Change) map[rules.Name]plan.Change {
	if len(written) == len(pending) {
		return map[rules.Name]plan.Change{}
	}
	for _, c := range written {
		delete(pending, c.Name)
	}
	return pending
}

func (l *Loop) write(ctx context.Context, backend rules.Backend, commit plan.Commit) error {
	if commit.Full {
		return backend.Replace(ctx, l.planner.Rules())
	}
	changes := make([]rules.Change, len(commit.Changes))
	for i, c := range commit.Changes {
		changes[i] = rulesOf(c)
	}
	return backend.Update(ctx, changes)
}

func rulesOf(c plan.Change) rules.Change { return rules.Change{Old: c.Old.Rules(), New: c.New.Rules()} }

func (l *Loop) committing(commit plan.Commit) {
	if l.config.Observer != nil {
		l.config.Observer.Committing(commit)
	}
}

func (l *Loop) committed(commit plan.Commit, start time.Time) {
	took := time.Since(start)
	commit.Unwritten = l.unwritten()
	l.status.committed(commit)
	if l.config.Observer != nil {
		l.config.Observer.Committed(commit)
	}
	l.metrics.committed(commit, took)
	klog.V(2).InfoS("Synced", "services", len(commit.Changes), "full", commit.Full, "took", took)
}

// failed has the next write assume nothing, as this one may have happened in whole or in part.
func (l *Loop) failed(ctx context.Context, err error, start time.Time, full bool) {
	l.rewrite = true
	if ctx.Err() != nil {
		return
	}
	delay := l.retry.Step()
	l.notBefore = time.Now().Add(delay)
	l.status.failed(err, start)
	l.metrics.failed(full)
	klog.ErrorS(err, "Sync failed; the earlier rules go on serving", "retryIn", delay)
}
