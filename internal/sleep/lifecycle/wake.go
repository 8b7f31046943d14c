package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

const (
	// oldEndpointsWait bounds the wait for the endpoints of a workload at zero to go. If it were scaled
	// up at once, they would pass for the new pods, and connections would be released to them.
	oldEndpointsWait = 3 * time.Second
	// oldEndpointsDoubt is how long after the scaling to zero a wake does not end on endpoints that have
	// not gone. A kube-controller-manager that lags may still remove them.
	oldEndpointsDoubt = 15 * time.Second
	// recheckPeriod is the least time between two reads of a workload that is waking or asleep.
	recheckPeriod = time.Second
)

// A Call is a NeedPods Event. It is only a hint: anyone in the namespace can write one.
type Call struct {
	Service string
	// Listed is set for an Event that was there before the controller started, and At is its time.
	Listed bool
	At     time.Time
}

// counts reports whether a call is for the Service's present sleep.
func (c Call) counts(s *service, now time.Time) bool {
	if !c.Listed {
		return s.policy.Holds()
	}
	// Whatever still waits will call again, so a doubtful one can be left.
	return s.stored.Idled() && !c.At.Before(s.stored.IdledAt.Truncate(time.Second)) && c.At.Before(now.Add(time.Minute))
}

// A wake is one that is under way.
type wake struct {
	cause string
	began time.Time
	// lastScaled is when it last scaled a workload up, or else when it began. The time-out counts from it.
	lastScaled time.Time
	// checkFrom is how fresh a reading must be, to show that a workload is up. Each call renews it, so a
	// workload that someone scales down again stays down until the next.
	checkFrom time.Time
	// scaled has the workloads that it has scaled, until an Event has told of them.
	scaled   []goal
	timedOut bool

	// byOthers is set if something else scaled the Service up.
	byOthers bool
	// endsSleep is set if it takes the place of a sleep that cannot be finished.
	endsSleep bool
	// interruptsSleep is set if it began before a sleep was known to have taken the pods away.
	interruptsSleep bool
	// onlyPutsOff is set if it has scaled nothing, and calls off a sleep for a reason that may pass with no use.
	onlyPutsOff bool
}

func (w *wake) restart(now time.Time) {
	w.began = now
	w.lastScaled = now
	w.checkFrom = now
	w.timedOut = false
}

// hasItsPods reports whether there is no endpoint to wait for. A sleep that is put off before it has taken
// any pod away leaves the Service as it found it, which may be with none that is ready.
func (w *wake) hasItsPods(s *service) bool { return s.ready || w.onlyPutsOff }

func (w *wake) noteScaled(g goal, now time.Time) {
	w.scaled = append(w.scaled, g)
	w.onlyPutsOff = false
	w.lastScaled = now
	w.timedOut = false
}

func (d *decider) startWakes(calls []Call) {
	for _, c := range calls {
		if s := d.byName[c.Service]; s != nil && c.counts(s, d.now) {
			d.startWake(s, "a connection is waiting")
		}
	}
	for _, s := range d.services {
		switch {
		case s.memory.wake != nil || s.pausedBy != nil:
		case s.owesReplicas():
			d.startOneWake(s, "its last wake was not finished")
		case s.stored.Phase == annotation.Waking:
			d.startWake(s, "it was asked to wake")
		case s.stored.Own && !s.policy.OptedIn:
			d.startWake(s, "it is no longer opted in")
		case s.stored.Own && s.policy.Observe:
			d.startWake(s, "it is now only observed")
		case s.leavesUnit():
			d.startWake(s, "its namespace is no longer a unit")
		}
	}
	d.noticeOthersScaling()
	for _, s := range d.services {
		if s.state() != Asleep || s.memory.wake != nil {
			continue
		}
		if cause := d.whyNotStayAsleep(s); cause != "" {
			d.startWake(s, cause)
		}
	}
}

// whyNotStayAsleep returns what wakes a Service though no connection waits, or "".
func (d *decider) whyNotStayAsleep(s *service) string {
	if err := cmp.Or(d.toldNever(s), s.behindFrontEnd()); err != nil && s.stored.Own {
		return err.Error()
	}
	if d.inWindow(s) != nil {
		return "its window is open"
	}
	if slices.ContainsFunc(s.withPassiveSiblings(), func(other *service) bool { return other.policy.BadSchedule }) {
		return "its windows cannot be read"
	}
	return d.whyUnitWakes(s)
}

// startWake wakes a Service, and those that wake with it.
func (d *decider) startWake(first *service, cause string) {
	if first.pausedBy != nil {
		return
	}
	d.startOneWake(first, cause)
	for _, s := range d.wakesWith(first)[1:] {
		if !s.ready || s.stored.Idled() {
			d.startOneWake(s, "it wakes with Service "+first.Name)
		}
	}
}

func (d *decider) startOneWake(s *service, cause string) {
	w := s.memory.wake
	switch {
	case w == nil:
		s.memory.wake = &wake{cause: cause, interruptsSleep: s.state() == Settling || s.state() == Waking && s.ready}
		s.memory.wake.restart(d.now)
	case w.timedOut && s.state() == Asleep:
		w.restart(d.now)
	case d.now.Sub(w.checkFrom) >= recheckPeriod:
		w.checkFrom = d.now
	}
}

func (d *decider) continueWakes() {
	for _, s := range d.services {
		w := s.memory.wake
		switch {
		case w == nil:
		case d.forcedSleepComesFirst(s):
			w.restart(d.now)
		default:
			d.continueWake(s, w)
		}
	}
}

// forcedSleepComesFirst reports whether a wake must wait for a sleep that was asked for by hand, and that
// a busy Service would otherwise never get.
func (d *decider) forcedSleepComesFirst(s *service) bool {
	return d.command == NoCommand && slices.ContainsFunc(append(s.siblings, s), func(other *service) bool {
		calledOff := other.memory.wake != nil && other.memory.wake.endsSleep
		return (other.stored.Phase == annotation.Requested || other.stored.Forced()) && !calledOff && other.pausedBy == nil
	})
}

func (d *decider) continueWake(s *service, w *wake) {
	sleepMayStillLand := d.allowForSleep(w)
	scaling := d.scaleUp(s, w)
	if !scaling.pending && len(w.scaled) > 0 {
		var names []string
		for _, g := range w.scaled {
			names = append(names, fmt.Sprintf("%s to %d", g.Ref, g.replicas))
		}
		w.scaled = nil
		message := fmt.Sprintf("Scaled %s, because %s", strings.Join(names, " and "), w.cause)
		d.out.Events = append(d.out.Events, s.event(corev1.EventTypeNormal, ScaledUp, message))
	}
	ready := w.hasItsPods(s) && !d.mayHaveOldEndpoints(s, w, s.memory.scaledDown.Add(oldEndpointsDoubt))
	// A workload that cannot be scaled does not keep the connections from those that are ready.
	serves := ready && !scaling.pending && (scaling.someUp || scaling.goals == 0) && !sleepMayStillLand
	switch {
	case w.byOthers && s.state() == Asleep && !scaling.pending:
		d.yield(s, scaling)
	case serves && s.stored.Idled():
		d.release(s, scaling, Action{
			events:    []Event{s.event(corev1.EventTypeNormal, WokeUp, "Awake, because "+w.cause)},
			wakeBegan: w.began,
		})
	case (serves || w.byOthers) && !s.stored.Idled() && scaling.finished():
		d.release(s, scaling, Action{})
	case d.command != NoCommand || d.before(w.lastScaled.Add(s.policy.HoldTimeout)):
		d.showWaking(s, w)
	default:
		d.timeOut(s, w, scaling)
	}
}

// mayHaveOldEndpoints reports whether, until a time, the ready endpoints may be those of pods that are ending.
func (d *decider) mayHaveOldEndpoints(s *service, w *wake, until time.Time) bool {
	return s.ready && s.stored.Idled() && !w.byOthers && d.before(until)
}

// allowForSleep reports whether a person's wake still has to wait for a controller that may just be scaling
// the Service down. After that wait the counts are read again. The controller itself knows what it has begun.
func (d *decider) allowForSleep(w *wake) (waiting bool) {
	if d.command == NoCommand || !w.interruptsSleep {
		return false
	}
	landed := w.began.Add(oldEndpointsWait)
	if d.before(landed) {
		return true
	}
	w.checkFrom = later(w.checkFrom, landed)
	return false
}

// showWaking stores the phase, so that no controller takes our scaling for someone else's. A Service that
// still has its pods is about to be released, and is spared that write.
func (d *decider) showWaking(s *service, w *wake) {
	soonReleased := w.hasItsPods(s) && d.command == NoCommand && d.before(w.began.Add(oldEndpointsWait))
	if s.stored.Idled() && !w.byOthers && !soonReleased {
		d.move(s, toPhase(annotation.Waking), Action{ForWake: true})
	}
}

// release removes the state, so that the nodes let the connections go. The wake ends once that shows,
// and every workload is up.
func (d *decider) release(s *service, scaling scaling, a Action) {
	a.ForWake = true
	if s.stored.Idled() && !s.memory.wake.byOthers {
		s.memory.undone = 0
	}
	if s.hasSleepState() && !d.move(s, d.toAwake(s, scaling.owed), a) || !scaling.finished() {
		return
	}
	if !s.memory.wake.onlyPutsOff {
		s.memory.idleSince = d.now
	}
	s.memory.wake = nil
	if s.ready {
		clear(s.memory.warned)
	}
}

// timeOut ends the wait for a ready endpoint. Whatever could not be scaled is tried again all the same.
func (d *decider) timeOut(s *service, w *wake, scaling scaling) {
	if !w.timedOut {
		w.timedOut = true
		if !s.ready {
			d.out.WakeTimeouts++
			s.memory.unwell = true
		}
		switch {
		case len(scaling.down) > 0:
			d.warn(s, WakeTimedOut, fmt.Errorf("%s could not be scaled up within %v of a wake", scaling.down[0], s.policy.HoldTimeout))
		case !s.ready:
			s.memory.timeoutUntold = true
		}
	}
	optedOut := s.stored.Own && !s.policy.OptedIn
	if scaling.someUp || s.ready || !s.stored.Idled() || optedOut {
		d.release(s, scaling, Action{})
		return
	}
	// Nothing runs, so it is still asleep, and the counts are still needed.
	if d.move(s, s.withFailure(toPhase(annotation.NoPhase)), Action{ForWake: true}) && len(scaling.down) == 0 {
		s.memory.wake = nil
	}
}
