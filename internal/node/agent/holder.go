package agent

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// A holder is the part that gives the unidler its port and its packet queues.
type holder struct {
	*unidler.Unidler
	settings plan.Settings
	events   *notifier
	backend  *atomic.Pointer[backend]
	// bound counts the port and the queue, once each is open or known to be missing from the kernel.
	bound atomic.Int32
	// firstAttempts counts the port and the queue, until the first attempt to open each has ended, well or badly.
	firstAttempts sync.WaitGroup
}

// Committing keeps the first rules back until the port and the queue that they lead to are open. A port that is
// in use must not keep the node's other Services from being served, so one attempt is enough.
func (h *holder) Committing(c plan.Commit) {
	if h.settings.Unidle != plan.UnidleOff {
		h.firstAttempts.Wait()
	}
	h.Unidler.Committing(ForUnidler(c))
}

func (h *holder) Committed(c plan.Commit) { h.Unidler.Committed(ForUnidler(c)) }

func (h *holder) canHold() bool { return h.bound.Load() == 2 }

func (h *holder) Run(ctx context.Context) error {
	if h.settings.Unidle == plan.UnidleOff {
		return nil
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return h.holdConnections(ctx) })
	group.Go(func() error { return h.holdPackets(ctx) })
	return group.Wait()
}

func (h *holder) holdConnections(ctx context.Context) error {
	tried := sync.OnceFunc(h.firstAttempts.Done)
	busy := h.events.portIsBusy("FailedToStartUnidler", false)
	l, err := httpserver.Listen(ctx, fmt.Sprint(":", h.settings.UnidlerPort), func(err error) error {
		tried()
		return busy(err)
	})
	tried()
	if err != nil {
		return err
	}
	h.bound.Add(1)
	h.ServePort(ctx, l.(*net.TCPListener))
	return nil
}

func (h *holder) holdPackets(ctx context.Context) error {
	tried := sync.OnceFunc(h.firstAttempts.Done)
	defer tried()
	if !h.backend.Load().Abilities().Queue {
		klog.InfoS("Warning: this kernel has neither nftables' queue nor the NFQUEUE target, so only a Service with hold: relay can be held, and only for TCP")
		h.bound.Add(1)
		return nil
	}
	numbers := unidler.QueueNumbers{Packets: h.settings.UnidlerPort, Mark: 1 << h.settings.MasqueradeBit}
	if h.backend.Load().Abilities().Handshakes {
		numbers.Handshakes = h.settings.HandshakeQueue()
	}
	busy := h.events.portIsBusy("FailedToStartUnidler", false)
	for ctx.Err() == nil {
		queue, err := h.OpenQueue(numbers)
		tried()
		if err == nil {
			h.bound.Add(1)
			<-ctx.Done()
			queue.Close()
			break
		}
		_ = busy(err)
		pause.For(ctx, httpserver.RetryPeriod)
	}
	return nil
}

// holdBounds keeps the unidler below the descriptor limit, which Go has raised as far as it may.
func holdBounds(h config.Hold) (unidler.Config, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return unidler.Config{}, err
	}
	const defaultPerNode = 100_000
	all := int(min(limit.Cur, 1<<30))
	c := unidler.Config{
		PerService: h.PerService, PerNode: h.PerNode, Descriptors: all - min(all/2, max(all/10, 1024)),
		BytesPerService: int(h.BytesPerService.Value()), BytesPerNode: int(h.BytesPerNode.Value()),
	}
	most := c.Descriptors * 3 / 4
	if c.PerNode == 0 {
		c.PerNode = min(most, defaultPerNode)
	} else if c.PerNode > most {
		return c, fmt.Errorf("--max-held is %d; want at most %d, or a descriptor limit above %d", c.PerNode, most, all)
	}
	return c, nil
}
