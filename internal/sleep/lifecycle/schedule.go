package lifecycle

import (
	"fmt"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// hasSchedule reports whether any windows apply to a Service, even ones that cannot be read.
func (s *service) hasSchedule() bool {
	return slices.ContainsFunc(s.withPassiveSiblings(), func(other *service) bool {
		return len(other.policy.Awake) > 0 || other.policy.BadSchedule
	})
}

// inWindow says until when a Service's schedule keeps it awake, or returns nil.
func (d *decider) inWindow(s *service) error {
	for _, other := range s.withPassiveSiblings() {
		window := other.policy.Awake.Next(d.now)
		if !window.Opens.IsZero() && !d.now.Before(window.Opens) {
			return fmt.Errorf("it is kept awake until %s, by the annotation %s", window.Closes.Format("Mon 15:04 MST"), annotation.Awake)
		}
	}
	return nil
}

// watchWindow has a decision made as the next window opens, or the present one closes.
func (d *decider) watchWindow(s *service) {
	window := s.policy.Awake.Next(d.now)
	if !d.before(window.Opens) {
		d.before(window.Closes)
	}
}
