package handshake

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

const (
	// FirstWindow is how many bytes a client may send between its pod's answer and the join. The agent keeps them
	// and does not acknowledge them, so none is lost with the agent.
	FirstWindow = 4 << 10
	// widestWindow is what FirstWindow becomes under the largest window scale.
	widestWindow = 1 << tcp.MaxShift
	// segmentSize fits the least MTU that IPv6 allows. The client is told before the pod's MTU is known. The pod could not
	// discover the path's MTU, since conntrack leaves the offset in the sequence number that an ICMP error quotes.
	segmentSize = 1220

	// The wait for an answer doubles with each silence, up to a limit for a pod and one for a client. The pause after a
	// refusal doubles too.
	firstPatience, patienceWithPod, patienceWithClient = 250 * time.Millisecond, time.Second, 4 * time.Second
	firstPause, lastPause                              = 10 * time.Millisecond, 500 * time.Millisecond
	// checkPeriod is how often a client is asked whether it is still there, while there is no pod. Its reset may have been lost.
	checkPeriod = 20 * time.Second
	// A client that has neither finished its handshake nor reset it is asked for its ACK after firstPatience, which
	// is longer than Linux delays one. After maxUnfinished such checks it is taken to be there.
	maxUnfinished = 3
	// maxUnanswered is how many such checks or tries in a row a client may ignore. Its address may be forged.
	maxUnanswered = 8
	// maxUnscaled is how many tries it takes to join a pod that does not scale windows.
	maxUnscaled = 8
	// maxPacketsInTry ends a flood. The rules cannot limit the packets of a connection whose SYN has gone to a pod.
	maxPacketsInTry = 256
)

// An Owner decides how long a Connection waits. It is called with the Table's lock held.
type Owner interface {
	// Established says that the client has finished its handshake, and so is no TCP check. It is called at most once.
	Established()
	// MayJoin reports whether the rules lead to a pod. After false, nothing is tried until Try is called again.
	MayJoin() bool
	// Joined says that the kernel has taken the connection over. The pod's options are zero if they are not known.
	Joined(pod tcp.Options)
	// Abandoned says that the client has gone.
	Abandoned()
}

// A stage is what a Connection waits for.
type stage uint8

const (
	// awaitingTry has no try under way.
	awaitingTry stage = iota
	// awaitingCarrier has asked the client for a packet, which will be turned into its SYN.
	awaitingCarrier
	// awaitingPod has sent that SYN.
	awaitingPod
	// awaitingRequest has the pod's answer, and has asked the client for what it has written.
	awaitingRequest
	// awaitingSignOfLife has asked whether the client of a large request has closed its socket.
	awaitingSignOfLife
	over
)

// A Connection is one whose handshake the agent has finished. The Table's lock guards it.
type Connection struct {
	terms
	table *Table
	owner Owner
	// wanted is set from Try until the owner has no pod to offer.
	wanted atomic.Bool

	// halfOpen is set until the client has acknowledged our SYN.
	halfOpen bool
	stage    stage
	// timer ends a wait for an answer, the pause after a refusal, or the time between two checks.
	timer *time.Timer
	// endTurn lets another connection begin a try. It is nil before the first.
	endTurn func()
	// silences and refusals count the tries that ended so, and unanswered the latest tries and checks that the client ignored.
	silences, refusals, unanswered int
	// unscaled counts the pod's answers that had no window scale.
	unscaled int
	// lateAnswers is how many of the client's answers to earlier tries may still be on their way.
	lateAnswers  int
	packetsInTry int

	// clientWindow is the field of the client's last segment.
	clientWindow uint16
	// opened is set once the client has been offered FirstWindow.
	opened bool
	// written is the start of what the client has sent, and length is how much that is in all.
	written []byte
	length  int
	// closed is set once the client's FIN has come.
	closed bool

	// flow is the entry of the SYN that pod answers.
	flow conntrack.Flow
	pod  tcp.Segment
}

// Try has the connection joined to a pod, now that the rules lead to one. It does not block, and takes no lock.
func (c *Connection) Try() {
	if c.wanted.CompareAndSwap(false, true) {
		c.table.giveTurn(c, c.table.firstTries)
	}
}

// Reset ends the connection, unless it has been joined. It does not block, and takes no lock.
func (c *Connection) Reset() { c.table.soon(c.reset) }

func (c *Connection) reset() {
	if c.stage != over {
		c.stage = over
		c.table.kernel.toClient(c.segment(tcp.RST|tcp.ACK, 1, 0))
		c.forgetSYN()
		c.table.remove(c)
	}
}

func (c *Connection) abandon() {
	c.owner.Abandoned()
	c.reset()
}

// try begins by deleting the entry of the last try, so that the rules choose a pod anew.
func (c *Connection) try() {
	c.wanted.Store(false) // before the owner is asked, so that no Try is missed
	switch {
	case c.stage != awaitingTry:
		c.endTurn()
	case c.forgetSYN(): // an earlier agent joined it, or the client never got our SYN-ACK and has sent its SYN to a pod
		c.joined(tcp.Options{})
	case !c.owner.MayJoin() || !c.wanted.CompareAndSwap(false, true):
		c.endTurn()
		c.checkLater()
	case c.unanswered >= maxUnanswered:
		c.abandon()
	default:
		c.unanswered++
		c.packetsInTry = 0
		c.await(awaitingCarrier)
		c.drawACK()
	}
}

// HalfOpen reports whether the Owner has yet to be told that the connection is established. It is for an Adopter.
func (c *Connection) HalfOpen() bool { return c.halfOpen }

func (c *Connection) establish() {
	if !c.halfOpen {
		return
	}
	c.halfOpen = false
	c.owner.Established()
	if c.stage == awaitingTry {
		c.checkLater()
	}
}

func (c *Connection) checkLater() {
	period := checkPeriod
	if c.halfOpen {
		period = firstPatience
	}
	c.after(period, func() {
		if c.halfOpen && c.unanswered >= maxUnfinished {
			// Our packets may not reach it. Its next SYN after a wake would go to a pod.
			c.establish()
			return
		}
		if c.unanswered >= maxUnanswered {
			c.abandon()
			return
		}
		c.unanswered++
		c.checkLater()
		c.drawACK()
	})
}

// forgetSYN deletes the entry of a SYN that was sent to a pod. It reports whether the connection has any other entry.
func (c *Connection) forgetSYN() (hasOwnEntry bool) {
	flow, found, err := c.table.kernel.find(c.Client, c.Service)
	if found && flow.Joining {
		err = c.table.kernel.removeFlow(flow)
		found = false
	}
	c.complain(err)
	return found
}

func (c *Connection) await(next stage) {
	c.stage = next
	patience := patienceWithClient
	if next == awaitingPod {
		patience = patienceWithPod
	}
	c.after(doubled(firstPatience, c.silences, patience), func() {
		c.silences++
		c.retry()
	})
}

func (c *Connection) refused() {
	c.stage = awaitingTry
	c.endTurn()
	// Connections that were refused together do not come back together.
	pause := doubled(firstPause, c.refusals, lastPause)
	c.after(pause/2+rand.N(pause/2), c.retry)
	c.refusals++
}

func (c *Connection) retry() {
	c.stage = awaitingTry
	c.table.giveTurn(c, c.table.laterTries)
}

func doubled(first time.Duration, times int, last time.Duration) time.Duration {
	return min(first<<min(times, 16), last)
}

func (c *Connection) after(d time.Duration, do func()) {
	c.stopTimer()
	var timer *time.Timer
	timer = time.AfterFunc(d, func() {
		c.table.locked(func() {
			if c.timer == timer {
				do()
			}
		})
	})
	c.timer = timer
}

func (c *Connection) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
		c.timer = nil
	}
}

// segment returns one to the client that acknowledges nothing but its SYN. at counts from our own SYN.
func (c *Connection) segment(flags tcp.Flags, at uint32, window int) *tcp.Segment {
	unit := 1 << c.shift
	return &tcp.Segment{From: c.Service, To: c.Client, Flags: flags, Seq: c.ourSYN + at, Ack: c.clientSYN + 1, Window: uint16((window + unit - 1) / unit)}
}

func (c *Connection) window() int {
	if c.opened {
		return FirstWindow
	}
	return 0
}

func (c *Connection) synACK() *tcp.Segment {
	s := c.segment(tcp.SYN|tcp.ACK, 0, 0)
	// There are no timestamps, since the pod's clock could not be made to follow ours.
	s.Options = tcp.Options{MSS: segmentSize, SACK: c.offer.SACK, Scales: c.offer.Scales, Shift: c.shift}
	return s
}

func (c *Connection) acknowledge() { c.table.kernel.toClient(c.segment(tcp.ACK, 1, c.window())) }

// drawACK sends a byte in the place of our SYN. The client must answer and discard it, and unlike the answer to an empty
// segment, that is not limited in rate.
func (c *Connection) drawACK() {
	s := c.segment(tcp.ACK, 0, c.window())
	s.Payload = []byte{0}
	c.table.kernel.toClient(s)
}

// positionOf returns how many bytes the client has sent before a segment.
func (c *Connection) positionOf(s *tcp.Segment) int { return int(int32(s.Seq - c.clientSYN - 1)) }

// sent reports whether a segment has the numbers of one that the client could have sent.
func (c *Connection) sent(s *tcp.Segment) bool {
	at := c.positionOf(s)
	if s.Has(tcp.RST) {
		return 0 <= at && at <= widestWindow+1
	}
	return -1 <= at && at <= widestWindow+1 && s.Has(tcp.ACK) && !s.Has(tcp.SYN) && s.Ack == c.ourSYN+1
}

// hearClient takes in a segment of the client's. It returns the SYN to send in its place, or nil.
func (c *Connection) hearClient(s *tcp.Segment, canCarry bool) (syn []byte) {
	if c.sent(s) && !s.Has(tcp.RST) {
		c.establish()
	}
	switch at := c.positionOf(s); {
	case !c.sent(s):
	case s.Has(tcp.RST):
		c.abandon()
	case at < 0: // a keep-alive, or a probe of the window
		c.acknowledge()
	case len(s.Payload) > 0 || s.Has(tcp.FIN):
		c.keep(s, at)
	default:
		c.clientWindow = s.Window
		return c.hearAnswer(at, canCarry)
	}
	return nil
}

func (c *Connection) keep(s *tcp.Segment, at int) {
	if !c.opened {
		c.acknowledge()
		if len(s.Payload) > 0 { // a probe of the window, as Windows and the BSDs make it
			return
		}
	}
	end := at + len(s.Payload)
	if kept := len(c.written); at <= kept && kept < end {
		c.written = append(c.written, s.Payload[kept-at:min(end, FirstWindow)-at]...)
	}
	c.length = max(c.length, end)
	c.closed = c.closed || s.Has(tcp.FIN)
}

// hearAnswer takes in a bare ACK from a client that has sent so many bytes.
func (c *Connection) hearAnswer(sent int, canCarry bool) (syn []byte) {
	isHTTP := plainhttp.BeginsRequest(c.written)
	// A FIN may have been lost, or be behind data that the window has no room for.
	mayHideFIN := sent > len(c.written) || sent >= FirstWindow/2
	asked := c.unanswered
	c.unanswered = 0
	switch {
	case c.stage == awaitingCarrier && canCarry:
		c.lateAnswers = asked - 1
		c.await(awaitingPod)
		return c.clientsSYN().Packet()
	case c.lateAnswers > 0 && sent == 0: // it may be from before the window opened, and so says nothing of a request
		c.lateAnswers--
	case c.stage != awaitingRequest && c.stage != awaitingSignOfLife:
	case len(c.written) == 0 && (c.length > 0 || sent > 0 && !c.closed): // its first bytes were lost, and will come again
	case isHTTP && c.closed:
		// Web servers too take that for the end of its interest. A client of another protocol may wait for the answer.
		c.abandon()
	case isHTTP && c.stage == awaitingRequest && mayHideFIN && !bytes.HasPrefix(c.written, []byte("PRI ")):
		// A closed socket answers new data with a reset, and the second byte of an HTTP/1 response is known. It is out of
		// order, so the application sees nothing yet.
		c.await(awaitingSignOfLife)
		s := c.segment(tcp.ACK, 2, FirstWindow)
		s.Payload = []byte("HTTP"[1:2])
		c.table.kernel.toClient(s)
	default:
		c.join()
	}
	return nil
}

func (c *Connection) clientsSYN() *tcp.Segment {
	window := min(int(c.clientWindow)<<c.offer.Shift, 0xffff)
	offer := c.offer
	offer.MSS = min(offer.MSS, segmentSize)
	return &tcp.Segment{From: c.Client, To: c.Service, Flags: tcp.SYN, Seq: c.clientSYN, Window: uint16(window), Options: offer}
}

// hearPod takes in an answer to the client's SYN. The pod's application learns nothing until the join. The last answer
// counts, since the first may have been to an earlier try, which the pod has forgotten.
func (c *Connection) hearPod(s *tcp.Segment) {
	switch {
	case c.stage < awaitingPod || s.Ack != c.clientSYN+1:
	case s.Has(tcp.RST):
		c.refused()
	case !s.Is(tcp.SYN|tcp.ACK) || c.stage > awaitingPod && s.Seq == c.pod.Seq:
	case c.offer.Scales && !s.Options.Scales && c.unscaled < maxUnscaled:
		// A pod whose backlog is full answers with a SYN cookie, which has no scale. It would misread the client's windows.
		c.unscaled++
		c.refused()
	default:
		flow, found, err := c.table.kernel.find(c.Client, c.Service)
		c.complain(err)
		if found && flow.Server == s.From { // an earlier try may have gone to another pod
			c.flow = flow
			c.pod = *s
			c.opened = true
			c.await(awaitingRequest)
			c.acknowledge()
			c.drawACK()
		}
	}
}

// join hands the connection to the kernel. What it then sends only saves time: both ends would send again.
func (c *Connection) join() {
	if err := c.table.kernel.join(c.flow, c.ourSYN-c.pod.Seq); err != nil {
		c.complain(err)
		c.refused()
		return
	}
	c.joined(c.pod.Options) // first, so that a client which has its answer no longer counts as waiting
	next := tcp.Segment{From: c.Client, To: c.Service, Flags: tcp.ACK, Seq: c.clientSYN + 1, Ack: c.ourSYN + 1, Window: c.clientWindow}
	c.table.kernel.toPod(&next, c.flow.Server.Addr())
	next.Flags |= tcp.PSH
	for next.Payload = range slices.Chunk(c.written, int(min(cmp.Or(c.pod.Options.MSS, segmentSize), segmentSize))) {
		c.table.kernel.toPod(&next, c.flow.Server.Addr())
		next.Seq += uint32(len(next.Payload))
	}
	if c.closed && len(c.written) == c.length {
		next.Flags = tcp.FIN | tcp.ACK
		next.Payload = nil
		c.table.kernel.toPod(&next, c.flow.Server.Addr())
	}
}

func (c *Connection) joined(pod tcp.Options) {
	c.stage = over
	c.owner.Joined(pod)
	c.table.remove(c)
}

func (c *Connection) complain(err error) {
	if err != nil && !errors.Is(err, errInUse) {
		c.table.complaints.Do(func() { klog.ErrorS(err, "Could not serve a waiting connection", "client", c.Client, "to", c.Service) })
	}
}
