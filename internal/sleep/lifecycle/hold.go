package lifecycle

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// tidy keeps current what stands beside a Service's state: its defaults, the way to hold and release it,
// the counts to return with, its savings, whether it is well, and its placeholders.
func (d *decider) tidy(s *service) {
	d.move(s, s.withFailure(d.keepSavings(s, d.keepCounts(s, d.wayToHold(s)))), Action{})
	d.setPlaceholders(s, d.wantedPlaceholders(s))
	if err := s.behindFrontEnd(); err != nil && s.policy.OptedIn {
		d.warn(s, FrontEndCannotWake, err)
	}
	if err := d.lacksRelay(s); err != nil {
		d.warn(s, NeedsRelay, err)
	}
}

// wayToHold returns what the nodes must have been told before a Service sleeps.
func (v *view) wayToHold(s *service) transition {
	t := s.inheritance()
	t[annotation.HoldChosen] = v.holdToChoose(s)
	t[annotation.ReadinessProbes] = v.probesToPublish(s)
	return t
}

func (v *view) holdIsChosen(s *service) bool {
	for key, value := range v.wayToHold(s) {
		if s.Annotations[key] != value {
			return false
		}
	}
	return true
}

// holdToChoose returns the value that hold-chosen should have, or "" for none. A relay comes from the node.
// That takes it past a NetworkPolicy, and a database, as StatefulSets mostly are, admits clients by address.
// In a unit, the connections that its pods open as they wake would look like use for as long as they last.
func (v *view) holdToChoose(s *service) string {
	if !s.policy.Holds() || s.policy.OwnerChoseHold {
		return ""
	}
	suitsPackets := s.inUnit() || slices.ContainsFunc(s.uses, func(r Ref) bool { return r.Kind == statefulSets })
	if suitsPackets && !s.wantsRelay() || v.mayBeGuarded(s) {
		return rules.Packet.String()
	}
	return rules.Relay.String()
}
