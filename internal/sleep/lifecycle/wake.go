package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

const (
	// oldEndpointsWait bounds the wait for the endpoints of a workload at zero to go. If it were scaled
	// up at once, they would pass for the new pods, and connections would be released to them.
	oldEndpointsWait = 3 * time.Second
	// oldEndpointsDoubt is how long after the scaling to zero a wake does not end on endpoints that have
	// not gone. A kube-controller-manager that lags may still remove them.
	oldEndpointsDoubt = 15 * time.Second
	// writeWait bounds each wait of a wake for a write of its own, which may hang.
	writeWait = 4 * time.Second
	// callStands is how long a call shows that a client waits. A node repeats its call at least every 16 s.
	callStands = 40 * time.Second
)

const askedToWake = "it was asked to wake"

// A wakeRequest is one reason to wake.
type wakeRequest struct {
	// cause completes "because".
	cause string
	// service is the one whose pods are asked for, or "" if the request is for the group as it was.
	service    string
	connection record.Connection
	// urgent is set if a client or a person waits.
	urgent bool
	// isCall is set for a held connection. It waits for a sleep that was asked for by hand, which a busy Service would otherwise never get.
	isCall bool
	// awaitsAll is set if it is not known which members have lost their pods.
	awaitsAll bool
	// keepsIdleTime is set if it calls off a sleep for a reason that may pass with no use.
	keepsIdleTime  bool
	byOthers       bool
	keepAwakeUntil time.Time
}

// A wake is one that is under way.
type wake struct {
	wakeRequest
	priority request.Priority
	began    time.Time
	// lastScaled is when it last scaled a workload up, or else when it began. The time-out counts from it.
	lastScaled, lastRelease time.Time
	// lastUrgent is when a client or a person last asked for it, or zero.
	lastUrgent time.Time
	// interruptsSleep is set if it began before a sleep had been finished.
	interruptsSleep bool
	// awaited has the members that need a ready endpoint, and released those whose connections may go on.
	// called has those for which a client waits.
	awaited, released, called map[string]bool
}

func (s *step) takeCall(service *group.Service, call Call) {
	// Whatever still waits will call again, so a doubtful Event can be left.
	idledAt := service.State.IdledAt
	ofThisSleep := !idledAt.IsZero() && !call.At.Before(idledAt.Truncate(time.Second)) && call.At.Before(s.clock.Now.Add(time.Minute))
	if !service.CanBeCalled() || call.Listed && !ofThisSleep {
		return
	}
	r := wakeRequest{cause: "a connection is waiting", service: service.Name, connection: call.Connection, urgent: true, isCall: !s.in.ByHand}
	if s.in.ByHand {
		r.cause = askedToWake
	}
	s.requestWake(r)
}

// takeCallForUnit is for one with no member. Only wakeproxy wake makes such a call, and may have scaled it up already.
func (s *step) takeCallForUnit() {
	if s.undone = 0; !s.spec.IdledAt.IsZero() {
		s.requestWake(wakeRequest{cause: askedToWake, urgent: true, isCall: !s.in.ByHand})
	}
}

// requestWake has the next round begin a wake, or join the one that is under way.
func (s *step) requestWake(r wakeRequest) {
	if !slices.ContainsFunc(s.wakeRequests, func(other wakeRequest) bool {
		return other.service == r.service && other.isCall == r.isCall && other.urgent == r.urgent
	}) {
		s.wakeRequests = append(s.wakeRequests, r)
	}
}

func (s *step) hasWakeRequestDue() bool {
	if len(s.wakeRequests) == 0 || s.isPaused() {
		return false
	}
	// wakeproxy idle must get to see that the Services sleep.
	forcedSleepComesFirst := s.spec.Forced || s.spec.Phase == record.Asleep &&
		slices.ContainsFunc(s.Members, func(m *group.Service) bool { return m.State.Forced() }) && s.clock.Within(writeWait, s.sleep.since)
	return slices.ContainsFunc(s.wakeRequests, func(r wakeRequest) bool { return !r.isCall || !forcedSleepComesFirst })
}

func (s *step) takeWakeRequests() {
	for s.hasWakeRequestDue() {
		requests := s.wakeRequests
		s.wakeRequests = nil
		for _, r := range requests {
			s.takeWakeRequest(r)
		}
	}
}

func (s *step) takeWakeRequest(r wakeRequest) {
	service := s.Service(r.service)
	if service != nil && service.Group != s.Group {
		service = nil
	}
	needed := r.service == "" || !s.spec.IdledAt.IsZero()
	if service != nil {
		err := s.restoreOwnWorkloads(service)
		if err != nil && !s.facts.IsInstalling(service) {
			s.warn(service, WakeRefused, err.Error())
		}
		needed = needed || err == nil && (!service.Ready || s.allAtZero(service.Targets) || len(s.restore) > 0)
	}
	if !r.keepsIdleTime {
		s.idle.Restart(s.clock.Now)
	}
	if r.urgent { // whatever has scaled it up meanwhile may have been that person's command
		s.undone = 0
	}
	if needed && s.wake == nil {
		s.beginWake(r)
	}
	if w := s.wake; w != nil {
		w.keepsIdleTime = w.keepsIdleTime && r.keepsIdleTime
		if r.urgent {
			w.priority, w.lastUrgent = request.ForClient, s.clock.Now
		}
		w.called[r.service] = w.called[r.service] || r.isCall
		for _, m := range s.Members {
			w.awaited[m.Name] = w.awaited[m.Name] || m == service && needed || r.awaitsAll && m.State.Idled()
		}
	}
	s.wakeDependencies(r, service)
}

func (s *step) wakeDependencies(r wakeRequest, called *group.Service) {
	for _, m := range s.Members {
		if len(m.Dependencies) == 0 || s.requested[dependentsWake{m, r.urgent}] || m != called && s.isDown(m) {
			continue
		}
		s.requested[dependentsWake{m, r.urgent}] = true
		for _, dependency := range m.Dependencies {
			other := s.others[dependency.Group]
			if other != nil && dependency.CanBeCalled() && (!r.keepsIdleTime || other.spec.Phase == record.Asleep) {
				client := record.Connection{Client: r.connection.Client, Pod: r.connection.Pod}
				other.requestWake(wakeRequest{cause: "it wakes with Service " + m.Name, service: dependency.Name, connection: client, urgent: r.urgent, isCall: !s.in.ByHand})
			}
		}
	}
}

func (s *step) beginWake(r wakeRequest) {
	now := s.clock.Now
	s.wake = &wake{
		wakeRequest: r, priority: request.ForWake, began: now, lastScaled: now, interruptsSleep: s.spec.Phase == record.Settling,
		awaited: map[string]bool{}, released: map[string]bool{}, called: map[string]bool{},
	}
	if !r.byOthers && s.spec.Phase == record.Asleep {
		s.undone = 0
	}
	if !r.awaitsAll || s.status.LastWake.At.Before(s.spec.IdledAt) {
		s.recordWake(r)
	}
	if s.spec.Phase == record.Settling && !s.spec.Stopping {
		// Nothing has been stopped. A workload that is at zero all the same is restored.
		for r := range s.restore {
			s.count(r).restored = s.replicas(r) > 0
		}
	} else {
		s.forgetRestored()
	}
	s.spec.Phase, s.spec.Forced, s.restoreBegan = record.Waking, false, now
	if !s.status.Savings.Observed {
		s.status.Savings = s.status.Savings.End(now)
	}
}

// recordComesFirst reports whether a wake must wait until the stored record has left the phase Settling. Until then,
// another leader that is still at work could scale down what this one has found up.
func (s *step) recordComesFirst() bool {
	return s.spec.Phase == record.Waking && s.store.record != nil && s.store.record.Spec.Phase == record.Settling && s.clock.Within(writeWait, s.restoreBegan)
}

// continueWake is the step in the phase Waking. It releases each member once all workloads are scaled up and that
// member has a ready endpoint. A workload that cannot be scaled does not keep the connections from those that are ready.
func (s *step) continueWake() {
	w := s.wake
	for _, m := range s.Members {
		if slices.ContainsFunc(m.Uses, s.awaitsScaling) && !w.released[m.Name] {
			w.awaited[m.Name] = true
		}
	}
	if called := s.caller(); called != nil && called.Group == s.Group && s.isDown(called) && !w.released[called.Name] {
		_ = s.restoreOwnWorkloads(called) // what was recorded has turned out to be gone; the call has told of a refusal
	}
	pending := s.restoreWorkloads()
	waiting := pending && !s.in.GiveUp && s.clock.Within(annotation.Default.HoldTimeout, w.lastScaled)
	for _, m := range s.Members {
		switch {
		case w.released[m.Name] || !w.awaited[m.Name] && !m.State.Idled():
		case !pending && (!w.awaited[m.Name] || s.serves(m) && s.hasWhatItNeeds(m) || s.staysEmpty(m)):
			s.release(m)
		case !s.in.GiveUp && s.clock.Within(m.Policy.HoldTimeout, w.lastScaled):
			waiting = true
		default:
			s.timeOut(m)
		}
	}
	// The record has the counts for as long as a Service shows the sleep.
	stillIdled := slices.ContainsFunc(s.Members, func(m *group.Service) bool { return m.State.Idled() })
	if waiting || stillIdled && s.clock.Within(writeWait, w.lastRelease) {
		return
	}
	if !w.keepsIdleTime {
		s.idle.Restart(s.clock.Now)
	}
	s.spec, s.wake = record.Spec{Phase: record.Awake, Stopping: s.spec.Stopping}, nil
	s.forgetWhatIsRestored()
}

// awaitedByClients returns the members whose pods are to be hurried. The one that was called may need any of the others.
func (s *step) awaitedByClients() (awaited []*group.Service) {
	w := s.wake
	if w == nil || s.isPaused() || !s.clock.Within(callStands, w.lastUrgent) {
		return nil
	}
	for _, m := range s.Members {
		switch {
		case !w.awaited[m.Name] || w.released[m.Name] || len(m.Spec.Selector) == 0:
		case m.Name == w.service:
			awaited = slices.Insert(awaited, 0, m)
		default:
			awaited = append(awaited, m)
		}
	}
	return awaited
}

// serves reports whether a Service's ready endpoints are those of pods that will stay.
func (s *step) serves(service *group.Service) bool {
	stopped, old := s.mayHaveOldEndpoints(service)
	return service.Ready && !s.allAtZero(service.Targets) && (!old || !s.clock.Within(oldEndpointsDoubt, stopped))
}

// staysEmpty reports whether a wake is to expect no endpoint of a Service.
func (s *step) staysEmpty(service *group.Service) bool {
	return service.MayBeEmpty && !s.wake.called[service.Name] && !s.memoryOf(service).readyBeforeSleep
}

// hasWhatItNeeds keeps a client from a connection pooler whose database is not up, as the pooler may turn it away.
func (s *step) hasWhatItNeeds(service *group.Service) bool {
	return !slices.ContainsFunc(s.Needed(service), func(ways []*group.Service) bool { return !slices.ContainsFunc(ways, s.serves) })
}

// mayHaveOldEndpoints reports whether a Service has been ready ever since a sleep took its pods away, and when that was.
func (s *step) mayHaveOldEndpoints(service *group.Service) (stopped time.Time, old bool) {
	for _, r := range s.WithScalers(service.Uses) { // KEDA takes the pods away as it is paused
		if s.isToBeRestored(r) {
			stopped = clock.Later(stopped, s.count(r).stoppedAt)
		}
	}
	notReadyAt := s.memoryOf(service).notReadyAt
	return stopped, service.Ready && service.State.Idled() && !s.wake.byOthers && (notReadyAt.IsZero() || notReadyAt.Before(stopped))
}

func (s *step) release(service *group.Service) {
	w := s.wake
	w.released[service.Name], w.lastRelease = true, s.clock.Now
	if service.Ready {
		s.memoryOf(service).lastWakeFailed = false
		if s.unrestored() == nil {
			clear(s.warned)
		}
	}
	if !service.State.Idled() || !w.keepAwakeUntil.IsZero() {
		return
	}
	s.event(service, corev1.EventTypeNormal, WokeUp, "Awake, because "+w.cause)
	if w.byOthers {
		return
	}
	took := s.clock.Now.Sub(w.began)
	s.out.WakeTimes = append(s.out.WakeTimes, took)
	if service.Ready && !w.interruptsSleep && service.Name == cmp.Or(w.service, service.Name) {
		s.status.Savings = s.status.Savings.WithWake(took)
	}
}

// timeOut ends the wait for a ready endpoint. Whatever could not be scaled is tried again all the same.
func (s *step) timeOut(service *group.Service) {
	s.wake.released[service.Name], s.wake.lastRelease = true, s.clock.Now
	m := s.memoryOf(service)
	if !service.Ready {
		s.out.WakeTimeouts++
		m.lastWakeFailed = true
	}
	if i := slices.IndexFunc(service.Targets, s.awaitsScaling); i >= 0 {
		s.warn(service, WakeTimedOut, fmt.Sprintf("%s could not be scaled up within %v of a wake", service.Targets[i], service.Policy.HoldTimeout))
	} else {
		m.timeoutUntold = !service.Ready
	}
}
