package blocker

import (
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// A group wakes for a CronJob by twice its usual wake time ahead, within these bounds.
	shortestLead, longestLead = time.Minute, 10 * time.Minute
	// shortestSleep is the least for which a group is put to sleep, if a CronJob would then wake it.
	shortestSleep = 4 * time.Minute
	// jobCreationTime is how long Kubernetes gets to make the Job of a run that is due.
	jobCreationTime = time.Minute
)

// jobIsRunning wakes a group too, since the Job would be refused by the Services that sleep.
func jobIsRunning(f *Facts) *finding {
	for _, w := range f.Jobs {
		if w.IsJob() && w.Replicas > 0 {
			return found("%s is running", w.Ref())
		}
	}
	return nil
}

// cronJobIsDue has the group up before the Job starts. A Job cannot wait for the pods of a headless Service, and may
// not wait long for others.
func cronJobIsDue(f *Facts) *finding {
	lead := min(max(2*f.UsualWake, shortestLead), longestLead)
	if f.Spec.IdledAt.IsZero() {
		lead += shortestSleep
	}
	for _, w := range f.Jobs {
		if w.Schedule == nil || w.Replicas == 0 {
			continue
		}
		next := w.Schedule.Next(f.Clock.Now.Add(-jobCreationTime))
		if next.IsZero() || f.Clock.Before(next.Add(-lead)) {
			continue
		}
		result := found("%s is about to run", w.Ref())
		if f.IsUnit && !w.NeverSleeps && w.Kind == workload.CronJob && f.Operated[w.Ref()] == nil {
			result.withRemedy("to skip its runs during a sleep, set %s: suspend; if it needs nothing here, give it %s: %s", annotation.CronJobs, annotation.IdleAfter, annotation.Never)
		}
		return result
	}
	return nil
}
