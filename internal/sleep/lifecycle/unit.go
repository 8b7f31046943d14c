package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// UnitRef stands for the namespace itself, as a member of a group.
var UnitRef = ServiceRef(annotation.UnitName)

// A unit is a namespace that sleeps and wakes as one. It has no state of its own: each of its Services records
// all of its workloads, so that any of them can wake all.
type unit struct {
	members []*service
	// unserved has the workloads that no member serves, and the CronJobs. sleepers has those and the members' targets.
	unserved, sleepers []Ref
	// runningJob is the first by name, or nil.
	runningJob *Workload
}

func (s *service) inUnit() bool { return s.policy.Together && !s.passive }

// leavesUnit reports whether a Service sleeps as a member of a unit that is no more.
func (s *service) leavesUnit() bool {
	return s.stored.Own && !s.inUnit() && annotation.InheritedBy(s.Annotations).Together()
}

// sleepsWithUnit leaves out a member that its owner has scaled to zero, which is to stay so.
func (s *service) sleepsWithUnit() bool { return s.inUnit() && s.state() != Down }

func (v *view) findUnit() {
	v.unit.members = slices.DeleteFunc(slices.Clone(v.services), func(s *service) bool { return !s.inUnit() })
	if len(v.unit.members) == 0 {
		return
	}
	served := v.served()
	for _, r := range slices.SortedFunc(maps.Keys(v.workloads), compareRefs) {
		switch w := v.workloads[r]; {
		case v.isJobOfUnit(w):
			if w.Replicas > 0 {
				v.unit.runningJob = cmp.Or(v.unit.runningJob, w)
			}
		case v.maySleep(r) && !served[r] && (w.PodLabels != nil || w.Kind == cronJobs):
			v.unit.unserved = append(v.unit.unserved, r)
		}
	}
	v.unit.sleepers = slices.Clone(v.unit.unserved)
	for _, s := range v.unit.members {
		if s.sleepsWithUnit() {
			v.unit.sleepers = append(v.unit.sleepers, s.targets...)
		}
	}
	v.unit.sleepers = distinctRefs(v.unit.sleepers)
}

// leftToItsService reports whether a wake is to leave a workload to the member that it serves. Only that
// one knows when its old endpoints have gone.
func (v *view) leftToItsService(s *service, r Ref) bool {
	return slices.Contains(s.companions, r) && slices.ContainsFunc(v.users[r], func(other *service) bool {
		return other.memory.wake != nil && other.stored.Idled() && slices.Contains(other.targets, r) && slices.Contains(other.recorded, r)
	})
}

func (v *view) isJobOfUnit(w *Workload) bool {
	return w.Kind == jobs && !w.NeverSleeps && v.maySleep(w.Owner)
}

// whyUnitWakes says why a member that is asleep cannot stay so, or returns "". Whatever runs in a unit would be
// refused by those that sleep.
func (v *view) whyUnitWakes(s *service) string {
	if !s.inUnit() {
		return ""
	}
	if job := v.unit.runningJob; job != nil {
		return job.Ref().String() + " is running"
	}
	for _, other := range v.unit.members {
		if other.state() == Awake {
			return "Service " + other.Name + ", of the same unit, is awake"
		}
	}
	for _, r := range v.unit.unserved {
		if !v.knownAtZero(r) && !slices.Contains(s.recorded, r) {
			return r.String() + " has come up in its unit"
		}
	}
	return ""
}

// keptByMember is the reason of a Service that only another member keeps up.
type keptByMember struct{ error }

func (s *service) keepsUnitUp() error {
	if first, ok := errors.AsType[keptByMember](s.whyAwake); ok {
		return first
	}
	return keptByMember{fmt.Errorf("Service %s keeps the unit up: %s", s.Name, fmt.Sprint(s.whyAwake))}
}

// tellsMost orders members by how well their state and their reason stand for the whole unit's.
func (s *service) tellsMost() int {
	_, refused := errors.AsType[refusal](s.whyAwake)
	_, secondHand := errors.AsType[keptByMember](s.whyAwake)
	state := s.state()
	return slices.Index([]bool{
		state == Waking,
		state == Settling,
		state == Awake && refused,
		state == Awake && s.whyAwake != nil && !secondHand,
		state == Awake,
		s.failedToWake(),
		state == Asleep,
		true,
	}, true)
}

// describeUnit sums up the members, once each has been described.
func (d *decider) describeUnit() *Status {
	if len(d.unit.members) == 0 {
		return nil
	}
	speaker := slices.MinFunc(d.unit.members, func(a, b *service) int {
		return cmp.Or(a.tellsMost()-b.tellsMost(), b.status.LastUse.At.Compare(a.status.LastUse.At))
	})
	whole := speaker.status
	if whole.Reason != "" {
		whole.Reason = "Service " + speaker.Name + ": " + whole.Reason
	}
	whole.KeptRunning = d.keptRunning()
	whole.Targets = slices.Clone(d.unit.unserved)
	whole.Frees = Resources{}
	for _, s := range d.unit.members {
		whole.Targets = append(whole.Targets, s.targets...)
		whole.Frees = whole.Frees.plus(s.status.Frees, 1)
		whole.TimeAsleep = max(whole.TimeAsleep, s.status.TimeAsleep)
		whole.Wakes = max(whole.Wakes, s.status.Wakes)
		if opens := s.status.Window.Opens; !opens.IsZero() && (whole.Window.Opens.IsZero() || opens.Before(whole.Window.Opens)) {
			whole.Window = s.status.Window
		}
	}
	whole.Targets = distinctRefs(whole.Targets)
	return &whole
}
