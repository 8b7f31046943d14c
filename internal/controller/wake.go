package controller

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

const (
	// doomedWait bounds the wait for the endpoints of a workload at zero to go. If it were scaled up
	// at once, they would pass for the new pods, and connections would be released to them.
	doomedWait = 3 * time.Second
	// foreignIdleGrace is how long another tool may take from writing its state to scaling down.
	foreignIdleGrace = 30 * time.Second
	// How long a Service is left awake after something else scaled it up, and after that happened
	// twice running.
	firstBackOff, laterBackOff = time.Hour, 24 * time.Hour
)

// A demand is a NeedPods Event. It is only a hint: anyone in the namespace can write one.
type demand struct {
	// old is set for an Event that was there before the controller started, with its time.
	old time.Time
}

// counts reports whether a demand is for the Service's present sleep.
func (d demand) counts(s *service, now time.Time) bool {
	if d.old.IsZero() {
		return true
	}
	// Whatever still waits will be repeated, so a doubtful one can be left.
	return s.policy.State.Idled() && !d.old.Before(s.policy.State.IdledAt.Truncate(time.Second)) && d.old.Before(now.Add(time.Minute))
}

// A wake is one that is under way.
type wake struct {
	// raised is when it last scaled a workload up, or else when it began.
	began, raised time.Time
	cause         string
	// scaled is set once the workloads are up. They are not scaled again without a new demand.
	scaled, timedOut bool
	// foreign is set if something else scaled them.
	foreign bool
}

// startWakes notes the wakes that are called for, and returns all that can go ahead.
func (p *pass) startWakes(ctx context.Context, demands map[string]demand) (waking []*service) {
	for _, s := range p.services {
		state := s.policy.State
		d, demanded := demands[s.Name]
		switch {
		case demanded && s.policy.Holds() && d.counts(s, p.now):
			p.startWake(s, "a connection is waiting")
		case state.Phase == annotation.Requested:
			p.memory(s).wake = nil
		case p.memory(s).wake != nil:
		case state.Phase == annotation.Waking:
			p.startWake(s, "it was asked to wake")
		case state.Own && !s.policy.OptedIn:
			p.startWake(s, "it is no longer opted in")
		}
	}
	var suspects []*service
	for _, s := range p.services {
		if s.asleep() && p.memory(s).wake == nil {
			suspects = append(suspects, s)
		}
	}
	p.each(ctx, suspects, p.lookForForeignWake)
	for _, s := range suspects {
		if w := p.memory(s).wake; w != nil && w.foreign {
			p.startWake(s, w.cause)
		}
	}
	for _, s := range p.services {
		// A forced sleep is finished first; the demand keeps.
		if state := s.policy.State; p.memory(s).wake != nil && state.Phase != annotation.Requested && !state.Forced() {
			waking = append(waking, s)
		}
	}
	return waking
}

func (p *pass) startWake(first *service, cause string) {
	for _, s := range p.wakesWith(first) {
		m := p.memory(s)
		if s != first && s.ready && !s.policy.State.Idled() {
			continue
		} else if m.wake == nil {
			m.wake = &wake{began: p.now, raised: p.now, cause: cause}
			if s != first {
				m.wake.cause = "it wakes with Service " + first.Name
			}
		}
		m.wake.scaled = false
	}
}

// lookForForeignWake notices a sleeping Service whose workload something else has scaled up.
func (p *pass) lookForForeignWake(ctx context.Context, s *service) error {
	m := p.memory(s)
	goals, _ := p.goals(s)
	up := len(goals) == 0 && s.ready
	for _, g := range goals {
		if cached := p.workloads[g.ref]; cached != nil && cached.replicas == 0 || cached == nil && !s.ready {
			continue
		}
		// The cache may not have seen our own write yet.
		live, err := p.scaler.get(ctx, s.Namespace, g.ref)
		if err != nil {
			return err
		}
		up = up || live.replicas > 0
	}
	if wait := m.since.Add(foreignIdleGrace).Sub(p.now); !up {
		m.wasAtZero = true
	} else if s.policy.State.Own || m.wasAtZero || wait <= 0 {
		m.wake = &wake{began: p.now, cause: "something else scaled it up", foreign: true}
	} else {
		p.lookAgain(wait)
	}
	return nil
}

func (p *pass) scaleUp(ctx context.Context, s *service) error {
	w := p.memory(s).wake
	if w.scaled {
		return nil
	}
	goals, refused := p.goals(s)
	if refused != nil {
		p.warn(s, "WakeRefused", refused)
	}
	if wait := w.began.Add(doomedWait).Sub(p.now); wait > 0 && s.ready && s.policy.State.Idled() && !w.foreign {
		for _, g := range goals {
			if live, err := p.scaler.get(ctx, s.Namespace, g.ref); err != nil || live.replicas == 0 {
				p.lookAgain(wait)
				return err
			}
		}
	}
	scaled, err := p.Client.scaleUp(ctx, p.view, s, goals)
	if len(scaled) > 0 {
		w.raised, w.timedOut = p.now, false
		p.event(s, corev1.EventTypeNormal, "Waking", "Scaled %s, because %s", strings.Join(scaled, " and "), w.cause)
	}
	if w.scaled = err == nil; err != nil {
		p.warn(s, "WakeFailed", err)
	}
	return err
}

// finishWake clears the state once a real endpoint is ready.
func (p *pass) finishWake(ctx context.Context, s *service) error {
	m := p.memory(s)
	w, state := m.wake, s.policy.State
	hasState := state.Idled() || state.Phase == annotation.Waking
	deadline := w.raised.Add(s.policy.HoldTimeout)
	switch {
	case !w.scaled:
		return nil
	case w.foreign:
		return p.yield(ctx, s)
	case s.ready:
		if hasState {
			if err := p.clearState(ctx, s, ""); err != nil {
				return err
			}
			p.event(s, corev1.EventTypeNormal, "Awake", "Awake, because %s", w.cause)
			p.metrics.wakeSeconds.Observe(time.Since(w.began).Seconds())
		}
		p.woke(s)
		return nil
	case p.now.Before(deadline):
		p.lookAgain(deadline.Sub(p.now))
	case !w.timedOut:
		w.timedOut = true
		p.warn(s, "WakeTimedOut", fmt.Errorf("no endpoint became ready within %v of a wake", s.policy.HoldTimeout))
		p.metrics.wakeTimeouts.Inc()
	}
	if w.timedOut && (!state.Idled() || p.atZero(s)) {
		m.wake = nil
		return p.setPhase(ctx, s, "")
	} else if state.Idled() {
		// With this in the API, the next controller does not take our scaling for someone else's.
		return p.setPhase(ctx, s, annotation.Waking)
	}
	return nil
}

func (p *pass) woke(s *service) {
	m := p.memory(s)
	m.wake, m.lastWarning, m.notBefore = nil, "", time.Now().Add(s.policy.IdleAfter)
}

// yield leaves a Service to whoever scaled it up. Scaling it down again would only start a fight.
func (p *pass) yield(ctx context.Context, s *service) error {
	backOff := firstBackOff
	if !s.policy.State.AwakeUntil.IsZero() {
		backOff = laterBackOff
	}
	until := ""
	if s.policy.IdleAfter > 0 {
		until = p.now.Add(backOff).UTC().Format(time.RFC3339)
	}
	if err := p.clearState(ctx, s, until); err != nil {
		// The Service was stale, perhaps. The next pass judges afresh.
		p.memory(s).wake = nil
		return err
	}
	p.woke(s)
	if until == "" {
		p.event(s, corev1.EventTypeNormal, "Awake", "Awake, because something else scaled it up")
	} else {
		p.event(s, corev1.EventTypeWarning, "ScaledUpByOthers", "Something else scaled it up while it slept, so it stays awake until %s. Have that tool leave replicas alone, and remove the annotation %s", until, annotation.AwakeUntil)
	}
	return nil
}
