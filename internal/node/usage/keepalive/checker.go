// Package keepalive finds out whether the client of an established TCP connection is still there. It must not end a
// connection, add a byte to one, or decide whether a Service is in use.
//
// On the pod's node, a check takes one step at each scan:
//
//  1. It listens. A client that sends anything is there.
//  2. It sends the pod a SYN in the client's name, by the pod's own link and so past conntrack. The pod answers with a
//     challenge ACK (RFC 5961), which has the connection's sequence numbers.
//  3. It sends the client keep-alives in the pod's name, through conntrack, until the client answers.
//
// Conntrack shortens the timeout of an entry whose segments are repeated with no answer, on every node of the path.
// Another node that sees this only listens, and hears the same keep-alives go unanswered.
package keepalive

import (
	"net/netip"
	"time"

	"k8s.io/klog/v2"
)

const (
	// MaxStarts bounds the checks that begin at one step.
	MaxStarts = 32
	// maxOnLink bounds the filters that each packet of a link has to pass, and maxChecks the sockets of the node.
	maxOnLink, maxChecks = 64, 512
)

// A Connection is one to check.
type Connection struct {
	// ID is that of its conntrack entry.
	ID     uint32
	Client netip.Addr
	// Seen is the client as the server sees it.
	Seen, Server netip.AddrPort
	// PodIsHere is set if the server is a pod of this node. Any other node only listens.
	PodIsHere bool
	// Trust is how long its client counts as Present after a check.
	Trust time.Duration
}

// An Entry is what conntrack says of a Connection that is still established.
type Entry struct {
	// Stalled is set if it has the short timeout of an entry that waits for an answer.
	Stalled bool
}

// A Presence is what is known of a client.
type Presence int

// The kinds of presence.
const (
	Unchecked Presence = iota
	Checking
	// Present is a client that has lately sent something, or about which the node could not find out.
	Present
	// Silent is one that has left several segments in a row unanswered.
	Silent
)

// A Checker has all the checks of a node. It is not safe for concurrent use.
type Checker struct {
	network network
	checks  map[uint32]*check
	// trustedUntil has the connections whose clients are Present.
	trustedUntil map[uint32]time.Time
}

// New returns a Checker, which opens no socket until it has something to check.
func New() *Checker { return newChecker(&sockets{}) }

func newChecker(n network) *Checker {
	return &Checker{network: n, checks: map[uint32]*check{}, trustedUntil: map[uint32]time.Time{}}
}

// Listen takes in what has come since the last call, and returns what is known of each connection, by its ID.
func (k *Checker) Listen(now time.Time) map[uint32]Presence {
	found := map[uint32]Presence{}
	for id, c := range k.checks {
		if found[id] = c.listen(); found[id] == Present {
			k.end(c, now)
		}
	}
	for id, until := range k.trustedUntil {
		if now.Before(until) {
			found[id] = Present
		} else {
			delete(k.trustedUntil, id)
		}
	}
	return found
}

// Step goes on with the checks whose connections are among open, ends the others, and begins some new ones.
func (k *Checker) Step(open map[uint32]Entry, suspects []Connection, now time.Time) {
	onLink := map[int]int{}
	for id, c := range k.checks {
		entry, isOpen := open[id]
		if isOpen && c.step(entry, now) {
			onLink[c.link]++
		} else {
			k.end(c, now)
		}
	}
	starts := 0
	for _, s := range suspects {
		if starts == MaxStarts || len(k.checks) == maxChecks {
			return
		}
		if k.checks[s.ID] == nil {
			starts++
			k.begin(s, onLink, now)
		}
	}
}

func (k *Checker) begin(s Connection, onLink map[int]int, now time.Time) {
	link, err := k.network.linkTo(s.Server.Addr())
	if err == nil && onLink[link] >= maxOnLink {
		return
	}
	var w wire
	if err == nil {
		w, err = k.network.open(s, link)
	}
	if err != nil {
		s.logFailure(err)
		k.trustedUntil[s.ID] = now.Add(s.Trust)
		return
	}
	onLink[link]++
	k.checks[s.ID] = &check{Connection: s, wire: w, link: link, began: now}
}

func (k *Checker) end(c *check, now time.Time) {
	c.wire.close()
	delete(k.checks, c.ID)
	k.trustedUntil[c.ID] = now.Add(c.Trust)
}

func (c Connection) logFailure(err error) {
	klog.V(2).InfoS("Cannot find out whether a client is still there, so its connection counts as use", "client", c.Client, "pod", c.Server, "err", err)
}

// Close ends every check.
func (k *Checker) Close() {
	k.Step(nil, nil, time.Time{})
	k.network.close()
}
