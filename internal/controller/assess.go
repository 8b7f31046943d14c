package controller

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

func refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

// unfit says why a Service cannot be put to sleep at all, or returns nil.
func (v *view) unfit(s *service) error {
	switch {
	case len(s.policy.Errors) > 0:
		return refusal{s.policy.Errors[0]}
	case !s.policy.OptedIn:
		return refuse("it has not opted in with %s or %s", annotation.IdleAfter, annotation.Unidle)
	case s.headless:
		return refuse("it has no cluster IP, so no connection could wake it")
	case s.noTargets != nil:
		return refusal{s.noTargets}
	}
	for _, r := range s.targets {
		if w := v.workloads[r]; w != nil {
			if err := v.tooMany(r, w.replicas); err != nil {
				return err
			}
		}
	}
	for _, w := range v.volumeDeleters {
		if slices.Contains(s.targets, w.ref()) || slices.Contains(s.targets, w.owner) {
			return refuse("scaling %s to zero would delete its volumes; set its persistentVolumeClaimRetentionPolicy.whenScaled to Retain", w.ref())
		}
	}
	for _, other := range v.siblings(s) {
		if !other.policy.Holds() && !other.headless {
			return refuse("Service %s uses the same workload and has not opted in", other.Name)
		}
	}
	return nil
}

func (l Limits) tooMany(r ref, replicas int32) error {
	if replicas > l.MaxWakeReplicas {
		return refuse("%s has %d replicas, and would wake with only %d (--max-wake-replicas)", r, replicas, l.MaxWakeReplicas)
	}
	return nil
}

func (s *service) asleep() bool { return s.policy.State.Asleep() }

// whyAwake says for each Service that is awake or settling why it must stay awake. Those that may
// sleep have a nil. busy adds reasons of the caller's.
func (v *view) whyAwake(f fleet, now time.Time, busy func(*service) error) map[*service]error {
	why := map[*service]error{}
	for _, s := range v.services {
		err := busy(s)
		if err == nil && (s.asleep() || !s.policy.State.Idled() && v.atZero(s)) {
			continue
		} else if err == nil {
			err = v.ownReason(s, f, now)
		}
		why[s] = err
	}
	v.spread(why)
	return why
}

func (v *view) ownReason(s *service, f fleet, now time.Time) error {
	state := s.policy.State
	switch unfit := v.unfit(s); {
	case unfit != nil:
		return unfit
	case state.Phase != "" && state.Phase != annotation.Settling:
		return fmt.Errorf("its phase is %s", state.Phase)
	case s.policy.IdleAfter == 0:
		return errors.New("it has no idle-after")
	case now.Before(state.AwakeUntil):
		return fmt.Errorf("something else scaled it up while it slept; left alone until %s", state.AwakeUntil.Format(time.RFC3339))
	}
	return f.inUse(s, now)
}

// spread keeps awake whatever shares a workload with, or is depended on by, a Service that has a
// reason. A cycle in which none has a reason of its own is left to sleep as one.
func (v *view) spread(why map[*service]error) {
	for again := true; again; {
		again = false
		for _, s := range v.services {
			if reason, awake := why[s]; !awake || reason != nil {
				continue
			}
			for _, other := range v.siblings(s) {
				if why[other] != nil && !other.headless {
					why[s], again = fmt.Errorf("Service %s, which uses the same workload, is awake", other.Name), true
				}
			}
			for _, other := range s.dependents {
				if why[other] != nil {
					why[s], again = fmt.Errorf("Service %s, which depends on it, is awake", other.Name), true
				}
			}
		}
	}
}
