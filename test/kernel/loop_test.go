package kernel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A feed is a source that the test writes to.
type feed struct {
	world
	updates chan plan.Update
}

func (f *feed) Run(ctx context.Context, send func(plan.Update)) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case u := <-f.updates:
			send(u)
		}
	}
}

func (f *feed) put(t *testing.T, services ...lab.Service) { f.updates <- f.become(t, services...) }

// run starts a sync loop, until the result is called or the test ends.
func run(t *testing.T, c proxier.Config, backend rules.Backend) (*feed, *proxier.Status, func()) {
	f := &feed{updates: make(chan plan.Update)}
	c.Source = f
	c.Open = func(context.Context) (rules.Backend, error) { return backend, nil }
	loop, done := proxier.New(c), make(chan struct{})
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer close(done)
		if err := loop.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop := func() {
		cancel()
		<-done
	}
	t.Cleanup(stop)
	return f, loop.Status(), stop
}

type afterCommit func(plan.Commit)

func (afterCommit) Committing(plan.Commit)       {}
func (tell afterCommit) Committed(c plan.Commit) { tell(c) }

// A faulty back end asks before each write whether to fail it, or to lose its reply.
type faulty struct {
	rules.Backend
	fate func() (before, after error)
}

func (f faulty) do(write func() error) error {
	before, after := f.fate()
	if before != nil {
		return before
	}
	return errors.Join(write(), after)
}

func (f faulty) Replace(ctx context.Context, s *rules.Set) error {
	return f.do(func() error { return f.Backend.Replace(ctx, s) })
}

func (f faulty) Update(ctx context.Context, c []rules.Change) error {
	return f.do(func() error { return f.Backend.Update(ctx, c) })
}

func numbered(i int) lab.Service {
	return lab.Service{Name: fmt.Sprint("s", i), IP: fmt.Sprint("10.96.0.", 10+i)}
}

func TestFailedWritesConverge(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		n, r, injected := network(), rand.New(rand.NewPCG(3, 3)), errors.New("injected")
		var broken atomic.Bool
		var writes, faults atomic.Int32
		f, status, stop := run(t, proxier.Config{Settings: settings(), SyncPeriod: time.Second}, faulty{open(t, p), func() (before, after error) {
			writes.Add(1)
			switch chance := r.IntN(20); {
			case broken.Load() || chance == 0:
				faults.Add(1)
				return injected, nil
			case chance == 1:
				faults.Add(1)
				return nil, injected
			}
			return nil, nil
		}})
		defer stop()
		steady := numbered(0).With("10.244.1.10", "10.244.2.10")
		serve := func(step int) {
			f.put(t, steady, numbered(1+step%3).With(fmt.Sprint("10.244.1.", 10+step)))
		}
		served := func(step int) {
			for _, to := range lab.Twins(numbered(1+step%3).IP + ":80") {
				lab.Eventually(t, func() error { return n.Pod().Try(lab.TCP, to).By(fmt.Sprint("10.244.1.", 10+step)) })
			}
		}
		serve(0)
		served(0)
		traffic := lab.NewTraffic(t).Connections(n.Pod().Waiting(lab.Prompt), "10.96.0.10:80", 2*time.Millisecond)
		for step := range 60 {
			serve(step)
			served(step)
		}
		lab.Must(t, lab.Equal("whether there were faults", faults.Load() >= 3, true))

		broken.Store(true)
		before := writes.Load()
		serve(100)
		lab.Eventually(t, func() error { return lab.Equal("whether it is live", status.Health().Live, false) })
		if tries := writes.Load() - before; tries > 10 || !status.LastFailure().Current {
			t.Errorf("it tried %d times, and its last failure is %+v", tries, status.LastFailure())
		}
		broken.Store(false)
		served(100)
		lab.Eventually(t, func() error { return lab.Equal("whether it is live", status.Health().Live, true) })
		traffic.Finish(t)

		stop()
		got := p.Listing(t, lab.Self())
		lab.Must(t, lab.Same("the rules", freshListing(t, p, f.objects), got))
	})
}

func TestABurstBecomesOneSync(t *testing.T) {
	network()
	defer removeRules(t)
	writing, goOn := make(chan struct{}), make(chan struct{})
	var commits []int
	f, status, stop := run(t, proxier.Config{
		Settings: settings(), SyncPeriod: time.Minute,
		Observer: afterCommit(func(c plan.Commit) { commits = append(commits, len(c.Changes)) }),
	}, faulty{open(t, lab.NFTables), func() (error, error) {
		if len(commits) == 0 {
			close(writing)
			<-goOn
		}
		return nil, nil
	}})
	f.put(t)
	<-writing
	var services []lab.Service
	for i := range 50 {
		services = append(services, numbered(i))
		f.put(t, services...)
	}
	f.put(t, services...) // once this is taken, the one before it is in the inbox
	close(goOn)
	lab.Eventually(t, func() error { return lab.Equal("the number of Services", len(status.Rules().Services), 50) })
	stop()
	lab.Must(t, lab.Equal("the sizes of the commits", fmt.Sprint(commits), "[0 50]"))
}
