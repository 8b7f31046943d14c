package unidler

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/florianl/go-nfqueue/v2"
	"github.com/mdlayher/netlink"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Queue holds packets in the kernel.
//
// Its verdict is always to accept, and the rules do the rest: they lead a released packet to a pod,
// and refuse one that has timed out or found no room.
type Queue struct {
	unidler *Unidler
	kernel  *nfqueue.Nfqueue
	stop    context.CancelFunc
	// bell tells the sender of each batch of verdicts.
	bell   chan struct{}
	sender sync.WaitGroup

	// The Unidler's lock guards the rest. opening has the TCP and SCTP flows whose first packet is held.
	opening map[flow]bool
	unsent  *verdicts
	closed  bool
}

// OpenQueue starts to hold the packets that the rules send to a queue. The caller must close it.
func (u *Unidler) OpenQueue(number uint16) (*Queue, error) {
	const headers, inFlight = 256, 4096
	kernel, err := nfqueue.Open(&nfqueue.Config{
		NfQueue: number, MaxQueueLen: uint32(u.config.PerNode + inFlight),
		Copymode: nfqueue.NfQnlCopyPacket, MaxPacketLen: headers, Flags: nfqueue.NfQaCfgFlagGSO,
	})
	if err != nil {
		return nil, fmt.Errorf("opening netfilter queue %d: %w", number, err)
	}
	ctx, stop := context.WithCancel(context.Background())
	q := &Queue{unidler: u, kernel: kernel, stop: stop, bell: make(chan struct{}, 1), opening: map[flow]bool{}}
	q.sender.Go(q.sendVerdicts)
	if raw, err := kernel.Con.SyscallConn(); err == nil {
		netfilter.Reserve(raw, 16<<20)
	}
	// The kernel drops a packet that it cannot tell us of, so there is nothing to recover.
	err = kernel.SetOption(netlink.NoENOBUFS, true)
	if err == nil {
		err = kernel.RegisterWithErrorFunc(ctx, func(p nfqueue.Attribute) int {
			select {
			case <-ctx.Done():
			case <-u.synced:
				q.receive(p)
			}
			return 0
		}, func(err error) int {
			// Most often it is a verdict for a packet that the kernel has dropped with its hook or link.
			if _, refusal := errors.AsType[*netlink.OpError](err); ctx.Err() == nil {
				klog.V(2).InfoS("The netfilter queue reported an error", "err", err)
				if !refusal {
					time.Sleep(10 * time.Millisecond)
				}
			}
			return 0
		})
	}
	if err != nil {
		q.Close()
		return nil, fmt.Errorf("binding netfilter queue %d, which another program may have: %w", number, err)
	}
	return q, nil
}

// Close has the kernel drop what is held, and whatever comes until a queue is opened again. Clients
// retry, and are then served by the next agent.
func (q *Queue) Close() {
	q.unidler.mu.Lock()
	if !q.closed {
		q.closed = true
		close(q.bell)
	}
	q.unidler.mu.Unlock()
	q.sender.Wait()
	q.stop()
	_ = q.kernel.Close()
}

func (q *Queue) receive(p nfqueue.Attribute) {
	if p.PacketID == nil || p.Payload == nil {
		return
	}
	f, ok := parsePacket(*p.Payload)
	accept := verdict{packet: *p.PacketID, flow: f}
	w := &waiter{client: f.client.Addr()}
	u := q.unidler
	u.mu.Lock()
	defer u.mu.Unlock()
	if ok {
		w.service, w.address = u.lookUp(f.to)
	}
	switch s := w.service; {
	case q.opening[f]:
		q.give(nil, verdict{packet: accept.packet, drop: true}) // a retransmission; the first is still here
	case s == nil || !s.lacksPods(s.targets[w.address]) && len(s.destinations(w.address)) > 0:
		q.give(s, accept) // it is awake
	default:
		if f.to.Protocol != rules.UDP {
			q.opening[f] = true
		}
		w.mayGo = func() { u.finish(w, released) }
		w.ended = func(outcome) {
			delete(q.opening, f)
			q.give(s, accept)
		}
		if !u.admit(w) {
			w.ended(refused)
		}
	}
}
