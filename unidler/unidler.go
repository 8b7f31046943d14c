// Package unidler holds new connections to a Service that has no endpoints, asks for pods, and
// releases the connections once the rules point at one. A connection is held as a socket, to be
// relayed, or as its first packet, in the kernel's queue; bounds, deadlines, signals and metrics are
// the same for both. It must not decide what is held, and has no right to scale anything.
package unidler

import (
	"container/list"
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// shortWait is how long connections wait for the controller while endpoints are ready but the
// Service's state says that they may be about to go.
const shortWait = 5 * time.Second

// Config is the parts and bounds of an Unidler.
type Config struct {
	// PerService bounds the connections that wait for one Service.
	PerService int
	// PerNode bounds those for all Services. One that is being relayed counts twice.
	PerNode int
	// Descriptors is how many sockets the unidler may have open. It must exceed PerNode, so that
	// held connections can be given their second.
	Descriptors int
	// Signal tells the cluster that a Service needs pods. It may be nil.
	Signal func(ctx context.Context, d Demand) error
	// Stick is that of rules.Backend.
	Stick func(rules.Name, *rules.Port, netip.Addr, netip.AddrPort) (netip.AddrPort, error)
	// Refresh deletes a flow's conntrack entry if it is stale, so that a released packet is translated anew.
	Refresh func(client netip.AddrPort, to rules.Address)
	Clock   clock.WithDelayedExecution
}

// An Unidler holds connections.
type Unidler struct {
	Config
	// ctx ends when the Unidler is closed, and tasks waits for all that it started.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// synced is closed at the first commit. Until then the rules are an earlier agent's.
	synced chan struct{}

	mu        sync.Mutex
	services  map[rules.Name]*service
	addresses map[rules.Address]*service
	// load counts held connections and packets, and each socket of a relay.
	load int
}

// A service is one Service that is held, or may be.
type service struct {
	// plan is the one last committed, or before there is one, the one about to be.
	plan    *plan.Plan
	targets map[rules.Address]target
	waiting list.List // of *waiter, oldest first
	load    int
	turn    uint
	dials   chan struct{}
	metrics *serviceMetrics
	signal  signal

	// patience runs while connections wait only for the controller; impatient is set once it ran out.
	patience  clock.Timer
	impatient bool
}

// A target is where the plan sends connections to one address. It is zero while that is about to change.
type target struct {
	port *rules.Port
	pool []netip.AddrPort
}

// New returns an Unidler, which holds nothing until it is given a port or a queue to serve.
func New(c Config) *Unidler {
	u := &Unidler{Config: c, synced: make(chan struct{}), services: map[rules.Name]*service{}, addresses: map[rules.Address]*service{}}
	u.ctx, u.cancel = context.WithCancel(context.Background())
	return u
}

// Expect is told of a commit before it is made, as connections can arrive before Committed does.
// An address that is new, or is losing its endpoints, leads nowhere from now on. One that is gaining
// them must wait for the rules.
func (u *Unidler) Expect(c plan.Commit) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, change := range c.Changes {
		if !change.New.Held() {
			continue
		}
		s := u.service(change.New)
		for address, t := range targetsOf(change.New) {
			if _, known := s.targets[address]; !known || len(t.pool) == 0 || change.New.Policy.State.Own && !s.plan.Policy.State.Own {
				u.addresses[address], s.targets[address] = s, target{}
			}
		}
	}
}

func targetsOf(p *plan.Plan) map[rules.Address]target {
	targets := map[rules.Address]target{}
	for i := range p.Ports {
		for _, f := range p.Ports[i].Frontends {
			targets[f.Address] = target{&p.Ports[i], p.Ports[i].Pool(f.Route)}
		}
	}
	return targets
}

func (u *Unidler) service(p *plan.Plan) *service {
	s := u.services[p.Name]
	if s == nil {
		s = &service{plan: p, targets: map[rules.Address]target{}, turn: uint(rand.Uint32()), dials: make(chan struct{}, maxDials)}
		u.services[p.Name] = s
	}
	return s
}

// Committed releases the connections that now have somewhere to go.
func (u *Unidler) Committed(c plan.Commit) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, change := range c.Changes {
		s := u.services[change.Name]
		if s == nil && !change.New.Held() {
			continue
		} else if s == nil {
			s = u.service(change.New)
		}
		u.update(s, change.New)
	}
	select {
	case <-u.synced:
	default:
		close(u.synced)
	}
}

// update gives a service its new plan, which is nil if the Service went.
func (u *Unidler) update(s *service, p *plan.Plan) {
	for address := range s.targets {
		if u.addresses[address] == s {
			delete(u.addresses, address)
		}
	}
	old := s.plan
	if s.targets = nil; p != nil && p.Policy != nil {
		s.plan, s.targets = p, targetsOf(p)
		for address := range s.targets {
			u.addresses[address] = s
		}
		s.measure()
	} else {
		delete(u.services, old.Name)
		defer s.forget()
	}
	sleptAgain := s.plan.Policy.State.Idled() && !s.plan.Policy.State.IdledAt.Equal(old.Policy.State.IdledAt)
	if sleptAgain || !s.settling() {
		s.resetPatience()
	}
	if sleptAgain || !s.needsPods() {
		s.signal.end()
	}
	u.review(s)
}

// settling reports whether the Service has endpoints that must not be used yet.
func (s *service) settling() bool {
	for _, t := range s.targets {
		if len(t.pool) > 0 {
			return s.plan.Policy.State.Own
		}
	}
	return false
}

func (s *service) resetPatience() {
	if s.patience != nil {
		s.patience.Stop()
	}
	s.patience, s.impatient = nil, false
}

// Drain waits until nothing is held or relayed, or ctx ends.
func (u *Unidler) Drain(ctx context.Context) (left int) {
	for {
		u.mu.Lock()
		left = u.load
		u.mu.Unlock()
		if left == 0 || ctx.Err() != nil {
			return left
		}
		time.Sleep(20 * time.Millisecond)
	}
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
