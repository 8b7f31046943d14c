package lifecycle

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

const (
	// othersIdleGrace is how long another tool may take from writing its state to scaling down.
	othersIdleGrace = 30 * time.Second
	// How long a Service is left awake after something else scaled it up, and after that happened twice running.
	firstBackOff = time.Hour
	laterBackOff = 24 * time.Hour
)

// noticeOthersScaling wakes the sleeping Services whose workloads something else has scaled up.
func (d *decider) noticeOthersScaling() {
	const cause = "something else scaled it up"
	var scaledUp []*service
	for _, s := range d.services {
		if s.state() == Asleep && s.memory.wake == nil && d.scaledUpByOthers(s) {
			scaledUp = append(scaledUp, s)
			d.startOneWake(s, cause)
			s.memory.wake.byOthers = true
		}
	}
	for _, s := range scaledUp {
		d.startWake(s, cause)
	}
}

func (d *decider) scaledUpByOthers(s *service) bool {
	goals, _ := d.goals(s)
	up := len(goals) == 0 && s.ready
	unsure := false
	for _, g := range goals {
		if d.knownAtZero(g.Ref) || !g.Watched() && !s.ready {
			continue
		}
		// The cache may not have seen the sleep yet.
		count, read := d.readSince(g.Ref, later(s.memory.since, d.now.Add(-recheckPeriod)))
		if read {
			up = up || count.Replicas > 0
			d.lookAgain(d.now.Add(recheckPeriod))
		} else {
			unsure = true
			d.do(Action{Request: ReadScale{g.Ref}, service: s.Name})
		}
	}
	if !up {
		s.memory.wasAtZero = s.memory.wasAtZero || !unsure
		return false
	}
	return s.stored.Own || s.memory.wasAtZero || !d.before(s.memory.since.Add(othersIdleGrace))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// yield leaves a Service to whoever scaled it up. Scaling it down again would only start a fight.
func (d *decider) yield(s *service, scaling scaling) {
	t := toAwake(scaling.owed)
	t[annotation.AwakeUntil] = ""
	event := s.event(corev1.EventTypeNormal, WokeUp, "Awake, because something else scaled it up")
	if s.policy.IdleAfter > 0 {
		backOff := firstBackOff
		if !s.stored.AwakeUntil.IsZero() {
			backOff = laterBackOff
		}
		until := d.now.Add(backOff).UTC().Format(time.RFC3339)
		t[annotation.AwakeUntil] = until
		event = s.event(corev1.EventTypeWarning, ScaledUpByOthers, fmt.Sprintf(
			"Something else scaled it up while it slept, so it stays awake until %s. Have that tool leave replicas alone, and remove the annotation %s",
			until, annotation.AwakeUntil))
	}
	d.move(s, t, Action{ForWake: true, events: []Event{event}})
}
