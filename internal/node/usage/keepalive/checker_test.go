package keepalive

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

// What real peers and conntrack make of these segments is in test/e2e.

const (
	scanPeriod = 5 * time.Second
	// podNext is the pod's next sequence number. The one before it wraps around.
	podNext uint32 = 0
)

var (
	client, pod = netip.MustParseAddrPort("10.244.2.2:5000"), netip.MustParseAddrPort("10.244.1.10:8080")
	stamps      = tcp.Timestamps{Present: true, Value: 7, Echo: 8}
)

// A bench is the network, and both ends of one connection.
type bench struct {
	*testing.T
	checker *Checker
	now     time.Time
	c       Connection

	podAnswers, clientAnswers bool
	readErr, sendErr          error
	unread                    []tcp.Segment
	// sent has the letter of the last step's segment.
	sent    string
	sockets int
}

func newBench(t *testing.T) *bench {
	b := &bench{T: t, podAnswers: true, c: Connection{ID: 1, Seen: client, Server: pod, PodIsHere: true, Trust: 3 * scanPeriod}}
	b.checker = newChecker(b)
	return b
}

func (*bench) linkTo(netip.Addr) (int, error) { return 1, nil }
func (b *bench) close()                       { b.sockets-- }

func (b *bench) open(Connection, int) (wire, error) {
	b.sockets++
	return b, nil
}

func (b *bench) read(each func(*tcp.Segment)) error {
	for i := range b.unread {
		each(&b.unread[i])
	}
	b.unread = nil
	return b.readErr
}

func (b *bench) podSends(flags tcp.Flags, seq uint32) {
	b.unread = append(b.unread, tcp.Segment{From: pod, To: client, Flags: flags, Seq: seq, Ack: 99, Window: 502, Timestamps: stamps})
}

func (b *bench) clientSends(flags tcp.Flags) {
	b.unread = append(b.unread, tcp.Segment{From: client, To: pod, Flags: flags})
}

func (b *bench) toPod(*tcp.Segment) error {
	b.sent = "s"
	if b.podAnswers {
		b.podSends(tcp.ACK, podNext)
	} else {
		b.podSends(tcp.SYN|tcp.ACK, 12345)
	}
	return nil
}

func (b *bench) toClient(s *tcp.Segment) error {
	b.sent = "k"
	if s.Seq+1 != podNext || s.Ack != 99 || s.Window != 502 || s.Timestamps != stamps || !s.Is(tcp.ACK) || len(s.Payload) > 0 {
		b.Errorf("this is no keep-alive: %+v", s)
	}
	if b.clientAnswers {
		b.clientSends(tcp.ACK)
	}
	return b.sendErr
}

// scan returns the first letter of what was found, and then s if a SYN was sent or k for a keep-alive.
func (b *bench) scan() string {
	b.now = b.now.Add(scanPeriod)
	b.sent = ""
	found := b.checker.Listen(b.now)[b.c.ID]
	var suspects []Connection
	if found == Unchecked {
		suspects = append(suspects, b.c)
	}
	b.checker.Step(map[uint32]Entry{b.c.ID: {Stalled: true}}, suspects, b.now)
	return "UCPS"[found:found+1] + b.sent
}

func (b *bench) expect(want string) {
	b.Helper()
	var got []string
	for range strings.Fields(want) {
		got = append(got, b.scan())
	}
	if strings.Join(got, " ") != want {
		b.Errorf("got  %s\nwant %s", strings.Join(got, " "), want)
	}
}

func TestChecks(t *testing.T) {
	for name, story := range map[string]func(*bench){
		"a quiet client answers, and is left alone for a while": func(b *bench) {
			b.clientAnswers = true
			b.expect("U Cs Ck P P P U Cs Ck P")
		},
		"a busy one is sent nothing": func(b *bench) {
			b.expect("U")
			b.clientSends(tcp.ACK)
			b.expect("P P P U")
		},
		"one that misses some keep-alives is never silent": func(b *bench) {
			b.expect("U Cs Ck Ck Ck Ck")
			b.clientAnswers = true
			b.expect("Ck P")
		},
		"one that has vanished is asked less often, and may come back": func(b *bench) {
			b.expect("U Cs Ck Ck Ck Ck Ck Sk Sk Sk Sk Sk S S S Sk S S S")
			b.clientAnswers = true
			b.expect("Sk P")
		},
		"the keep-alives end": func(b *bench) {
			for range patience/scanPeriod + 1 {
				b.scan()
			}
			b.expect("S S S S S S S S")
		},
		"the pod's own keep-alives change nothing": func(b *bench) {
			b.expect("U")
			for _, want := range strings.Fields("Cs Ck Ck Ck Ck Ck Sk") {
				b.podSends(tcp.ACK, 1<<32-1)
				b.expect(want)
			}
		},
		"a pod that does not answer for the connection leaves it in use": func(b *bench) {
			b.podAnswers = false
			b.expect("U Cs Cs Cs C P")
		},
		"so does a keep-alive that cannot be sent": func(b *bench) {
			b.sendErr = errors.New("a rule drops it")
			b.expect("U Cs Ck P")
		},
		"and a packet that was missed": func(b *bench) {
			b.expect("U Cs Ck Ck Ck Ck Ck Sk")
			b.readErr = errMissed
			b.expect("P")
		},
		"another node sends nothing, and counts the steps in which the client was asked": func(b *bench) {
			b.c.PodIsHere = false
			b.expect("U C C C C C C C")
			for _, want := range []string{"C C", "C C", "C C", "C C", "S S"} {
				b.podSends(tcp.ACK, 1)
				b.podSends(tcp.ACK, 1)
				b.expect(want)
			}
			b.clientSends(tcp.ACK)
			b.expect("P")
		},
	} {
		t.Run(name, func(t *testing.T) { story(newBench(t)) })
	}
}

func TestChecksAreBounded(t *testing.T) {
	b := newBench(t)
	open := map[uint32]Entry{}
	var suspects []Connection
	for id := range uint32(1000) {
		suspects = append(suspects, Connection{ID: id})
		open[id] = Entry{}
	}
	for _, want := range []int{MaxStarts, maxOnLink, maxOnLink} {
		if b.checker.Step(open, suspects, b.now); b.sockets != want {
			t.Errorf("%d sockets are open, want %d", b.sockets, want)
		}
	}
	if b.checker.Step(nil, nil, b.now); b.sockets != 0 {
		t.Errorf("%d sockets outlast their connections", b.sockets)
	}
}
