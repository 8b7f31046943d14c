package lifecycle

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A Machine is what one group passes from a decision to the next. Its record may be ahead of the stored one. Losing
// the rest delays a sleep, repeats an Event, or starts a time-out or a back-off again.
type Machine struct {
	// spec lacks the two lists of counts, which are restore and scaledDownByOthers.
	spec                        record.Spec
	restore, scaledDownByOthers workload.Counts
	status                      record.Status
	store                       store

	requests  request.Tracker
	counts    map[workload.Ref]*count
	memories  map[types.UID]*serviceMemory
	idle      blocker.IdleTimer
	inspector blocker.Inspector
	// hadService is when the group was last known to have one.
	hadService time.Time

	// preparingSince is when the last stretch began in which only the controller's own requests held up a sleep.
	preparingSince time.Time
	sleep          sleep
	// sleepRequested is set from a request by hand until that is taken up or refused.
	sleepRequested bool
	// wake is nil unless the phase is Waking. wakeRequests have yet to begin one, or to join it.
	wake         *wake
	wakeRequests []wakeRequest
	// restoreBegan is when the last wake did. scaledUp has the workloads that it has scaled, until an Event has told of them.
	restoreBegan time.Time
	scaledUp     workload.Counts
	podSearch    podSearch
	// revisions is as in record.Spec. It is replaced, and never changed.
	revisions map[string]string
	// undone counts the sleeps in a row that something else has soon undone.
	undone int
	// warned has the last message of each Warning.
	warned map[warning]string
}

type warning struct {
	service string
	reason  Reason
}

type serviceMemory struct {
	// idledAt is the last that the Service was known to have, or was about to be given.
	idledAt time.Time
	// waking is set if it had phase: waking at the last decision, or was about to be given that. It is then no new request.
	waking bool
	// requestVersion is the last of its resourceVersions at which phase: requested was taken as a request.
	requestVersion string
	// notReadyAt is when it was last seen with no ready endpoint. readyAt is when it last had one, or was first seen.
	notReadyAt, readyAt time.Time
	// lastWakeFailed is set from a wake's time-out, or a sleep that finds no ready pod, until it is awake with one.
	lastWakeFailed bool
	// readyBeforeSleep is set if it is known to have had a ready endpoint as the last sleep began.
	readyBeforeSleep bool
	// timeoutUntold is set from a wake's time-out until an Event has said why.
	timeoutUntold bool
	pods          workload.Pods
	podsReadAt    time.Time
	// podOwners is nil until the owners of its pods have been read. podsDigest stands for those pods.
	podOwners       []workload.Ref
	podsDigest      uint64
	podOwnersReadAt time.Time
	selector        map[string]string
}

type dependentsWake struct {
	service *group.Service
	urgent  bool
}

// A step is one group in one decision.
type step struct {
	*Machine
	*group.Group
	in    *Input
	clock *clock.Clock
	// others has the step of every group, and dependents the members of other groups that depend on this one.
	others     map[*group.Group]*step
	dependents []*group.Service
	// requested has the members whose dependencies have been woken in this decision, so that a cycle ends.
	requested map[dependentsWake]bool

	// The rest is worked out again in each round.
	facts blocker.Facts
	// ownBlockers are those that the group would have if no other depended on it.
	blockers, ownBlockers []blocker.Blocker
	// writes would make the Services and the slices match the record. wanted has the other requests.
	writes, wanted []request.Action
	out            Outcome
}

func newStep(m *Machine, g *group.Group, in *Input, c *clock.Clock, others map[*group.Group]*step) *step {
	if m == nil {
		m = &Machine{
			spec: record.Spec{Phase: record.Awake}, restore: workload.Counts{}, scaledDownByOthers: workload.Counts{}, scaledUp: workload.Counts{},
			warned: map[warning]string{}, store: store{since: c.Now}, hadService: c.Now,
		}
	}
	s := &step{Machine: m, Group: g, in: in, clock: c, others: others, requested: map[dependentsWake]bool{}}
	s.facts = blocker.Facts{Group: g, Clock: c, Fleet: in.Fleet, Idle: &m.idle, Inspector: &m.inspector, Listed: g.ListPods(c), Replicas: s.replicas}
	s.facts.AwaitsPodOwners, s.facts.IsUnproven = s.awaitsPodOwners, s.isUnproven
	s.facts.Pods = func(service *group.Service) (workload.Pods, bool) { return s.podsOf(service, resyncPeriod) }
	s.rememberServices()
	for _, r := range in.Results[g.Name] {
		s.applyResult(r)
	}
	s.loadRecords()
	s.observeCounts()
	s.loadAnnotations()
	s.noteScaledDownByOthers()
	s.facts.Spec = s.spec
	s.facts.UpdateIdleTimer()
	return s
}

func (s *step) rememberServices() {
	known := s.memories
	s.memories = make(map[types.UID]*serviceMemory, len(s.Services))
	for _, service := range s.Services {
		m := known[service.UID]
		if m == nil {
			m = &serviceMemory{readyAt: s.clock.Now}
		}
		s.memories[service.UID] = m
		s.updatePodOwners(service)
		if !service.Ready {
			m.notReadyAt = s.clock.Now
			continue
		}
		m.readyAt = s.clock.Now
		if !service.State.Idled() && s.spec.Phase == record.Awake {
			m.lastWakeFailed = false
		}
	}
}

func (s *step) memoryOf(service *group.Service) *serviceMemory { return s.memories[service.UID] }

func (s *step) applyResult(r request.Result) {
	s.requests.Ended(r, s.clock.Now)
	switch sent := r.Request.(type) {
	case request.ReadPods:
		// If the pods cannot be read, all goes on with no word of them.
		if service := s.Service(sent.Service); service != nil && service.Group == s.Group && (r.Err == nil || r.Failed()) {
			s.memoryOf(service).pods, s.memoryOf(service).podsReadAt = r.Pods, s.clock.Now
		}
		return
	case request.ReadPodOwners:
		s.applyPodOwners(sent, r)
		return
	case request.FindPod:
		s.applyWakersPod(sent, r)
		return
	case request.Inspect:
		if r.Err == nil && s.spec.Phase == record.Awake {
			s.facts.TakeInspection(r.Inspection)
		}
		return
	case request.ReadScale:
		s.applyCount(sent.Workload, r)
	case request.Scale:
		s.applyCount(sent.Workload, r)
		if r.Err == nil && sent.Record != "" && sent.Sleep.Equal(s.sleep.idledAt) {
			s.sleep.stopped = append(s.sleep.stopped, sent.Workload)
		}
	case request.WriteRecord:
		s.store.applyResult(sent, r, s.clock.Now)
	}
	if r.Failed() && r.Priority > request.ForWake && s.spec.Phase == record.Settling {
		s.sleep.failure = r.Err
	}
}

func (s *step) want(r request.Request) {
	s.wanted = append(s.wanted, request.Action{Request: r, Priority: s.priority()})
}

func (s *step) priority() request.Priority {
	switch {
	case s.wake != nil:
		return s.wake.priority
	case len(s.wakeRequests) > 0 || s.spec.Forced:
		return request.ForSleep
	case s.spec.IdledAt.IsZero() && len(s.restore) > 0:
		return request.ForWake
	case !s.spec.IdledAt.IsZero() && s.store.has(s.spec.IdledAt):
		return request.ForSleep
	}
	return request.Routine
}

func (s *step) event(service *group.Service, kind string, reason Reason, message string) {
	e := Event{Type: kind, Reason: reason, Message: record.Line(message)}
	if service != nil {
		e.Service = service.Service
	}
	s.out.Events = append(s.out.Events, e)
}

// warn does not repeat itself. For no Service it takes the group's first.
func (s *step) warn(service *group.Service, reason Reason, message string) {
	if service == nil && len(s.Members) > 0 {
		service = s.Members[0]
	}
	about := warning{reason: reason}
	if service != nil {
		about.service = service.Name
	}
	if s.warned[about] != message {
		s.warned[about] = message
		s.event(service, corev1.EventTypeWarning, reason, message)
	}
}

// podsOf returns what the pods of a Service with no ready endpoint last said, and has them read again once that is
// too old. Pods are not watched for this: they are too many, and seldom needed.
func (s *step) podsOf(service *group.Service, maxAge time.Duration) (pods workload.Pods, fresh bool) {
	if service.IsUp() || s.allAtZero(service.Targets) || len(service.Spec.Selector) == 0 {
		return workload.Pods{}, true
	}
	m := s.memoryOf(service)
	pods = m.pods
	if fresh = s.clock.Within(maxAge, m.podsReadAt); !fresh {
		s.wanted = append(s.wanted, request.Action{Request: request.ReadPods{Service: service.Name, Selector: service.Spec.Selector}, Priority: request.Routine})
	}
	for _, r := range service.Targets {
		if w := s.Workloads[r]; w != nil && w.CannotCreate != "" {
			pods.Trouble = r.String() + " cannot create pods: " + w.CannotCreate
		}
	}
	return pods, fresh
}
