package lifecycle

import (
	"slices"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
)

const (
	// MaxRoutineActions bounds those that a controller runs at a time in a namespace, apart from the ones for wakes.
	MaxRoutineActions = 32
	// cacheWait is how long the objects may take to show a write, before it is made again.
	cacheWait = time.Second

	firstRetry   = 5 * time.Millisecond
	longestRetry = 5 * time.Second
)

// An Action is one request to the API server.
type Action struct {
	Request Request
	// ForWake is set if connections may be waiting for it.
	ForWake bool

	// service is the one on whose behalf it is taken, if any.
	service string
	// forSleep is set for a step of a sleep.
	forSleep bool
	// events and wakeBegan are reported if it succeeds.
	events    []Event
	wakeBegan time.Time
}

// A Result is how an action went. After an error, a write may or may not have been made.
type Result struct {
	Action Action
	Err    error
	// Count is the workload's after a ReadScale or a Scale. After an Annotate it has the Service's version.
	Count
	// Pods is the answer to a ReadPods.
	Pods Pods
}

// Outdated reports whether the action only failed because the objects had changed.
func (r Result) Outdated() bool {
	return apierrors.IsConflict(r.Err) || apierrors.IsAlreadyExists(r.Err)
}

// A Request is one of the types below.
type Request interface {
	// subject returns what it is about, and the version of that which it was decided on.
	subject() (subject, string)
}

// Annotate changes the annotations of a Service that has a version. An empty value removes one.
type Annotate struct {
	Service, Version string
	Changes          map[string]string
}

// ReadScale reads a workload's count from the API server, past any cache.
type ReadScale struct{ Workload Ref }

// Scale sets the count of a workload that has a version.
type Scale struct {
	Workload Ref
	To       Count
	// Service, if it is set, must still have ServiceVersion just before.
	Service, ServiceVersion string
}

// RemoveMark takes the annotation PausedForSleep from a ScaledObject that has a version.
type RemoveMark struct {
	ScaledObject Ref
	Version      string
}

// ReadPods asks the pods that a Service selects why they are not ready.
type ReadPods struct {
	Service  string
	Selector labels.Set
}

// WritePlaceholder creates a slice, or if it has a version, replaces that.
type WritePlaceholder struct{ Slice *discoveryv1.EndpointSlice }

// DeletePlaceholder deletes a slice at its version, unless it has gone.
type DeletePlaceholder struct{ Slice *discoveryv1.EndpointSlice }

type subjectKind int

const (
	serviceSubject subjectKind = iota
	placeholder4Subject
	placeholder6Subject
	podsSubject
	// Reads and writes of a workload take turns, but each has its own back-off.
	scaleReadSubject
	scaleWriteSubject
	// subjectKinds is how many there are.
	subjectKinds
)

type subject struct {
	kind subjectKind
	// member is the workload, or the Service that the object belongs to.
	member Ref
}

// Member returns the one in whose group's decision the action's result belongs.
func (a Action) Member() Ref {
	about, _ := a.Request.subject()
	return about.member
}

func readOf(r Ref) subject  { return subject{scaleReadSubject, r} }
func writeOf(r Ref) subject { return subject{scaleWriteSubject, r} }

func placeholderSubject(slice *discoveryv1.EndpointSlice) (subject, string) {
	kind := placeholder4Subject
	if slice.AddressType == discoveryv1.AddressTypeIPv6 {
		kind = placeholder6Subject
	}
	return subject{kind, ServiceRef(slice.Labels[discoveryv1.LabelServiceName])}, slice.ResourceVersion
}

func (r Annotate) subject() (subject, string) {
	return subject{serviceSubject, ServiceRef(r.Service)}, r.Version
}

func (r ReadScale) subject() (subject, string) { return readOf(r.Workload), "" }

func (r Scale) subject() (subject, string) { return writeOf(r.Workload), r.To.Version }

func (r RemoveMark) subject() (subject, string) { return writeOf(r.ScaledObject), r.Version }

func (r ReadPods) subject() (subject, string) { return subject{podsSubject, ServiceRef(r.Service)}, "" }

func (r WritePlaceholder) subject() (subject, string) { return placeholderSubject(r.Slice) }

func (r DeletePlaceholder) subject() (subject, string) { return placeholderSubject(r.Slice) }

// An attempt is the last action about a subject.
type attempt struct {
	running, forWake bool
	version          string
	ended            time.Time
	// failures counts those in a row, and err is the last of them that was not outdated.
	failures int
	err      error
}

// retryAt returns when the next action may follow.
func (a attempt) retryAt(next Action, version string) time.Time {
	_, reads := next.Request.(ReadScale)
	switch {
	case next.ForWake && !a.forWake && a.failures > 0:
		return a.ended
	case a.err != nil || a.failures > 0 && version == a.version:
		return a.ended.Add(min(firstRetry<<min(a.failures-1, 20), longestRetry))
	case version == a.version && !reads:
		return a.ended.Add(cacheWait)
	}
	return a.ended
}

// do takes an action, unless it is too early for it. Then a later decision is sure to follow.
func (d *decider) do(a Action) {
	about, version := a.Request.subject()
	last := d.attempts[about]
	busy := last.running || d.attempts[readOf(about.member)].running || d.attempts[writeOf(about.member)].running
	if busy || d.before(last.retryAt(a, version)) {
		return
	}
	if !a.ForWake && d.command == NoCommand && d.running >= MaxRoutineActions {
		d.out.Deferred = true
		return
	}
	if !a.ForWake {
		d.running++
	}
	if about.kind == scaleWriteSubject {
		delete(d.readings, about.member)
	}
	last.running = true
	last.forWake = a.ForWake
	last.version = version
	d.attempts[about] = last
	d.out.Actions = append(d.out.Actions, a)
}

// mayBeStale reports whether a Service has a write that the objects need not show yet.
func (d *decider) mayBeStale(s *service) bool {
	last := d.attempts[subject{serviceSubject, ServiceRef(s.Name)}]
	return last.running || last.version == s.ResourceVersion && d.before(last.ended.Add(cacheWait))
}

// learn takes in a result.
func (d *decider) learn(r Result) {
	about, version := r.Action.Request.subject()
	ended := attempt{forWake: r.Action.ForWake, version: version, ended: d.now}
	if r.Err != nil {
		ended.failures = d.attempts[about].failures + 1
	}
	if !r.Outdated() {
		ended.err = r.Err
	}
	d.attempts[about] = ended

	s := d.byName[r.Action.service]
	if about.kind == podsSubject && s != nil { // if they cannot be read, all goes on with no word of them
		s.memory.pods = podReading{r.Pods, d.now}
		return
	}
	if r.Err != nil {
		if s != nil && ended.err != nil {
			d.noteFailure(s, r)
		}
		return
	}
	d.out.Events = append(d.out.Events, r.Action.events...)
	if !r.Action.wakeBegan.IsZero() {
		d.out.WakeTimes = append(d.out.WakeTimes, d.now.Sub(r.Action.wakeBegan))
	}
	switch request := r.Action.Request.(type) {
	case ReadScale:
		d.readings[request.Workload] = reading{r.Count, d.now}
	case Scale:
		d.readings[request.Workload] = reading{r.Count, d.now}
		for _, user := range d.users[request.Workload] {
			// KEDA takes the pods away as it is paused.
			takesItsPods := slices.Contains(slices.Concat(user.uses, d.scalersOf(user.uses)), request.Workload)
			if request.To.Replicas == 0 && user.ready && takesItsPods {
				user.memory.scaledDown = d.now
			}
		}
		if r.Action.service == "" {
			d.out.Restored = append(d.out.Restored, request.Workload)
		}
		if s != nil && s.memory.wake != nil && r.Action.ForWake {
			s.memory.wake.noteScaled(goal{request.Workload, request.To.Replicas}, d.now)
		}
	}
}

func (d *decider) noteFailure(s *service, r Result) {
	switch {
	case r.Action.ForWake || d.command != NoCommand:
		s.failure = r.Err
	case r.Action.forSleep || s.state() == Settling:
		d.failSleep(s, r.Err)
	}
}
