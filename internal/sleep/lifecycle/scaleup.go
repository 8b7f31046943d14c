package lifecycle

import (
	"cmp"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A goal is a workload, and the count to wake it with.
type goal struct {
	Ref
	replicas int32
}

// goals returns what to scale to wake a Service. An error is a refusal to scale some of it.
func (d *decider) goals(s *service) (goals []goal, refused error) {
	wanted, refused := d.wantedGoals(s)
	goals, paused := d.withKEDA(wanted)
	return goals, cmp.Or(refused, paused)
}

func hasGoal(goals []goal, r Ref) bool {
	return slices.ContainsFunc(goals, func(g goal) bool { return g.Ref == r })
}

func (d *decider) wantedGoals(s *service) (goals []goal, refused error) {
	if s.policy.NoTargets && !s.stored.Own && !s.owesReplicas() { // what we scaled down is ours to restore
		return nil, nil
	}
	for _, t := range d.countsToReturnWith(s) {
		r, err := d.refOf(t)
		if err != nil {
			refused = err
		} else if d.mayExist(r) {
			goals = append(goals, goal{r, min(max(t.Replicas, 1), d.MaxWakeReplicas)})
		}
	}
	if len(goals) == 0 && refused == nil { // nothing is recorded, or what is has been deleted since
		return d.presentGoals(s)
	}
	if (s.owesReplicas() || s.state() == Down && refused == nil) && !s.ready { // the rest was up, and may not be any more
		present, _ := d.presentGoals(s)
		for _, g := range present {
			if !hasGoal(goals, g.Ref) {
				goals = append(goals, g)
			}
		}
	}
	return goals, refused
}

// mayExist does not take a CronJob or a ScaledObject for gone on a cache's word. A command goes on without
// those kinds if it cannot list them, and the controller finds a kind that was installed again only after a while.
func (d *decider) mayExist(r Ref) bool {
	if d.workloads[r] != nil {
		return true
	}
	if r.Watched() && !r.IsCronJob() && !r.IsScaledObject() {
		return false
	}
	return !apierrors.IsNotFound(d.attempts[readOf(r)].err)
}

// presentGoals goes by a Service's targets as they are now.
func (v *view) presentGoals(s *service) (goals []goal, refused error) {
	ambiguous := len(s.targets) > 1 && len(s.policy.Targets) == 0
	switch {
	case s.noTargets != nil:
		return nil, s.noTargets
	case ambiguous && s.atZero:
		return nil, refuse("its selector matches %v, and nothing records which to start; name them in %s", s.targets, annotation.Targets)
	case ambiguous:
		return nil, nil // one of them is up already
	}
	for _, r := range s.targets {
		goals = append(goals, goal{r, max(v.recordedCount(r), 1)})
	}
	return goals, nil
}

// recordedCount returns the highest count that any Service has recorded for a workload, or 0.
func (v *view) recordedCount(r Ref) (replicas int32) {
	for _, s := range v.users[r] {
		for _, t := range v.recordedOf(s, []Ref{r}) {
			replicas = max(replicas, t.Replicas, 1)
		}
	}
	return min(replicas, v.MaxWakeReplicas)
}

// isOwed reports whether some Service has a workload's count from a sleep that it has yet to undo.
func (v *view) isOwed(r Ref) bool {
	return slices.ContainsFunc(v.users[r], func(s *service) bool { return s.hasSleepState() && slices.Contains(s.recorded, r) })
}

// recordedOf returns what a Service has recorded of some workloads.
func (v *view) recordedOf(s *service, refs []Ref) (recorded []annotation.Target) {
	for _, t := range s.stored.Targets {
		if r, err := v.refOf(t); err == nil && slices.Contains(refs, r) {
			recorded = append(recorded, t)
		}
	}
	return recorded
}

// scaling is how far a wake has got with its workloads.
type scaling struct {
	goals int
	// down has those that are not known to have been scaled up. pending is set unless all of those have failed.
	down    []Ref
	pending bool
	// someUp is set if one has been scaled up, and still is.
	someUp bool
	// owed has the recorded counts that are still needed: those of down, and of kinds that may not be scaled.
	owed []annotation.Target
}

func (s scaling) finished() bool { return len(s.down) == 0 && len(s.owed) == 0 }

func (d *decider) scaleUp(s *service, w *wake) scaling {
	goals, refused := d.goals(s)
	if refused != nil {
		d.warn(s, WakeRefused, refused)
	}
	oldEndpoints := d.mayHaveOldEndpoints(s, w, later(w.began, s.memory.scaledDown).Add(oldEndpointsWait))
	// The controller would take a person's scaling for another tool's, if it came before the phase.
	phaseFirst := d.command != NoCommand && s.stored.Idled() && s.stored.Phase != annotation.Waking
	result := scaling{goals: len(goals)}
	var failures error
	for _, g := range goals {
		up, next := d.stepUp(g, w.checkFrom)
		if up {
			result.someUp = result.someUp || !d.knownAtZero(g.Ref)
			continue
		}
		result.down = append(result.down, g.Ref)
		if err := d.failureSince(g.Ref, w.began); err != nil {
			failures = errors.Join(failures, err)
		} else {
			result.pending = true
		}
		_, writes := next.(Scale)
		mustWait := oldEndpoints || phaseFirst || d.awaitsKEDA(g.Ref, goals, w) || d.leftToItsService(s, g.Ref)
		if !writes || !mustWait {
			d.do(Action{Request: next, ForWake: true, service: s.Name})
		}
	}
	if failures != nil {
		d.warn(s, WakeFailed, failures)
	}
	if !result.pending {
		s.failure = cmp.Or(errors.Join(failures, refused), s.failure)
	}
	result.owed = d.recordedOf(s, result.down)
	// If those kinds are all that it slept with, a ready endpoint shows that someone has scaled them.
	if len(goals) > 0 || s.owesReplicas() {
		result.owed = append(result.owed, d.refusedOf(s)...)
	}
	return result
}

// refusedOf returns what a Service has recorded of kinds that may not be scaled.
func (v *view) refusedOf(s *service) (refused []annotation.Target) {
	for _, t := range s.stored.Targets {
		if _, err := v.refOf(t); err != nil {
			refused = append(refused, t)
		}
	}
	return refused
}

// stepUp reports whether a workload has been seen up since a time, or else returns the next request
// towards that. A cached zero spares a read, as a stale one fails the write. A cached count above zero
// proves nothing: it may be from before the sleep.
func (d *decider) stepUp(g goal, since time.Time) (up bool, next Request) {
	count, read := d.readSince(g.Ref, since)
	switch {
	case read && count.Replicas > 0:
		return true, nil
	case read:
		return false, Scale{Workload: g.Ref, To: Count{g.replicas, count.Version}}
	case d.knownAtZero(g.Ref) && d.attempts[writeOf(g.Ref)].version != d.workloads[g.Ref].ResourceVersion:
		return false, Scale{Workload: g.Ref, To: Count{g.replicas, d.workloads[g.Ref].ResourceVersion}}
	}
	return false, ReadScale{g.Ref}
}

// failureSince returns why a workload cannot be scaled up, if that has been found since a time.
func (d *decider) failureSince(r Ref, since time.Time) error {
	for _, about := range []subject{writeOf(r), readOf(r)} {
		if a := d.attempts[about]; a.err != nil && a.forWake && !a.ended.Before(since) {
			return a.err
		}
	}
	return nil
}
