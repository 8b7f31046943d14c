// Package unidler holds new connections to a Service that has no endpoints, calls for pods, and
// releases the connections once the rules point at one. A connection is held with a finished handshake, to
// be joined to a pod in the kernel; as its first packet, in the kernel's queue; or as a socket, to be relayed.
// Bounds, deadlines, calls and metrics are the same for all. It must not decide what is held, and has no right to scale anything.
package unidler

import (
	"cmp"
	"container/list"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Config is the parts and bounds of an Unidler. Only the bounds are needed.
type Config struct {
	// PerService bounds the connections that wait for one Service.
	PerService int
	// PerNode bounds those for all Services, with those that are being relayed.
	PerNode int
	// Descriptors is how many sockets the unidler may have open. A held connection takes two, as it will when
	// it is relayed.
	Descriptors int
	// BytesPerService and BytesPerNode, unless they are 0, bound the kernel's memory for what waiting clients have sent.
	BytesPerService, BytesPerNode int

	// Call tells the cluster that a Service needs pods.
	Call func(context.Context, Call) error
	// Blocked is told, once for each Service, of a client that cannot reach the unidler's port.
	Blocked func(service rules.Name, uid types.UID, client netip.Addr)
	// Waiters is told when the first connection with a finished handshake begins to wait for a Service, and when the
	// last one ends. It must not block.
	Waiters func(service rules.Name, some bool)
	// Stray is given a connection that the rules sent to the unidler's port for no Service that it holds, and must close it.
	Stray func(conn net.Conn, to netip.AddrPort)
	// Stick returns the endpoint that a client of a port with affinity is bound to, binding it to
	// candidate if it has none.
	Stick func(service rules.Name, port *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error)
	// Refresh deletes a flow's conntrack entry if it is stale, so that a released packet is translated anew.
	Refresh    func(client netip.AddrPort, to rules.Address)
	Registerer prometheus.Registerer
	Clock      clock.WithDelayedExecution
}

// A Service is one that is held, may be, or just was. It must not be changed once it is passed on.
type Service struct {
	// UID is only passed on, with each Call.
	UID types.UID
	// Ports are those of its rules.
	Ports []rules.Port
	// Present has, if a port resets connections, the IPs of the endpoints that keep theirs, sorted.
	Present []netip.Addr
	// HoldTimeout is how long each connection waits.
	HoldTimeout time.Duration
	// IdledAt is when it was put to sleep, or zero. No call is dated before it.
	IdledAt time.Time
	// ReleaseDelay, unless it is 0, is how long connections wait although there are endpoints. They call for
	// pods meanwhile.
	ReleaseDelay time.Duration
	// HTTP is nil unless the node is to answer some requests itself. Only the planner makes one.
	HTTP *plainhttp.Service
}

func (s *Service) held() bool {
	return s != nil && slices.ContainsFunc(s.Ports, func(p rules.Port) bool { return p.Hold != rules.NoHold })
}

// mayHaveWaiters is also true of a Service that is awake, for which an earlier agent may have left connections waiting.
func (s *Service) mayHaveWaiters() bool {
	return s.held() || s != nil && slices.ContainsFunc(s.Ports, func(p rules.Port) bool { return p.MayQueue })
}

// Changes has the Services whose rules change, with nil for one that has gone or is no longer of concern.
type Changes map[rules.Name]*Service

// An Unidler holds connections.
type Unidler struct {
	config  Config
	metrics metrics
	// ctx ends when the Unidler is closed, and tasks waits for all that it started.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// staying ends when the Unidler begins to drain.
	staying context.Context
	endStay context.CancelFunc
	// synced is closed at the first commit. Until then the rules are an earlier agent's.
	synced chan struct{}
	copier *relay.Copier

	mu        sync.Mutex
	services  map[rules.Name]*service
	addresses map[rules.Address]*service
	// attempts has the blocked connections that have a waiter.
	attempts map[flow]*waiter
	// shifts has the window scale that was last seen of each port's pods. It outlasts the time in which kube-proxy serves a Service.
	shifts map[rules.Name]map[string]uint8
	taken  amount
	// takenBy is keyed by namespace.
	takenBy map[string]amount
}

type service struct {
	name rules.Name
	// Service is as last committed, or before the first commit, as it is about to be.
	*Service
	targets map[rules.Address]target
	waiting list.List // of *waiter, oldest first
	// connected counts those that have a finished handshake.
	connected int
	// filtering counts the connections that have yet to show whether they are health checks.
	filtering int
	// Clients have waited from wantedSince, which is zero while it has its pods. lastWanted is when one last came or went.
	wantedSince, lastWanted time.Time
	// waitedInVain is set from when a client's hold runs out until there is an endpoint. No controller may be there to say so.
	waitedInVain bool
	taken        amount
	metrics      *serviceMetrics
	caller       caller
	// turn is that of the last connection to begin dialling.
	turn  uint64
	dials map[netip.AddrPort]dialLimit
	// relays has the connections that have been released, and are still open.
	relays map[*socket]relayed
	// sticking is held, without the Unidler's lock, around Config.Stick.
	sticking      sync.Mutex
	warnedOfBlock bool
	// lastVerdicts is the latest batch that has a verdict on a packet of this Service, or nil.
	lastVerdicts *verdicts

	// releaseTimer runs while connections wait only for ReleaseDelay to pass. releaseDelayOver is set once it has.
	releaseTimer     clock.Timer
	releaseDelayOver bool
}

// A target is where the rules send connections to one address. While that is about to change, it has no port and no pool.
type target struct {
	// answers is of the same plan as the rest. That of a later one, in which the Service has woken, would
	// call it unavailable for lacking the pods that this address is about to get.
	answers *plainhttp.Service
	// joinable is the port, if the rules for its waiting connections are in place. It lasts through a commit that
	// keeps those rules, so that no client's handshake waits for the commit.
	joinable *rules.Port

	port *rules.Port
	pool rules.Pool
	// refuses is set if the rules neither hold connections nor have any endpoint for them.
	refuses bool
}

// New returns an Unidler, which holds nothing until it is given a port or a queue to serve.
func New(c Config) *Unidler {
	c.Clock = cmp.Or[clock.WithDelayedExecution](c.Clock, clock.RealClock{})
	u := &Unidler{
		config:    c,
		metrics:   newMetrics(c.Registerer),
		synced:    make(chan struct{}),
		services:  map[rules.Name]*service{},
		addresses: map[rules.Address]*service{},
		attempts:  map[flow]*waiter{},
		shifts:    map[rules.Name]map[string]uint8{},
		takenBy:   map[string]amount{},
		copier:    relay.NewCopier(),
	}
	u.ctx, u.cancel = context.WithCancel(context.Background())
	u.staying, u.endStay = context.WithCancel(u.ctx)
	return u
}

// Committing is told of changes before their rules are written, as connections can arrive before
// Committed is called. An address that is new, or is losing its endpoints, leads nowhere from now on. One
// that is gaining them must wait for the rules.
//
// It returns once the packets that were let go under these Services' old rules have gone. The new rules
// might refuse them, or let later ones overtake them.
func (u *Unidler) Committing(changes Changes) {
	var unsent []*verdicts
	u.mu.Lock()
	for name, now := range changes {
		if now.held() {
			u.expect(u.service(name, now), now)
		}
		if s := u.services[name]; s != nil && s.lastVerdicts != nil {
			unsent = append(unsent, s.lastVerdicts)
			s.lastVerdicts = nil
		}
	}
	u.mu.Unlock()
	for _, batch := range unsent {
		<-batch.sent
	}
}

func (u *Unidler) expect(s *service, now *Service) {
	delayBegins := now.ReleaseDelay > 0 && s.ReleaseDelay == 0
	for address, t := range targetsOf(now) {
		if was, known := s.targets[address]; !known || t.pool.Size() == 0 || delayBegins {
			changing := target{answers: now.HTTP}
			if was.joinable != nil && t.port.Hold != rules.Relay {
				changing.joinable = t.joinable
			}
			u.addresses[address] = s
			s.targets[address] = changing
		}
	}
}

func targetsOf(s *Service) map[rules.Address]target {
	targets := map[rules.Address]target{}
	for i := range s.Ports {
		port := &s.Ports[i]
		for _, f := range port.Frontends {
			refuses := f.Route == rules.Refuse && port.Hold == rules.NoHold
			t := target{answers: s.HTTP, port: port, pool: port.Balanced(f.Route), refuses: refuses}
			if port.MayQueue {
				t.joinable = port
			}
			targets[f.Address] = t
		}
	}
	return targets
}

func (u *Unidler) service(name rules.Name, initial *Service) *service {
	s := u.services[name]
	if s == nil {
		s = &service{
			name: name, Service: initial, targets: map[rules.Address]target{}, turn: uint64(rand.Uint32()),
			dials: map[netip.AddrPort]dialLimit{}, relays: map[*socket]relayed{},
		}
		u.services[name] = s
	}
	return s
}

// Committed is told of changes once their rules are in place, and releases the connections that now have
// somewhere to go. No connection is looked at before the first call.
func (u *Unidler) Committed(changes Changes) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for name, now := range changes {
		if now == nil {
			delete(u.shifts, name)
		} else if u.shifts[name] == nil {
			u.shifts[name] = map[string]uint8{}
		}
		if u.services[name] != nil || now.mayHaveWaiters() {
			u.update(u.service(name, now), now)
		}
	}
	select {
	case <-u.synced:
	default:
		close(u.synced)
	}
}

// update gives a service its new form, which is nil if it is to be forgotten.
func (u *Unidler) update(s *service, now *Service) {
	for address := range s.targets {
		if u.addresses[address] == s {
			delete(u.addresses, address)
		}
	}
	old := s.Service
	s.targets = nil
	s.forgetIdleDialLimits()
	if now == nil {
		delete(u.services, s.name)
		defer u.metrics.forget(s)
	} else {
		s.Service = now
		s.targets = targetsOf(now)
		for address := range s.targets {
			u.addresses[address] = s
		}
		if now.held() {
			u.metrics.measure(s)
		}
		s.resetRelays()
	}
	s.waitedInVain = s.waitedInVain && !s.hasEndpoints()
	sleptAgain := !s.IdledAt.IsZero() && !s.IdledAt.Equal(old.IdledAt)
	if sleptAgain || s.ReleaseDelay != old.ReleaseDelay || !s.hasEndpoints() {
		s.restartReleaseDelay()
	}
	if sleptAgain || !s.needsPods() {
		s.caller.end()
		s.wantedSince = time.Time{}
	}
	u.review(s)
}

func (s *service) hasEndpoints() bool {
	for _, t := range s.targets {
		if t.pool.Size() > 0 {
			return true
		}
	}
	return false
}

func (s *service) restartReleaseDelay() {
	if s.releaseTimer != nil {
		s.releaseTimer.Stop()
	}
	s.releaseTimer = nil
	s.releaseDelayOver = false
}

// Waits reports whether anything waits for a Service's pods.
func (u *Unidler) Waits(name rules.Name) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	s := u.services[name]
	return s != nil && s.waiting.Len() > 0
}

// Drain waits until nothing is held or relayed, or ctx ends, and returns how much is left.
func (u *Unidler) Drain(ctx context.Context) (left int) {
	u.endStay()
	if load := u.Load(); load > 0 {
		klog.InfoS("Draining", "connections", load)
	}
	for u.Load() > 0 && ctx.Err() == nil {
		time.Sleep(20 * time.Millisecond)
	}
	return u.Load()
}

// Load returns how many connections and datagrams are held or relayed.
func (u *Unidler) Load() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.taken[places]
}

// Close resets every connection, and waits for all that the Unidler started to end.
func (u *Unidler) Close() {
	u.mu.Lock()
	u.cancel()
	for _, s := range u.services {
		u.update(s, nil)
	}
	u.mu.Unlock()
	u.tasks.Wait()
}
