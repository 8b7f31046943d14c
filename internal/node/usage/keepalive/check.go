package keepalive

import (
	"errors"
	"math/rand/v2"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

const (
	// maxSYNs is how often the pod is asked for its sequence numbers.
	maxSYNs = 3
	// maxUnanswered is how many steps in a row must have had a segment for the client, and none from it.
	maxUnanswered = 5
	// After quickKeepAlives, one at each step, there is one at every slowPace steps.
	quickKeepAlives, slowPace = 10, 4
	// patience is how long they go on. They keep the conntrack entries of a client that is only cut off for a while.
	patience = 10 * time.Minute
)

var errNoNumbers = errors.New("the pod does not answer for the connection")

// A check follows one connection.
type check struct {
	Connection
	wire  wire
	link  int
	began time.Time

	syns int
	// last is the pod's last segment, with the sequence number that follows all that it has sent. It is nil before the first.
	last *tcp.Segment
	// keepAlives counts those that were sent, and pause the steps since the last one.
	keepAlives, pause int
	// asked is set if a segment that calls for an answer has gone to the client since the last call of listen.
	asked      bool
	unanswered int
}

func (c *check) listen() Presence {
	present := false
	err := c.wire.read(func(s *tcp.Segment) {
		switch {
		case s.From == c.Seen && s.To == c.Server:
			// After a reset, conntrack says whether the connection has ended.
			present = present || !s.Has(tcp.RST)
		case s.From == c.Server && s.To == c.Seen && s.Has(tcp.ACK) && !s.Has(tcp.SYN|tcp.RST):
			c.hearPod(s)
		}
	})
	if err != nil {
		c.logFailure(err)
	}
	if present || err != nil {
		return Present
	}
	if c.asked {
		c.asked = false
		if c.unanswered++; c.unanswered == maxUnanswered {
			klog.InfoS("A client has stopped answering on its connection", "client", c.Client, "pod", c.Server)
		}
	}
	if c.unanswered >= maxUnanswered {
		return Silent
	}
	return Checking
}

func (c *check) hearPod(s *tcp.Segment) {
	// The pod's own node counts only what it has sent itself, as the pod's answers to its SYNs call for nothing.
	c.asked = c.asked || !c.PodIsHere
	next := s.Seq + uint32(len(s.Payload))
	if c.last != nil && int32(c.last.Seq-next) > 0 { // it is a retransmission, or the pod's own keep-alive
		next = c.last.Seq
	}
	c.last = &tcp.Segment{From: s.From, To: s.To, Flags: tcp.ACK, Seq: next, Ack: s.Ack, Window: s.Window, Timestamps: s.Timestamps}
}

// step sends what is due, and reports whether the check goes on.
func (c *check) step(entry Entry, now time.Time) bool {
	if now.Sub(c.began) > patience {
		return c.unanswered >= maxUnanswered && entry.Stalled // conntrack soon forgets it
	}
	if !c.PodIsHere {
		return true
	}
	err := c.send()
	if err != nil {
		c.logFailure(err)
	}
	return err == nil
}

func (c *check) send() error {
	switch {
	case c.last == nil && c.syns == maxSYNs:
		return errNoNumbers
	case c.last == nil || c.syns == 0:
		// A segment outside the window would draw an ACK too. But where a sidecar redirects the pod's ports, the pod's own
		// conntrack may leave it untranslated, and the pod then sends a reset. The tap knows this SYN by its window of 0.
		c.syns++
		return c.wire.toPod(&tcp.Segment{From: c.Seen, To: c.Server, Flags: tcp.SYN, Seq: rand.Uint32()})
	}
	if c.pause++; c.keepAlives >= quickKeepAlives && c.pause < slowPace {
		return nil
	}
	c.pause = 0
	c.keepAlives++
	c.asked = true
	keepAlive := *c.last
	keepAlive.Seq--
	return c.wire.toClient(&keepAlive)
}
