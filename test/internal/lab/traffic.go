package lab

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// The bounds of any one stream of traffic.
const maxAttempts, maxTrafficTime = 5_000_000, 2 * time.Hour

// Traffic is connections made one after another in the background.
type Traffic struct {
	// PingPause is the pause between the pings of Established. It can be long, since an established connection
	// that has broken or moved stays so.
	PingPause time.Duration

	done chan struct{}
	stop func()
	wg   sync.WaitGroup
	// sockets are those of Established.
	sockets []net.Conn
	// nextPort is 0 where the kernel chooses the clients' ports.
	nextPort atomic.Uint32

	mu       sync.Mutex
	count    int
	failures []error
}

// NewTraffic returns Traffic with no streams. It stops when the test ends, at the latest.
func NewTraffic(t T) *Traffic {
	tr := &Traffic{PingPause: 100 * time.Millisecond, done: make(chan struct{})}
	tr.stop = sync.OnceFunc(func() {
		close(tr.done)
		tr.wg.Wait()
	})
	t.Cleanup(tr.Close)
	return tr
}

// FromNewPorts gives each of its Connections a source port that none of the last 19,000 had.
func (tr *Traffic) FromNewPorts() *Traffic {
	tr.nextPort.Store(1)
	return tr
}

// port stays above the agent's ports and below the NodePorts.
func (tr *Traffic) port(c Client) uint16 {
	if tr.nextPort.Load() == 0 {
		return c.Port
	}
	return uint16(11_000 + tr.nextPort.Add(1)%19_000)
}

// Close stops the traffic, and ends its connections.
func (tr *Traffic) Close() {
	tr.stop()
	for _, socket := range tr.sockets {
		_ = socket.Close()
	}
}

// Add starts a stream of attempts, with a pause after each.
func (tr *Traffic) Add(pause time.Duration, attempt func() error) *Traffic {
	tr.wg.Go(func() {
		for n, end := 0, time.Now().Add(maxTrafficTime); n < maxAttempts && time.Now().Before(end); n++ {
			err := attempt()
			tr.mu.Lock()
			if tr.count++; err != nil {
				tr.failures = append(tr.failures, fmt.Errorf("at %s: %w", time.Now().Format("15:04:05.000"), err))
			}
			tr.mu.Unlock()
			select {
			case <-tr.done:
				return
			case <-time.After(pause):
			}
		}
	})
	return tr
}

// Connections adds new TCP connections to an address and its twin. A lost SYN is a failure only if
// the client's timeout is shorter than its retry.
func (tr *Traffic) Connections(c Client, to string, pause time.Duration) *Traffic {
	for _, at := range Twins(to) {
		tr.Add(pause, func() error {
			client := c
			client.Port = tr.port(c)
			return about(c, at, client.Try(TCP, at).Is(Answered))
		})
	}
	return tr
}

// Established adds one TCP connection and one UDP flow to an address and its twin, each of which
// must stay with its endpoint.
func (tr *Traffic) Established(t T, c Client, to string) *Traffic {
	t.Helper()
	for _, at := range Twins(to) {
		stream, err := c.Patient().Dial(TCP, at)
		Must(t, err)
		flow, err := c.Patient().Dial(UDP, at)
		Must(t, err)
		tr.sockets = append(tr.sockets, stream, flow)
		first, _ := Ask(flow, "")
		Must(t, Greeting(stream).Is(Answered))
		Must(t, first.Is(Answered))
		tr.Add(tr.PingPause, func() error { return about(c, at, Ping(stream)) })
		tr.Add(tr.PingPause, func() error {
			_ = flow.SetDeadline(time.Now().Add(Prompt))
			r, _ := Ask(flow, "")
			return about(c, at, r.By(first.Server.Addr().String()))
		})
	}
	return tr
}

func about(c Client, to netip.AddrPort, err error) error {
	if err != nil {
		return fmt.Errorf("%s to %s: %w", c.Name, to, err)
	}
	return nil
}

// Counts returns the attempts and the failures so far.
func (tr *Traffic) Counts() (attempts, failures int) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.count, len(tr.failures)
}

// Let waits for some more attempts.
func (tr *Traffic) Let(t T, more int) {
	t.Helper()
	before, _ := tr.Counts()
	Eventually(t, func() error {
		now, _ := tr.Counts()
		return Equal("the number of further attempts", min(now-before, more), more)
	})
}

// Finish stops the traffic, and fails the test if any of it failed.
func (tr *Traffic) Finish(t T) {
	t.Helper()
	tr.stop()
	if len(tr.failures) > 0 {
		t.Errorf("%d of %d attempts failed, first %v", len(tr.failures), tr.count, tr.failures[:min(5, len(tr.failures))])
	}
}
