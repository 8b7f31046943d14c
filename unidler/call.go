package unidler

import (
	"context"
	"math"
	"math/rand/v2"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// callTimeout keeps a write that hangs from holding up its retry.
	callTimeout = 5 * time.Second
	// minAttempts is how often a first write is tried though nothing waits any more.
	minAttempts = 5
)

var (
	repeatBackoff = wait.Backoff{Duration: 2 * time.Second, Factor: 2, Cap: 16 * time.Second, Steps: math.MaxInt}
	retryBackoff  = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Cap: 16 * time.Second, Steps: math.MaxInt}
)

// A Call is one node's call for a Service's pods. It is repeated, with back-off, while anything waits.
type Call struct {
	Service rules.Name
	UID     types.UID
	// Client is the one whose connection began the call, and To is where that connection went.
	Client netip.Addr
	To     rules.Address
	// ID is the same for repeats of one call, which Count numbers from 1.
	ID    uint64
	Count int32
	// At is in whole seconds, not before the Service was idled, and later than the last one.
	At time.Time
}

// A caller is the state of a Service's calls for pods.
type caller struct {
	// stop ends the call that is being repeated. It is nil if there is none.
	stop context.CancelFunc
	// newConnection is set if one has come since the last repeat.
	newConnection bool
	last          time.Time
}

func (c *caller) end() {
	if c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

// callForPods notes a connection, and starts a call if pods are lacking.
func (u *Unidler) callForPods(w *waiter) {
	s := w.service
	if !s.lacksPods(s.targets[w.address]) || w.mayBeHealthCheck {
		return
	}
	s.caller.newConnection = true
	if s.caller.stop == nil && u.ctx.Err() == nil {
		klog.InfoS("Holding connections; the Service needs pods", "service", s.name, "client", w.client)
		var ctx context.Context
		ctx, s.caller.stop = context.WithCancel(u.ctx)
		call := Call{Client: w.client, To: w.address, ID: rand.Uint64(), Count: 1}
		u.tasks.Go(func() { u.repeatCall(ctx, s, call) })
	}
}

func (u *Unidler) repeatCall(ctx context.Context, s *service, call Call) {
	repeat := repeatBackoff
	retry := retryBackoff
	for attempt := 1; u.prepare(ctx, s, &call, call.Count == 1 && attempt <= minAttempts); attempt++ {
		var pause time.Duration
		if err := u.send(call); err != nil {
			klog.ErrorS(err, "Could not ask for pods; trying again", "service", call.Service)
			pause = retry.Step()
		} else {
			pause = repeat.Step()
			retry = retryBackoff
			call.Count++
		}
		timer := u.config.Clock.NewTimer(pause)
		select {
		case <-ctx.Done():
			timer.Stop()
		case <-timer.C():
		}
	}
}

// prepare fills in the next repeat, or ends the call.
func (u *Unidler) prepare(ctx context.Context, s *service, call *Call, owed bool) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if ctx.Err() != nil {
		return false
	}
	if !owed && !s.caller.newConnection && s.waiting.Len() == 0 {
		s.caller.end()
		return false
	}
	// OpenShift's controller ignores an Event that is from before the Service was idled, or is no
	// later than the last one. This node's clock may be behind.
	at := u.config.Clock.Now().Truncate(time.Second)
	for _, floor := range []time.Time{s.IdledAt.Add(time.Second - 1).Truncate(time.Second), s.caller.last.Add(time.Second)} {
		if at.Before(floor) {
			at = floor
		}
	}
	call.Service = s.name
	call.UID = s.UID
	call.At = at
	s.caller.last = at
	s.caller.newConnection = false
	return true
}

func (u *Unidler) send(call Call) error {
	if u.config.Call == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(u.ctx, callTimeout)
	defer cancel()
	return u.config.Call(ctx, call)
}
