package conntrack

import (
	"net/netip"
	"sync"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Finder reads and writes single flows, over one socket that it keeps. The zero Finder is ready for use.
type Finder struct {
	mu sync.Mutex
	// conn is nil before the first question, and after an error.
	conn *netfilter.Conn
}

// Open opens the socket ahead of need, when descriptors may have run out.
func (f *Finder) Open() { f.ask(func(*netfilter.Conn) error { return nil }) }

// IsReply reports whether a packet with these addresses answers a flow that was opened the other way.
func (f *Finder) IsReply(from netip.AddrPort, to rules.Address) (reply bool) {
	f.ask(func(conn *netfilter.Conn) error {
		flow, found, err := find(conn, from, to)
		reply = found && (flow.Client != from || flow.Address != to)
		return err
	})
	return reply
}

// ForgetUnanswered reports whether a connection has had no answer, and if so deletes its entry: each retry
// would follow that to the same place. A packet that is dropped on its way in leaves no entry.
func (f *Finder) ForgetUnanswered(client netip.AddrPort, to rules.Address) (unanswered bool) {
	f.ask(func(conn *netfilter.Conn) error {
		flow, found, err := find(conn, client, to)
		unanswered = err == nil && !flow.Answered
		if unanswered && found {
			return flow.remove(conn)
		}
		return err
	})
	return unanswered
}

// Find returns the flow that has packets from one address to another, in either direction.
func (f *Finder) Find(from netip.AddrPort, to rules.Address) (flow Flow, found bool, err error) {
	err = f.try(func(conn *netfilter.Conn) (err error) {
		flow, found, err = find(conn, from, to)
		return err
	})
	return flow, found, err
}

// Remove deletes a flow that Find has returned.
func (f *Finder) Remove(flow Flow) error { return f.try(flow.remove) }

func (f *Finder) ask(question func(*netfilter.Conn) error) {
	if err := f.try(question); err != nil {
		klog.V(2).InfoS("Could not look a flow up in conntrack", "err", err)
	}
}

func (f *Finder) try(question func(*netfilter.Conn) error) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.conn == nil {
		f.conn, err = netfilter.Dial()
	}
	if err == nil {
		err = question(f.conn)
	}
	if err != nil {
		f.hangUp()
	}
	return err
}

// Close closes the socket.
func (f *Finder) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hangUp()
}

func (f *Finder) hangUp() {
	if f.conn != nil {
		_ = f.conn.Close()
		f.conn = nil
	}
}
