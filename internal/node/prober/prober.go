// Package prober tries the pods that are starting, far more often than kubelet does, while connections wait
// for them. It must not decide which endpoints are tried, or what comes of a pass.
package prober

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// period is the pause between two tries while something waits.
	period = 50 * time.Millisecond
	// recheckPeriod is how long a pass stands.
	recheckPeriod = time.Second
	// maxAtOnce bounds the node's tries, each with its pause. Past that they take turns.
	maxAtOnce = 128
	// maxInNamespace keeps one tenant's pods, which may never answer, from taking every turn.
	maxInNamespace = 32
)

// Config is the parts of a Prober.
type Config struct {
	// Waits reports whether any connection waits for a Service on this node.
	Waits func(rules.Name) bool
	// Passed is told whenever the addresses of an endpoint that pass have changed.
	Passed func(service rules.Name, ip netip.Addr, passed []rules.Address)
}

// A Prober probes the targets of the last commit.
type Prober struct {
	config Config
	turns  *semaphore.Weighted
	tasks  sync.WaitGroup

	mu    sync.Mutex
	ended bool
	// turnsOf is keyed by namespace.
	turnsOf map[string]*semaphore.Weighted
	running map[rules.Name][]*target
}

type target struct {
	plan.ProbeTarget
	service rules.Name
	// turns are its namespace's.
	turns *semaphore.Weighted
	stop  context.CancelFunc
	// reported are the addresses that the planner is taken to have as passing.
	reported atomic.Pointer[[]rules.Address]
}

// is reports whether a target can go on as a planned one. If they disagree on what passes, the plan is right.
func (t *target) is(planned plan.ProbeTarget) bool {
	return slices.Equal(t.Addresses, planned.Addresses) && reflect.DeepEqual(t.Probes, planned.Probes) &&
		slices.Equal(*t.reported.Load(), planned.Passed)
}

// New returns a Prober with nothing to try.
func New(c Config) *Prober {
	return &Prober{config: c, turns: semaphore.NewWeighted(maxAtOnce), turnsOf: map[string]*semaphore.Weighted{}, running: map[rules.Name][]*target{}}
}

// Committed starts and stops the probing of targets.
func (p *Prober) Committed(c plan.Commit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended {
		return
	}
	for _, change := range c.Changes {
		var wanted []plan.ProbeTarget
		if change.New != nil && change.New.Sleep != nil {
			wanted = change.New.Sleep.ProbeTargets
		}
		p.set(change.Name, wanted)
	}
	if len(p.running) == 0 {
		clear(p.turnsOf)
	}
}

func (p *Prober) set(service rules.Name, wanted []plan.ProbeTarget) {
	old := p.running[service]
	delete(p.running, service)
	for _, w := range wanted {
		at := slices.IndexFunc(old, func(t *target) bool { return t.is(w) })
		if at >= 0 {
			p.running[service] = append(p.running[service], old[at])
			old = slices.Delete(old, at, at+1)
			continue
		}
		p.running[service] = append(p.running[service], p.start(service, w))
	}
	for _, t := range old {
		t.stop()
	}
}

func (p *Prober) start(service rules.Name, planned plan.ProbeTarget) *target {
	if p.turnsOf[service.Namespace] == nil {
		p.turnsOf[service.Namespace] = semaphore.NewWeighted(maxInNamespace)
	}
	ctx, stop := context.WithCancel(context.Background())
	t := &target{ProbeTarget: planned, service: service, turns: p.turnsOf[service.Namespace], stop: stop}
	t.reported.Store(&planned.Passed)
	p.tasks.Go(func() { p.run(ctx, t) })
	return t
}

// Run returns once ctx has ended, and all probing with it.
func (p *Prober) Run(ctx context.Context) error {
	<-ctx.Done()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
	for service := range p.running {
		p.set(service, nil)
	}
	p.tasks.Wait()
	return nil
}

func (p *Prober) run(ctx context.Context, t *target) {
	var checked time.Time
	for ctx.Err() == nil {
		passed := *t.reported.Load()
		recheck := len(passed) > 0 && time.Since(checked) >= recheckPeriod
		if !recheck && (len(passed) == len(t.Addresses) || !p.config.Waits(t.service)) {
			pause.For(ctx, period)
			continue
		}
		if t.turns.Acquire(ctx, 1) != nil {
			return
		}
		if p.turns.Acquire(ctx, 1) != nil {
			t.turns.Release(1)
			return
		}
		standing := passed
		if recheck {
			standing = nil
		}
		now := passing(ctx, t.ProbeTarget, standing)
		if len(standing) == 0 {
			checked = time.Now()
		}
		if ctx.Err() == nil && !slices.Equal(now, passed) {
			klog.InfoS("The ports of a starting endpoint that pass its probes have changed", "service", t.service, "endpoint", t.IP, "passing", len(now))
			t.reported.Store(&now)
			p.config.Passed(t.service, t.IP, now)
		}
		pause.For(ctx, period)
		p.turns.Release(1)
		t.turns.Release(1)
	}
}
