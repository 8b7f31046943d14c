package unidler

import (
	"context"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// answerTime is how long a SYN gets to reach the unidler's port and be answered. The kernel does both at
	// once, but a policy enforcer may first look at it in user space.
	answerTime = 100 * time.Millisecond
	// maxUnchecked bounds the attempts that wait for that time to pass. The rules let a namespace log far fewer.
	maxUnchecked = 1 << 14
)

// An attempt is a SYN that the rules sent to the unidler's port.
type attempt struct {
	flow
	seen time.Time
}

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
	unchecked := make(chan attempt, maxUnchecked)
	var checker sync.WaitGroup
	checker.Go(func() { u.checkAttempts(ctx, unchecked) })
	log.Listen(func(start []byte) {
		if f, ok := parsePacket(start); ok && isSYN(start) {
			select {
			case unchecked <- attempt{f, time.Now()}:
			default:
			}
		}
	})
	close(unchecked)
	checker.Wait()
	return nil
}

func (u *Unidler) checkAttempts(ctx context.Context, unchecked <-chan attempt) {
	var flows conntrack.Finder
	defer flows.Close()
	for a := range unchecked {
		if ctx.Err() != nil {
			return
		}
		time.Sleep(answerTime - time.Since(a.seen))
		if !flows.ForgetUnanswered(a.client, a.to) {
			continue
		}
		if warn := u.holdAttempt(a.flow); warn != nil {
			warn()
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
		delete(u.attempts, f)
		w.ended = func(outcome) {}
		u.finish(w, abandoned)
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
