package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A refusal is a reason to stay awake that only a change to the objects will lift. Unlike use, it
// is worth an Event.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

func refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

// A standing is what a Service has to say about a sleep, its own or that of a Service which it needs.
type standing int

const (
	// atRest is one that needs nothing, as nothing of it runs.
	atRest standing = iota
	// idle is one that runs, and may sleep.
	idle
	// needed is one that must stay awake. Its whyAwake says why.
	needed
)

// cannotSleep says why not even a person can put a Service to sleep, or returns nil.
func (d *decider) cannotSleep(s *service) error {
	if err := d.unfit(s); err != nil {
		return err
	}
	if job := d.unit.runningJob; job != nil && s.inUnit() {
		return fmt.Errorf("%s is running", job.Ref())
	}
	return d.inWindow(s)
}

// unfit says what in the objects keeps a Service from ever sleeping, or returns nil.
func (v *view) unfit(s *service) error {
	if s.pausedBy != nil {
		return s.whyPaused()
	}
	if err := cmp.Or(v.toldNever(s), s.keptByOperator, s.behindFrontEnd()); err != nil {
		return err
	}
	switch {
	case len(s.policy.Errors) > 0:
		return refusal{s.policy.Errors[0]}
	case s.unknown != nil:
		return refusal{s.unknown}
	case !s.policy.TakesPart():
		return refuse("it has not opted in with %s or %s", annotation.IdleAfter, annotation.Unidle)
	case s.headless:
		return refuse("it has no cluster IP, or is labelled headless, so no connection could wake it")
	case len(s.Spec.Ports) > 0 && len(s.policy.IgnoredPorts(s.Spec.Ports)) == len(s.Spec.Ports):
		return refuse("all of its ports are in %s, so no connection could wake it", annotation.IgnorePorts)
	case s.noTargets != nil:
		return refusal{s.noTargets}
	case s.targetsInDoubt != nil:
		return s.targetsInDoubt
	}
	if err := v.unfitWorkload(s); err != nil {
		return err
	}
	for _, other := range s.siblings {
		if other.passive && other.policy.BadSchedule {
			return refuse("the windows of Service %s cannot be read", other.Name)
		}
		if !other.policy.Holds() && !other.policy.Observe && !other.passive {
			return refuse("Service %s uses the same workload and has not opted in%s", other.Name, other.whyNotFollowing(s))
		}
	}
	return nil
}

func (s *service) whyNotFollowing(leader *service) string {
	for _, r := range s.targets {
		if !slices.Contains(leader.targets, r) {
			return fmt.Sprintf("; it does not follow, because it also serves %s", r)
		}
	}
	return ""
}

// toldNever says which annotation keeps a Service's workloads up, or returns nil.
func (v *view) toldNever(s *service) error {
	const never = "has " + annotation.IdleAfter + ": " + annotation.Never
	if s.policy.NeverSleeps {
		return errors.New("it " + never)
	}
	for _, other := range s.siblings {
		if other.policy.NeverSleeps {
			return fmt.Errorf("%s %s", s.callsSibling(other), never)
		}
	}
	for _, r := range slices.Concat(s.sleepers(), s.recorded) {
		if w := v.workloads[r]; w != nil && w.NeverSleeps {
			return fmt.Errorf("%s %s", r, never)
		}
	}
	return nil
}

func (v *view) unfitWorkload(s *service) error {
	sleepers := s.sleepers()
	if len(sleepers) > annotation.MaxListLength {
		return refuse("%d workloads would sleep with it, and it can record only %d", len(sleepers), annotation.MaxListLength)
	}
	for _, r := range sleepers {
		if w := v.workloads[r]; w != nil && w.Replicas > v.MaxWakeReplicas {
			return v.tooMany(r, w.Replicas)
		}
	}
	for _, w := range v.volumeDeleters {
		if slices.Contains(sleepers, w.Ref()) || slices.Contains(sleepers, w.Owner) {
			return refuse("scaling %s to zero would delete its volumes; set its persistentVolumeClaimRetentionPolicy.whenScaled to Retain", w.Ref())
		}
	}
	return cmp.Or(v.keptByStray(sleepers), v.unfitForKEDA(s))
}

func (l Limits) tooMany(r Ref, replicas int32) error {
	return refuse("%s has %d replicas, and would wake with only %d (--max-wake-replicas)", r, replicas, l.MaxWakeReplicas)
}

// judge gives every Service its standing.
func (d *decider) judge() {
	for _, s := range d.services {
		d.noteUse(s)
		switch {
		case s.pausedBy == nil && (s.memory.wake != nil || s.stored.Phase == annotation.Waking || s.failedToWake()):
			s.need(d.whyWaking(s))
		case s.state() == Asleep || s.state() == Down && !s.ready:
			s.standing = atRest
		default:
			s.standing = idle
			if err := d.ownReason(s); err != nil {
				s.need(err)
			}
		}
	}
	d.spread(func(s *service) bool { return s.standing == needed }, (*service).need)
}

func (s *service) need(why error) {
	s.standing = needed
	s.whyAwake = why
}

func (d *decider) ownReason(s *service) error {
	if s.wouldSleep() {
		return d.wouldWake(s)
	}
	if err := cmp.Or(d.cannotSleep(s), d.keptByObserved(s)); err != nil {
		return err
	}
	switch {
	case s.stored.Phase != annotation.NoPhase && s.stored.Phase != annotation.Settling:
		return fmt.Errorf("its phase is %s", s.stored.Phase)
	case s.policy.IdleAfter == 0:
		return errors.New("it has no idle-after")
	case d.before(s.stored.AwakeUntil):
		return fmt.Errorf("it is kept awake until %s, by the annotation %s", s.stored.AwakeUntil.Format(time.RFC3339), annotation.AwakeUntil)
	}
	if _, err := d.rolloutOf(s); err != nil {
		return err
	}
	if err := d.inUse(s); err != nil {
		return err
	}
	if s.state() != Awake {
		return nil
	}
	if s.inUnit() && d.unitUnknown != nil {
		return d.unitUnknown
	}
	return d.stillStarting(s)
}

// spread calls keep for each idle Service that shares a workload with, or is depended on by, one that is
// kept. keep must make it kept in turn. A cycle in which none is kept is left to sleep as one.
func (v *view) spread(kept func(*service) bool, keep func(s *service, why error)) {
	for again := true; again; {
		again = false
		for _, s := range v.services {
			if s.standing != idle || kept(s) {
				continue
			}
			if why := v.keptByOthers(s, kept); why != nil {
				keep(s, why)
				again = true
			}
		}
	}
}

func (v *view) keptByOthers(s *service, kept func(*service) bool) error {
	for _, other := range s.dependents {
		if kept(other) {
			return fmt.Errorf("Service %s, which depends on it, is awake", other.Name)
		}
	}
	for _, other := range s.siblings {
		switch {
		case !kept(other) || other.passive:
		case s.inUnit() && other.inUnit():
			return other.keepsUnitUp()
		default:
			return fmt.Errorf("%s is awake", s.callsSibling(other))
		}
	}
	return nil
}
