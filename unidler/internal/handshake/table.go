// Package handshake finishes a client's TCP handshake while its Service has no pod, and later joins the connection
// to a pod in the kernel. It must not decide which connections wait, or for how long.
//
// The agent answers the client's SYN with a window of zero, so the client is connected and can send nothing. Once
// there is a pod, a try has four steps:
//
//  1. The agent draws an ACK from the client, and turns that packet into the client's SYN. The packet has come by
//     the client's own link, so translation and every policy treat it as they would a new connection.
//  2. The pod's SYN-ACK comes to the agent, which drops it.
//  3. The agent opens a small window, to see whether the client has written an HTTP request and gone.
//  4. The agent makes the conntrack entry anew, with an offset between its own sequence numbers and the pod's.
//
// The rules send three kinds of packet to this package's queue. A packet that conntrack has no entry for and that
// could start one comes unmarked, and can carry the SYN. An invalid packet, and a packet of a SYN's entry, come
// with the mark and never go on. No packet stays in the queue.
package handshake

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

const (
	// turns is how many first tries are under way at a time, and as many later ones. All at once would overflow the
	// backlog of a pod that has just started, and keep each other waiting until they time out.
	turns = 64
	// turnTime ends the turn of a try that waits for a distant client or a silent pod.
	turnTime = 20 * time.Millisecond
)

var errInUse = errors.New("conntrack has an open connection with the same addresses")

// An Adopter gives a new Connection its Owner. The connection may wait for so long.
type Adopter func(c *Connection, timeout time.Duration) Owner

// A Table has the node's waiting connections.
type Table struct {
	kernel kernel
	// mark is that of the packets that cannot carry a SYN.
	mark                   uint32
	firstTries, laterTries chan struct{}
	closing                chan struct{}
	complaints             rate.Sometimes

	mu sync.Mutex
	// byClient has the connections by the one address that every hook sees the same.
	byClient map[netip.AddrPort][]*Connection
	closed   bool
}

func newTable(k kernel, mark uint32) *Table {
	return &Table{
		kernel: k, mark: mark, firstTries: make(chan struct{}, turns), laterTries: make(chan struct{}, turns), closing: make(chan struct{}),
		complaints: rate.Sometimes{Interval: time.Minute}, byClient: map[netip.AddrPort][]*Connection{},
	}
}

// Open binds a netfilter queue. The rules put mark on some of its packets, and know the agent's own packets by it.
func Open(queue uint16, mark uint32) (*Table, error) {
	k, err := openSockets(queue, mark)
	if err != nil {
		return nil, err
	}
	return newTable(k, mark), nil
}

// Close leaves the connections waiting, for the next agent to find.
func (t *Table) Close() {
	t.locked(func() {
		t.closed = true
		close(t.closing)
		for _, all := range t.byClient {
			for _, c := range all {
				c.stopTimer()
			}
		}
		t.kernel.close()
	})
}

// locked does nothing once the Table is closed.
func (t *Table) locked(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closed {
		do()
	}
}

func (t *Table) soon(do func()) { go t.locked(do) }

func (t *Table) giveTurn(c *Connection, among chan struct{}) {
	go func() {
		select {
		case <-t.closing:
		case among <- struct{}{}:
			end := sync.OnceFunc(func() { <-among })
			t.locked(func() {
				time.AfterFunc(turnTime, end)
				c.endTurn = end
				c.try()
			})
		}
	}()
}

// Inherit takes over the connections that an earlier agent has left waiting.
func (t *Table) Inherit(adopt Adopter) error {
	records, err := t.kernel.records()
	for _, r := range records {
		agreed, left := termsOf(r)
		t.locked(func() {
			if t.between(r.Client, r.Service) == nil {
				t.add(&Connection{terms: agreed, table: t}, left, adopt)
			}
		})
	}
	return err
}

// Repeats answers a SYN with the addresses of a waiting connection, and reports whether there is one.
func (t *Table) Repeats(syn *tcp.Segment) (repeats bool) {
	t.locked(func() {
		c := t.between(syn.From, syn.To)
		repeats = c != nil
		if repeats && syn.Seq == c.clientSYN {
			t.kernel.toClient(c.synACK())
		} else if repeats {
			c.acknowledge() // a client that has begun anew answers with a reset, and a forger cannot (RFC 5961)
		}
	})
	return repeats
}

// Answer finishes the handshake that a SYN begins, and reports whether it could. The client is told that the pod
// will scale its windows by shift.
func (t *Table) Answer(syn *tcp.Segment, shift uint8, timeout time.Duration, adopt Adopter) (answered bool) {
	t.locked(func() {
		c := &Connection{terms: newTerms(syn, shift), table: t, halfOpen: true}
		err := t.answer(c, timeout)
		c.complain(err)
		if answered = err == nil; answered {
			t.add(c, timeout, adopt)
		}
	})
	return answered
}

func (t *Table) answer(c *Connection, timeout time.Duration) error {
	// An earlier connection's entry would take the client's packets past the queue.
	old, found, err := t.kernel.find(c.Client, c.Service)
	if found && (old.Client != c.Client || (old.Established || old.HalfClosed) && old.Answered && !old.Joining) {
		return errInUse
	}
	if found {
		err = t.kernel.removeFlow(old)
	}
	if err != nil {
		return err
	}
	record := c.record(timeout)
	if err := t.kernel.addRecord(record); err != nil {
		return err
	}
	if err := t.kernel.trySending(c.synACK()); err != nil {
		return errors.Join(err, t.kernel.removeRecord(record))
	}
	return nil
}

func (t *Table) add(c *Connection, timeout time.Duration, adopt Adopter) {
	t.byClient[c.Client] = append(t.byClient[c.Client], c)
	c.checkLater()
	c.owner = adopt(c, timeout)
}

func (t *Table) remove(c *Connection) {
	c.stopTimer()
	if c.endTurn != nil {
		c.endTurn()
	}
	c.complain(t.kernel.removeRecord(conntrack.Record{Client: c.Client, Service: c.Service}))
	t.byClient[c.Client] = slices.DeleteFunc(t.byClient[c.Client], func(other *Connection) bool { return other == c })
	if len(t.byClient[c.Client]) == 0 {
		delete(t.byClient, c.Client)
	}
}

func (t *Table) between(client, service netip.AddrPort) *Connection {
	return t.first(client, func(c *Connection) bool { return c.Service == service })
}

func (t *Table) first(client netip.AddrPort, matches func(*Connection) bool) *Connection {
	if at := slices.IndexFunc(t.byClient[client], matches); at >= 0 {
		return t.byClient[client][at]
	}
	return nil
}

// Listen serves the queue until the Table is closed.
func (t *Table) Listen() { t.kernel.listen(t.decide) }

func (t *Table) decide(p netfilter.Packet) netfilter.Verdict {
	v := netfilter.Verdict{ID: p.ID, Action: netfilter.Drop}
	canCarry := p.Mark&t.mark == 0
	s, ok := tcp.Parse(p.Start)
	if ok && !p.LacksChecksum && !p.IsSeveral && !tcp.Intact(p.Start) {
		return v
	}
	t.locked(func() {
		switch c := t.between(s.From, s.To); {
		case c != nil && canCarry:
			v.Replacement = c.hearClient(&s, true)
		case canCarry: // it is from the middle of a connection that conntrack has forgotten, and the rules decide
			v.Action = netfilter.Repeat
		case ok:
			t.hearMarked(&s)
		}
	})
	if v.Replacement != nil {
		v.Action = netfilter.Repeat
	}
	return v
}

// hearMarked takes in a segment that may have been translated in part.
func (t *Table) hearMarked(s *tcp.Segment) {
	c, fromPod := t.connectionOf(s)
	if c == nil {
		return
	}
	c.packetsInTry++
	switch {
	case c.stage != awaitingTry && c.packetsInTry > maxPacketsInTry:
		c.abandon()
	case fromPod:
		c.hearPod(s)
	default:
		c.hearClient(s, false)
	}
}

func (t *Table) connectionOf(s *tcp.Segment) (_ *Connection, fromPod bool) {
	if c := t.between(s.From, s.To); c != nil {
		return c, false
	}
	if c := t.first(s.From, func(c *Connection) bool { return c.stage != awaitingTry && c.sent(s) }); c != nil {
		return c, false
	}
	if c := t.first(s.To, func(c *Connection) bool { return s.Ack == c.clientSYN+1 }); c != nil {
		return c, true
	}
	// It may answer a masqueraded SYN.
	flow, found, _ := t.kernel.find(s.From, s.To)
	if !found || !flow.Joining {
		return nil, false
	}
	c := t.between(flow.Client, netip.AddrPortFrom(flow.Address.IP, flow.Address.Port))
	if c == nil {
		_ = t.kernel.removeFlow(flow) // a killed agent has left it, and it would keep those addresses from being used again
	}
	return c, true
}
