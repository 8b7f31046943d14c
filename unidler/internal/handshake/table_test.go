package handshake

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

// What the real kernel makes of these decisions is in test/e2e.

const (
	mark = 1 << 14
	// The client's sequence numbers wrap around.
	clientSYN, podSYN uint32 = 1<<32 - 2, 5000
	request                  = "POST /orders HTTP/1.1\r\nHost: web\r\n\r\n"
)

var (
	client, service = netip.MustParseAddrPort("10.244.1.2:49152"), netip.MustParseAddrPort("10.96.0.10:80")
	pod, otherPod   = netip.MustParseAddrPort("10.244.2.10:8080"), netip.MustParseAddrPort("10.244.2.11:8080")
	offer           = tcp.Options{MSS: 1460, SACK: true, Scales: true, Shift: 7}
	passedOn        = tcp.Options{MSS: 1220, SACK: true, Scales: true, Shift: 7}
)

// A bench plays the kernel and the owner for one connection, and notes in words what is done.
type bench struct {
	*testing.T
	table *Table
	c     *Connection
	done  []string

	hasPod  bool
	flow    *conntrack.Flow
	stored  []conntrack.Record
	timeout time.Duration
	// sendFailure is what trySending returns.
	sendFailure error
	ourSYN      uint32
}

func (b *bench) note(format string, args ...any) {
	b.done = append(b.done, fmt.Sprintf(format, args...))
}

func (b *bench) Established()       { b.note("established") }
func (b *bench) MayJoin() bool      { return b.hasPod }
func (b *bench) Joined(tcp.Options) { b.note("joined") }
func (b *bench) Abandoned()         { b.note("abandoned") }

func (*bench) listen(func(netfilter.Packet) netfilter.Verdict) {}
func (*bench) close()                                          {}

func (b *bench) trySending(s *tcp.Segment) error {
	if b.sendFailure == nil {
		b.toClient(s)
	}
	return b.sendFailure
}

func (b *bench) toClient(s *tcp.Segment) {
	switch {
	case s.Ack != clientSYN+1:
		b.Errorf("a segment acknowledges %d", s.Ack)
	case s.Has(tcp.SYN):
		b.ourSYN = s.Seq
		b.note("SYN-ACK %d", s.Window)
	case s.Has(tcp.RST):
		b.note("reset")
	case len(s.Payload) == 0:
		b.note("window %d", int(s.Window)<<7)
	case s.Seq == b.ourSYN:
		b.note("draw")
	default:
		b.note("%q at %d", s.Payload, s.Seq-b.ourSYN)
	}
}

func (b *bench) toPod(s *tcp.Segment, _ netip.Addr) {
	b.note("pod gets %d+%d%s", s.Seq-clientSYN-1, len(s.Payload), map[bool]string{true: " FIN"}[s.Has(tcp.FIN)])
}

func (b *bench) find(_, _ netip.AddrPort) (conntrack.Flow, bool, error) {
	if b.flow == nil {
		return conntrack.Flow{}, false, nil
	}
	return *b.flow, true, nil
}

func (b *bench) removeFlow(conntrack.Flow) error {
	b.flow = nil
	return nil
}

func (b *bench) join(_ conntrack.Flow, offset uint32) error {
	if podSYN+offset != b.ourSYN {
		b.Errorf("the offset is %d", offset)
	}
	b.flow.Joining = false
	return nil
}

func (b *bench) addRecord(r conntrack.Record) error {
	b.stored = []conntrack.Record{r}
	return nil
}

func (b *bench) removeRecord(conntrack.Record) error {
	b.stored = nil
	return nil
}

func (b *bench) records() ([]conntrack.Record, error) { return b.stored, nil }

func (b *bench) adopt(c *Connection, timeout time.Duration) Owner {
	b.c = c
	b.timeout = timeout
	return b
}

// expect checks what has been done since the last call.
func (b *bench) expect(want string) {
	b.Helper()
	synctest.Wait()
	b.table.locked(func() {
		if got := strings.Join(b.done, ", "); got != want {
			b.Errorf("got  %s\nwant %s", got, want)
		}
		b.done = nil
	})
}

func (b *bench) expectAfter(d time.Duration, want string) {
	b.Helper()
	time.Sleep(d)
	b.expect(want)
}

func syn(seq uint32) *tcp.Segment {
	return &tcp.Segment{From: client, To: service, Flags: tcp.SYN, Seq: seq, Options: offer}
}

func (b *bench) answer() bool { return b.table.Answer(syn(clientSYN), 7, time.Minute, b.adopt) }

// queue does what the rules and conntrack would.
func (b *bench) queue(s tcp.Segment) {
	synctest.Wait()
	p := netfilter.Packet{Start: s.Packet()}
	if b.flow != nil && b.flow.Joining || s.Has(tcp.FIN|tcp.RST) {
		p.Mark = mark
	}
	v := b.table.decide(p)
	b.table.locked(func() {
		if sent, _ := tcp.Parse(v.Replacement); v.Replacement != nil && sent.Is(tcp.SYN) && sent.Seq == clientSYN && sent.Options == passedOn {
			b.flow = &conntrack.Flow{Client: client, Server: pod, Joining: true}
			b.note("SYN")
		} else if v.Action != netfilter.Drop {
			b.note("passed on")
		}
	})
}

func (b *bench) clientSends(flags tcp.Flags, at int, payload string) {
	b.queue(tcp.Segment{From: client, To: service, Flags: flags, Seq: clientSYN + 1 + uint32(at), Ack: b.ourSYN + 1, Window: 502, Payload: []byte(payload)})
}

func (b *bench) podSends(from netip.AddrPort, flags tcp.Flags, options tcp.Options) {
	b.queue(tcp.Segment{From: from, To: client, Flags: flags, Seq: podSYN, Ack: clientSYN + 1, Options: options})
}

// reachPod goes as far as the SYN that the pod gets.
func (b *bench) reachPod() {
	b.Helper()
	b.setPod(true)
	b.c.Try()
	b.clientSends(tcp.ACK, 0, "")
	b.expect("draw, SYN")
}

// openWindow goes on until the client may send.
func (b *bench) openWindow() {
	b.Helper()
	b.reachPod()
	b.podSends(pod, tcp.SYN|tcp.ACK, offer)
	b.expect("window 4096, draw")
}

var stories = map[string]func(*bench){
	"a silent client is joined": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK, 0, "")
		b.expect("joined, pod gets 0+0")
		if len(b.stored)+len(b.table.byClient) > 0 {
			b.Error("something of it is left")
		}
	},
	"a pod that has forgotten an earlier try is joined by its last answer": func(b *bench) {
		b.reachPod()
		b.queue(tcp.Segment{From: pod, To: client, Flags: tcp.SYN | tcp.ACK, Seq: podSYN - 1, Ack: clientSYN + 1, Options: offer})
		b.podSends(pod, tcp.SYN|tcp.ACK, offer)
		b.podSends(pod, tcp.SYN|tcp.ACK, offer)
		b.clientSends(tcp.ACK, 0, "")
		b.expect("window 4096, draw, window 4096, draw, joined, pod gets 0+0")
	},
	"a pod that refuses after its answer to an earlier try is not joined": func(b *bench) {
		b.openWindow()
		b.podSends(pod, tcp.RST|tcp.ACK, tcp.Options{})
		b.clientSends(tcp.ACK, 0, "")
		b.expectAfter(firstPause, "draw")
	},
	"what the client has written reaches the pod at once": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK, 0, strings.Repeat("x", 1000))
		b.clientSends(tcp.ACK, 500, strings.Repeat("x", 1500))
		b.clientSends(tcp.ACK, 3000, "after a gap")
		b.clientSends(tcp.ACK, 3011, "")
		b.expect("joined, pod gets 0+0, pod gets 0+1220, pod gets 1220+780")
	},
	"no more than the window is kept": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK|tcp.FIN, 0, strings.Repeat("x", 5000))
		b.clientSends(tcp.ACK, 5001, "")
		b.expect("joined, pod gets 0+0, pod gets 0+1220, pod gets 1220+1220, pod gets 2440+1220, pod gets 3660+436")
	},
	"a client of another protocol may close its side": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK|tcp.FIN, 0, "a line\n")
		b.clientSends(tcp.ACK, 8, "")
		b.expect("joined, pod gets 0+0, pod gets 0+7, pod gets 7+0 FIN")
	},
	"a request whose client has closed is dropped": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK|tcp.FIN, 0, request)
		b.clientSends(tcp.ACK, len(request)+1, "")
		b.expect("abandoned, reset")
	},
	"a request whose first segment is lost is not joined unseen": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK, len(request)+6, "")
		b.clientSends(tcp.ACK|tcp.FIN, len(request), "order")
		b.clientSends(tcp.ACK, len(request)+6, "")
		b.expect("")
	},
	"a request whose last segment is lost may have been closed": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK, 0, request)
		b.clientSends(tcp.ACK, len(request)+6, "")
		b.expect(`"T" at 2`)
	},
	"a late answer to an earlier try does not pass for a client that has written nothing": func(b *bench) {
		b.setPod(true)
		b.c.Try()
		b.expectAfter(firstPatience, "draw, draw")
		b.clientSends(tcp.ACK, 0, "")
		b.podSends(pod, tcp.SYN|tcp.ACK, offer)
		b.clientSends(tcp.ACK, 0, "")
		b.expect("SYN, window 4096, draw")
		b.clientSends(tcp.ACK|tcp.FIN, 0, request)
		b.clientSends(tcp.ACK, len(request)+1, "")
		b.expect("abandoned, reset")
	},
	"a client whose first answer was lost is joined at the next try": func(b *bench) {
		b.setPod(true)
		b.c.Try()
		b.expectAfter(firstPatience, "draw, draw")
		for _, want := range []string{"SYN, window 4096, draw, draw", "SYN, window 4096, draw, joined, pod gets 0+0"} {
			b.clientSends(tcp.ACK, 0, "")
			b.podSends(pod, tcp.SYN|tcp.ACK, offer)
			b.clientSends(tcp.ACK, 0, "")
			b.expectAfter(2*firstPatience, want)
		}
	},
	"the client of a large request is asked whether it is still there": func(b *bench) {
		b.openWindow()
		b.clientSends(tcp.ACK, 0, request+strings.Repeat("x", 2440-len(request)))
		b.clientSends(tcp.ACK, 2440, "")
		b.expect(`"T" at 2`)
		b.clientSends(tcp.ACK, 2440, "")
		b.expect("joined, pod gets 0+0, pod gets 0+1220, pod gets 1220+1220")
	},
	"a client of HTTP/2 is sent no byte of HTTP/1": func(b *bench) {
		const preface = "PRI * HTTP/2.0\r\n"
		b.openWindow()
		b.clientSends(tcp.ACK, 0, preface+strings.Repeat("x", 2440-len(preface)))
		b.clientSends(tcp.ACK, 2440, "")
		b.expect("joined, pod gets 0+0, pod gets 0+1220, pod gets 1220+1220")
	},
	"probes of the window are answered, and bare ACKs are not": func(b *bench) {
		b.clientSends(tcp.ACK, 0, "")
		b.clientSends(tcp.ACK, -1, "")
		b.clientSends(tcp.ACK, 0, "G")
		b.expect("window 0, window 0")
	},
	"a forger who lacks our number carries no SYN, and ends nothing": func(b *bench) {
		b.setPod(true)
		b.c.Try()
		b.queue(tcp.Segment{From: client, To: service, Flags: tcp.ACK, Seq: clientSYN + 1, Ack: b.ourSYN + 2})
		b.clientSends(tcp.RST, 1<<20, "")
		b.table.Repeats(syn(77))
		b.expect("draw, window 0")
	},
	"a repeated SYN gets the same answer": func(b *bench) {
		first := b.ourSYN
		if !b.table.Repeats(syn(clientSYN)) || b.ourSYN != first {
			b.Error("it got another")
		}
		b.expect("SYN-ACK 0")
	},
	"a damaged segment is not believed": func(b *bench) {
		s := tcp.Segment{From: client, To: service, Flags: tcp.RST, Seq: clientSYN + 1}
		packet := s.Packet()
		packet[len(packet)-1] ^= 1
		b.table.decide(netfilter.Packet{Start: packet, Arrival: netfilter.Arrival{Mark: mark}})
		b.expect("")
		b.queue(s)
		b.expect("abandoned, reset")
	},
	"a stray segment goes on to the rules": func(b *bench) {
		b.queue(tcp.Segment{From: otherPod, To: service, Flags: tcp.ACK})
		b.expect("passed on")
	},
	"a pod that refuses is tried again soon": func(b *bench) {
		b.reachPod()
		b.podSends(pod, tcp.RST|tcp.ACK, tcp.Options{})
		b.expectAfter(firstPause, "draw")
	},
	"a silent pod is tried again, and a late answer of another is not joined": func(b *bench) {
		b.reachPod()
		b.expectAfter(firstPatience, "draw")
		b.clientSends(tcp.ACK, 0, "")
		b.podSends(otherPod, tcp.SYN|tcp.ACK, offer)
		b.expect("SYN")
	},
	"a SYN cookie is not joined at first, and a pod that never scales is in the end": func(b *bench) {
		b.reachPod()
		for refusals := range 2 * maxUnscaled {
			if refusals < maxUnscaled { // it does not listen yet
				b.podSends(pod, tcp.RST|tcp.ACK, tcp.Options{})
			} else {
				b.podSends(pod, tcp.SYN|tcp.ACK, tcp.Options{MSS: 1460})
			}
			for time.Sleep(doubled(firstPause, refusals, lastPause) / 2); b.stage() == awaitingTry; {
				time.Sleep(time.Millisecond)
			}
			b.clientSends(tcp.ACK, 0, "")
			b.expect("draw, SYN")
		}
		b.podSends(pod, tcp.SYN|tcp.ACK, tcp.Options{MSS: 1460})
		b.expect("window 4096, draw")
	},
	"nothing is tried once the pod has gone, until there is another": func(b *bench) {
		b.reachPod()
		b.setPod(false)
		b.expectAfter(checkPeriod, "")
		b.reachPod()
	},
	"a client that has vanished is given up while there is no pod, and one that answers is not": func(b *bench) {
		for range 2 * maxUnanswered {
			b.expectAfter(checkPeriod, "draw")
			b.clientSends(tcp.ACK, 0, "")
		}
		b.expectAfter(time.Hour, strings.Repeat("draw, ", maxUnanswered)+"abandoned, reset")
	},
	"a client that never answers is given up": func(b *bench) {
		b.setPod(true)
		b.c.Try()
		b.expectAfter(time.Minute, strings.Repeat("draw, ", maxUnanswered)+"abandoned, reset")
	},
	"a client that floods is reset": func(b *bench) {
		b.reachPod()
		for range maxPacketsInTry + 1 {
			b.clientSends(tcp.ACK, 0, "")
		}
		b.expect("abandoned, reset")
	},
	"the next agent goes on with the same terms": func(b *bench) {
		agreed := b.c.terms
		b.restart()
		if b.c.terms != agreed || b.timeout != time.Minute {
			b.Errorf("it has %+v for %v, want %+v", b.c.terms, b.timeout, agreed)
		}
		b.openWindow()
	},
	"the next agent leaves alone a connection that was joined at the last moment": func(b *bench) {
		b.flow = &conntrack.Flow{Client: client, Established: true}
		b.restart()
		b.c.Try()
		b.expect("joined")
	},
	"a SYN cannot end an open connection": func(b *bench) {
		b.c.Reset()
		b.expect("reset")
		b.flow = &conntrack.Flow{Client: client, Established: true, Answered: true}
		if b.answer() || b.flow == nil {
			b.Error("it was answered")
		}
	},
	"a SYN that cannot be answered leaves nothing": func(b *bench) {
		b.c.Reset()
		b.expect("reset")
		b.sendFailure = errors.New("no route")
		if b.answer() || len(b.stored) > 0 {
			b.Error("it counts as answered")
		}
	},
}

func (b *bench) setPod(has bool) { b.table.locked(func() { b.hasPod = has }) }

func (b *bench) stage() (s stage) {
	synctest.Wait()
	b.table.locked(func() { s = b.c.stage })
	return s
}

func (b *bench) restart() {
	b.table.Close()
	b.table = newTable(b, mark)
	if err := b.table.Inherit(b.adopt); err != nil {
		b.Fatal(err)
	}
}

// A later agent reads what this one has stored.
func TestTheFormatOfARecord(t *testing.T) {
	agreed := terms{Client: client, Service: service, ourSYN: 0x01020304, clientSYN: 0x05060708, offer: offer, shift: 10}
	want := conntrack.Record{Client: client, Service: service, Notes: [12]byte{1, 2, 3, 4, 5, 6, 7, 8, 0x05, 0xb4, 0x7a, 3}, Timeout: 6 * time.Minute}
	if got := agreed.record(5 * time.Minute); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// halfOpenStories begin before the client's ACK.
var halfOpenStories = map[string]func(*bench){
	"a TCP check is never established": func(b *bench) {
		b.clientSends(tcp.RST|tcp.ACK, 0, "")
		b.expectAfter(time.Hour, "abandoned, reset")
	},
	"nor is one whose reset is lost": func(b *bench) {
		b.expectAfter(firstPatience, "draw")
		b.clientSends(tcp.RST, 0, "")
		b.expect("abandoned, reset")
	},
	"a delayed ACK is not asked for": func(b *bench) {
		b.expectAfter(200*time.Millisecond, "")
		b.clientSends(tcp.ACK, 0, "")
		b.expectAfter(time.Second, "established")
	},
	"a lost ACK is": func(b *bench) {
		b.expectAfter(firstPatience, "draw")
		b.clientSends(tcp.ACK, 0, "")
		b.clientSends(tcp.ACK, 0, "")
		b.expectAfter(time.Second, "established")
	},
	"a close finishes the handshake too": func(b *bench) {
		b.clientSends(tcp.ACK|tcp.FIN, 0, "")
		b.expect("established, window 0")
	},
	"a forged ACK does not": func(b *bench) {
		b.queue(tcp.Segment{From: client, To: service, Flags: tcp.ACK, Seq: clientSYN + 1, Ack: b.ourSYN + 2})
		b.expect("")
	},
	"a client that our packets do not reach is taken to be there": func(b *bench) {
		b.expectAfter(time.Second, "draw, draw, draw, established")
	},
	"the ACK may be the one that carries the SYN": func(b *bench) {
		b.setPod(true)
		b.c.Try()
		b.clientSends(tcp.ACK, 0, "")
		b.expect("draw, established, SYN")
		b.podSends(pod, tcp.SYN|tcp.ACK, offer)
		b.expect("window 4096, draw")
	},
	"the next agent takes it for established": func(b *bench) {
		if b.restart(); b.c.HalfOpen() {
			b.Error("it waits for an ACK that may have come")
		}
	},
}

func TestHalfOpenStories(t *testing.T) { tell(t, halfOpenStories, func(*bench) {}) }

func TestStories(t *testing.T) {
	tell(t, stories, func(b *bench) {
		b.clientSends(tcp.ACK, 0, "")
		b.expect("established")
	})
}

func tell(t *testing.T, all map[string]func(*bench), begin func(*bench)) {
	for name, story := range all {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := &bench{T: t}
				b.table = newTable(b, mark)
				defer func() { b.table.Close() }()
				b.answer()
				b.expect("SYN-ACK 0")
				begin(b)
				story(b)
			})
		})
	}
}
