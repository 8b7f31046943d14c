// Package prober tries the pods that are starting, far more often than kubelet does, while connections wait
// for them. It must not decide which endpoints are tried, or what comes of a pass.
package prober

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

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
)

// Config is the parts of a Prober.
type Config struct {
	// Waits reports whether any connection waits for a Service on this node.
	Waits func(rules.Name) bool
	// Passed is told whenever the addresses of an endpoint that pass have changed.
	Passed func(service rules.Name, ip netip.Addr, passed []rules.Address)
}

// A Prober runs the trials of the last commit. Its methods are for one goroutine at a time.
type Prober struct {
	config  Config
	turns   chan struct{}
	running map[rules.Name][]*trial
	tasks   sync.WaitGroup
}

type trial struct {
	plan.Trial
	service rules.Name
	stop    context.CancelFunc
}

// New returns a Prober with nothing to try.
func New(c Config) *Prober {
	return &Prober{config: c, turns: make(chan struct{}, maxAtOnce), running: map[rules.Name][]*trial{}}
}

// Committed starts and stops trials.
func (p *Prober) Committed(c plan.Commit) {
	for _, change := range c.Changes {
		var wanted []plan.Trial
		if change.New != nil && change.New.Sleep != nil {
			wanted = change.New.Sleep.Trials
		}
		p.set(change.Name, wanted)
	}
}

func (p *Prober) set(service rules.Name, wanted []plan.Trial) {
	old := p.running[service]
	delete(p.running, service)
	for _, w := range wanted {
		at := slices.IndexFunc(old, func(t *trial) bool {
			return slices.Equal(t.Addresses, w.Addresses) && reflect.DeepEqual(t.Probes, w.Probes)
		})
		if at >= 0 {
			p.running[service] = append(p.running[service], old[at])
			old = slices.Delete(old, at, at+1)
			continue
		}
		ctx, stop := context.WithCancel(context.Background())
		t := &trial{w, service, stop}
		p.running[service] = append(p.running[service], t)
		p.tasks.Go(func() { p.run(ctx, t) })
	}
	for _, t := range old {
		t.stop()
	}
}

// Close ends every trial.
func (p *Prober) Close() {
	for service := range p.running {
		p.set(service, nil)
	}
	p.tasks.Wait()
}

func (p *Prober) run(ctx context.Context, t *trial) {
	passed := t.Passed
	var checked time.Time
	for ctx.Err() == nil {
		recheck := len(passed) > 0 && time.Since(checked) >= recheckPeriod
		if !recheck && (len(passed) == len(t.Addresses) || !p.config.Waits(t.service)) {
			pause(ctx)
			continue
		}
		select {
		case <-ctx.Done():
			return
		case p.turns <- struct{}{}:
		}
		standing := passed
		if recheck {
			standing = nil
		}
		now := passing(ctx, t.Trial, standing)
		if len(standing) == 0 {
			checked = time.Now()
		}
		if ctx.Err() == nil && !slices.Equal(now, passed) {
			klog.InfoS("The ports of a starting endpoint that pass its probes have changed", "service", t.service, "endpoint", t.IP, "passing", len(now))
			passed = now
			p.config.Passed(t.service, t.IP, passed)
		}
		pause(ctx)
		<-p.turns
	}
}

func pause(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(period):
	}
}
