// Package blocker has every reason for a group to stay awake, as an ordered list of independent checks. It does no
// I/O, and it must not change a group's state.
package blocker

import (
	"fmt"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// An Effect is what a blocker does besides keeping a group from going to sleep by itself.
type Effect int

// The effects can be combined.
const (
	// Absolute blockers also refuse a sleep that is asked for by hand.
	Absolute Effect = 1 << iota
	// Wakes is for a blocker that also wakes a group which is asleep.
	Wakes
	// Warns is for a blocker that a person must lift. It gets an Event if the group is meant to sleep by itself.
	Warns
	// Doubt is for a blocker that only says that the controller does not know enough. It would not have ended a
	// sleep, and so does not end an observed one.
	Doubt
	// Last is for a check that is made only if no other has found anything, as it costs requests or would only add noise.
	Last
	// FromInspection is for a blocker that only another inspection of the pods can lift.
	FromInspection
	// Passes is for a blocker that comes and goes in a group which is fit to sleep. Only wakeproxy check goes by it.
	Passes
)

// The reasons that the lifecycle knows by name.
const (
	Paused        record.Reason = "Paused"
	NeverSleeps   record.Reason = "NeverSleeps"
	NoEffect      record.Reason = "NoEffect"
	FrontEnd      record.Reason = "FrontEndCannotWake"
	BadAnnotation record.Reason = "BadAnnotation"
	WorkloadLeft  record.Reason = "WorkloadLeft"
	BadWorkload   record.Reason = "BadWorkloadAnnotation"
	CannotHold    record.Reason = "NodeCannotHold"
	NoIdleAfter   record.Reason = "NoIdleAfter"
	InUse         record.Reason = "InUse"
	NotWatched    record.Reason = "NotWatchedLongEnough"
	Dependent     record.Reason = "DependentIsAwake"
	Observed      record.Reason = "Observed"
	Unfinished    record.Reason = "WakeUnfinished"
	WritesUndone  record.Reason = "WritesUndone"
	RequestFailed record.Reason = "RequestFailed"
	Preparing     record.Reason = "Preparing"
)

type check struct {
	reason  record.Reason
	effects Effect
	find    func(*Facts) *finding
}

// checks has the weightiest first. To add a reason to stay awake, add a row.
var checks = []check{
	{Paused, Absolute | Wakes, isPaused},
	{NeverSleeps, Absolute | Wakes, neverSleeps},
	{NoEffect, Absolute | Wakes, hasNoEffect},
	{"NoService", Absolute | Wakes | Warns, noService},
	{"Operator", Absolute | Warns, anyMember(isOperated)},
	{"MustRun", Absolute | Warns, anyWorkload(mustRun)},
	{"LocalData", Absolute | Warns, anyWorkload(hasLocalData)},
	{"DoNotDisrupt", Absolute | Warns, anyWorkload(asksToStay)},
	{FrontEnd, Absolute | Wakes, anyService(func(f *Facts, s *group.Service) *finding { return refused(BehindFrontEnd(f.Group, s)) })},
	{BadAnnotation, Absolute | Warns, anyMember(hasBadAnnotation)},
	{"BadSchedule", Absolute | Wakes | Warns, anyService(hasBadSchedule)},
	{BadWorkload, Absolute | Wakes | Warns, hasUnreadAnnotation},
	{"NoAddress", Absolute | Warns, anyMember(hasNoAddress)},
	{"NotOptedIn", Absolute | Wakes, anyMember(hasNotOptedIn)},
	{"NoWorkload", Absolute | Warns, anyMember(hasNoWorkload)},
	{"AmbiguousWorkload", Absolute | Warns, anyMember(selectsAWorker)},
	{WorkloadLeft, Absolute | Wakes, workloadHasLeft},
	{"TooManyWorkloads", Absolute | Warns, tooManyWorkloads},
	{"TooManyReplicas", Absolute | Warns, anyWorkload(hasTooManyReplicas)},
	{"WouldLoseData", Absolute | Warns, anyWorkload(hasHazard)},
	{"UnresolvedService", Absolute | Warns, anyWorkload(mayBeBehindUnresolved)},
	{"KEDA", Absolute | Warns, anyScaler(isUnfitForSleep)},
	{"TriggersPaused", Wakes, anyScaler(isDeaf)},
	{"Triggered", Absolute | Passes, anyScaler(isTriggered)},
	{"SharedWorkload", Absolute | Warns, sharedWithOthers},
	{"HeadlessClient", Absolute | Wakes | Warns, clientCannotWake},
	{"JobRunning", Absolute | Wakes | Passes, jobIsRunning},
	{"CronJobDue", Absolute | Wakes | Passes, cronJobIsDue},
	{"Window", Absolute | Wakes | Passes, isInWindow},
	{WritesUndone, Absolute | Wakes, writesAreUndone},
	{Unfinished, Wakes, wakeIsUnfinished},
	{NoIdleAfter, 0, anyRunning(hasNoIdleAfter)},
	{"KeptAwake", 0, anyRunning(isKeptAwake)},
	{"RolloutFailed", Warns, inRollout(workload.Stuck)},
	{"RollingOut", 0, inRollout(workload.RollingOut)},
	{"RolloutUnobserved", Doubt, inRollout(workload.Unobserved)},
	{"DeployUnproven", 0, anyWorkload(deployIsUnproven)},
	{"WorkerCoolingDown", 0, anyScaler(keepsWorker)},
	{CannotHold, Doubt | Wakes, nodeCannotHold},
	{InUse, 0, anyRunning(isInUse)},
	{"KeptWorkloadInUse", Wakes, keptWorkloadIsInUse},
	{Dependent, 0, dependentIsAwake},
	{"TooManyPods", Warns, hasTooManyPods},
	{"UnresolvedEndpoint", Warns, unresolvedLeadsToPod},
	{"NodeCannotReport", Doubt | Last, anyRunning(isUnseen)},
	{NotWatched, Doubt | Last, isWatchedTooBriefly},
	{"PodsUnknown", Doubt | Last, podsAreUnknown},
	{"InitContainer", Doubt | Last, anyRunning(isInitializing)},
	{"PodAsksToStay", FromInspection | Last, podAsksToStay},
	{"Busy", FromInspection | Last | Passes, podIsBusy},
	{"InspectionFailed", FromInspection | Doubt | Warns | Last, inspectionHasFailed},
	{RequestFailed, Doubt | Warns, requestHasFailed},
	{Observed, Absolute | Wakes, anyService(isObserved)},
}

// Facts are all that the checks go by.
type Facts struct {
	*group.Group
	Clock *clock.Clock
	Fleet reports.View
	Spec  record.Spec
	// Running has the members whose use counts: all but those that something else has scaled to zero.
	Running []*group.Service
	// Restore has the workloads that a wake would scale up.
	Restore   []workload.Ref
	Idle      *IdleTimer
	Inspector *Inspector
	Listed    group.ListedPods
	// UsualWake is how long a wake takes, or 0.
	UsualWake time.Duration
	// Replicas returns a workload's count, or 0 if it is not known.
	Replicas func(workload.Ref) int32
	// Pods returns what the pods of a Service with no ready endpoint say, or else has them read.
	Pods func(*group.Service) (pods workload.Pods, known bool)
	// AwaitsPodOwners reports whether the owners of a Service's pods are about to be known.
	AwaitsPodOwners func(*group.Service) bool
	// IsUnproven reports whether a workload was deployed during the last sleep, and has had no ready pod since.
	IsUnproven func(workload.Ref) bool
	// AwakeDependent names a Service of another group that depends on this one and must stay awake, or is "".
	AwakeDependent string
	// Unrestored says which workload the last wake has yet to scale up, and wraps the cause if it has failed.
	// Failure is that of a request which a sleep
	// needs, and Fight says which write something keeps undoing. Each may be nil.
	Unrestored, Failure, Fight error
}

// A Blocker is what a check has found.
type Blocker struct {
	record.Blocker
	Effects Effect
}

// Find returns the blockers that have all of some effects, or for 0 all blockers.
func Find(f *Facts, effects Effect) []Blocker {
	return find(f, func(c check, foundOne bool) bool {
		return c.effects&effects == effects && (c.effects&Last == 0 || !foundOne)
	})
}

// FindWhileUnused returns the blockers that the group would have if nothing used it, and every node said so.
func FindWhileUnused(f *Facts) []Blocker {
	return find(f, func(c check, _ bool) bool {
		return c.effects&(Absolute|Warns|FromInspection) != 0 && c.reason != WorkloadLeft || c.reason == NoIdleAfter
	})
}

func find(f *Facts, wanted func(c check, foundOne bool) bool) (blockers []Blocker) {
	for _, c := range checks {
		if !wanted(c, len(blockers) > 0) {
			continue
		}
		if found := c.find(f); found != nil {
			b := Blocker{record.Blocker{Reason: c.reason, Service: found.service, Message: record.Line(found.message), Remedy: found.remedy}, c.effects}
			if found.quiet {
				b.Effects &^= Warns
			}
			blockers = append(blockers, b)
		}
	}
	return blockers
}

// First returns the first blocker that has an effect, or nil.
func First(blockers []Blocker, effect Effect) *Blocker {
	if i := slices.IndexFunc(blockers, func(b Blocker) bool { return b.Effects&effect != 0 }); i >= 0 {
		return &blockers[i]
	}
	return nil
}

type finding struct {
	service, message, remedy string
	// quiet is set while it is too early for a Warning.
	quiet bool
}

func found(format string, args ...any) *finding {
	return &finding{message: fmt.Sprintf(format, args...)}
}

func (f *finding) withRemedy(format string, args ...any) *finding {
	f.remedy = fmt.Sprintf(format, args...)
	return f
}

func refused(why *group.Refusal) *finding {
	if why == nil {
		return nil
	}
	return &finding{message: why.Cause, remedy: why.Remedy}
}

// foundUntil returns nil once a time has come.
func (f *Facts) foundUntil(t time.Time, format string, args ...any) *finding {
	if !f.Clock.Before(t) {
		return nil
	}
	return found(format, args...)
}

type serviceCheck func(*Facts, *group.Service) *finding

func firstAmong(f *Facts, find serviceCheck, lists ...[]*group.Service) *finding {
	for _, services := range lists {
		for _, s := range services {
			if found := find(f, s); found != nil {
				found.service = s.Name
				return found
			}
		}
	}
	return nil
}

func anyService(find serviceCheck) func(*Facts) *finding {
	return func(f *Facts) *finding { return firstAmong(f, find, f.Members, f.Bystanders) }
}

func anyMember(find serviceCheck) func(*Facts) *finding {
	return func(f *Facts) *finding { return firstAmong(f, find, f.Members) }
}

func anyRunning(find serviceCheck) func(*Facts) *finding {
	return func(f *Facts) *finding { return firstAmong(f, find, f.Running) }
}

func anyWorkload(find func(*Facts, workload.Ref) *finding) func(*Facts) *finding {
	return func(f *Facts) *finding {
		for _, r := range f.Sleepers {
			if found := find(f, r); found != nil {
				return found
			}
		}
		return nil
	}
}
