package unidler

import (
	"maps"
	"math"
	"net"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// maxDials is how many connections to one endpoint are being made at a time. All at once would
	// overflow the backlog of a pod that has just started.
	maxDials = 64
	// turnWait is how long a connection waits for its turn at one endpoint before it tries the next. One
	// that drops SYNs would otherwise keep its whole share of them waiting.
	turnWait = 250 * time.Millisecond
	// dialTimeout allows for one lost SYN before another endpoint is tried.
	dialTimeout = 2500 * time.Millisecond
)

var redialBackoff = wait.Backoff{Duration: 10 * time.Millisecond, Factor: 2, Cap: 500 * time.Millisecond, Steps: math.MaxInt}

// dialLimit has a value in it for each dial to an endpoint that is under way.
type dialLimit chan struct{}

// dial tries one endpoint. On success the waiter is released. busy is set if it got no turn.
func (u *Unidler) dial(k *socket) (server *net.TCPConn, busy bool) {
	endpoint, sticks, ok := u.choose(k)
	if !ok {
		return nil, false
	}
	patience := turnWait
	if sticks {
		patience = dialTimeout // it would only come back to the same one
	}
	dials := u.dialLimitOf(k.service, endpoint)
	select {
	case <-k.ctx.Done():
		return nil, false
	case <-time.After(patience):
		return nil, true
	case dials <- struct{}{}:
		defer func() { <-dials }()
	}
	if !u.mayGoTo(k, endpoint) {
		return nil, true
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	server, err := dialer.DialTCP(k.ctx, "tcp", netip.AddrPort{}, endpoint)
	if err != nil {
		klog.V(4).InfoS("Could not reach an endpoint", "service", k.service.name, "endpoint", endpoint, "err", err)
		return nil, false
	}
	relay.ResetOnClose(server)

	u.mu.Lock()
	defer u.mu.Unlock()
	if k.place == nil {
		_ = server.Close()
		return nil, false
	}
	u.finish(&k.waiter, released)
	u.take(k.service, socketCost)
	_ = k.conn.SetReadDeadline(time.Time{})
	return server, false
}

// choose picks an endpoint. Unless a hash decides, connections begin at each slot in turn, and each goes on from where
// it last tried. sticks is set if it would get the same endpoint again.
func (u *Unidler) choose(k *socket) (endpoint netip.AddrPort, sticks, ok bool) {
	u.mu.Lock()
	s := k.service
	pool := s.targets[k.address].pool
	port := s.targets[k.address].port
	if len(s.destinations(k.address)) == 0 {
		u.mu.Unlock()
		return endpoint, false, false
	}
	if k.turn == 0 {
		s.turn++
		k.turn = s.turn
	}
	k.turn++
	endpoint = pool.Choose(addrPort(k.conn.RemoteAddr()), k.turn)
	u.mu.Unlock()
	if port.Affinity == 0 || u.config.Stick == nil {
		return endpoint, pool.Balance.Hashes(), true
	}

	// The back end has one lock, at which a sync must not queue behind all of these.
	s.sticking.Lock()
	defer s.sticking.Unlock()
	if bound, err := u.config.Stick(s.name, port, k.client, endpoint); err != nil {
		klog.ErrorS(err, "Could not bind a client to its endpoint", "service", s.name)
	} else if rules.InPool(pool.Endpoints, bound) {
		endpoint = bound
	}
	return endpoint, true, true
}

func (u *Unidler) mayGoTo(k *socket, endpoint netip.AddrPort) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return rules.InPool(k.service.destinations(k.address), endpoint)
}

func (u *Unidler) dialLimitOf(s *service, endpoint netip.AddrPort) dialLimit {
	u.mu.Lock()
	defer u.mu.Unlock()
	if s.dials[endpoint] == nil {
		s.dials[endpoint] = make(dialLimit, maxDials)
	}
	return s.dials[endpoint]
}

// forgetIdleDialLimits keeps the endpoints of past wakes from piling up.
func (s *service) forgetIdleDialLimits() {
	maps.DeleteFunc(s.dials, func(_ netip.AddrPort, dials dialLimit) bool { return len(dials) == 0 })
}
