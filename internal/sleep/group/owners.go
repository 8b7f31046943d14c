package group

import (
	"maps"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// An operator puts back the replicas of what it controls, so a workload sleeps through the topmost of its owners.

// maxOwners ends a walk through owner references, which may form a cycle.
const maxOwners = 8

// linkWorkloads works out what the workloads have to do with each other.
func (n *Namespace) linkWorkloads() {
	for _, r := range slices.SortedFunc(maps.Keys(n.Workloads), workload.CompareRefs) {
		w := n.Workloads[r]
		if lender := n.Workloads[w.TemplateFrom]; lender != nil {
			w = new(*w)
			w.Template, n.Workloads[r], n.lenders[lender.Ref()] = lender.Template, w, true
			w.NeverSleeps, w.Awake, w.Treatment = w.NeverSleeps || lender.NeverSleeps, slices.Concat(w.Awake, lender.Awake), w.Or(lender.Treatment)
		}
		for part, depth := w, 0; part != nil && part.SpeaksForOwner() && depth < maxOwners; part, depth = n.Workloads[part.Owner], depth+1 {
			n.Owned[part.Owner] = append(n.Owned[part.Owner], w)
		}
		if w.Owner != (workload.Ref{}) && (w.HasPods() || w.Kind == workload.CronJob) && !n.named[r] {
			n.Operated[r] = w
		}
		// KEDA admits only one for a workload.
		if w.Scaler != nil && n.Scalers[w.Scaler.Target] == nil {
			n.Scalers[w.Scaler.Target] = w
		}
		n.ordered = append(n.ordered, w)
	}
}

// findPartners needs the Services' targets, whose annotations may say that a workload's data can go.
func (n *Namespace) findPartners() {
	for _, w := range n.ordered {
		if n.Workloads[w.Needs] != nil && w.IsOperators && n.maySleep(w.Ref()) && n.maySleep(w.Needs) {
			n.neededBy[w.Needs] = append(n.neededBy[w.Needs], w.Ref())
		}
	}
}

// TopOf follows a workload's owners for as long as they can be stopped.
func (n *Namespace) TopOf(r workload.Ref) workload.Ref {
	for range maxOwners {
		w := n.Workloads[r]
		if w == nil || n.named[r] || !n.sleepsThroughOwner(w) {
			break
		}
		r = w.Owner
	}
	return r
}

func (n *Namespace) sleepsThroughOwner(w *workload.Workload) bool {
	switch owner := n.Workloads[w.Owner]; {
	case w.Owner == workload.Ref{} || !w.HasPods() && w.Kind != workload.ReplicaSet:
		return false
	case w.Kind == workload.ReplicaSet && w.Owner.Kind == workload.Deployment:
		return true
	case owner != nil:
		return owner.IsOperators
	}
	return n.isOnlyScalable(w.Owner) && n.Refused[w.Owner.Kind] == nil
}

// isOnlyScalable reports whether a workload's kind is of --scalable-kinds alone.
func (n *Namespace) isOnlyScalable(r workload.Ref) bool {
	return slices.Contains(n.Scalable, r.Kind) && !n.Watches(r)
}

// Parts returns what is known of a workload: itself, if its kind is watched, and those that speak for it.
func (n *Namespace) Parts(r workload.Ref) []*workload.Workload {
	if w := n.Workloads[r]; w != nil {
		return append(slices.Clip(n.Owned[r]), w)
	}
	return n.Owned[r]
}

// withPartners adds to some workloads those that they need, as a connection pooler needs its database, and those
// that need the same. All of them sleep and wake as one.
func (n *Namespace) withPartners(refs []workload.Ref) []workload.Ref {
	if len(n.neededBy) == 0 {
		return refs
	}
	all := slices.Clone(refs)
	for _, r := range refs {
		if w := n.Workloads[r]; w != nil && slices.Contains(n.neededBy[w.Needs], r) {
			r = w.Needs
		}
		all = append(append(all, r), n.neededBy[r]...)
	}
	return workload.Distinct(all)
}

// Needed returns, for each workload that a Service's own need, the members of its group that lead there.
func (g *Group) Needed(s *Service) (needed [][]*Service) {
	for _, r := range s.Targets {
		if w := g.Workloads[r]; w != nil && slices.Contains(g.neededBy[w.Needs], r) {
			if ways := slices.DeleteFunc(slices.Clone(g.users[w.Needs]), func(user *Service) bool { return !g.IsMember(user) }); len(ways) > 0 {
				needed = append(needed, ways)
			}
		}
	}
	return needed
}

// Lends reports whether a workload lends its pod template to another. If it is at zero, it is meant to stay there.
func (n *Namespace) Lends(r workload.Ref) bool { return n.lenders[r] }

// NeedsPodOwners reports whether only a Service's pods can show its workloads, and those matter to some sleep.
func (n *Namespace) NeedsPodOwners(s *Service) bool {
	return len(s.templates) == 0 && n.remembersWorkloads(s)
}

func (n *Namespace) remembersWorkloads(s *Service) bool {
	if s.ownPolicy.NoTargets || len(s.ownPolicy.Targets) > 0 {
		return false
	}
	if annotation.Any(s.owners) || n.defaults.TakesPart() || slices.ContainsFunc(s.Uses, n.isTarget) {
		return true
	}
	return len(s.templates) == 0 && slices.ContainsFunc(n.ordered, func(w *workload.Workload) bool {
		return w.MayBeSelectedBy(s.Spec.Selector) && n.isTarget(n.TopOf(w.Ref()))
	})
}

// WorkloadsToRemember returns the value that a Service's annotation Workloads should have. It takes the owners of
// the Service's pods, or nil if those have not been read. While the Service sleeps it has no pod, and an operator may
// delete the workloads whose templates it selects.
func (n *Namespace) WorkloadsToRemember(s *Service, podOwners []workload.Ref) string {
	refs := podOwners
	switch {
	case len(s.templates) > 0:
		refs = slices.DeleteFunc(slices.Clone(s.selects), func(r workload.Ref) bool { return slices.Contains(s.templates, n.Workloads[r]) })
	case podOwners == nil:
		refs = s.remembered
	}
	if len(refs) == 0 || !n.remembersWorkloads(s) {
		return ""
	}
	var names []string
	for _, r := range refs {
		if r = n.TopOf(r); !r.WithCount(0).Malformed() {
			names = append(names, r.InFull())
		}
	}
	slices.Sort(names)
	return annotation.EncodeWorkloads(slices.Compact(names), s.Spec.Selector)
}

// NeedsAPod reports whether an autoscaler that goes to zero is to keep a pod for a Service's clients, while their
// group is awake. A worker is left to its triggers, and so is a workload that wakeproxy would never put to sleep.
func (n *Namespace) NeedsAPod(scaler *workload.Workload) bool {
	s := scaler.Scaler
	if !s.GoesToZero || s.PausedByOwner || s.HidesTriggers || !n.maySleep(s.Target) {
		return false
	}
	return slices.ContainsFunc(n.users[s.Target], func(user *Service) bool {
		hasItsPods := len(user.selects) == 0 || slices.Contains(user.selects, s.Target)
		return user.takesPart() && user.Policy.Holds() && user.Policy.IdleAfter > 0 && slices.Contains(user.Targets, s.Target) && hasItsPods
	})
}
