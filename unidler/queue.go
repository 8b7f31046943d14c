package unidler

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler/internal/handshake"
	"github.com/wakeproxy/wakeproxy/unidler/internal/resend"
)

const (
	// inFlight is more packets than the socket has room for, so that each one dropped leaves a gap in the IDs.
	inFlight = 1 << 18
	// senderMemory is the most that is held of one socket on this machine. Those packets count against its send
	// buffer, by default 208 KiB, and once that is full it can send to nobody.
	senderMemory = 96 << 10
)

// A Queue holds packets in the kernel.
//
// Its verdict on a held packet is always to accept, and the rules do the rest: they lead a released packet
// to a pod, and refuse one that has timed out or found no room. A SYN is held only if its handshake cannot be finished.
type Queue struct {
	unidler *Unidler
	kernel  *netfilter.Queue
	// handshakes is nil on a node that cannot finish them. hostShift is the window scale of the node's own sockets.
	handshakes *handshake.Table
	hostShift  uint8
	unchecked  chan attempt
	// notify tells the sender of each batch of verdicts, and receipts what the kernel made of them.
	notify            chan struct{}
	receipts          chan netfilter.Receipt
	closing           chan struct{}
	resender          resender
	senders, listener sync.WaitGroup
	flows             conntrack.Finder
	// lastID is that of the last packet. Only the listener touches it.
	lastID uint32

	// The Unidler's lock guards the rest. opening has the TCP and SCTP flows whose first packet is held.
	opening map[flow]*packet
	// bySender has the memory that is held of each socket on this machine.
	bySender map[netip.AddrPort]int
	unsent   *verdicts
	closed   bool
}

// A packet is one that is held.
type packet struct {
	waiter
	id   uint32
	copy *resend.Packet
}

// QueueNumbers are the Queue, HandshakeQueue and Mark of the node's rules.
type QueueNumbers struct {
	Packets, Handshakes uint16
	Mark                uint32
}

// OpenQueue starts to hold the packets that the rules send to their queues. The caller must close it.
func (u *Unidler) OpenQueue(numbers QueueNumbers) (*Queue, error) {
	kernel, err := netfilter.OpenQueue(numbers.Packets, uint32(u.config.PerNode+inFlight), resend.MaxLength)
	if err != nil {
		return nil, err
	}
	q := &Queue{
		unidler: u, kernel: kernel,
		notify: make(chan struct{}, 1), receipts: make(chan netfilter.Receipt, 4*verdictsAtOnce), closing: make(chan struct{}),
		opening: map[flow]*packet{}, bySender: map[netip.AddrPort]int{},
		hostShift: handshake.HostShift(), unchecked: make(chan attempt, maxUnchecked),
	}
	if numbers.Handshakes != 0 {
		if q.handshakes, err = handshake.Open(numbers.Handshakes, numbers.Mark); err != nil {
			return nil, errors.Join(err, kernel.Close())
		}
	}
	q.flows.Open()
	q.resender.notify = make(chan struct{}, 1)
	q.senders.Go(q.sendVerdicts)
	q.senders.Go(q.resender.run)
	q.senders.Go(q.checkAttempts)
	q.listener.Go(func() {
		select {
		case <-q.closing:
		case <-u.synced:
			q.serveHandshakes()
			kernel.Listen(q.receive, q.passReceipt)
		}
	})
	return q, nil
}

// Close has the kernel drop what is held, and whatever comes until a queue is opened again. Clients
// retry, and are then served by the next agent. So are the connections whose handshake has been finished.
func (q *Queue) Close() {
	if q.handshakes != nil {
		q.handshakes.Close()
	}
	q.unidler.mu.Lock()
	if !q.closed {
		q.closed = true
		close(q.notify)
		close(q.closing)
	}
	q.unidler.mu.Unlock()
	q.senders.Wait()
	_ = q.kernel.Close()
	q.listener.Wait()
	q.flows.Close()
}

func (q *Queue) receive(p netfilter.Packet) {
	u := q.unidler
	u.metrics.overflows.Add(float64(p.ID - q.lastID - 1))
	q.lastID = p.ID
	f, ok := parsePacket(p.Start)
	// The queue comes before conntrack, so its rules cannot tell a reply to a port that masquerading chose.
	if ok && f.to.Protocol == rules.UDP && q.flows.IsReply(f.client, f.to) {
		ok = false
	}

	syn, isTCP := tcp.Parse(p.Start)
	mayAnswer := ok && q.handshakes != nil && isTCP && syn.Is(tcp.SYN)
	answered := mayAnswer && q.handshakes.Repeats(&syn)

	u.mu.Lock()
	defer u.mu.Unlock()
	if mayAnswer && !answered {
		answered = q.answer(&syn, f)
	}
	s, address := u.lookUp(f.to)
	switch held := q.opening[f]; {
	case answered:
		q.give(nil, verdict{id: p.ID, action: netfilter.Drop})
	case !ok || s == nil:
		q.give(nil, verdict{id: p.ID})
	case s.relaysAt(address) && held == nil && u.staying.Err() == nil:
		// It waits behind no other verdict, and goes before the rules can change. An agent that is ending holds
		// the SYN instead, which its client sends again to the next agent.
		_ = q.kernel.Give([]netfilter.Verdict{{ID: p.ID}}) // it fails only once the queue is closed
		q.noteAttempt(f)
	case held != nil && packetCost(p.Length)[memory] > held.cost[memory]:
		q.give(nil, verdict{id: p.ID, action: netfilter.Drop}) // no retransmission is longer, and it would pass the bounds
	case held != nil:
		// A retransmission takes the place of the packet before it, which the kernel may have dropped.
		q.give(nil, verdict{id: held.id, action: netfilter.Drop})
		held.id = p.ID
		held.copy = copyOf(p)
	case s.isAwakeAt(address):
		q.give(s, verdict{id: p.ID, flow: f, outcome: released, copy: copyOf(p)}) // it is awake, and this one never waited
	default:
		w := waiter{service: s, address: address, client: f.client.Addr(), cost: packetCost(p.Length)}
		if t := s.targets[address]; f.to.Protocol == rules.TCP {
			w.provisional = t.port == nil
			// A provisional SYN meets the rules again, and then has its handshake finished or goes to the relay.
			w.mayBeHealthCheck = w.provisional && q.handshakes != nil || t.answers != nil && t.answers.HealthChecks.Any()
		}
		q.hold(p, f, w)
	}
}

func (q *Queue) hold(p netfilter.Packet, f flow, w waiter) {
	u := q.unidler
	s := w.service
	held := &packet{waiter: w, id: p.ID, copy: copyOf(p)}
	charged := 0
	if p.Owned {
		charged = w.cost[memory]
	}
	before := q.bySender[f.client]
	q.chargeSender(f.client, charged)
	if f.to.Protocol != rules.UDP {
		q.opening[f] = held
	}
	held.mayGo = func() { u.finish(&held.waiter, released) }
	held.ended = func(o outcome) {
		delete(q.opening, f)
		q.chargeSender(f.client, -charged)
		if o == superseded {
			q.give(s, verdict{id: held.id, action: netfilter.Repeat})
			return
		}
		q.give(s, verdict{id: held.id, flow: f, outcome: o, metrics: s.metrics, copy: held.copy})
	}
	if before > 0 && before+charged > senderMemory {
		u.turnAway(&held.waiter)
		return
	}
	u.admit(&held.waiter)
}

func (q *Queue) chargeSender(sender netip.AddrPort, bytes int) {
	q.bySender[sender] += bytes
	if q.bySender[sender] == 0 {
		delete(q.bySender, sender)
	}
}
