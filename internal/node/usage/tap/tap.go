package tap

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

const (
	// A tap takes up to maxUses packets that are use, until an interval between two calls of Judge has had none.
	// In one interval it takes up to maxPackets of any kind.
	maxUses    = 1_000
	maxPackets = 10_000
	// maxExchanges bounds the connections of one pod.
	maxExchanges = 10_000
	// queueSize is the kernel's, for a burst that comes faster than it is read.
	queueSize = 2 << 20
	// forgetTime is how long a connection is kept after its last packet, unless conntrack has it open.
	forgetTime = 15 * time.Second
	// firstByteTime is how long a new connection may be silent before it is taken for another protocol's.
	firstByteTime = time.Second
	// healthCheckTime is how long a health check may wait for its answer, before it counts as one that has failed.
	healthCheckTime = 10 * time.Second
)

// kubelets matches kubelet's probes, which count as health checks for every Service.
var kubelets = plainhttp.HealthChecks{Agents: []string{"kube-probe/*"}}

// A tap is one socket, for one address of a pod.
type tap struct {
	ip    netip.Addr
	link  int
	ports []uint16
	conn  *packet.Conn
	raw   syscall.RawConn
	// sawUse is told of each packet that is, for a pod that is urgent.
	sawUse func()

	mu        sync.Mutex
	pod       Pod
	buffer    []byte
	exchanges map[Connection]*exchange
	// whole is set if no packet has been missed since the last call of judge.
	whole         bool
	uses, packets int
	// stopped is when it left off, or zero. busy is set if that was for too many packets.
	stopped time.Time
	busy    bool
}

func portsOf(pod Pod) []uint16 { return slices.Sorted(maps.Keys(pod.HealthChecks)) }

func open(ip netip.Addr, link int, pod Pod, sawUse func()) (*tap, error) {
	t := &tap{ip: ip, link: link, ports: portsOf(pod), pod: pod, sawUse: sawUse, buffer: make([]byte, longestPacket), exchanges: map[Connection]*exchange{}}
	program, err := filter(ip, t.ports)
	if err != nil {
		return nil, err
	}
	t.conn, err = packet.Listen(&net.Interface{Index: link}, packet.Datagram, unix.ETH_P_ALL, &packet.Config{Filter: program})
	if err != nil {
		return nil, fmt.Errorf("opening a packet socket, which needs the capability NET_RAW: %w", err)
	}
	t.raw, err = t.conn.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, t.conn.Close())
	}
	// With a smaller queue, a burst only counts as use for longer.
	_ = t.raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueSize/2) })
	return t, nil
}

// run reads until the tap stops, and then closes the socket, which takes the kernel a while.
func (t *tap) run() {
	_ = t.raw.Read(func(fd uintptr) bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.drain(int(fd))
		return !t.stopped.IsZero()
	})
	_ = t.conn.Close()
}

// stop needs the lock.
func (t *tap) stop() {
	if t.stopped.IsZero() {
		t.stopped = time.Now()
	}
	t.whole = false
	t.buffer = nil
	_ = t.conn.SetReadDeadline(time.Unix(1, 0))
}

// drain needs the lock.
func (t *tap) drain(fd int) {
	for t.stopped.IsZero() {
		n, err := unix.Read(fd, t.buffer)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return
		case errors.Is(err, unix.EINTR):
		case err != nil: // its link has gone
			t.stop()
		default:
			read := t.buffer[:n]
			t.see(read)
			clear(read)
		}
	}
}

func (t *tap) see(bytes []byte) {
	parsed, ok := tcp.Parse(bytes)
	s := segment{Segment: parsed}
	s.toServer = s.To.Addr() == t.ip && slices.Contains(t.ports, s.To.Port())
	c := Connection{Client: s.To, Server: s.From}
	if s.toServer {
		c = Connection{Client: s.From, Server: s.To}
	}
	t.packets++
	if !ok || t.uses > maxUses || t.packets > maxPackets || len(t.exchanges) > maxExchanges {
		t.busy = true
		t.stop()
		return
	}
	e := t.exchanges[c]
	if e == nil {
		e = &exchange{}
		t.exchanges[c] = e
	}
	// Services that share a port must agree.
	isHealthCheck := func(r *http.Request) bool {
		return kubelets.Match(r) || !slices.ContainsFunc(t.pod.HealthChecks[c.Server.Port()], func(p plainhttp.HealthChecks) bool { return !p.Match(r) })
	}
	use := e.see(s, isHealthCheck)
	e.lastPacket = time.Now()
	if !use || t.mayBeKubelets(c, e) {
		return
	}
	t.uses++
	if t.pod.Urgent {
		t.sawUse()
	}
}

// mayBeKubelets is true of a probe in gRPC or over TLS. Those come without a pause, and do not make a pod busy.
func (t *tap) mayBeKubelets(c Connection, e *exchange) bool {
	return !e.requested && slices.Contains(t.pod.Node, c.Client.Addr())
}

// judge adds to a Classification, and begins the next interval.
func (t *tap) judge(asked map[Connection]State, v *Classification) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// The reader may be behind.
	_ = t.raw.Control(func(fd uintptr) { t.drain(int(fd)) })
	if stats, err := t.conn.Stats(); t.stopped.IsZero() && (err != nil || stats.Drops > 0) {
		t.busy = true
		t.stop()
	}
	quiet := true
	for c, e := range t.exchanges {
		quiet = quiet && (!e.used || t.mayBeKubelets(c, e))
		state, isAsked := asked[c]
		e.carryOver(isAsked)
		switch {
		case isAsked && t.whole && t.isHarmless(e, state):
			v.Harmless[c] = true
		case !isAsked && e.used:
			v.AlsoUsed = append(v.AlsoUsed, c)
		case !isAsked && time.Since(e.lastPacket) > forgetTime:
			delete(t.exchanges, c)
		}
		if e.requested {
			v.Requested[c] = true
		}
		e.used = false
		e.requested = false
	}
	if !t.stopped.IsZero() {
		t.exchanges = nil
	}
	t.whole = t.stopped.IsZero()
	t.packets = 0
	if quiet {
		t.uses = 0
	}
}

func (t *tap) isHarmless(e *exchange, state State) bool {
	switch {
	case e.used:
		return false
	case e.phase == fresh:
		// One that stays open is asked about again. But a sleep does not wait for that.
		return state == Closed || !t.pod.Urgent && time.Since(e.lastPacket) < firstByteTime
	case e.phase == checking:
		return state == Open && time.Since(e.lastPacket) < healthCheckTime
	}
	return e.phase == idle || e.phase == passed && e.inStep
}
