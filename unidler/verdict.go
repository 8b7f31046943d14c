package unidler

import (
	"github.com/florianl/go-nfqueue/v2"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A verdict is what becomes of one queued packet.
type verdict struct {
	packet uint32
	drop   bool
	// flow is zero for a packet that could not be read.
	flow flow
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
		return
	}
	if q.unsent == nil {
		q.unsent = &verdicts{sent: make(chan struct{})}
		// It has room: the sender takes one batch for each ring.
		q.bell <- struct{}{}
	}
	q.unsent.list = append(q.unsent.list, v)
	if s != nil {
		s.lastVerdicts = q.unsent
	}
}

// sendVerdicts runs until the bell is closed.
func (q *Queue) sendVerdicts() {
	for range q.bell {
		q.unidler.mu.Lock()
		batch := q.unsent
		q.unsent = nil
		q.unidler.mu.Unlock()
		q.send(batch.list)
		close(batch.sent)
	}
}

func (q *Queue) send(list []verdict) {
	refresh := q.unidler.config.Refresh
	refreshed := map[flow]bool{}
	for _, v := range list {
		decision := nfqueue.NfAccept
		if v.drop {
			decision = nfqueue.NfDrop
		} else if refresh != nil && v.flow != (flow{}) && v.flow.to.Protocol != rules.TCP && !refreshed[v.flow] {
			refreshed[v.flow] = true
			refresh(v.flow.client, v.flow.to)
		}
		if err := q.kernel.SetVerdict(v.packet, decision); err != nil {
			klog.V(2).InfoS("Could not give a verdict", "err", err)
		}
	}
}
