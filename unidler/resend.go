package unidler

import (
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler/internal/resend"
)

// checksumAt is where a protocol's header has it. SCTP's is of another kind, which cannot be asked for.
var checksumAt = map[rules.Protocol]uint16{rules.TCP: 16, rules.UDP: 6}

// copyOf returns what would stand in for a packet that the kernel drops, or nil. The node's own came by no
// link, and from this process they would pass the rules about their owners by.
func copyOf(p netfilter.Packet) *resend.Packet {
	protocol, transportAt := transportOf(p.Start)
	at, known := checksumAt[protocol]
	if p.Device == 0 || len(p.Start) < p.Length || p.IsSeveral || p.LacksChecksum && !known {
		return nil
	}
	return &resend.Packet{Arrival: p.Arrival, Bytes: slices.Clone(p.Start), TransportAt: uint16(transportAt), ChecksumAt: at}
}

// A resender sends the copies of released packets that the kernel no longer had. It works apart from the
// verdicts, as making a link can wait for a lock that any program may hold.
type resender struct {
	notify chan struct{}

	mu     sync.Mutex
	unsent []verdict
}

func (r *resender) add(v verdict) {
	r.mu.Lock()
	r.unsent = append(r.unsent, v)
	r.mu.Unlock()
	select {
	case r.notify <- struct{}{}:
	default:
	}
}

func (r *resender) take() []verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := r.unsent
	r.unsent = nil
	return taken
}

// run ends when the channel notify is closed.
func (r *resender) run() {
	for range r.notify {
		if err := r.sendAll(); err != nil {
			klog.ErrorS(err, "The kernel has dropped held packets, and not all could be sent again")
		}
	}
}

// sendAll goes on with those that come meanwhile, and returns the last failure.
func (r *resender) sendAll() (failure error) {
	list := r.take()
	if len(list) == 0 {
		return nil
	}
	sender, err := resend.Open()
	if err != nil {
		for _, v := range list {
			v.metrics.count(lost)
		}
		return err
	}
	defer sender.Close()
	for ; len(list) > 0; list = r.take() {
		for _, v := range list {
			if err := sender.Send(*v.copy); err != nil {
				failure = err
				v.metrics.count(lost)
				continue
			}
			v.metrics.count(resent)
		}
	}
	return failure
}

// RemoveLink removes the link through which an agent that was killed sent packets again, and reports whether there was one.
func RemoveLink() (bool, error) { return resend.Remove() }
