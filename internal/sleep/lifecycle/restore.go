package lifecycle

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// keepMissing is how long the count of a workload that does not exist is kept after a wake. A restore from a backup
// brings the objects back one by one.
const keepMissing = 10 * time.Minute

// stopWait is how long a wake lets an operator finish stopping a workload. A database that is started again with only its
// primary gone fails over.
const stopWait = 30 * time.Second

func (s *step) forgetRestored() {
	for _, c := range s.counts {
		c.restored, c.fenceRejected = false, false
	}
}

// isUnrestored reports whether a workload exists, has a count to return with, and has not been seen up.
func (s *step) isUnrestored(r workload.Ref) bool {
	c := s.count(r)
	return s.isToBeRestored(r) && !c.restored && !c.fenceRejected && c.missingSince.IsZero()
}

func (s *step) awaitsScaling(r workload.Ref) bool {
	return s.isUnrestored(r) && s.replicas(r) == 0
}

// restoreOwnWorkloads sees to it that a call starts some workload of its Service, even one that no sleep has stopped.
// An error says why none can be started.
func (s *step) restoreOwnWorkloads(service *group.Service) error {
	own := workload.Counts{}
	for _, r := range slices.Concat(service.Targets, s.CountsOf(service.State.Targets).Refs()) {
		if s.isToBeRestored(r) && (s.Workloads[r] != nil || !s.Watches(r) && s.count(r).missingSince.IsZero()) && s.whyUnrestored(r) == nil {
			// One that someone has scaled down again stays down until the next call.
			s.count(r).restored = s.count(r).restored && !s.atZero(r)
			return nil
		}
		if s.scaledDownByOthers[r] > 0 && (s.Workloads[r] != nil || !s.Watches(r)) {
			own[r] = s.scaledDownByOthers[r]
		}
	}
	startable := slices.DeleteFunc(slices.Clone(service.Targets), s.Lends)
	ambiguous := len(startable) > 1 && len(service.Policy.Targets) == 0
	switch {
	case service.Policy.NoTargets:
		return nil
	case len(own) > 0:
	case service.NoTargets != nil:
		return service.NoTargets
	case len(startable) == 0 && s.allAtZero(service.Targets):
		return fmt.Errorf("%s only lends its pod template to another workload; name that one in %s", service.Targets[0], annotation.Targets)
	case ambiguous && s.allAtZero(service.Targets):
		return fmt.Errorf("its selector matches %v, and nothing records which to start; name them in %s", service.Targets, annotation.Targets)
	case !ambiguous:
		for _, r := range startable {
			if !s.isToBeRestored(r) && (s.atZero(r) || !s.Watches(r) && !service.Ready) {
				own[r] = max(1, min(s.count(r).lastUp, s.MaxWakeReplicas))
			}
		}
	}
	for r := range own {
		if err := s.refusalToRestore(r); err != nil {
			return err
		}
	}
	s.addToRestore(own)
	return nil
}

func (s *step) refusalToRestore(r workload.Ref) error {
	if scaler := s.Scalers[r]; scaler != nil && s.atZero(r) && scaler.Scaler.PausedByOwner {
		return fmt.Errorf("%s is paused by its owner", scaler.Ref())
	}
	// The controller's own limit may be higher, so a command leaves such a workload to it.
	if s.in.ByHand && s.restore[r] > s.MaxWakeReplicas && s.replicas(r) == 0 {
		return fmt.Errorf("%s slept with %d replicas, which is more than --max-wake-replicas=%d", r, s.restore[r], s.MaxWakeReplicas)
	}
	return s.Allows(r)
}

// nextToRestore returns the next request towards seeing a workload up. A cached zero spares a read, as a stale one fails the write.
func (s *step) nextToRestore(r workload.Ref) request.Request {
	c := s.count(r)
	switch {
	case c.Version == "" || c.outdated || c.Replicas > 0 && !s.spec.Stopping:
		return request.ReadScale{Workload: r}
	case c.Replicas > 0:
		return request.Scale{Workload: r, To: c.Count, Sleep: s.restoreBegan, Fence: true}
	}
	// After a deploy, the workload's own controller changes the resourceVersion again and again, as it hurries to finish at zero.
	to := workload.Count{Replicas: min(s.restore[r], s.MaxWakeReplicas), Version: c.Version}
	return request.Scale{Workload: r, To: to, Sleep: s.restoreBegan, WhileAtZero: s.wake != nil && s.isRedeployed(r)}
}

// whyUnrestored returns nil while a workload may yet be restored with no help.
func (s *step) whyUnrestored(r workload.Ref) error {
	return cmp.Or(s.refusalToRestore(r), s.requests.Failure(s.nextToRestore(r), s.restoreBegan))
}

// restoreWorkloads scales up what the record has. It reports whether some workload has neither been restored nor failed.
func (s *step) restoreWorkloads() (pending bool) {
	for r := range maps.Clone(s.restore) {
		if scaler := s.Scalers[r]; scaler != nil && s.mustKeepAPod(scaler) {
			s.addToRestore(workload.Counts{scaler.Ref(): 1})
		}
	}
	var failures, refusals []error
	for _, r := range s.restore.Refs() {
		if s.count(r).restored {
			continue
		}
		if err := s.refusalToRestore(r); err != nil {
			refusals = append(refusals, err)
			// It cannot be read either, so its count would otherwise outlast its Service for ever.
			if c := s.count(r); c.missingSince.IsZero() && s.Allows(r) != nil && !slices.ContainsFunc(s.Members, func(m *group.Service) bool { return m.Policy.Holds() }) {
				c.missingSince = s.clock.Now
			}
			continue
		}
		if !s.mustWaitToRestore(r) {
			s.want(s.nextToRestore(r))
		}
		if err := s.whyUnrestored(r); s.isUnrestored(r) && err != nil {
			failures = append(failures, err)
		} else if s.isUnrestored(r) {
			pending = true
		}
	}
	for reason, errs := range map[Reason][]error{WakeRefused: refusals, WakeFailed: failures} {
		if len(errs) > 0 && (reason == WakeRefused || !pending) {
			s.warn(s.caller(), reason, errors.Join(errs...).Error())
		}
	}
	if !pending {
		s.announceScaling()
	}
	return pending || s.recordComesFirst()
}

// caller returns the Service that the present wake was first asked for, or nil.
func (s *step) caller() *group.Service {
	if s.wake == nil {
		return nil
	}
	return s.Service(s.wake.service)
}

func (s *step) mustWaitToRestore(r workload.Ref) bool {
	if s.spec.Stopping && s.recordComesFirst() {
		return true
	}
	// A controller would take a command's scaling for another tool's, if it came before the annotation.
	if w := s.wake; s.in.ByHand && w != nil && s.clock.Within(writeWait, w.began) && slices.ContainsFunc(s.Members, func(m *group.Service) bool {
		return m.Name == w.service && m.State.Idled() && m.State.Phase != annotation.Waking
	}) {
		return true
	}
	// An autoscaler would scale its workload down again.
	if scaler := s.Scalers[r]; scaler != nil && s.isUnrestored(scaler.Ref()) && s.whyUnrestored(scaler.Ref()) == nil {
		return true
	}
	if s.wake == nil || s.replicas(r) > 0 {
		return false
	}
	w := s.Workloads[r]
	if w != nil && w.IsOperators && (w.StillRuns || w.Replicas > 0) && s.clock.Within(stopWait, clock.Later(s.count(r).stoppedAt, s.spec.IdledAt)) {
		return true
	}
	if w != nil && w.Scaler != nil {
		r = w.Scaler.Target
	}
	return slices.ContainsFunc(s.Users(r), func(user *group.Service) bool {
		if user.Group != s.Group {
			return false
		}
		stopped, old := s.mayHaveOldEndpoints(user)
		return old && s.clock.Within(oldEndpointsWait, clock.Later(stopped, s.wake.began))
	})
}

func (s *step) noteScaledUp(r workload.Ref, replicas int32) {
	s.scaledUp[r] = replicas
	if s.wake != nil {
		s.wake.lastScaled, s.wake.keepsIdleTime = s.clock.Now, false
	}
	if replicas < s.restore[r] {
		s.status.LastWake.Shortfall = fmt.Sprintf("%s slept with %d replicas, and was given only %d (--max-wake-replicas)", r, s.restore[r], replicas)
		s.warn(s.caller(), WakeRefused, s.status.LastWake.Shortfall)
	}
}

func (s *step) announceScaling() {
	tell := func(service *group.Service, refs []workload.Ref) {
		var scaled []string
		for _, t := range s.scaledUp.Targets(refs) {
			scaled = append(scaled, fmt.Sprintf("%s/%s to %d", strings.ToLower(t.Kind), t.Name, t.Replicas))
		}
		if len(scaled) > 0 {
			s.event(service, corev1.EventTypeNormal, ScaledUp, fmt.Sprintf("Scaled %s, because %s", strings.Join(scaled, " and "), s.status.LastWake.Cause))
		}
	}
	if len(s.scaledUp) == 0 {
		return
	}
	if len(s.Members) == 0 {
		tell(nil, s.scaledUp.Refs())
	}
	shares := s.sharesOf(s.scaledUp)
	for _, m := range s.Members {
		tell(m, shares[m])
	}
	clear(s.scaledUp)
}

// finishRestore goes on with the workloads that a wake could not scale up.
func (s *step) finishRestore() {
	if len(s.restore) > 0 && !s.restoreWorkloads() {
		s.forgetWhatIsRestored()
	}
}

func (s *step) forgetWhatIsRestored() {
	// If a kind that may not be scaled is all that it slept with, a ready endpoint shows that someone else has scaled it.
	byOthers := len(s.Members) > 0 && s.Members[0].Ready && (s.facts.Spec.Phase == record.Waking || len(s.Members[0].Targets) == 0) &&
		!slices.ContainsFunc(s.restore.Refs(), func(r workload.Ref) bool { return s.Allows(r) == nil })
	maps.DeleteFunc(s.restore, func(r workload.Ref, _ int32) bool {
		c := s.count(r)
		return c.restored || byOthers || !c.missingSince.IsZero() && !s.clock.Within(keepMissing, c.missingSince)
	})
	s.spec.Stopping = s.spec.Stopping && len(s.restore) > 0
}

// unrestored says which workload a wake has yet to scale up, and why, or returns nil.
func (s *step) unrestored() error {
	if s.spec.Phase == record.Settling || s.spec.Phase == record.Asleep {
		return nil
	}
	for _, r := range s.restore.Refs() {
		if !s.isUnrestored(r) {
			continue
		}
		if err := s.whyUnrestored(r); err != nil {
			return fmt.Errorf("%s has not been scaled up to %d: %w", r, s.restore[r], err)
		}
		return fmt.Errorf("%s has not been scaled up to %d", r, s.restore[r])
	}
	return nil
}
