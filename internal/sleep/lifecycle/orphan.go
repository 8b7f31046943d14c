package lifecycle

import (
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

type sleptWorkload struct {
	replicas int32
	// orphaned is set, with its time, once no Service could wake it.
	orphaned   bool
	orphanedAt time.Time
}

// mayWake reports whether a workload that sleeps is still in a Service's care.
func (s *service) mayWake(r Ref) bool {
	switch {
	case s.policy.Paused:
		return true
	case s.inUnit():
		return s.hasSleepState() && slices.Contains(s.recorded, r)
	case s.hasSleepState():
		return true
	}
	// One that has lost its state passes for one that its owner has scaled down. A call still wakes it, but
	// neither a window nor the end of its Namespace's opt-in can be relied on to.
	return s.ownPolicy.OptedIn && s.policy.Holds() && !s.hasSchedule()
}

// restoreOrphans scales up the sleeping workloads that nothing could wake any more, because their
// Service was deleted, or replaced by one that cannot do without its state.
func (d *decider) restoreOrphans() {
	for _, r := range slices.SortedFunc(maps.Keys(d.slept), compareRefs) {
		w := d.slept[r]
		if slices.ContainsFunc(d.users[r], func(s *service) bool { return s.mayWake(r) }) {
			if !d.knownAtZero(r) {
				delete(d.slept, r)
			}
			continue
		}
		if !w.orphaned {
			w.orphaned = true
			w.orphanedAt = d.now
			d.slept[r] = w
		}
		up, next := d.stepUp(goal{r, w.replicas}, w.orphanedAt)
		if up || apierrors.IsNotFound(d.failureSince(r, w.orphanedAt)) {
			delete(d.slept, r)
		} else {
			d.do(Action{Request: next, ForWake: true})
		}
	}
	for _, s := range d.services {
		if s.stored.Own {
			goals, _ := d.goals(s)
			for _, g := range goals {
				d.slept[g.Ref] = sleptWorkload{replicas: g.replicas}
			}
		}
	}
}
