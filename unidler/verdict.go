package unidler

import (
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler/internal/resend"
)

const (
	// verdictsAtOnce bounds the receipts that wait in the socket, where they take room from packets.
	verdictsAtOnce = 256
	// receiptWait ends the wait for a receipt for which the socket had no room.
	receiptWait = 5 * time.Second
)

// A verdict is what becomes of one queued packet.
type verdict struct {
	id     uint32
	action netfilter.Action
	// flow is zero for a packet that is none of a Service's.
	flow flow
	// metrics, unless it is nil, gets the outcome, or lost if a receipt does not say that the kernel still had the packet.
	metrics *serviceMetrics
	outcome outcome
	// copy may be nil.
	copy *resend.Packet
}

// needsReceipt is false for a refusal, which serves no client either way. A flood is mostly refused, and its
// receipts would wait in the socket behind all of its packets.
func (v verdict) needsReceipt() bool {
	return v.outcome != refused && (v.metrics != nil || v.copy != nil)
}

// verdicts are a batch that is sent in order. They are decided under the Unidler's lock, which keeps
// datagrams in order, and sent without it, so that no netlink call holds up a connection or a sync. The
// length of the kernel's queue bounds them.
type verdicts struct {
	list []verdict
	// sent is closed once they have been sent, or never will be.
	sent chan struct{}
}

// give adds a verdict to the next batch. It needs the lock. s is the packet's Service, or nil.
func (q *Queue) give(s *service, v verdict) {
	if q.closed {
		v.metrics.count(lost)
		return
	}
	if q.unsent == nil {
		q.unsent = &verdicts{sent: make(chan struct{})}
		// It has room: the sender takes one batch for each signal.
		q.notify <- struct{}{}
	}
	q.unsent.list = append(q.unsent.list, v)
	if s != nil {
		s.lastVerdicts = q.unsent
	}
}

// sendVerdicts runs until the channel notify is closed.
func (q *Queue) sendVerdicts() {
	defer close(q.resender.notify)
	for range q.notify {
		q.unidler.mu.Lock()
		batch := q.unsent
		q.unsent = nil
		q.unidler.mu.Unlock()
		refreshed := map[flow]bool{}
		for some := range slices.Chunk(batch.list, verdictsAtOnce) {
			q.refresh(some, refreshed)
			q.send(some)
		}
		close(batch.sent)
	}
}

func (q *Queue) refresh(list []verdict, refreshed map[flow]bool) {
	refresh := q.unidler.config.Refresh
	for _, v := range list {
		if refresh != nil && v.flow != (flow{}) && v.flow.to.Protocol != rules.TCP && !refreshed[v.flow] {
			refreshed[v.flow] = true
			refresh(v.flow.client, v.flow.to)
		}
	}
}

func (q *Queue) send(list []verdict) {
	for len(q.receipts) > 0 {
		<-q.receipts // nothing waits for these
	}
	awaited := map[uint32]verdict{}
	encoded := make([]netfilter.Verdict, len(list))
	for i, v := range list {
		encoded[i] = netfilter.Verdict{ID: v.id, Action: v.action, WantsReceipt: v.needsReceipt()}
		if v.needsReceipt() {
			awaited[v.id] = v
		} else {
			v.metrics.count(v.outcome)
		}
	}
	if err := q.kernel.Give(encoded); err != nil {
		klog.ErrorS(err, "Could not give verdicts on held packets")
	} else {
		q.awaitReceipts(awaited)
	}
	for _, v := range awaited {
		v.metrics.count(lost)
	}
}

// awaitReceipts takes out each verdict whose receipt comes, and counts its outcome.
func (q *Queue) awaitReceipts(awaited map[uint32]verdict) {
	giveUp := time.After(receiptWait)
	for len(awaited) > 0 {
		select {
		case <-giveUp:
			return
		case r := <-q.receipts:
			v, isAwaited := awaited[r.ID]
			delete(awaited, r.ID)
			switch {
			case !isAwaited:
			case r.Found:
				v.metrics.count(v.outcome)
			case v.outcome == released && v.copy != nil:
				q.resender.add(v)
			default:
				v.metrics.count(lost)
			}
		}
	}
}

// passReceipt never waits: a verdict that asked for no receipt gets one too, if its packet has gone.
func (q *Queue) passReceipt(r netfilter.Receipt) {
	select {
	case q.receipts <- r:
	default:
	}
}
