package lifecycle

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

const (
	// othersIdleGrace is how long another tool may take from writing its state to scaling down.
	othersIdleGrace = 30 * time.Second
	// A sleep is undone if something else scales it up within undoTime, with no new pod template. A deploy
	// can look like that too, so it takes fightLength of them in a row to show a tool that restores replicas.
	undoTime    = 15 * time.Minute
	fightLength = 3
	// How long a Service is then left awake, and how long if its next sleep is undone as well.
	firstBackOff = time.Hour
	laterBackOff = 24 * time.Hour
)

// noticeOthersScaling wakes the sleeping Services whose workloads something else has scaled up.
func (d *decider) noticeOthersScaling() {
	const cause = "something else scaled it up"
	var scaledUp []*service
	for _, s := range d.services {
		if s.state() == Asleep && s.memory.wake == nil && s.pausedBy == nil && d.scaledUpByOthers(s) {
			scaledUp = append(scaledUp, s)
			d.startOneWake(s, cause)
			s.memory.wake.byOthers = true
			d.countUndoing(s)
		}
	}
	for _, s := range scaledUp {
		d.startWake(s, cause)
	}
}

func (d *decider) countUndoing(s *service) {
	m := s.memory
	m.undone++
	if d.now.Sub(s.stored.IdledAt) > undoTime || d.templatesOf(s) != m.templates {
		m.undone = 0
	}
}

func (v *view) templatesOf(s *service) (digest uint64) {
	for _, r := range s.sleepers() {
		if w := v.workloads[r]; w != nil {
			digest += w.Template
		}
	}
	return digest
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

// yield leaves a Service to whoever scaled it up, for one idle period or, to end a fight, for longer.
func (d *decider) yield(s *service, scaling scaling) {
	t := d.toAwake(s, scaling.owed)
	event := s.event(corev1.EventTypeNormal, WokeUp, "Awake, because something else scaled it up")
	if s.policy.IdleAfter > 0 && s.memory.undone >= fightLength {
		backOff := firstBackOff
		if s.memory.undone > fightLength {
			backOff = laterBackOff
		}
		until := later(d.now.Add(backOff), s.stored.AwakeUntil).UTC().Format(time.RFC3339)
		t[annotation.AwakeUntil] = until
		event = s.event(corev1.EventTypeWarning, ScaledUpByOthers, fmt.Sprintf(
			"Something else has scaled it up soon after %d sleeps in a row, so it stays awake until %s. Have that tool leave replicas alone, and remove the annotation %s",
			s.memory.undone, until, annotation.AwakeUntil))
	}
	d.move(s, t, Action{ForWake: true, events: []Event{event}})
}
