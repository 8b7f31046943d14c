package tap

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/test/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

// In a script, the client sends what begins with > and the server what begins with <.
const (
	probe   = ">GET /healthz HTTP/1.1\r\nHost: web\r\n\r\n"
	get     = ">GET / HTTP/1.1\r\nHost: web\r\n\r\n"
	ok      = "<HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	hints   = "<HTTP/1.1 103 Early Hints\r\n\r\n"
	chunked = "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
)

// A wire is a real connection over the loopback interface, which shows a tap each packet twice.
type wire struct {
	*Taps
	t              *testing.T
	pods           map[netip.Addr]Pod
	listener       net.Listener
	client, server net.Conn
	urgentUses     atomic.Int32
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWire(t *testing.T, ip string) *wire {
	l, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	at := netip.MustParseAddrPort(l.Addr().String())
	probes := []plainhttp.HealthChecks{{Paths: []string{"/healthz", "/ping"}}, {Paths: []string{"/healthz"}}}
	w := &wire{t: t, listener: l, pods: map[netip.Addr]Pod{at.Addr(): {HealthChecks: map[uint16][]plainhttp.HealthChecks{1: nil, at.Port(): probes, 65535: nil}}}}
	w.Taps = New(func() { w.urgentUses.Add(1) })
	t.Cleanup(w.Close)
	return w
}

func (w *wire) tap() *wire {
	w.Set(w.pods)
	w.Judge(nil)
	return w
}

func (w *wire) edit(change func(*Pod)) {
	for ip, pod := range w.pods {
		change(&pod)
		w.pods[ip] = pod
	}
}

func (w *wire) connect() *wire {
	var err error
	w.client, err = net.Dial("tcp", w.listener.Addr().String())
	must(w.t, err)
	w.server, err = w.listener.Accept()
	must(w.t, err)
	for _, conn := range []net.Conn{w.client, w.server} {
		w.t.Cleanup(func() { _ = conn.Close() })
	}
	return w
}

func (w *wire) play(script ...string) *wire {
	for _, line := range script {
		from, to := w.client, w.server
		if line[0] == '<' {
			from, to = to, from
		}
		go func() { _, _ = io.WriteString(from, line[1:]) }()
		_, err := io.CopyN(io.Discard, to, int64(len(line)-1))
		must(w.t, err)
	}
	return w
}

func (w *wire) connection() Connection {
	return Connection{netip.MustParseAddrPort(w.client.LocalAddr().String()), netip.MustParseAddrPort(w.listener.Addr().String())}
}

// verdicts has one word for each interval: the one that ends now, and more in which nothing happens.
func (w *wire) verdicts(state State, want string) *wire {
	w.t.Helper()
	var got []string
	for range strings.Fields(want) {
		harmless := w.Judge(map[Connection]State{w.connection(): state}).Harmless[w.connection()]
		got = append(got, map[bool]string{true: "harmless", false: "use"}[harmless])
	}
	if strings.Join(got, " ") != want {
		w.t.Errorf("got %v, want %s", got, want)
	}
	return w
}

func TestWhatAConnectionHasCarried(t *testing.T) {
	const harmless, usedThenIdle, inUse = "harmless harmless", "use harmless", "use use"
	post := ">POST / HTTP/1.1\r\nHost: web\r\nContent-Length: " + fmt.Sprint(len(probe)-1) + "\r\n"
	const chunkedPost = ">POST / HTTP/1.1\r\nHost: web\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"
	for name, c := range map[string]struct {
		script []string
		want   string
	}{
		"probes":                            {[]string{probe, ok, probe, chunked}, harmless},
		"a request":                         {[]string{get, ok}, usedThenIdle},
		"a request between probes":          {[]string{probe, ok, get, ok, probe, ok}, usedThenIdle},
		"a request in a probe's packet":     {[]string{probe + get[1:], ok}, inUse},
		"a request before a probe's answer": {[]string{probe, get, ok}, inUse},
		"a probe that fails":                {[]string{probe, "<HTTP/1.1 500 Broken\r\nContent-Length: 0\r\n\r\n"}, usedThenIdle},
		"one that fails after early hints":  {[]string{probe, hints, "<HTTP/1.1 500 Broken\r\nContent-Length: 0\r\n\r\n"}, usedThenIdle},
		"one that passes after them":        {[]string{probe, hints, ok}, harmless},
		"kubelet's probe":                   {[]string{">GET / HTTP/1.1\r\nUser-Agent: kube-probe/1.34\r\n\r\n", ok}, harmless},
		"a probe that one Service lacks":    {[]string{">GET /ping HTTP/1.1\r\nHost: web\r\n\r\n", ok}, usedThenIdle},
		"a probe in two packets":            {[]string{probe[:10], ">" + probe[10:], ok}, inUse},
		"a body that looks like a probe":    {[]string{post + "\r\n", probe}, inUse},
		"an upload":                         {[]string{post + "Expect: 100-continue\r\n\r\n", "<HTTP/1.1 100 Continue\r\n\r\n", probe, ok}, usedThenIdle},
		"a long poll":                       {[]string{probe, ok, get}, inUse},
		"two requests with one answer":      {[]string{get, get, ok}, inUse},
		"a stream of events":                {[]string{get, chunked}, inUse},
		"one that has ended":                {[]string{get, chunked, "<1\r\n!\r\n0\r\n\r\n"}, usedThenIdle},
		"a download":                        {[]string{get, "<HTTP/1.1 200 OK\r\nContent-Length: 30001\r\n\r\n", "<" + strings.Repeat("x", 30_000)}, inUse},
		"one that is whole":                 {[]string{get, "<HTTP/1.1 200 OK\r\nContent-Length: 30000\r\n\r\n", "<" + strings.Repeat("x", 30_000)}, usedThenIdle},
		"an answer with no length":          {[]string{get, "<HTTP/1.1 200 OK\r\n\r\nok"}, inUse},
		"an answer with no body":            {[]string{get, "<HTTP/1.1 304 Not Modified\r\n\r\n"}, usedThenIdle},
		"the answer to a HEAD":              {[]string{">HEAD" + get[4:], strings.TrimSuffix(ok, "ok")}, usedThenIdle},
		"a WebSocket at a probe's path":     {[]string{">GET /healthz HTTP/1.1\r\nHost: web\r\nUpgrade: websocket\r\n\r\n", "<HTTP/1.1 101 OK\r\n\r\n"}, inUse},
		"TLS":                               {[]string{">\x16\x03\x01\x00\x01\x01", "<\x16\x03\x03"}, inUse},
		"HTTP/2":                            {[]string{">PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"}, inUse},
		"a server that speaks first":        {[]string{"<220 ready\r\n"}, inUse},

		"three requests with one answer":        {[]string{get, get, get, ok}, inUse},
		"a probe behind pipelined requests":     {[]string{get, get, ok, probe, ok}, inUse},
		"a request in the middle of an answer":  {[]string{get, strings.TrimSuffix(ok, "ok"), get, "<ok", get, ok}, inUse},
		"a chunked upload":                      {[]string{chunkedPost, ">0\r\n\r\n", ok}, usedThenIdle},
		"a request behind one":                  {[]string{chunkedPost, ">0\r\n\r\n", get, ok}, inUse},
		"a request in its last packet":          {[]string{chunkedPost, ">0\r\n\r\n" + get[1:], ok}, inUse},
		"one that goes on after its answer":     {[]string{chunkedPost, ok}, inUse},
		"one that ends after its answer":        {[]string{chunkedPost, ok, ">0\r\n\r\n"}, usedThenIdle},
		"a chunk that ends in 0":                {[]string{get, chunked, "<6\r\nn\r\n0\r\n\r\n"}, inUse},
		"a chunk that is a 0 and a line's end":  {[]string{get, chunked, "<3\r\n0\r\n\r\n"}, inUse},
		"a last chunk in pieces, with trailers": {[]string{get, chunked, "<A;x=y\r\n0123456789\r", "<\n0", "<\r\nSum: 1\r\n\r", "<\n"}, usedThenIdle},
		"a chunk that is longer than it says":   {[]string{get, chunked, "<1\r\nab\r\n0\r\n\r\n"}, inUse},
		"a chunk whose size overflows":          {[]string{get, chunked, "<10000000000000000\r\n\r\n"}, inUse},
		"an answer that nobody asked for":       {[]string{get, "<HTTP/1.1 204 OK\r\n\r\n" + chunked[1:]}, inUse},
		"HTTP in a tunnel":                      {[]string{">CONNECT db:80 HTTP/1.1\r\nHost: db\r\n\r\n", "<HTTP/1.1 200 OK\r\n\r\n", probe, ok}, inUse},
		"a probe after a head in two packets":   {[]string{get[:10], ">" + get[10:], ok, probe, ok}, usedThenIdle},
	} {
		for _, ip := range []string{"127.0.0.1", "::1"} {
			t.Run(name+" "+ip, func(t *testing.T) { newWire(t, ip).tap().connect().play(c.script...).verdicts(Open, c.want) })
		}
	}
}

func TestAConnectionThatSendsNothing(t *testing.T) {
	w := newWire(t, "127.0.0.1").tap().connect()
	time.Sleep(firstByteTime)
	w.verdicts(Open, "use").verdicts(Closed, "harmless")
	w.edit(func(p *Pod) { p.Urgent = true })
	w.tap().connect().verdicts(Open, "use")
}

func TestAProbeThatIsGivenUpIsUse(t *testing.T) {
	newWire(t, "127.0.0.1").tap().connect().play(probe).verdicts(Open, "harmless").verdicts(Closed, "use")
}

func TestWhatWasNotSeenIsUse(t *testing.T) {
	w := newWire(t, "127.0.0.1").connect().play(probe, ok)
	w.Set(w.pods)
	w.play(probe, ok).verdicts(Open, "use harmless")

	w = newWire(t, "127.0.0.1").connect().play(get, ok).tap().verdicts(Open, "use use")
	w.play(probe, ok).verdicts(Open, "harmless")
}

// Requests that came before the tap may still wait for their answers.
func TestOnlyAProbeWithAWholeAnswerClearsAConnectionThatIsOlderThanTheTap(t *testing.T) {
	newWire(t, "127.0.0.1").connect().play(get).tap().play(get, ok).verdicts(Open, "use use")
	newWire(t, "127.0.0.1").connect().play(get).tap().play(probe, chunked).verdicts(Open, "use use")
	newWire(t, "127.0.0.1").connect().tap().play(probe, ok, get, ok).verdicts(Open, "use harmless")
}

func TestABusyPodIsLeftAloneForAWhile(t *testing.T) {
	w := newWire(t, "127.0.0.1")
	w.edit(func(p *Pod) { p.Rest = time.Hour })
	w.tap().connect()
	for range maxUses {
		w.play(get, ok).Judge(nil)
	}
	w.verdicts(Open, "use").tap().play(probe, ok).verdicts(Open, "use use")
	w.edit(func(p *Pod) { p.Rest = 0 })
	w.tap().play(probe, ok).verdicts(Open, "harmless")
}

func TestKubeletsProbesOfOtherProtocolsDoNotMakeAPodBusy(t *testing.T) {
	w := newWire(t, "127.0.0.1")
	w.edit(func(p *Pod) { p.Rest, p.Node = time.Hour, []netip.Addr{netip.MustParseAddr("127.0.0.1")} })
	w.tap().connect()
	for range maxUses {
		w.play(">\x16\x03\x01", "<\x16\x03\x03").Judge(nil)
	}
	w.tap().connect().play(probe, ok).verdicts(Open, "harmless")
}

func TestUseIsToldThoughNobodyAsks(t *testing.T) {
	w := newWire(t, "127.0.0.1")
	w.edit(func(p *Pod) { p.Urgent = true })
	w.tap().connect().play(probe, ok)
	if v := w.Judge(nil); len(v.AlsoUsed) > 0 || w.urgentUses.Load() > 0 {
		t.Errorf("a probe was taken for use: %v", v)
	}
	w.play(get)
	if v := w.Judge(nil); len(v.AlsoUsed) != 1 || !v.Requested[w.connection()] || v.AlsoUsed[0] != w.connection() || w.urgentUses.Load() != 1 {
		t.Errorf("got %v, and %d urgent uses", v, w.urgentUses.Load())
	}
}

func TestUseWaitsOneIntervalToBeAskedAbout(t *testing.T) {
	w := newWire(t, "127.0.0.1").tap().connect().play(get, ok)
	w.Judge(nil)
	if v := w.Judge(map[Connection]State{w.connection(): Closed}); v.Harmless[w.connection()] || !v.Requested[w.connection()] {
		t.Errorf("the request was lost: %v", v)
	}
	w.verdicts(Open, "harmless").play(get, ok)
	w.Judge(nil)
	w.Judge(nil)
	w.verdicts(Open, "harmless")
}

func TestMissedBytesAreUse(t *testing.T) {
	request := []byte(probe[1:])
	after := uint32(len(request))
	for name, next := range map[string]segment{
		"a gap in the client's":          {tcp.Segment{Seq: after + 1, Payload: request}, true},
		"an answer to an unseen request": {tcp.Segment{Ack: after + 20, Payload: []byte(ok[1:])}, false},
	} {
		var e exchange
		e.see(segment{tcp.Segment{Payload: request}, true}, plainhttp.HealthChecks{Paths: []string{"/healthz"}}.Match)
		e.phase = passed
		if e.used || !e.see(next, plainhttp.HealthChecks{Paths: []string{"/healthz"}}.Match) || e.phase != unknown {
			t.Errorf("%s: %+v", name, e)
		}
	}
}

func TestTheSYNAheadOfAKeepAliveBeginsNoConnection(t *testing.T) {
	e := exchange{phase: answering}
	if e.see(segment{tcp.Segment{Flags: tcp.SYN, Seq: 77}, true}, nil); e.phase != answering {
		t.Errorf("the stream is forgotten: %+v", e)
	}
}

// Whatever comes, nothing but health checks and their answers may pass for no use.
func FuzzSegments(f *testing.F) {
	f.Add([]byte("E\x00\x00\x28\x00\x00\x00\x00\x40\x06\x00\x00"+strings.Repeat("\x00", 20)+"\x50\x02\x00\x00\x00\x00\x00\x00"), []byte(probe[1:]))
	f.Fuzz(func(t *testing.T, packet, request []byte) {
		if s, whole := tcp.Parse(packet); whole && len(s.Payload) > len(packet)-tcp.HeaderLength {
			t.Errorf("the payload has %d bytes", len(s.Payload))
		}
		var e exchange
		use := e.see(segment{tcp.Segment{Payload: request}, true}, plainhttp.HealthChecks{Paths: []string{"/healthz"}}.Match)
		if !use && len(request) > 0 && !strings.Contains(string(request), "/healthz") {
			t.Errorf("%q is no use", request)
		}
	})
}
