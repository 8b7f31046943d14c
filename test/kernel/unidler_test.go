package kernel

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/agent"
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
	calls   chan unidler.Call
	commits chan struct{}
	unidler *unidler.Unidler
	// mayRefresh stands for the netlink call that comes before a datagram's verdict. It takes until this is closed.
	mayRefresh chan struct{}
	// beforeWrite, if set, runs once the unidler has heard of a change that the kernel has not.
	beforeWrite func()
}

func (r *rig) Committing(c plan.Commit) {
	r.unidler.Committing(agent.ForUnidler(c))
	if r.beforeWrite != nil {
		r.beforeWrite()
	}
}

func (r *rig) Committed(c plan.Commit) {
	r.unidler.Committed(agent.ForUnidler(c))
	r.commits <- struct{}{}
}

func newRig(t *testing.T, perNode int, services ...lab.Service) *rig {
	network()
	r := &rig{clock: clocktesting.NewFakeClock(time.Now()), calls: make(chan unidler.Call, 1000), commits: make(chan struct{}, 1000), mayRefresh: make(chan struct{})}
	backend := open(t, lab.NFTables)
	r.unidler = unidler.New(unidler.Config{
		PerService: 1000, PerNode: perNode, Descriptors: 2 * perNode, Clock: r.clock, Refresh: func(netip.AddrPort, rules.Address) { <-r.mayRefresh },
		Call: func(_ context.Context, d unidler.Call) error { r.calls <- d; return nil },
	})
	t.Cleanup(func() { r.unidler.Close(); removeRules(t) })
	queue, err := r.unidler.OpenQueue(unidler.QueueNumbers{Packets: 10276})
	lab.Must(t, err)
	t.Cleanup(queue.Close)
	go r.unidler.ServePort(t.Context(), lab.Self().Listen(t, ":10276").(*net.TCPListener))
	r.feed, _, _ = run(t, proxier.Config{Settings: settings(), Observer: r}, backend)
	r.put(t, services...)
	<-r.commits
	return r
}

func (r *rig) load() int { return r.unidler.Load() }

func (r *rig) awaitLoad(t *testing.T, want int) {
	t.Helper()
	lab.Eventually(t, func() error { return lab.Equal("the load", r.load(), want) })
}

func held(i int) lab.Service {
	s := numbered(i).Annotated(annotation.Unidle, "true", annotation.Hold, "relay")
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
	r := newRig(t, 100, held(0).Annotated(annotation.HoldTimeout, "2m"))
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
	<-r.calls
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
	var flood []net.Conn
	for range 18 {
		flood = append(flood, connect(t, held(0)))
	}
	r.awaitLoad(t, 18)
	lab.Must(t, network().Pod().Patient().Try(lab.TCP, lab.At("10.96.0.10:80")).Is(lab.Broken))
	neighbour := connect(t, held(1))
	r.awaitLoad(t, 19)

	// Nor does it once it is relayed.
	r.put(t, held(0).With("10.244.1.11"), held(1))
	for _, conn := range flood {
		lab.Must(t, lab.Greeting(conn).By("10.244.1.11"))
	}
	lab.Must(t, lab.Equal("the load", r.load(), 19))
	r.put(t, held(0).With("10.244.1.11"), held(1).With("10.244.1.10"))
	lab.Must(t, lab.Greeting(neighbour).By("10.244.1.10"))
}

func TestASlowVerdictHoldsUpNeitherSyncsNorConnections(t *testing.T) {
	datagrams := numbered(1).Annotated(annotation.Unidle, "true")
	r := newRig(t, 100, held(0), datagrams)
	finishRefresh := sync.OnceFunc(func() { close(r.mayRefresh) })
	defer finishRefresh()
	answer := network().Pod().Patient().Start(lab.UDP, lab.At(datagrams.IP+":80"))
	r.awaitLoad(t, 1)
	r.put(t, held(0), datagrams.With("10.244.1.11"))
	r.awaitLoad(t, 0)

	conn := connect(t, held(0))
	r.awaitLoad(t, 1)
	r.put(t, held(0).With("10.244.1.10"), datagrams.With("10.244.1.11"))
	lab.Must(t, lab.Greeting(conn).By("10.244.1.10"))
	lab.Must(t, lab.Equal("the number of answers to the datagram", len(answer), 0))
	finishRefresh()
	lab.Must(t, (<-answer).By("10.244.1.11"))
}

func TestConnectionsOutwaitASlowSleepByHand(t *testing.T) {
	forced := held(0).Annotated(annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.PhaseKey, string(annotation.Forced))
	r := newRig(t, 100, forced.With("10.244.1.10"))
	conn := connect(t, forced)
	r.awaitLoad(t, 1)
	r.clock.Step(29 * time.Second)
	lab.Throughout(t, 300*time.Millisecond, func() error { return lab.Equal("the load", r.load(), 1) })
	// With no controller to finish the sleep, they are served in the end.
	r.clock.Step(time.Second)
	lab.Must(t, lab.Greeting(conn).By("10.244.1.10"))
}

func TestAHandshakeDoesNotWaitForACommit(t *testing.T) {
	if err := unidler.ObstacleToHandshakes(); err != nil {
		t.Skip(err)
	}
	onEach(t, func(t *testing.T, p lab.Proxy) {
		var slow atomic.Bool
		writing, mayWrite := make(chan struct{}), make(chan struct{})
		r := &rig{commits: make(chan struct{}, 1000), unidler: unidler.New(unidler.Config{PerService: 1000, PerNode: 1000, Descriptors: 2000})}
		r.beforeWrite = func() {
			if slow.Swap(false) {
				close(writing)
				<-mayWrite
			}
		}
		t.Cleanup(r.unidler.Close)
		config := proxier.Config{Settings: settings(), Observer: r}
		queue, err := r.unidler.OpenQueue(unidler.QueueNumbers{Packets: 10276, Handshakes: config.Settings.HandshakeQueue(), Mark: 1 << config.Settings.MasqueradeBit})
		lab.Must(t, err)
		t.Cleanup(queue.Close)
		r.feed, _, _ = run(t, config, open(t, p))
		s := numbered(1).Annotated(annotation.Unidle, "true")
		r.put(t, s)
		<-r.commits

		slow.Store(true)
		finishWrite := sync.OnceFunc(func() { close(mayWrite) })
		defer finishWrite()
		r.put(t, s.Annotated(annotation.HoldTimeout, "10m"))
		<-writing
		conn := connect(t, s)
		finishWrite()
		r.put(t, s.With("10.244.1.10"))
		lab.Must(t, lab.Greeting(conn).By("10.244.1.10"))
	})
}

func TestHeldPacketsOutlastFailedSyncs(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		t.Run("the write fails", func(t *testing.T) { releaseThroughFailures(t, p, errors.New("injected"), nil) })
		t.Run("its reply is lost", func(t *testing.T) { releaseThroughFailures(t, p, nil, errors.New("injected")) })
	})
}

func releaseThroughFailures(t *testing.T, p lab.Proxy, before, after error) {
	var broken atomic.Bool
	var failures atomic.Int32
	r := &rig{commits: make(chan struct{}, 1000), unidler: unidler.New(unidler.Config{PerService: 1000, PerNode: 1000, Descriptors: 2000})}
	t.Cleanup(r.unidler.Close)
	queue, err := r.unidler.OpenQueue(unidler.QueueNumbers{Packets: 10276})
	lab.Must(t, err)
	t.Cleanup(queue.Close)
	r.feed, _, _ = run(t, proxier.Config{Settings: settings(), Observer: r}, faulty{open(t, p), func() (error, error) {
		if !broken.Load() {
			return nil, nil
		}
		failures.Add(1)
		return before, after
	}})
	s := numbered(1).Annotated(annotation.Unidle, "true", annotation.Hold, "packet")
	r.put(t, s)
	<-r.commits
	var held []<-chan lab.Result
	for _, protocol := range rules.Protocols {
		held = append(held, network().Pod().Patient().Start(protocol, lab.At(s.IP+":80")))
	}
	flow, err := network().Pod().Patient().Dial(lab.UDP, lab.At(s.IP+":80"))
	lab.Must(t, err)
	defer flow.Close()
	_, err = flow.Write([]byte("first"))
	lab.Must(t, err)
	r.awaitLoad(t, 4)

	// Five failures take longer than packets go on through the queue after a wake.
	broken.Store(true)
	r.put(t, s.With("10.244.1.10"))
	lab.Eventually(t, func() error { return lab.Equal("whether five have failed", failures.Load() >= 5, true) })
	_, err = flow.Write([]byte("second"))
	lab.Must(t, err)
	broken.Store(false)
	for _, result := range held {
		lab.Must(t, (<-result).By("10.244.1.10"))
	}
	for _, want := range []string{"first", "second"} {
		_, echo := lab.Hear(flow)
		lab.Must(t, lab.Equal("the next echo", echo, want))
	}
}
