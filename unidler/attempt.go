package unidler

import (
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// answerTime is how long a SYN gets to reach the unidler's port and be answered. The kernel does both at
	// once, but a policy enforcer may first look at it in user space.
	answerTime = 100 * time.Millisecond
	// maxUnchecked bounds the attempts that wait for that time to pass. The rules let a namespace queue far fewer.
	maxUnchecked = 1 << 14
)

// An attempt is a SYN that the rules sent to the unidler's port.
type attempt struct {
	flow
	seen time.Time
}

func (q *Queue) noteAttempt(f flow) {
	select {
	case q.unchecked <- attempt{f, time.Now()}:
	default:
	}
}

// checkAttempts follows the connections to the unidler's port, until the queue is closed. One that does not
// arrive still calls for pods, and its client's next SYN after the wake goes to one of them.
func (q *Queue) checkAttempts() {
	for {
		select {
		case <-q.closing:
			return
		case a := <-q.unchecked:
			time.Sleep(answerTime - time.Since(a.seen))
			if !q.flows.ForgetUnanswered(a.client, a.to) {
				continue
			}
			if warn := q.unidler.holdAttempt(a.flow); warn != nil {
				warn()
			}
		}
	}
}

// holdAttempt gives a connection that did not arrive a waiter. It returns what to do without the lock, or nil.
func (u *Unidler) holdAttempt(f flow) (warn func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	s, address := u.lookUp(f.to)
	if s == nil {
		return nil
	}
	if u.attempts[f] != nil {
		return u.warningOfBlock(s, f) // one SYN alone may have met a full backlog
	}
	w := &waiter{service: s, address: address, client: f.client.Addr(), cost: attemptCost}
	u.attempts[f] = w
	w.mayGo = func() {
		if s.targets[address].port.Hold != rules.Relay {
			u.finish(w, blocked)
		}
	}
	w.ended = func(o outcome) {
		delete(u.attempts, f)
		s.metrics.count(o)
	}
	u.admit(w)
	return nil
}

// dropAttempt ends the waiter, if there is one, of a connection whose later SYN has arrived. Its socket is counted instead.
func (u *Unidler) dropAttempt(f flow) {
	if w := u.attempts[f]; w != nil {
		u.finish(w, superseded)
	}
}

func (u *Unidler) warningOfBlock(s *service, f flow) func() {
	if s.warnedOfBlock || u.config.Blocked == nil {
		return nil
	}
	s.warnedOfBlock = true
	uid := s.UID
	return func() { u.config.Blocked(s.name, uid, f.client.Addr()) }
}
