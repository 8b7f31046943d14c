package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

const (
	// forcedWait is how long the nodes get to confirm that they hold a Service which is put to sleep by
	// hand. It then sleeps regardless.
	forcedWait = 10 * time.Second
	// settleTimeout is how long a Service may settle. An idle one also gets the time for the nodes' reports.
	settleTimeout = time.Minute
	// reportsWait is how long one may settle while a controller that has just started reads the reports.
	reportsWait = 10 * time.Second
	// countAge is how old the count of a kind that is not watched may be when a sleep begins.
	countAge = 5 * time.Second
)

// sleep takes the next step of each Service that is to go to sleep.
func (d *decider) sleep() {
	unconfirmed := map[*service]bool{}
	for _, s := range d.services {
		confirmed := s.standing == idle && s.stored.Phase == annotation.Settling && d.held(s)
		unconfirmed[s] = s.standing != atRest && !confirmed
	}
	d.spread(func(s *service) bool { return unconfirmed[s] }, func(s *service, _ error) { unconfirmed[s] = true })

	for _, s := range d.services {
		wantsToSleep := s.policy.IdleAfter > 0 || len(s.policy.Errors) > 0 || s.unknown != nil
		if _, refused := errors.AsType[refusal](s.whyAwake); refused && wantsToSleep && s.memory.wake == nil {
			d.warn(s, SleepRefused, s.whyAwake)
		}
		switch {
		case s.pausedBy != nil && s.stored.Phase == annotation.Requested:
			d.move(s, s.withoutRequest(), Action{events: []Event{s.event(corev1.EventTypeWarning, SleepRefused, s.whyPaused().Error())}})
		case s.pausedBy != nil: // what it interrupts is taken up again after it
		case s.state() == Awake && s.standing == idle && !s.policy.Observe:
			d.beginSleep(s, annotation.Settling)
		case s.state() != Settling || s.memory.wake != nil && s.memory.wake.endsSleep:
		case s.memory.sleepFailure != nil:
			d.callOff(s, s.memory.sleepFailure)
		case s.stored.Phase == annotation.Requested || s.stored.Forced():
			d.force(s)
		case !s.stored.Own:
			d.move(s, toPhase(annotation.NoPhase), Action{}) // the rest of the state was stripped
		case s.memory.wake == nil:
			d.settle(s, !unconfirmed[s])
		}
	}
}

// settle scales an idle Service down once every node holds it, and has still seen no use.
func (d *decider) settle(s *service, confirmed bool) {
	inTime := d.before(s.memory.since.Add(settleTimeout + d.fleet.Patience))
	switch {
	case confirmed && inTime:
		d.scaleDown(s, fmt.Sprintf("it was unused for %v", s.policy.IdleAfter))
	case confirmed:
		d.callOff(s, errors.New("its placeholder and its workloads could not be written in time"))
	case d.fleet.Err != nil && d.before(s.memory.since.Add(reportsWait)):
	case s.standing == needed:
		d.putOff(s)
	case !inTime:
		d.callOff(s, errors.New("the nodes did not confirm in time that they hold its connections"))
	}
}

// putOff ends a sleep because the Service is needed after all. Use restarts the idle time by itself. Any
// other reason, such as a node that is slow to report, must not: it may come more often than idle-after.
func (d *decider) putOff(s *service) {
	settling := slices.DeleteFunc(d.wakesWith(s), func(other *service) bool {
		return other.memory.wake != nil || other.stored.Phase != annotation.Settling
	})
	d.startWake(s, fmt.Sprint("its sleep was called off: ", s.whyAwake))
	for _, other := range settling {
		if w := other.memory.wake; w != nil {
			w.onlyPutsOff = true
		}
	}
	d.lookAgain(d.now)
}

// cannotBeForced says why a request by hand must fail, or returns nil.
func (d *decider) cannotBeForced(s *service) error {
	if s.policy.Observe {
		return fmt.Errorf("it is only observed, by the annotation %s", annotation.Observe)
	}
	return d.cannotSleep(s)
}

// force carries out a request by hand. Services that share a workload go with it.
func (d *decider) force(s *service) {
	group := append(slices.DeleteFunc(slices.Clone(s.siblings), func(other *service) bool { return other.passive }), s)
	for _, member := range group {
		if err := d.cannotBeForced(member); err != nil {
			d.callOff(s, fmt.Errorf("Service %s: %w", member.Name, err))
			return
		}
	}
	if s.stored.Forced() && !d.before(s.memory.since.Add(settleTimeout)) {
		d.callOff(s, fmt.Errorf("it could not be put to sleep within %v", settleTimeout))
		return
	}
	held := true
	for _, member := range group {
		if member != s && d.staysDownBeside(member, s) {
			continue
		}
		if member.state() != Asleep && !member.stored.Forced() {
			held = false
			d.forceMember(s, member)
			continue
		}
		if member.stored.Forced() && !d.held(member) && d.before(member.memory.since.Add(forcedWait)) {
			held = false
		}
	}
	if !held {
		return
	}
	// Only now are the reports fresh: a node writes none while it follows no Service.
	if err := d.fleet.Obstacle(); err != nil {
		d.callOff(s, err)
		return
	}
	d.scaleDown(s, "it was asked to sleep")
}

// forceMember begins the sleep of one of a group. If that cannot be, the request of s is called off.
func (d *decider) forceMember(s, member *service) {
	calledOff := member.memory.wake != nil && member.memory.wake.endsSleep
	switch {
	case member == s:
	case member.sleepFailure != nil:
		d.callOff(s, fmt.Errorf("Service %s: %w", member.Name, member.sleepFailure))
		return
	case d.mayBeStale(member):
		return
	case calledOff || member.state() == Waking && s.stored.Forced():
		d.callOff(s, fmt.Errorf("%s is waking", s.callsSibling(member)))
		return
	}
	d.beginSleep(member, annotation.Forced)
}

// callOff ends a sleep that cannot be finished. Whatever it has scaled down is woken.
func (d *decider) callOff(s *service, cause error) {
	event := s.event(corev1.EventTypeWarning, SleepRefused, cause.Error())
	if !s.stored.Idled() {
		d.move(s, s.withoutRequest(), Action{events: []Event{event}})
		return
	}
	d.out.Events = append(d.out.Events, event)
	d.startWake(s, "its sleep was called off")
	s.memory.wake.endsSleep = true
	d.lookAgain(d.now)
}

// beginSleep records the counts, and has the nodes hold new connections.
func (d *decider) beginSleep(s *service, phase annotation.Phase) {
	if !d.holdIsChosen(s) {
		return
	}
	counts, known := d.countsToRecord(s, d.now.Add(-countAge))
	if !known || len(counts) == 0 && phase == annotation.Settling {
		return
	}
	// Reports name a sleep by this time, so an earlier one's must not pass for it.
	at := d.now.Truncate(time.Second)
	if at.Sub(s.memory.idledAt).Abs() < time.Minute {
		at = later(at, s.memory.idledAt.Add(time.Second))
	}
	s.memory.unwell = s.memory.unwell || !s.ready && !s.atZero && !s.stored.Idled()
	d.move(s, s.withFailure(toSettling(phase, at, counts)), Action{forSleep: true})
}

// count returns a target's: from the cache or, for a kind that is not watched, from a read since a time.
func (d *decider) count(s *service, r Ref, since time.Time) (count Count, known bool) {
	if w := d.workloads[r]; w != nil {
		return w.Count(), true
	}
	count, known = d.readSince(r, since)
	if !known {
		d.do(Action{Request: ReadScale{r}, service: s.Name, forSleep: true})
	}
	return count, known
}

// countsToRecord returns the counts of the targets. For one at zero, a count stands that it has recorded
// itself, or a sleep has.
func (d *decider) countsToRecord(s *service, since time.Time) (counts []annotation.Target, known bool) {
	sleepers := s.sleepers()
	for _, r := range sleepers {
		count, known := d.count(s, r, since)
		if !known {
			return nil, false
		}
		if count.Replicas > d.MaxWakeReplicas {
			d.failSleep(s, d.tooMany(r, count.Replicas))
			return nil, false
		}
		if count.Replicas == 0 && (slices.Contains(s.recorded, r) || d.isOwed(r)) {
			count.Replicas = d.recordedCount(r)
		}
		if count.Replicas > 0 {
			counts = append(counts, r.withCount(count.Replicas))
		}
	}
	// A count that an earlier step recorded is not lost because the targets have changed.
	for _, r := range s.recorded {
		if !slices.Contains(sleepers, r) && (d.knownAtZero(r) || !r.Watched()) {
			counts = append(counts, d.recordedOf(s, []Ref{r})...)
		}
	}
	return counts, true
}

// failSleep has a sleep called off if it has begun, and otherwise says why it does not begin.
func (d *decider) failSleep(s *service, cause error) {
	if s.state() != Settling {
		s.sleepFailure = cause
		d.warn(s, SleepRefused, cause)
		return
	}
	s.memory.sleepFailure = cause
	d.lookAgain(d.now)
}

// scaleDown is the last step of a sleep. Each target is scaled at the version whose count is recorded, and
// which was found fit to sleep. So neither an autoscaler nor an edit can come between.
func (d *decider) scaleDown(s *service, cause string) {
	if !d.holdIsChosen(s) || !d.placeholdersAreCurrent(s) {
		return
	}
	counts, known := d.countsToRecord(s, s.memory.since)
	if !known || !d.recordEverywhere(s, counts) {
		return
	}
	left := slices.DeleteFunc(s.sleepers(), func(r Ref) bool {
		live, read := d.readSince(r, s.memory.since)
		return read && live.Replicas == 0
	})
	for _, r := range firstToSleep(left) {
		var request Request = ReadScale{r}
		_, read := d.readSince(r, s.memory.since)
		if count, _ := d.count(s, r, s.memory.since); count.Replicas > 0 {
			request = Scale{Workload: r, To: Count{0, count.Version}, Service: s.Name, ServiceVersion: s.ResourceVersion}
		} else if read && d.before(d.readings[r].at.Add(recheckPeriod)) {
			continue // the cache is behind
		}
		d.do(Action{Request: request, service: s.Name, forSleep: true})
	}
	if len(left) == 0 {
		d.move(s, toPhase(annotation.NoPhase).withSavings(s.savings().Begin(d.now)), Action{forSleep: true, events: d.sleepEvents(s, cause)})
	}
}

// firstToSleep returns the next to be scaled down. CronJobs go first, as that stops no pod if it fails. KEDA goes
// before its workloads, which it would scale up again.
func firstToSleep(refs []Ref) []Ref {
	for _, isFirst := range []func(Ref) bool{Ref.IsCronJob, Ref.IsScaledObject} {
		if slices.ContainsFunc(refs, isFirst) {
			return slices.DeleteFunc(slices.Clone(refs), func(r Ref) bool { return !isFirst(r) })
		}
	}
	return refs
}

// recordEverywhere reports whether a Service has recorded these counts, and no other has a different one
// for the same workload. Any of them may be the one that wakes it.
func (d *decider) recordEverywhere(s *service, counts []annotation.Target) (agreed bool) {
	agreed = d.move(s, transition{}.withCounts(counts), Action{forSleep: true})
	for _, other := range s.siblings {
		theirs := slices.Clone(other.stored.Targets)
		for i, t := range theirs {
			for _, ours := range counts {
				if t.Kind == ours.Kind && t.Name == ours.Name {
					theirs[i].Replicas = ours.Replicas
				}
			}
		}
		if !slices.Equal(theirs, other.stored.Targets) {
			d.move(other, transition{}.withCounts(theirs), Action{forSleep: true})
			agreed = false
		}
	}
	return agreed
}

func (d *decider) sleepEvents(s *service, cause string) []Event {
	var names []string
	var warnings []Event
	for _, r := range s.targets {
		names = append(names, r.String())
		for _, other := range d.users[r] {
			if other.headless && !s.inUnit() {
				message := fmt.Sprintf("clients of the headless Service %s will not wake %s", other.Name, r)
				warnings = append(warnings, s.event(corev1.EventTypeWarning, HeadlessSibling, message))
			}
		}
	}
	message := fmt.Sprintf("Scaled %s to zero, because %s", strings.Join(names, " and "), cause)
	if s.inUnit() {
		message += "; the rest of its unit sleeps with it"
	}
	return append([]Event{s.event(corev1.EventTypeNormal, FellAsleep, message)}, warnings...)
}
