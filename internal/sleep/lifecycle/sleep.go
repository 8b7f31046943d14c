package lifecycle

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// forcedWait is how long the nodes get to confirm a sleep that was asked for by hand. It then goes on regardless.
	forcedWait = 10 * time.Second
	// settleTimeout is how long a group may settle. An idle one also gets the time for the nodes' reports.
	settleTimeout = time.Minute
	// reportsWait is how long a controller that has just started gets to read the reports.
	reportsWait = 10 * time.Second
	// countAge is how old the count of a kind that is not watched may be when a sleep begins.
	countAge = 5 * time.Second
)

// A sleep is what a Machine remembers of the present or the last one.
type sleep struct {
	idledAt time.Time
	// begunHere is set unless it was taken over from a record or a Service.
	begunHere bool
	// since is when it was first known to be in its present phase, and to have its record stored.
	since time.Time
	// version is the latest resourceVersion of the members, as of when all first showed this sleep, or 0.
	version report.ServiceVersion
	// failure is why it cannot be finished.
	failure error
	// stopped has the workloads that it has scaled to zero.
	stopped []workload.Ref
	// wasAtZero is set once all of its workloads have been seen at zero.
	wasAtZero bool
}

func (s *step) newSleep() sleep {
	s.noteRevisions()
	return sleep{idledAt: s.spec.IdledAt, since: s.clock.Now}
}

// stayAwake is the step in the phases Awake and Down. It leaves a group that stays awake with a blocker.
func (s *step) stayAwake() {
	s.finishRestore()
	s.spec.Phase = record.Awake
	if len(s.Members) > 0 && !slices.ContainsFunc(s.Members, func(m *group.Service) bool { return !s.allAtZero(m.Targets) || m.Ready }) {
		s.spec.Phase = record.Down
	}
	s.keepPods()
	s.forgetProvenRevisions()
	wasAwake := s.facts.Spec.Phase == record.Awake && s.spec.Phase == record.Awake
	// In a cycle of dependencies, what an inspection has found comes back as a dependent that is awake.
	blockers := s.blockers
	if blocker.First(s.ownBlockers, blocker.FromInspection) != nil {
		blockers = s.ownBlockers
	}
	uninspected := wasAwake && !s.in.ByHand && !s.wouldBeAsleep() && s.facts.NeedsInspection(blockers)
	if uninspected {
		s.want(request.Inspect{Selector: s.PodSelector(), CPU: s.facts.HeedsCPU()})
	}
	s.observe(uninspected)
	if !wasAwake || len(s.blockers) > 1 || len(s.blockers) == 1 && s.blockers[0].Reason != blocker.RequestFailed {
		return
	}
	counts, known := s.countsToRecord(s.clock.Now.Add(-countAge))
	switch {
	case len(s.blockers) > 0:
	case len(s.writes) > 0:
		s.block("the nodes are being told its settings")
	case slices.ContainsFunc(s.Members, s.lacksPodOwners) || s.IsUnit && slices.ContainsFunc(s.Unresolved, s.awaitsPodOwners):
		s.block("the owners of its pods are being read")
	case !known:
		s.block("the counts of its workloads are being read")
	case len(counts) == 0:
		s.block("none of its workloads has replicas")
	case uninspected:
		s.block("its pods are being inspected")
	default:
		s.beginSleep(counts, false)
	}
}

func (s *step) block(message string) {
	if !isPreparing(s.status) {
		s.preparingSince = s.clock.Now
	}
	s.blockers = []blocker.Blocker{{Blocker: record.Blocker{Reason: blocker.Preparing, Message: message}}}
}

// takeSleepRequest begins a sleep whether or not the group is in use.
func (s *step) takeSleepRequest() {
	if s.spec.Phase == record.Asleep && len(s.wakeRequests) == 0 || s.spec.Forced {
		s.sleepRequested = false
		return
	}
	if blockers := blocker.Find(&s.facts, blocker.Absolute); len(blockers) > 0 {
		s.refuseSleep(s.explain(blockers[0]))
		return
	}
	if !slices.ContainsFunc(s.Members, func(m *group.Service) bool { return !s.isDown(m) }) {
		s.addToRestore(s.scaledDownByOthers)
	}
	if counts, known := s.countsToRecord(s.clock.Now.Add(-countAge)); known {
		s.wake, s.wakeRequests = nil, nil
		s.beginSleep(counts, true)
	} else if err := s.failure(); err != nil {
		s.refuseSleep(err.Error())
	}
}

func (s *step) refuseSleep(why string) {
	s.sleepRequested = false
	s.status.LastRefusal = record.Refusal{At: record.Time(s.clock.Now), Message: record.Line(why)}
	var told *group.Service
	for _, service := range s.Services {
		if told == nil || service.State.Phase == annotation.Requested {
			told = service
		}
	}
	s.event(told, corev1.EventTypeWarning, SleepRefused, why)
}

// beginSleep records the counts. Once that is stored, the Services' annotations have the nodes hold new connections.
func (s *step) beginSleep(counts workload.Counts, forced bool) {
	// The nodes tell one sleep from the next by this time.
	at := record.Time(s.clock.Now)
	if at.Sub(s.sleep.idledAt).Abs() < time.Minute {
		at = clock.Later(at, s.sleep.idledAt.Add(time.Second))
	}
	for _, m := range s.Members {
		s.memoryOf(m).readyBeforeSleep = m.Ready
		if !m.IsUp() && !s.allAtZero(m.Targets) && !m.State.Idled() {
			s.memoryOf(m).lastWakeFailed = true
		}
	}
	s.spec = record.Spec{Phase: record.Settling, IdledAt: at, Forced: forced, Stopping: s.spec.Stopping}
	s.restore, s.sleep, s.sleepRequested, s.status.LastRefusal = counts, s.newSleep(), false, record.Refusal{}
	s.sleep.begunHere, s.inspector, s.status.SleepCause = true, blocker.Inspector{}, s.sleepCause(s.Policies()...)
}

// sleepCause completes "because". It goes by the longest idle-after of some policies.
func (s *step) sleepCause(policies ...*annotation.Policy) string {
	switch {
	case s.spec.Forced:
		return "it was asked to sleep"
	case s.WindowsOnly != nil:
		return "no window was open"
	}
	var longest time.Duration
	for _, policy := range policies {
		longest = max(longest, policy.IdleAfter)
	}
	return fmt.Sprintf("it was unused for %v", longest)
}

// countsToRecord adds the present counts to those that are recorded, which stand for the workloads at zero. A kind
// that is not watched must have been read since a time.
func (s *step) countsToRecord(since time.Time) (counts workload.Counts, known bool) {
	counts, known = maps.Clone(s.restore), true
	maps.DeleteFunc(counts, func(r workload.Ref, _ int32) bool { return !s.Sleeps(r) && s.count(r).fenceRejected }) // it is up, and has left the group
	for _, r := range s.Sleepers {
		if c := s.count(r); c.outdated || !c.cached && c.repliedAt.Before(since) {
			s.want(request.ReadScale{Workload: r})
			known = false
		} else if c.Replicas > 0 {
			counts[r] = c.Replicas
		}
	}
	return counts, known
}

// settle is the step in the phase Settling. It scales down once every node holds the members, and has still seen no use.
func (s *step) settle() {
	if !s.store.has(s.spec.IdledAt) {
		s.sleep.since = s.clock.Now // in a crowd, the record waits for its turn
	}
	timeout := settleTimeout + s.in.Fleet.Patience
	absolute := blocker.First(s.blockers, blocker.Absolute)
	cannotHold := slices.IndexFunc(s.blockers, func(b blocker.Blocker) bool { return b.Reason == blocker.CannotHold })
	switch {
	case s.in.ByHand:
	case s.sleep.failure != nil:
		s.abortSleep(s.sleep.failure.Error())
	case s.spec.Forced && absolute != nil:
		s.abortSleep(s.explain(*absolute))
	case !s.spec.Forced && slices.ContainsFunc(s.sleep.stopped, func(r workload.Ref) bool { return s.replicas(r) > 0 }):
		s.yield() // a tool that restores replicas can be quicker than the rest of the sleep
	case !s.spec.Forced && s.in.Fleet.Err != nil && s.clock.Within(reportsWait, s.store.since):
	case !s.spec.Forced && len(s.blockers) > 0:
		// Use restarts the idle time by itself. Any other blocker must not: it may come more often than idle-after.
		s.requestWake(wakeRequest{cause: "its sleep was called off: " + s.explain(s.blockers[0]), keepsIdleTime: true})
	case !s.clock.Within(timeout, s.sleep.since):
		s.abortSleep(fmt.Sprintf("within %v, the nodes did not confirm that they hold its connections, or its objects could not be written", timeout))
	case s.spec.Forced && s.isHeld() && cannotHold >= 0:
		// Only now are the reports fresh: a node writes none while it follows no Service.
		s.abortSleep(s.explain(s.blockers[cannotHold]))
	case s.isHeld() && (s.spec.Forced || s.dependentsAreHeld(map[*step]bool{s: true})):
		s.stopWorkloads()
	}
}

// abortSleep ends a sleep that cannot be finished. Whatever it has scaled down is woken.
func (s *step) abortSleep(why string) {
	s.refuseSleep(why)
	s.requestWake(wakeRequest{cause: "its sleep was called off"})
}

// sleepsWithGroup leaves out a member that is down, unless that leaves none.
func (s *step) sleepsWithGroup(service *group.Service) bool {
	return len(s.restore) == 0 || !s.isDown(service)
}

// isHeld reports whether every node has had this sleep of every member in its rules for a whole scan.
func (s *step) isHeld() bool {
	if s.WindowsOnly != nil {
		return true
	}
	var latest report.ServiceVersion
	for _, m := range s.Members {
		if !s.sleepsWithGroup(m) {
			continue
		}
		if !m.State.IdledAt.Equal(s.spec.IdledAt) || m.State.Phase != s.annotatedPhase() {
			s.sleep.version = 0
			return false
		}
		latest = max(latest, report.ServiceVersionOf(m.ResourceVersion))
	}
	if s.sleep.version == 0 {
		s.sleep.version = latest
	}
	return s.in.Fleet.Holds(s.spec.IdledAt, s.sleep.version) || s.spec.Forced && !s.clock.Within(forcedWait, s.sleep.since)
}

// dependentsAreHeld reports whether no client could reach a group that depends on this one, however indirectly.
func (s *step) dependentsAreHeld(seen map[*step]bool) bool {
	for _, dependent := range s.dependents {
		other := s.others[dependent.Group]
		if seen[other] || other.spec.Phase == record.Asleep || other.spec.Phase == record.Down || other.isDown(dependent) {
			continue
		}
		seen[other] = true
		// A sleep by hand is confirmed by nodes that still see it in use.
		if other.spec.Phase != record.Settling || other.spec.Forced || !other.isHeld() || !other.dependentsAreHeld(seen) {
			return false
		}
	}
	return true
}

// stopWorkloads scales each workload at the resourceVersion whose count is stored, and which was found fit to sleep.
// So neither an autoscaler nor an edit can come between.
func (s *step) stopWorkloads() {
	counts, known := s.countsToRecord(s.sleep.since)
	if !maps.Equal(counts, s.restore) {
		s.restore = counts
		return
	}
	left := slices.DeleteFunc(slices.Clone(s.Sleepers), func(r workload.Ref) bool { return s.replicas(r) == 0 })
	if !known || len(s.writes) > 0 {
		return
	}
	if len(left) == 0 {
		s.fallAsleep()
		return
	}
	if s.spec.Stopping = true; !s.store.hasSpec(s.wholeSpec()) {
		return
	}
	order := func(r workload.Ref) int {
		kind, _ := s.KindOf(r)
		return kind.StopOrder
	}
	first := order(slices.MinFunc(left, func(a, b workload.Ref) int { return order(a) - order(b) }))
	for _, r := range left {
		if scaler := s.Scalers[r]; scaler != nil && scaler.Scaler.StopsTarget {
			continue
		}
		// A reply can be ahead of the cache, and it is the cache's workload that was found fit.
		if c, w := s.count(r), s.Workloads[r]; order(r) == first && (w == nil || w.ResourceVersion == c.Version) {
			s.want(request.Scale{Workload: r, To: workload.Count{Version: c.Version}, Sleep: s.spec.IdledAt, Record: s.Name})
		}
	}
}

func (s *step) fallAsleep() {
	if s.WindowsOnly != nil {
		s.event(nil, corev1.EventTypeNormal, FellAsleep, fmt.Sprintf("Stopped %s, because %s", strings.Join(namesOf(s.restore.Refs()), " and "), s.status.SleepCause))
	}
	for _, m := range s.Members {
		if s.sleepsWithGroup(m) {
			s.announceSleep(m)
		}
	}
	s.spec, s.sleep.since = record.Spec{Phase: record.Asleep, IdledAt: s.spec.IdledAt}, s.clock.Now
	s.status.Savings = s.status.Savings.Begin(s.clock.Now)
}

func (s *step) announceSleep(service *group.Service) {
	cause := s.sleepCause(service.Policy)
	if s.IsUnit {
		cause += "; the rest of its unit sleeps with it"
	}
	s.event(service, corev1.EventTypeNormal, FellAsleep, fmt.Sprintf("Scaled %s to zero, because %s", strings.Join(namesOf(service.Targets), " and "), cause))
	stopped := service.Targets
	if service == s.Members[0] {
		stopped = slices.Concat(stopped, s.Unserved)
	}
	for _, r := range stopped {
		for _, other := range s.Users(r) {
			if other.Headless && !s.IsUnit {
				s.event(service, corev1.EventTypeWarning, HeadlessSibling, fmt.Sprintf("clients of the headless Service %s will not wake %s", other.Name, r))
			}
		}
	}
}

// isObserved reports whether the group's sleeps are only recorded.
func (s *step) isObserved() bool {
	observes := func(service *group.Service) bool { return service.Policy.Observe }
	return s.spec.IdledAt.IsZero() && (slices.ContainsFunc(s.Members, observes) || slices.ContainsFunc(s.Bystanders, observes))
}

func (s *step) wouldBeAsleep() bool {
	return s.status.Savings.Observed && !s.status.Savings.AsleepSince.IsZero()
}

// observe counts an observed group as asleep while nothing else keeps it awake.
func (s *step) observe(uninspected bool) {
	switch savings := &s.status.Savings; {
	case uninspected:
	case savings.Observed && s.facts.Spec.Phase == record.Awake && len(s.blockers) == 1 && s.blockers[0].Reason == blocker.Observed:
		*savings = savings.Begin(s.clock.Now)
	case !savings.AsleepSince.IsZero():
		*savings = savings.End(s.clock.Now)
		s.idle.Restart(s.clock.Now)
	}
}
