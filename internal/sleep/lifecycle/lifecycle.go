// Package lifecycle is the state machine of a group that sleeps. Decide takes some of a namespace's objects, their
// use and the time, and returns each group's next record and the requests to make, as data. It does no I/O and
// reads no clock, and it must not trust an Event, an annotation or a record beyond the namespace that it is in.
//
// The objects may be stale, any request may fail or lose its reply, the Machines may be lost at any moment, and an
// earlier leader may still be at work. So nothing is stopped before its count is stored twice, in the record and on
// a Service, and a wake waits for neither copy.
package lifecycle

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// resyncPeriod keeps the metrics moving, and finds changes to workloads of kinds that are not watched.
	resyncPeriod = 15 * time.Second
	// quietResyncPeriod is for a group that is in use, and of which every change is watched. A report tells when that use ends.
	quietResyncPeriod = 2 * time.Minute
	// maxRounds bounds the changes of phase in one decision. The longest chain is Settling, Waking, Awake.
	maxRounds = 5
)

// Input is all that a decision depends on, beside the Machines.
type Input struct {
	group.Objects
	Limits workload.Limits
	Fleet  reports.View
	Now    time.Time
	// Calls are those that have come since the last decision.
	Calls []Call
	// Results are those of the actions that have ended since, by the name of their group. Each action must have one in the end.
	Results map[string][]request.Result
	// RefreshPeriod is the longest that a record's last use may be out of date.
	RefreshPeriod time.Duration
	// ByHand is for a command that stands in for the controller, and only wakes. With GiveUp it waits for no pod.
	ByHand, GiveUp bool
}

// A Call asks for a Service's pods. It is only a hint: anyone in the namespace can write a NeedPods Event.
type Call struct {
	// Service is the name of a group, for one that has no member.
	Service string
	record.Connection
	// Listed is set for an Event that was there before the controller started, and At is its time.
	Listed bool
	At     time.Time
}

// A Decision is what to do now, and when to decide again.
type Decision struct {
	Outcomes []*Outcome
	// Tidying belongs to no group, as it must outlast one. The caller paces it.
	Tidying []request.Tidy
	// Again is when to decide again if nothing happens before. It is zero if there is no group.
	Again time.Time
}

// An Outcome is the part of a Decision for one group.
type Outcome struct {
	Group *group.Group
	// Record is as the group stands now. An action stores it, if that is needed.
	Record *record.SleepGroup
	// Actions can all start at once. No two, in this decision or still running, write to one object.
	Actions []request.Action
	Events  []Event
	// Priority is that of the group's most urgent work, whether or not there is an action for it now.
	Priority request.Priority
	// Awaited has the members for whose pods a client or a person is waiting, with the one that was called first.
	Awaited []*group.Service
	// Saving is set while the group's pods do not run or, if it is observed, would not.
	Saving bool
	// WakeTimes has the duration of each Service's wake that has just ended well, and WakeTimeouts counts those
	// that have just run out of time.
	WakeTimes    []time.Duration
	WakeTimeouts int
}

// An Event is for a Service's owner. One with no Service is about its group's Subject, or else about the Namespace.
type Event struct {
	Service *corev1.Service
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
	StillRunning       Reason = "StillRunning"
	WritesUndone       Reason = "WritesUndone"
	HeadlessSibling    Reason = "HeadlessSibling"
	FrontEndCannotWake Reason = "FrontEndCannotWake"
	NeedsRelay         Reason = "NeedsRelay"
	CannotProbe        Reason = "CannotProbe"
	NoEffect           Reason = "NoEffect"
	KeepsRunning       Reason = "KeepsRunning"
)

// Machines has the memory of some groups, by the names of their records.
type Machines map[string]*Machine

func (s *step) resyncPeriod() time.Duration {
	unready := slices.ContainsFunc(s.Members, func(m *group.Service) bool { return !m.IsUp() })
	unwatched := slices.ContainsFunc(s.Sleepers, func(r workload.Ref) bool { return !s.Watches(r) })
	if s.spec.Phase != record.Awake || !isInUse(s.status) || unready || unwatched {
		return resyncPeriod
	}
	return quietResyncPeriod
}

// Decide changes none of the objects. It leaves in machines one for each group, and no other.
func Decide(in Input, machines Machines) Decision {
	// A count that is not stored yet ties its workload to the group all the same.
	in.Records = slices.Clip(in.Records)
	for name, m := range machines {
		if len(m.restore) > 0 || !m.spec.IdledAt.IsZero() {
			in.Records = append(in.Records, &record.SleepGroup{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: m.wholeSpec()})
		}
	}
	namespace, groups := group.Resolve(in.Objects, in.Limits)
	c := &clock.Clock{Now: in.Now}
	known := maps.Clone(machines)
	clear(machines)
	var all steps
	byGroup := map[*group.Group]*step{}
	for _, g := range groups {
		s := newStep(known[g.Name], g, &in, c, byGroup)
		machines[g.Name], byGroup[g], all = s.Machine, s, append(all, s)
	}
	for _, call := range in.Calls {
		if service := namespace.Service(call.Service); service != nil && service.Group != nil {
			byGroup[service.Group].takeCall(service, call)
		} else if i := slices.IndexFunc(groups, func(g *group.Group) bool { return g.Name == call.Service && g.WindowsOnly != nil }); i >= 0 && !call.Listed {
			all[i].takeCallForUnit()
		}
	}
	all.advance()
	d := Decision{Tidying: Tidying(namespace, false)}
	for _, s := range all {
		d.Outcomes = append(d.Outcomes, s.finish())
		c.Within(s.resyncPeriod(), in.Now)
	}
	d.Again = c.Again
	return d
}
