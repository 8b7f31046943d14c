package unidler

import (
	"container/list"
	"net/netip"
	"time"

	"k8s.io/utils/clock"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A waiter is one held connection, packet or blocked attempt. The Unidler's lock guards it.
type waiter struct {
	service *service
	address rules.Address
	client  netip.Addr
	cost    amount
	since   time.Time
	timer   clock.Timer
	// provisional is set for a SYN that came while its rules were changing. It meets them again once they have.
	provisional bool
	// mayBeHealthCheck is set until the client has finished its handshake, or the relay has looked at it. It calls for no pods.
	mayBeHealthCheck bool
	// place is nil once the waiter has its outcome.
	place *list.Element
	// mayGo is called when there is somewhere to go, perhaps more than once. The waiter keeps its
	// place until it is finished. ended is called once, when it is or is turned away, and sees to counting the outcome.
	mayGo func()
	ended func(outcome)
}

// lookUp finds the Service and the frontend that a connection was made to.
func (u *Unidler) lookUp(to rules.Address) (*service, rules.Address) {
	if s := u.addresses[to]; s != nil {
		return s, to
	}
	return u.addresses[to.AsNodePort()], to.AsNodePort()
}

// admit gives a waiter a place and a deadline, or else ends it and reports that there is no room.
func (u *Unidler) admit(w *waiter) bool { return u.admitFor(w, w.service.HoldTimeout) }

func (u *Unidler) admitFor(w *waiter, timeout time.Duration) bool {
	s := w.service
	if !u.hasRoom(s, w.cost) {
		u.turnAway(w)
		return false
	}
	u.metrics.measure(s)
	w.since = u.config.Clock.Now()
	u.noteWanted(w)
	w.place = s.waiting.PushBack(w)
	u.take(s, w.cost)
	s.metrics.waiting.Inc()
	w.timer = u.after(timeout, func() {
		s.waitedInVain = s.waitedInVain || w.place != nil && !w.mayBeHealthCheck && !s.hasEndpoints()
		u.finish(w, timedOut)
	})
	u.consider(w)
	return true
}

func (u *Unidler) turnAway(w *waiter) {
	u.metrics.measure(w.service)
	u.callForPods(w)
	w.ended(refused)
}

// after calls do with the lock held. It is never called from within the clock, which may have a
// lock of its own.
func (u *Unidler) after(d time.Duration, do func()) clock.Timer {
	return u.config.Clock.AfterFunc(d, func() {
		go func() {
			u.mu.Lock()
			defer u.mu.Unlock()
			do()
		}()
	})
}

// finish gives a waiter its outcome, unless it has one.
func (u *Unidler) finish(w *waiter, o outcome) {
	if w.place == nil {
		return
	}
	s := w.service
	if !w.mayBeHealthCheck {
		s.lastWanted = u.config.Clock.Now()
	}
	s.waiting.Remove(w.place)
	w.place = nil
	w.timer.Stop()
	u.take(s, w.cost.negated())
	s.metrics.waiting.Dec()
	if o != superseded && o != healthCheck {
		s.metrics.held.Observe(u.config.Clock.Since(w.since).Seconds())
	}
	w.ended(o)
}

// review considers every waiter of a Service, in order of arrival.
func (u *Unidler) review(s *service) {
	for e := s.waiting.Front(); e != nil; {
		w := e.Value.(*waiter)
		e = e.Next()
		u.consider(w)
	}
}

// consider lets a waiter go if it can, and calls for pods if they are needed.
func (u *Unidler) consider(w *waiter) {
	s := w.service
	t, exists := s.targets[w.address]
	if !exists || t.refuses {
		u.finish(w, refused)
		return
	}
	if w.provisional && t.port != nil && len(s.destinations(w.address)) == 0 {
		u.finish(w, superseded)
		return
	}
	u.callForPods(w)
	if len(s.destinations(w.address)) > 0 {
		w.mayGo()
	} else if t.pool.Size() > 0 && s.releaseTimer == nil && !w.mayBeHealthCheck {
		// The delay is the controller's time to answer a call, so only a connection that has called begins it.
		var timer clock.Timer
		timer = u.after(s.ReleaseDelay, func() {
			if s.releaseTimer == timer {
				s.releaseDelayOver = true
				u.review(s)
			}
		})
		s.releaseTimer = timer
	}
}

// destinations returns the endpoints to which a connection may be released now.
func (s *service) destinations(address rules.Address) []netip.AddrPort {
	if s.ReleaseDelay > 0 && !s.releaseDelayOver {
		return nil
	}
	return s.targets[address].pool.Endpoints
}

// lacksPods reports whether a connection to a target calls for a wake.
func (s *service) lacksPods(t target) bool {
	return t.port == nil || s.ReleaseDelay > 0 || t.port.Hold != rules.NoHold && t.pool.Size() == 0
}

// relaysAt reports whether the rules lead an address to the unidler's port.
func (s *service) relaysAt(address rules.Address) bool {
	port := s.targets[address].port
	return port != nil && port.Hold == rules.Relay
}

// isAwakeAt reports whether a new connection to an address has no reason to wait.
func (s *service) isAwakeAt(address rules.Address) bool {
	return !s.lacksPods(s.targets[address]) && len(s.destinations(address)) > 0
}

func (s *service) needsPods() bool {
	for _, t := range s.targets {
		if s.lacksPods(t) {
			return true
		}
	}
	return false
}
