package lifecycle

import (
	"fmt"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A Command is what a person asks for. It decides nothing about any other Service, and never scales down:
// only the controller does, so that a sleep and a wake cannot cross.
type Command int

// The commands. Each is given again, with the memory and the results, until it has no more to do.
const (
	// NoCommand is the controller's work.
	NoCommand Command = iota
	// Describe only judges.
	Describe
	// Wake wakes the Services, and those that wake with them. It needs no controller.
	Wake
	// KeepAwake keeps the Services from sleeping by themselves until a time.
	KeepAwake
	// AbandonWake stops waiting for the pods of Services. A count that could not be restored stays.
	AbandonWake
	// RemovePlaceholders removes those of the Services, which another proxy would take for endpoints. A
	// controller makes them again for one that sleeps or wakes.
	RemovePlaceholders
	// RequestSleep asks the controller to put the Services to sleep, used or not.
	RequestSleep
	// WithdrawSleep takes that back, unless a controller has taken it up.
	WithdrawSleep
	// Leave removes all that a controller has written in the namespace. It takes no names.
	Leave
)

// Progress is how far the command Wake has got with a Service.
type Progress int

// The steps of Progress, in order.
const (
	NotAsked Progress = iota
	Scaling
	// Starting is a Service that is scaled up, and has no ready endpoint yet.
	Starting
	Woken
	// Failed is one that cannot be woken. The decision has an error for it.
	Failed
)

func (d *decider) obey(in Input) {
	var named []*service
	for _, name := range in.Names {
		if s := d.byName[name]; s != nil {
			named = append(named, s)
		} else {
			d.fail("there is no Service %s/%s", d.namespace, name)
		}
	}
	switch d.command {
	case Describe:
		d.judge()
	case Wake:
		d.wakeByHand(named)
	case KeepAwake:
		d.each(named, func(s *service) { d.keepAwake(s, in.Until) })
	case AbandonWake:
		d.each(named, d.abandonWake)
	case RemovePlaceholders:
		d.each(named, func(s *service) { d.removePlaceholders(s) })
	case RequestSleep:
		d.each(named, d.requestSleep)
	case WithdrawSleep:
		d.each(named, d.withdrawSleep)
	case Leave:
		d.each(d.services, d.leave)
		d.removeUnitPods(in.Unit)
	case NoCommand:
	}
}

func (d *decider) fail(format string, args ...any) {
	d.out.Errors = append(d.out.Errors, fmt.Errorf(format, args...))
}

// giveUp reports whether a request for a Service has failed. A command does not try again.
func (d *decider) giveUp(s *service) bool {
	if s.failure != nil {
		s.memory.givenUp = true
		d.fail("Service %s: %w", s.key(), s.failure)
	}
	return s.memory.givenUp
}

func (d *decider) each(services []*service, step func(*service)) {
	for _, s := range services {
		if !d.giveUp(s) {
			step(s)
		}
	}
}

func (d *decider) mayWakeByHand(s *service) bool {
	switch {
	case s.pausedBy != nil:
		d.fail("Service %s cannot wake: %w", s.key(), s.whyPaused())
	case !s.policy.Holds() && !s.owesReplicas():
		d.fail("Service %s has not opted in, and is not asleep", s.key())
	default:
		return true
	}
	return false
}

// keepAwake leaves it to the command Wake to name a Service that cannot be woken.
func (d *decider) keepAwake(s *service, until time.Time) {
	if s.policy.Holds() && s.pausedBy == nil {
		d.move(s, transition{annotation.AwakeUntil: until.UTC().Format(time.RFC3339)}, Action{})
	}
}

func (d *decider) wakeByHand(named []*service) {
	for _, first := range named {
		if first.memory.asked {
			continue
		}
		if !d.mayWakeByHand(first) {
			continue
		}
		for _, s := range d.wakesWith(first) {
			s.memory.asked = true
			d.startOneWake(s, "it was asked to wake")
		}
	}
	for _, s := range d.services {
		if s.memory.asked && d.mayWakeByHand(s) {
			s.progress = d.continueWakeByHand(s)
		}
	}
}

func (d *decider) continueWakeByHand(s *service) Progress {
	if w := s.memory.wake; w != nil && !s.memory.givenUp {
		d.continueWake(s, w)
	}
	if d.giveUp(s) {
		return Failed
	}
	w := s.memory.wake
	if w == nil {
		if s.stored.Own || d.removePlaceholders(s) {
			return Woken
		}
		return Starting
	}
	goals, _ := d.goals(s)
	down := slices.ContainsFunc(goals, func(g goal) bool {
		up, _ := d.stepUp(g, w.checkFrom)
		return !up
	})
	if down || s.stored.Idled() && s.state() != Waking {
		return Scaling
	}
	return Starting
}

func (d *decider) abandonWake(s *service) {
	if s.state() == Waking {
		d.move(s, d.toAwake(s, d.stillDown(s)), Action{})
	}
}

// stillDown returns the recorded targets that are not known to be up, or gone.
func (d *decider) stillDown(s *service) (down []annotation.Target) {
	for _, t := range s.stored.Targets {
		r, err := d.refOf(t)
		if err != nil || d.knownAtZero(r) || !r.Watched() && !s.ready {
			down = append(down, t)
		}
	}
	return down
}

func (d *decider) requestSleep(s *service) {
	if s.state() == Asleep || s.inUnit() && !s.sleepsWithUnit() {
		return
	}
	if err := d.cannotBeForced(s); err != nil {
		d.fail("Service %s cannot sleep: %w", s.key(), err)
		return
	}
	d.move(s, toPhase(annotation.Requested), Action{})
}

func (d *decider) withdrawSleep(s *service) {
	if s.stored.Phase == annotation.Requested {
		d.move(s, s.withoutRequest(), Action{})
	}
}

func (d *decider) leave(s *service) {
	for _, t := range d.stillDown(s) {
		lost := fmt.Errorf("%s %s/%s may not be up; it had %d replicas, so scale it to that yourself", t.Kind, s.Namespace, t.Name, t.Replicas)
		if r, _ := d.refOf(t); r.IsCronJob() || r.IsScaledObject() {
			lost = fmt.Errorf("%s %s/%s is still paused, so resume it yourself", t.Kind, s.Namespace, t.Name)
		}
		d.out.LostCounts = append(d.out.LostCounts, lost)
	}
	d.removePlaceholders(s)
	removal := transition{}
	for _, key := range annotation.StateKeys {
		removal[key] = ""
	}
	d.move(s, removal, Action{})
}
