// Package lifecycle makes every decision about sleeping and waking. Decide takes some of a namespace's
// objects, their use and the time, and returns the requests to make as data. It does no I/O and reads
// no clock, and it must not trust an Event or an annotation beyond the namespace that it is in.
//
// The objects may be stale, any request may fail or lose its reply, and the memory may be lost at any
// moment. So all that matters is stored in the API, and each write has a version as its precondition.
package lifecycle

import (
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

// resyncPeriod keeps the metrics moving, and finds changes to workloads of kinds that are not watched.
const resyncPeriod = 15 * time.Second

// Input is all that a decision depends on.
type Input struct {
	Objects
	Limits Limits
	Fleet  reports.View
	Now    time.Time

	// Calls are those that have come since the last decision.
	Calls []Call
	// Memory is that of the last decision, or zero.
	Memory Memory
	// Results are those of the actions that have ended since. Each action must have one in the end.
	Results []Result
	// Running is how many routine actions are under way, of any group, that count against MaxRoutineActions.
	Running int

	// Command is what a person has asked for, of the Services with these Names.
	Command Command
	Names   []string
	// Until is for the command KeepAwake.
	Until time.Time
	// PastEvents stand in for a controller's memory, for the command Describe.
	PastEvents []PastEvent
}

// Objects are those of one namespace, or of whole groups of its Index. Nothing that ties Services together
// reaches beyond a namespace.
type Objects struct {
	Namespace string
	Services  []*corev1.Service
	Slices    []*Slice
	Workloads []*Workload
	Policies  []*networkingv1.NetworkPolicy
	Bindings  []*TargetGroupBinding
	// Defaults are the Namespace's. With DefaultsUnknown, each Service keeps those that it has stored.
	Defaults        annotation.Defaults
	DefaultsUnknown bool
	// Unit is nil unless these are all of the namespace, or the group that has UnitRef.
	Unit *UnitObjects
}

// A Decision is what to do now, and when to decide again.
type Decision struct {
	// Actions can all start at once. No two, in this decision or still running, are about one object.
	Actions []Action
	// Deferred is set if some had to wait because too many are running. Decide again when one has ended.
	Deferred bool
	Events   []Event
	// Services has those with an annotation of ours, in order of name.
	Services []Status
	// Unit sums up those that are members of one, for the command Describe. It is nil if none is.
	Unit *Status
	// Restored has the workloads that have just been scaled up because no Service could wake them any more.
	Restored []Ref
	// Errors says what a command could not do.
	Errors []error
	// LostCounts names those that the command Leave removes, of workloads that may still be at zero.
	LostCounts []error

	Memory Memory
	// Again is when to decide again if nothing happens before. It is zero if none of the objects
	// concerns the lifecycle any more, and the memory can be dropped.
	Again time.Time

	// WakeTimes has the duration of each wake that has just ended well, and WakeTimeouts counts those
	// that have just run out of time.
	WakeTimes    []time.Duration
	WakeTimeouts int
}

// An Event is for a Service's owner.
type Event struct {
	Service string
	UID     types.UID
	// Type is corev1.EventTypeNormal or corev1.EventTypeWarning.
	Type    string
	Reason  Reason
	Message string
}

// A Reason is that of an Event.
type Reason string

// The reasons.
const (
	FellAsleep         Reason = "Asleep"
	ScaledUp           Reason = "Waking"
	WokeUp             Reason = "Awake"
	SleepRefused       Reason = "SleepRefused"
	WakeRefused        Reason = "WakeRefused"
	WakeFailed         Reason = "WakeFailed"
	WakeTimedOut       Reason = "WakeTimedOut"
	ScaledUpByOthers   Reason = "ScaledUpByOthers"
	HeadlessSibling    Reason = "HeadlessSibling"
	FrontEndCannotWake Reason = "FrontEndCannotWake"
	NeedsRelay         Reason = "NeedsRelay"
)

// A decider is one decision being made.
type decider struct {
	*view
	Memory
	fleet   reports.View
	now     time.Time
	command Command
	// running counts the routine actions that have no result yet.
	running int
	// unitUnknown, unless it is nil, says why the nodes cannot tell the unit's own traffic from use.
	unitUnknown error
	out         Decision
}

// Decide changes nothing that it is given.
func Decide(in Input) Decision {
	d := &decider{view: newView(in.Objects, in.Limits), Memory: in.Memory.clone(), fleet: in.Fleet, now: in.Now, command: in.Command, running: in.Running}
	d.remember()
	for _, r := range in.Results {
		d.learn(r)
	}
	if in.Command == NoCommand {
		d.control(in)
	} else {
		d.recall(in.PastEvents)
		d.obey(in)
	}
	d.describe()
	d.out.Memory = d.Memory
	return d.out
}

// control is the controller's work. Wakes come first, as each object takes one request at a time.
func (d *decider) control(in Input) {
	d.startWakes(in.Calls)
	d.continueWakes()
	d.restoreOrphans()
	d.removeStaleMarks()
	for _, s := range d.services {
		d.tidy(s)
		d.tellOfTimeout(s)
		d.watchWindow(s)
	}
	d.publishUnitPods(in.Unit)
	d.judge()
	d.sleep()
	d.observe()
	// A Namespace with defaults has work for Services that are yet to come.
	if d.hasWork() || in.Unit != nil && len(in.Defaults)+len(in.Unit.Slices) > 0 {
		d.lookAgain(d.now.Add(resyncPeriod))
	}
}

func (d *decider) hasWork() bool {
	for _, s := range d.services {
		if s.annotated() || len(s.placeholders) > 0 {
			return true
		}
	}
	for _, a := range d.attempts {
		if a.running {
			return true
		}
	}
	return len(d.slept) > 0
}

// before reports whether it is earlier than a time, and if so has the next decision made by then.
func (d *decider) before(t time.Time) bool {
	if !d.now.Before(t) {
		return false
	}
	d.lookAgain(t)
	return true
}

func (d *decider) lookAgain(t time.Time) {
	if d.out.Again.IsZero() || t.Before(d.out.Again) {
		d.out.Again = t
	}
}

func (s *service) event(kind string, reason Reason, message string) Event {
	return Event{Service: s.Name, UID: s.UID, Type: kind, Reason: reason, Message: message}
}

// installTime is how long a Service may lack its workload before that is worth a Warning. An ordinary
// install makes the Service first.
const installTime = time.Minute

// warn does not repeat itself.
func (d *decider) warn(s *service, reason Reason, cause error) {
	if s.noTargets != nil && errors.Is(cause, s.noTargets) && s.keptByOperator == nil && d.before(s.memory.noTargetsSince.Add(installTime)) {
		return
	}
	if s.memory.warned[reason] != cause.Error() {
		s.memory.warned[reason] = cause.Error()
		d.out.Events = append(d.out.Events, s.event(corev1.EventTypeWarning, reason, cause.Error()))
	}
}
