package lifecycle

import (
	"cmp"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// together is how far apart the workloads that a selector matches may be scaled to zero, and still all
// return. One that had been at zero for longer, as the idle half of a blue-green pair, was not in use.
const together = time.Minute

// A lastCount is what a workload had when it was last seen up.
type lastCount struct {
	replicas int32
	// zeroSince is zero while it is up.
	zeroSince time.Time
}

func (d *decider) noteCounts() {
	for r, w := range d.workloads {
		last, known := d.lastCounts[r]
		switch {
		case w.Replicas > 0 && len(d.users[r]) > 0:
			d.lastCounts[r] = lastCount{replicas: w.Replicas}
		case known && last.zeroSince.IsZero():
			d.lastCounts[r] = lastCount{last.replicas, d.now}
		}
	}
}

// countsToReturnWith returns what a Service has recorded or, if something else has just scaled it to
// zero, is about to.
func (d *decider) countsToReturnWith(s *service) (counts []annotation.Target) {
	if len(s.stored.Targets) > 0 || s.state() != Down || !s.policy.OptedIn {
		return s.stored.Targets
	}
	var wentDown time.Time
	for _, r := range s.targets {
		wentDown = later(wentDown, d.lastCounts[r].zeroSince)
	}
	for _, r := range s.targets {
		last, known := d.lastCounts[r]
		if known && (len(s.policy.Targets) > 0 || wentDown.Sub(last.zeroSince) <= together) {
			counts = append(counts, r.withCount(cmp.Or(d.recordedCount(r), last.replicas)))
		}
	}
	return counts
}

// keepCounts adds to a transition what makes the counts of a Service that is down outlast the controller.
func (d *decider) keepCounts(s *service, t transition) transition {
	_, recorded := s.Annotations[annotation.UnidleTargets]
	switch {
	case s.stored.Idled() || s.stored.Phase != annotation.NoPhase:
	case s.state() == Down && len(s.stored.Targets) == 0:
		return t.withCounts(d.countsToReturnWith(s))
	case recorded && s.state() == Awake && s.memory.wake == nil && (s.ready || len(d.stillDown(s)) == 0):
		return t.withCounts(nil)
	}
	return t
}
