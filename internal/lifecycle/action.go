package lifecycle

import (
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// maxRoutineActions bounds those that run at a time in a namespace, apart from the ones for wakes.
	maxRoutineActions = 32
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
}

// Outdated reports whether the action only failed because the objects had changed.
func (r Result) Outdated() bool {
	return apierrors.IsConflict(r.Err) || apierrors.IsAlreadyExists(r.Err)
}

// A Request is one of the five types below.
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

// WritePlaceholder creates a slice, or if it has a version, replaces that.
type WritePlaceholder struct{ Slice *discoveryv1.EndpointSlice }

// DeletePlaceholder deletes a slice, unless it has gone.
type DeletePlaceholder struct{ Name, Version string }

type subjectKind int

const (
	serviceSubject subjectKind = iota
	placeholderSubject
	// Reads and writes of a workload take turns, but each has its own back-off.
	scaleReadSubject
	scaleWriteSubject
)

type subject struct {
	kind     subjectKind
	name     string
	workload Ref
}

func readOf(r Ref) subject  { return subject{kind: scaleReadSubject, workload: r} }
func writeOf(r Ref) subject { return subject{kind: scaleWriteSubject, workload: r} }

func (r Annotate) subject() (subject, string) {
	return subject{kind: serviceSubject, name: r.Service}, r.Version
}

func (r ReadScale) subject() (subject, string) { return readOf(r.Workload), "" }

func (r Scale) subject() (subject, string) { return writeOf(r.Workload), r.To.Version }

func (r WritePlaceholder) subject() (subject, string) {
	return subject{kind: placeholderSubject, name: r.Slice.Name}, r.Slice.ResourceVersion
}

func (r DeletePlaceholder) subject() (subject, string) {
	return subject{kind: placeholderSubject, name: r.Name}, r.Version
}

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
	busy := last.running || d.attempts[readOf(about.workload)].running || d.attempts[writeOf(about.workload)].running
	if busy || !a.ForWake && d.running >= maxRoutineActions || d.before(last.retryAt(a, version)) {
		return
	}
	if !a.ForWake {
		d.running++
	}
	if about.kind == scaleWriteSubject {
		delete(d.readings, about.workload)
	}
	last.running = true
	last.forWake = a.ForWake
	last.version = version
	d.attempts[about] = last
	d.out.Actions = append(d.out.Actions, a)
}

// mayBeStale reports whether a Service has a write that the objects need not show yet.
func (d *decider) mayBeStale(s *service) bool {
	last := d.attempts[subject{kind: serviceSubject, name: s.Name}]
	return last.running || last.version == s.ResourceVersion && d.before(last.ended.Add(cacheWait))
}

func (d *decider) countRunning() {
	for _, a := range d.attempts {
		if a.running && !a.forWake {
			d.running++
		}
	}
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
			if request.To.Replicas == 0 && user.ready {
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
