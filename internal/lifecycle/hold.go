package lifecycle

import (
	"maps"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// tidy keeps current what stands beside a Service's state: the way to hold it, the counts to return
// with, and its placeholders.
func (d *decider) tidy(s *service) {
	d.move(s, d.keepCounts(s, transition{annotation.HoldChosen: d.holdToChoose(s)}), Action{})
	d.setPlaceholders(s, d.wantedPlaceholders(s))
	if err := s.bypassingFrontEnd(); err != nil && s.policy.OptedIn {
		d.warn(s, FrontEndCannotWake, err)
	}
}

func (v *view) holdIsChosen(s *service) bool {
	return s.Annotations[annotation.HoldChosen] == v.holdToChoose(s)
}

// holdToChoose returns the value that hold-chosen should have, or "" for none.
func (v *view) holdToChoose(s *service) string {
	if !s.policy.Holds() || s.policy.OwnerChoseHold {
		return ""
	}
	if slices.ContainsFunc(v.policies, func(p *networkingv1.NetworkPolicy) bool { return v.maySelect(p, s) }) {
		return rules.Packet.String()
	}
	return rules.Relay.String()
}

// maySelect reports whether a policy may select a Service's pods. Where their labels are unknown, any may.
func (v *view) maySelect(p *networkingv1.NetworkPolicy, s *service) bool {
	selector, err := metav1.LabelSelectorAsSelector(&p.Spec.PodSelector)
	if err != nil || len(s.uses) == 0 {
		return true
	}
	return slices.ContainsFunc(s.uses, func(r Ref) bool {
		w := v.workloads[r]
		if w == nil || w.PodLabels == nil {
			return true
		}
		both := labels.Set{}
		maps.Copy(both, s.Spec.Selector)
		maps.Copy(both, w.PodLabels)
		return selector.Matches(both) || selector.Matches(w.PodLabels)
	})
}
