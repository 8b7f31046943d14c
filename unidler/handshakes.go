package unidler

import (
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler/internal/handshake"
)

// connectedCost allows for two conntrack entries, and for what the client sends just before the join.
var connectedCost = amount{places: 1, memory: 1024 + handshake.FirstWindow}

// ObstacleToHandshakes says why this process cannot serve a HandshakeQueue, or returns nil.
func ObstacleToHandshakes() error { return handshake.Obstacle() }

// NoteWindowScale says by how much the pods of a port scale their TCP windows. A waiting client is told that before there is a pod.
func (u *Unidler) NoteWindowScale(service rules.Name, port string, shift uint8) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.noteWindowScale(service, port, shift)
}

func (u *Unidler) noteWindowScale(service rules.Name, port string, shift uint8) {
	if ports := u.shifts[service]; ports != nil {
		ports[port] = min(shift, tcp.MaxShift)
	}
}

// A connected is the waiter of a TCP connection whose handshake has been finished. It is that connection's Owner.
type connected struct {
	waiter
	unidler *Unidler
}

// serveHandshakes first finds the connections that an earlier agent has left waiting, whose packets would pass for strays.
func (q *Queue) serveHandshakes() {
	if q.handshakes == nil {
		return
	}
	if err := q.handshakes.Inherit(q.adopt); err != nil {
		klog.ErrorS(err, "Could not look for connections that an earlier agent has left waiting")
	}
	q.listener.Go(q.handshakes.Listen)
}

// answer finishes the handshake of a connection that has to wait, and reports whether it has. It needs the Unidler's
// lock, and gives that up while it answers.
func (q *Queue) answer(syn *tcp.Segment, f flow) bool {
	u := q.unidler
	s, address := u.lookUp(f.to)
	if s == nil || !s.joinsAt(address) || s.relaysAt(address) || s.isAwakeAt(address) || !u.hasRoom(s, connectedCost) {
		return false
	}
	timeout := s.HoldTimeout
	shift, known := u.shifts[s.name][s.targets[address].joinable.Name]
	if !known {
		shift = q.hostShift
	}
	u.mu.Unlock()
	defer u.mu.Lock()
	return q.handshakes.Answer(syn, shift, timeout, q.adopt)
}

// joinsAt reports whether the rules for the waiting connections of an address are in place.
func (s *service) joinsAt(address rules.Address) bool { return s.targets[address].joinable != nil }

func (q *Queue) adopt(c *handshake.Connection, timeout time.Duration) handshake.Owner {
	u := q.unidler
	u.mu.Lock()
	defer u.mu.Unlock()
	f := flow{client: c.Client, to: rules.AddressOf(rules.TCP, c.Service)}
	if held := q.opening[f]; held != nil { // an earlier SYN could not be answered
		u.finish(&held.waiter, superseded)
	}
	s, address := u.lookUp(f.to)
	k := &connected{waiter{service: s, address: address, client: c.Client.Addr(), cost: connectedCost, mayGo: c.Try, mayBeHealthCheck: c.HalfOpen()}, u}
	k.ended = func(o outcome) {
		s.metrics.count(o)
		u.countConnected(s, -1)
		if o != released {
			c.Reset()
		}
	}
	if s == nil {
		c.Reset()
	} else {
		u.countConnected(s, 1)
		u.admitFor(&k.waiter, timeout)
	}
	return k
}

func (u *Unidler) countConnected(s *service, more int) {
	had := s.connected > 0
	s.connected += more
	if has := s.connected > 0; has != had && u.config.Waiters != nil {
		u.config.Waiters(s.name, has)
	}
}

func (k *connected) Established() {
	u := k.unidler
	u.mu.Lock()
	defer u.mu.Unlock()
	k.mayBeHealthCheck = false
	if k.place != nil {
		u.noteWanted(&k.waiter)
		u.consider(&k.waiter)
	}
}

func (k *connected) MayJoin() bool {
	k.unidler.mu.Lock()
	defer k.unidler.mu.Unlock()
	if k.place == nil || len(k.service.destinations(k.address)) == 0 {
		return false
	}
	if !k.service.joinsAt(k.address) { // the port is no longer one that may be held
		k.unidler.finish(&k.waiter, refused)
	}
	return k.place != nil
}

func (k *connected) Joined(pod tcp.Options) {
	k.unidler.mu.Lock()
	defer k.unidler.mu.Unlock()
	if k.place != nil && pod.Scales && k.service.joinsAt(k.address) {
		k.unidler.noteWindowScale(k.service.name, k.service.targets[k.address].joinable.Name, pod.Shift)
	}
	k.unidler.finish(&k.waiter, released)
}

func (k *connected) Abandoned() {
	k.unidler.mu.Lock()
	defer k.unidler.mu.Unlock()
	if k.mayBeHealthCheck {
		k.unidler.finish(&k.waiter, healthCheck)
	} else {
		k.unidler.finish(&k.waiter, abandoned)
	}
}
