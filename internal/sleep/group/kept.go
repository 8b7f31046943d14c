package group

import (
	"cmp"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// This file says which workloads go on running, whatever their Services and their Namespace say.

// A Refusal says why something must not sleep, and what would let it.
type Refusal struct{ Cause, Remedy string }

// maySleep reports false for a workload that goes on running.
func (n *Namespace) maySleep(r workload.Ref) bool {
	return !n.NeverSleeps(r) && n.whyKept(r) == nil
}

// NeverSleeps reports whether a workload has idle-after: never.
func (n *Namespace) NeverSleeps(r workload.Ref) bool {
	return slices.ContainsFunc(n.Parts(r), func(w *workload.Workload) bool { return w.NeverSleeps })
}

// Annotatable returns the workloads whose annotations speak for the group: its sleepers, and its other CronJobs.
func (g *Group) Annotatable() []workload.Ref {
	refs := slices.Clip(g.Sleepers)
	for _, w := range g.Jobs {
		if w.Kind == workload.CronJob {
			refs = append(refs, w.Ref())
		}
	}
	return refs
}

// WindowsOf returns those of a workload's own annotations.
func (n *Namespace) WindowsOf(r workload.Ref) (windows annotation.Schedule) {
	for _, w := range n.Parts(r) {
		windows = append(windows, w.Awake...)
	}
	return windows
}

// whyKept returns nil for a workload that may sleep, but for idle-after: never.
func (n *Namespace) whyKept(r workload.Ref) *Refusal {
	if w := n.Operated[r]; w != nil {
		return &Refusal{Cause: w.ControlledBy()}
	}
	return cmp.Or(n.MustRun(r), n.LosesData(r), n.AsksToStay(r))
}

// MustRun returns nil unless the definition of a workload's kind says that it must not sleep as it is.
func (n *Namespace) MustRun(r workload.Ref) *Refusal {
	for _, w := range n.Parts(r) {
		if w.MustRun != "" {
			return &Refusal{Cause: w.Ref().String() + " " + w.MustRun}
		}
	}
	return nil
}

// LosesData returns nil unless a workload's pods keep data that ends with them, and nobody has said that it may go.
func (n *Namespace) LosesData(r workload.Ref) *Refusal {
	for _, w := range n.Parts(r) {
		if w.LocalData.Where == "" {
			continue
		}
		if discards := n.TreatmentOf(r).DiscardsData; discards == annotation.No || discards == annotation.Unset && !w.LocalData.MayGo {
			return &Refusal{
				Cause:  fmt.Sprintf("%s may have data in %s", r, w.LocalData.Where),
				Remedy: fmt.Sprintf("use a PersistentVolumeClaim, or set %s: discard", annotation.LocalData),
			}
		}
	}
	return nil
}

// AsksToStay returns nil unless a workload's pod template asks node autoscalers not to stop its pods.
func (n *Namespace) AsksToStay(r workload.Ref) *Refusal {
	for _, w := range n.Parts(r) {
		if w.DoNotDisrupt != "" {
			return &Refusal{fmt.Sprintf("the pods of %s ask not to be disrupted, by %s", r, w.DoNotDisrupt), "remove that annotation from its pod template"}
		}
	}
	return nil
}

// TreatmentOf takes each setting from the first that has it: the workload, its Services, or the Namespace. Among
// Services the most careful wins.
func (n *Namespace) TreatmentOf(r workload.Ref) (t annotation.Treatment) {
	for _, w := range n.Parts(r) {
		t = t.Or(w.Treatment)
	}
	var ofServices annotation.Treatment
	for _, s := range n.users[r] {
		own := s.ownPolicy
		if n.objects.Settings == nil {
			own = annotation.Parse(s.Annotations)
		}
		ofServices = ofServices.Safer(own.Treatment)
	}
	return t.Or(ofServices).Or(n.defaults.Treatment)
}

// KeptRunning says which workloads go on running while a unit sleeps and why, in order. It leaves out those that
// have idle-after: never, as their owner knows.
func (g *Group) KeptRunning() (kept []*Refusal) {
	if !g.IsUnit {
		return nil
	}
	for _, w := range g.ordered {
		r := w.Ref()
		runs := w.Replicas > 0 && (w.HasPods() || w.Kind == workload.CronJob) && g.TopOf(r) == r
		if why := g.whyKept(r); why != nil && runs && !w.NeverSleeps && !g.Sleeps(r) && !g.Sleeps(g.TopOf(w.Owner)) {
			kept = append(kept, why)
		}
	}
	return kept
}

// LeftRunning says which workloads are in none of some groups and why, in order.
func (n *Namespace) LeftRunning(groups []*Group) (left []*Refusal) {
	grouped := map[workload.Ref]bool{}
	for _, g := range groups {
		for _, r := range g.Sleepers {
			grouped[r] = true
		}
	}
	for _, w := range n.ordered {
		r := w.Ref()
		switch why := n.whyKept(r); {
		case w.Replicas == 0 || !w.HasPods() || n.TopOf(r) != r || grouped[r] || grouped[n.TopOf(w.Owner)]:
		case n.NeverSleeps(r):
			left = append(left, &Refusal{fmt.Sprintf("%s has %s: %s", r, annotation.IdleAfter, annotation.Never), "remove that annotation"})
		case why != nil:
			left = append(left, why)
		case w.Namespace == metav1.NamespaceSystem: // it cannot be a unit
		default:
			left = append(left, &Refusal{fmt.Sprintf("%s has no Service that could wake it", r), fmt.Sprintf(`set %s: "true" on the Namespace`, annotation.Together)})
		}
	}
	return left
}

// KeptServices returns those whose workloads go on running while a unit sleeps, and whose use the nodes watch for it.
func (g *Group) KeptServices() (kept []*Service) {
	for _, s := range g.Namespace.Services {
		if g.IsUnit && s.kept && s.Policy.Together {
			kept = append(kept, s)
		}
	}
	return kept
}

// isKeptByItsPods reports whether a workload would sleep, but for its data or for what its pods ask.
func (n *Namespace) isKeptByItsPods(r workload.Ref) bool {
	return n.Operated[r] == nil && !n.NeverSleeps(r) && !n.maySleep(r)
}

// Unread says which annotation of a workload cannot be honoured, or returns nil. One that a Service of the workload has
// too does no harm: a chart may put the same annotations on all of its objects.
func (n *Namespace) Unread(r workload.Ref) error {
	for _, w := range n.Parts(r) {
		for _, a := range w.Unread {
			isCopy := func(s *Service) bool { return s.Annotations[a.Key] == a.Value }
			if !slices.ContainsFunc(n.users[r], isCopy) && !n.isDefault(a) && (len(n.users[r]) > 0 || !slices.ContainsFunc(n.Services, isCopy)) {
				return fmt.Errorf("%s: %w", w.Ref(), a.Err)
			}
		}
	}
	return nil
}

func (n *Namespace) isDefault(a annotation.Unread) bool {
	return n.objects.Settings != nil && n.objects.Settings.Defaults[a.Key] == a.Value
}
