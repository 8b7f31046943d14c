package acceptance

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

// shortestStall is half of the time after which TCP sends a SYN again.
const shortestStall = 500 * time.Millisecond

// A stallWatch knows when the agents beside kube-proxy did not get to run. An agent answers a sleeping Service's SYNs
// itself, so a client repeats its SYN during a stall although none was lost.
type stallWatch struct {
	mu sync.Mutex
	// answered has the time of each node's last answer.
	answered []time.Time
	stalls   []stall
}

// A stall is the time between two answers of one agent.
type stall struct{ from, to time.Time }

// watchForStalls asks each agent for a page ten times a second, until the test ends.
func (s *site) watchForStalls() *stallWatch {
	w := &stallWatch{answered: slices.Repeat([]time.Time{time.Now()}, len(s.Nodes))}
	polls := lab.NewTraffic(s.t)
	for i, n := range s.Nodes {
		polls.Add(100*time.Millisecond, func() error {
			err := lab.Client{Host: n.Host}.Patient().Get("http://127.0.0.1:10279/proxyMode").Is(200)
			w.noteAnswer(i)
			return err
		})
	}
	s.t.Cleanup(func() {
		polls.Finish(s.t)
		s.t.Logf("the agents stalled %d times", len(w.stalls))
	})
	return w
}

func (w *stallWatch) noteAnswer(node int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	if now.Sub(w.answered[node]) > shortestStall {
		w.stalls = append(w.stalls, stall{w.answered[node], now})
	}
	w.answered[node] = now
}

// stalledBetween also counts a stall that has yet to end.
func (w *stallWatch) stalledBetween(from, to time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.answered, func(last time.Time) bool { return to.Sub(last) > shortestStall }) ||
		slices.ContainsFunc(w.stalls, func(s stall) bool { return s.from.Before(to) && s.to.After(from) })
}

// tryWithOneSYN returns an error unless a connection is answered, and has needed a second SYN only during a stall.
func (w *stallWatch) tryWithOneSYN(c lab.Client, to netip.AddrPort) error {
	began := time.Now()
	conn, err := c.Waiting(nodes.Patience).Dial(lab.TCP, to)
	if err != nil {
		return err
	}
	defer conn.Close()
	if lab.HasResent(conn.(*net.TCPConn)) && !w.stalledBetween(began, time.Now()) {
		return errors.New("its first SYN was lost")
	}
	return lab.Greeting(conn).Is(lab.Answered)
}
