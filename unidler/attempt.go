package unidler

import (
	"context"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// answerTime is how long a SYN gets to reach the unidler's port and be answered. The kernel does both at
// once, but a policy enforcer may first look at it in user space.
const answerTime = 100 * time.Millisecond

// ServeLog follows the connections that the rules send to the unidler's port, by the log group that they
// name, until ctx ends. One that does not arrive still calls for pods, and its client's next SYN after the
// wake goes to one of them.
func (u *Unidler) ServeLog(ctx context.Context, group uint16) error {
	log, err := netfilter.OpenLog(group, headersLength)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = log.Close() })()
	select {
	case <-ctx.Done():
	case <-u.synced:
	}
	log.Listen(func(start []byte) {
		f, ok := parsePacket(start)
		u.mu.Lock()
		defer u.mu.Unlock()
		if ok && u.ctx.Err() == nil {
			u.tasks.Go(func() { u.followAttempt(f) })
		}
	})
	return nil
}

func (u *Unidler) followAttempt(f flow) {
	time.Sleep(answerTime)
	if !u.flows.ForgetUnanswered(f.client, f.to) {
		return
	}
	if warn := u.holdAttempt(f); warn != nil {
		warn()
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
	if u.attempts[f] {
		return u.warningOfBlock(s, f) // one SYN alone may have met a full backlog
	}
	u.attempts[f] = true
	w := &waiter{service: s, address: address, client: f.client.Addr(), cost: attemptCost}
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

func (u *Unidler) warningOfBlock(s *service, f flow) func() {
	if s.warnedOfBlock || u.config.Blocked == nil {
		return nil
	}
	s.warnedOfBlock = true
	uid := s.UID
	return func() { u.config.Blocked(s.name, uid, f.client.Addr()) }
}
