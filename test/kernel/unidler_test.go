package kernel

import (
	"context"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"
	"time"

	"go.uber.org/goleak"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// A rig is an unidler on a fake clock, with real rules and sockets.
type rig struct {
	*feed
	clock   *clocktesting.FakeClock
	demands chan unidler.Demand
	commits chan struct{}
	unidler *unidler.Unidler
}

func newRig(t *testing.T, perNode int, services ...lab.Service) *rig {
	network()
	r := &rig{clock: clocktesting.NewFakeClock(time.Now()), demands: make(chan unidler.Demand, 1000), commits: make(chan struct{}, 1000)}
	backend := open(t, lab.NFTables)
	r.unidler = unidler.New(unidler.Config{
		PerService: 1000, PerNode: perNode, Descriptors: 2 * perNode, Clock: r.clock, Stick: backend.Stick, Refresh: func(netip.AddrPort, rules.Address) {},
		Signal: func(_ context.Context, d unidler.Demand) error { r.demands <- d; return nil },
	})
	t.Cleanup(func() { r.unidler.Close(); removeRules(t) })
	go r.unidler.ServePort(t.Context(), lab.Self().Listen(t, ":10276").(*net.TCPListener))
	r.feed, _, _ = run(t, proxier.Config{
		Settings: settings(lab.NFTables), SyncPeriod: time.Minute,
		Before: []func(plan.Commit){r.unidler.Expect}, After: []func(plan.Commit){r.unidler.Committed, func(plan.Commit) { r.commits <- struct{}{} }},
	}, backend)
	r.put(t, services...)
	<-r.commits
	return r
}

func (r *rig) load() int {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return r.unidler.Drain(ctx)
}

func (r *rig) awaitLoad(t *testing.T, want int) {
	t.Helper()
	lab.Eventually(t, func() error { return lab.Equal("the load", r.load(), want) })
}

func held(i int) lab.Service {
	s := numbered(i).Annotated(annotation.Unidle, "true")
	s.Ports = lab.TCPOnly
	return s
}

func connect(t *testing.T, s lab.Service) net.Conn {
	conn, err := network().Pod().Patient().Dial(lab.TCP, lab.At(s.IP+":80"))
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func descriptors(t *testing.T) int {
	runtime.GC() // splicing keeps pipes in a pool
	entries, err := os.ReadDir("/proc/self/fd")
	lab.Must(t, err)
	return len(entries)
}

func TestEachConnectionHasItsOwnDeadlineAndLeavesNothing(t *testing.T) {
	r := newRig(t, 100, held(0))
	goroutines, open := goleak.IgnoreCurrent(), descriptors(t)
	first := connect(t, held(0))
	r.awaitLoad(t, 1)
	r.clock.Step(time.Minute)
	second := connect(t, held(0))
	r.awaitLoad(t, 2)
	r.clock.Step(time.Minute - time.Second)
	lab.Throughout(t, 300*time.Millisecond, func() error { return lab.Equal("the load", r.load(), 2) })
	r.clock.Step(time.Second)
	lab.Must(t, lab.Greeting(first).Is(lab.Broken))
	lab.Must(t, lab.Equal("the load", r.load(), 1))
	r.clock.Step(time.Minute)
	lab.Must(t, lab.Greeting(second).Is(lab.Broken))

	_, _ = first.Close(), second.Close()
	lab.Eventually(t, func() error {
		r.clock.Step(time.Minute) // the call for pods ends at its next repeat
		return goleak.Find(goroutines)
	})
	if now := descriptors(t); now > open {
		t.Errorf("%d descriptors are open, and %d were", now, open)
	}
}

func TestARelayHasNoAgeLimit(t *testing.T) {
	r := newRig(t, 100, held(0))
	goroutines := goleak.IgnoreCurrent()
	conn := connect(t, held(0))
	<-r.demands
	r.put(t, held(0).With("10.244.1.10"))
	lab.Must(t, lab.Greeting(conn).By("10.244.1.10"))
	for range 3 {
		r.clock.Step(20 * time.Minute)
		lab.Must(t, lab.Ping(conn))
	}
	lab.Must(t, conn.Close())
	r.awaitLoad(t, 0)
	lab.Eventually(t, func() error { return goleak.Find(goroutines) })
}

func TestAFloodedServiceDoesNotStarveAnother(t *testing.T) {
	r := newRig(t, 20, held(0), held(1))
	for range 18 {
		connect(t, held(0))
	}
	r.awaitLoad(t, 18)
	lab.Must(t, network().Pod().Patient().Try(lab.TCP, lab.At("10.96.0.10:80")).Is(lab.Broken))
	neighbour := connect(t, held(1))
	r.awaitLoad(t, 19)
	r.put(t, held(0), held(1).With("10.244.1.10"))
	lab.Must(t, lab.Greeting(neighbour).By("10.244.1.10"))
}
