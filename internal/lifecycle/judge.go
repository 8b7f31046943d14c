package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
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

// unfit says why a Service cannot be put to sleep at all, or returns nil.
func (v *view) unfit(s *service) error {
	switch {
	case s.pausedBy != nil:
		return s.whyPaused()
	case len(s.policy.Errors) > 0:
		return refusal{s.policy.Errors[0]}
	case s.unknown != nil:
		return refusal{s.unknown}
	case !s.policy.OptedIn:
		return refuse("it has not opted in with %s or %s", annotation.IdleAfter, annotation.Unidle)
	case s.headless:
		return refuse("it has no cluster IP, or is labelled headless, so no connection could wake it")
	case s.noTargets != nil:
		return refusal{s.noTargets}
	case s.targetsInDoubt != nil:
		return s.targetsInDoubt
	}
	for _, r := range s.targets {
		if w := v.workloads[r]; w != nil && w.Replicas > v.MaxWakeReplicas {
			return v.tooMany(r, w.Replicas)
		}
	}
	for _, w := range v.volumeDeleters {
		if slices.Contains(s.targets, w.Ref()) || slices.Contains(s.targets, w.Owner) {
			return refuse("scaling %s to zero would delete its volumes; set its persistentVolumeClaimRetentionPolicy.whenScaled to Retain", w.Ref())
		}
	}
	for _, other := range v.siblings(s) {
		if !other.policy.Holds() && !other.headless {
			return refuse("Service %s uses the same workload and has not opted in", other.Name)
		}
	}
	return nil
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
	if err := d.unfit(s); err != nil {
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
	if s.state() == Awake {
		return d.stillStarting(s)
	}
	return nil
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
	for _, other := range v.siblings(s) {
		if kept(other) && !other.headless {
			return fmt.Errorf("Service %s, which uses the same workload, is awake", other.Name)
		}
	}
	return nil
}
