package lifecycle

import (
	"fmt"
	"slices"
)

// wouldSleep reports whether a Service that is only observed is recorded as asleep.
func (s *service) wouldSleep() bool {
	return s.policy.Observe && !s.stored.Idled() && !s.savings().AsleepSince.IsZero()
}

// wouldWake says what would have ended a real sleep, or returns nil. A node that is slow to report would not.
func (d *decider) wouldWake(s *service) error {
	if err := d.cannotSleep(s); err != nil {
		return err
	}
	if rollout, err := d.rolloutOf(s); rollout.Phase >= RollingOut {
		return err
	}
	return d.objection(s)
}

// keptByObserved says why a Service that has opted in must leave its pods to one that is only observed.
func (v *view) keptByObserved(s *service) error {
	for _, other := range slices.Concat(s.siblings, s.dependents) {
		if other.policy.Observe && !s.policy.Observe {
			return fmt.Errorf("Service %s needs it, and is only observed", other.Name)
		}
	}
	return nil
}

// observe records the sleeps that Services would have had.
func (d *decider) observe() {
	for _, s := range d.services {
		switch {
		case !s.policy.Observe || s.stored.Idled():
		case s.standing == idle:
			d.move(s, transition{}.withSavings(s.savings().Begin(d.now)), Action{})
		case s.wouldSleep():
			s.memory.idleSince = d.now
			d.move(s, transition{}.withSavings(s.savings().End(d.now)), Action{})
		}
	}
}
