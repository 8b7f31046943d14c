package kernel

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clocktesting "k8s.io/utils/clock/testing"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/unidler"
)

func TestWhatMayBeATCPCheckStartsNoCallAndNoDelay(t *testing.T) {
	lab.NeedRoot(t, "finished handshakes")
	client := network().Pod()
	r := &rig{clock: clocktesting.NewFakeClock(time.Now()), commits: make(chan struct{}, 1000)}
	var calls, ended atomic.Int32
	r.unidler = unidler.New(unidler.Config{
		PerService: 1000, PerNode: 1000, Descriptors: 2000, Clock: r.clock,
		Call: func(context.Context, unidler.Call) error { calls.Add(1); return nil },
		Waiters: func(_ rules.Name, some bool) {
			if !some {
				ended.Add(1)
			}
		},
	})
	var slow atomic.Bool
	writing, mayWrite := make(chan struct{}), make(chan struct{})
	r.beforeWrite = func() {
		if slow.Swap(false) {
			close(writing)
			<-mayWrite
		}
	}
	t.Cleanup(func() { r.unidler.Close(); removeRules(t) })
	config := proxier.Config{Settings: settings(), Observer: r}
	queue, err := r.unidler.OpenQueue(unidler.QueueNumbers{Packets: 10276, Handshakes: config.Settings.HandshakeQueue(), Mark: 1 << config.Settings.MasqueradeBit})
	lab.Must(t, err)
	t.Cleanup(queue.Close)
	go r.unidler.ServePort(t.Context(), lab.Self().Listen(t, ":10276").(*net.TCPListener))
	r.feed, _, _ = run(t, config, open(t, lab.NFTables))
	settling := numbered(1).Annotated(annotation.Unidle, "true", annotation.IdledAt, "2026-01-01T00:00:00Z").With("10.244.1.10")
	r.put(t, held(0), settling)
	<-r.commits

	// The delay of a release is the time that a controller has to answer a call, and a check makes none.
	var sender tcp.Sender
	defer sender.Close()
	to := lab.At(settling.IP + ":80")
	client.Do(func() {
		err = sender.Send(&tcp.Segment{From: netip.AddrPortFrom(client.IP, 12000), To: to, Flags: tcp.SYN, Window: 64240}, to.Addr())
	})
	lab.Must(t, err)
	lab.Eventually(t, func() error { return lab.Equal("the checks that have ended", ended.Load(), 1) })
	lab.Must(t, lab.Equal("whether a timer runs", r.clock.HasWaiters(), false))

	// A SYN that comes during a commit has had no answer, and so may be a check's too.
	slow.Store(true)
	finishWrite := sync.OnceFunc(func() { close(mayWrite) })
	defer finishWrite()
	r.put(t, held(0).Annotated(annotation.HoldTimeout, "10m"), settling)
	<-writing
	answer := client.Patient().Start(lab.TCP, lab.At(held(0).IP+":80"))
	r.awaitLoad(t, 1)
	lab.Throughout(t, 200*time.Millisecond, func() error { return lab.Equal("the calls", calls.Load(), 0) })
	finishWrite()
	lab.Eventually(t, func() error { return lab.Equal("the calls", calls.Load(), 1) })
	r.put(t, held(0).With("10.244.1.10"), settling)
	lab.Must(t, (<-answer).By("10.244.1.10"))
}
