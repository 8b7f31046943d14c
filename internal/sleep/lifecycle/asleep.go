package lifecycle

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// othersIdleGrace is how long OpenShift's tools may take from writing their state to scaling down.
	othersIdleGrace = 30 * time.Second
	// recheckPeriod is the time between two reads of a kind that is not watched, while it is asleep and has endpoints.
	recheckPeriod = time.Second
	// A sleep is undone if something else scales it up within undoTime, with no new pod template. A deploy
	// can look like that too, so it takes fightLength of them in a row to show a tool that restores replicas.
	undoTime    = 15 * time.Minute
	fightLength = 3
	// How long a group is then left awake, and how long if its next sleep is undone as well.
	firstBackOff = time.Hour
	laterBackOff = 24 * time.Hour
)

// stayAsleep is the step in the phase Asleep. Whatever runs in a group would be refused by the parts that sleep, so
// one workload that comes up wakes all.
func (s *step) stayAsleep() {
	if len(s.blockers) > 0 {
		s.requestWake(wakeRequest{cause: s.explain(s.blockers[0])})
		return
	}
	if s.wakeForDeploy() {
		return
	}
	ready := slices.ContainsFunc(s.Members, func(m *group.Service) bool { return m.Ready })
	stopped := s.restore.Refs()
	if !s.spec.IdledByOthers {
		stopped = slices.Concat(stopped, s.Sleepers)
	}
	up, sure := ready && len(stopped) == 0, true
	for _, r := range stopped {
		if c := s.count(r); !s.Watches(r) && ready && s.Allows(r) == nil && !s.clock.Within(recheckPeriod, c.repliedAt) {
			s.want(request.ReadScale{Workload: r})
			sure = false
		} else if scaler := s.startedByScaler(r); scaler != nil && c.Replicas > 0 {
			s.requestWake(wakeRequest{cause: fmt.Sprintf("%s has started %s", scaler.Ref(), r), byOthers: true})
			return
		} else if c.Replicas > 0 && !s.isToBeRestored(r) {
			s.requestWake(wakeRequest{cause: r.String() + " has come up"})
			return
		} else {
			up = up || c.Replicas > 0
		}
	}
	s.sleep.wasAtZero = s.sleep.wasAtZero || !up && sure
	if up && (!s.spec.IdledByOthers || s.sleep.wasAtZero || !s.clock.Within(othersIdleGrace, s.sleep.since)) {
		s.yield()
	}
}

// yield leaves a group to whoever scaled it up, for one idle period or, to end a fight, for longer.
func (s *step) yield() {
	s.undone++
	if slices.ContainsFunc(s.Sleepers, s.isRedeployed) || s.clock.Now.Sub(s.spec.IdledAt) > undoTime {
		s.undone = 0
	}
	wake := wakeRequest{cause: "something else scaled it up", byOthers: true}
	until := record.Time(s.clock.Now.Add(laterBackOff))
	if s.undone == fightLength {
		until = record.Time(s.clock.Now.Add(firstBackOff))
	}
	message := fmt.Sprintf("Something else has scaled it up soon after %d sleeps in a row, so it stays awake until %s. Have that tool leave replicas alone",
		s.undone, until.Format(time.RFC3339))
	switch i := slices.IndexFunc(s.Members, func(m *group.Service) bool { return m.Policy.IdleAfter > 0 }); {
	case s.undone < fightLength:
	case i >= 0:
		wake.keepAwakeUntil = until
		s.event(s.Members[i], corev1.EventTypeWarning, ScaledUpByOthers, message+", and remove the annotation "+annotation.AwakeUntil)
	case s.WindowsOnly != nil: // it has no Service to bear that annotation
		s.idle.Restart(until)
		s.event(nil, corev1.EventTypeWarning, ScaledUpByOthers, message)
	}
	s.requestWake(wake)
}

func namesOf(refs []workload.Ref) (names []string) {
	for _, r := range refs {
		names = append(names, r.String())
	}
	return names
}
