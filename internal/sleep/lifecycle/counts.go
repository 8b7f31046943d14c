package lifecycle

import (
	"cmp"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// replyOverrules is how long a reply of the API server overrules a cache that has an earlier resourceVersion.
	// Beyond that the versions have gone back, as after a restore of etcd.
	replyOverrules = time.Minute
	// together is how far apart the workloads that a selector matches may be scaled to zero, and still all
	// return. One that had been at zero for longer, as the idle half of a blue-green pair, was not in use.
	together = time.Minute
)

// A count is the latest that is known of a workload, from the cache or from a reply.
type count struct {
	// Version is "" while nothing is known.
	workload.Count
	cached    bool
	repliedAt time.Time
	// outdated is set once a write has failed on Version.
	outdated bool
	// lastUp is the count that it last had above zero, and stoppedAt is when it was seen to go from there.
	lastUp    int32
	stoppedAt time.Time
	// missingSince is when the API server first said that it does not exist, or zero.
	missingSince time.Time
	// restored is set once a reply has shown it up since the wake began. A cached count above zero proves nothing:
	// it may be from before the sleep.
	restored bool
	// fenceRejected is set if it is up, and may not be written. Nothing waits for that, and it is tried again.
	fenceRejected bool
}

func (c *count) set(to workload.Count, now time.Time) {
	if to.Replicas > 0 {
		c.lastUp = to.Replicas
	} else if c.Replicas > 0 {
		c.stoppedAt = now
	}
	c.Count, c.outdated, c.missingSince, c.fenceRejected = to, false, time.Time{}, c.fenceRejected && to.Replicas > 0
}

// count has the cache's word too, unless a reply is later.
func (s *step) count(r workload.Ref) *count {
	c := s.counts[r]
	if c == nil {
		if s.counts == nil {
			s.counts = map[workload.Ref]*count{}
		}
		c = &count{}
		s.counts[r] = c
	}
	switch w := s.Workloads[r]; {
	case w == nil && c.cached:
		*c = count{}
	case w == nil:
	case workload.IsNewer(w.ResourceVersion, c.Version) || w.ResourceVersion != c.Version && s.clock.Now.Sub(c.repliedAt) > replyOverrules:
		c.lastUp = cmp.Or(c.lastUp, max(0, w.StoppedFrom))
		c.set(w.Count(), s.clock.Now)
		fallthrough
	default:
		c.cached = true
	}
	return c
}

// observeCounts notes when each workload goes to zero, and forgets those that have left the group.
func (s *step) observeCounts() {
	for _, r := range s.Sleepers {
		s.count(r)
	}
	for r, c := range s.counts {
		if !s.Sleeps(r) && s.restore[r] == 0 && s.clock.Now.Sub(c.repliedAt) > replyOverrules {
			delete(s.counts, r)
		}
	}
}

func (s *step) applyCount(r workload.Ref, result request.Result) {
	c := s.count(r)
	scale, scales := result.Request.(request.Scale)
	switch {
	case apierrors.IsNotFound(result.Err) && c.missingSince.IsZero():
		c.missingSince = s.clock.Now
	case result.Outdated() && scales && scale.To.Version == c.Version:
		c.outdated = true
	case scale.Fence && request.IsRejection(result.Err) && !apierrors.IsNotFound(result.Err):
		c.fenceRejected = true
	}
	if result.Err != nil {
		return
	}
	isLatest := !workload.IsNewer(c.Version, result.Count.Version)
	if isLatest {
		c.set(result.Count, s.clock.Now)
	}
	c.repliedAt, c.outdated = s.clock.Now, false
	isRestoring := s.spec.Phase != record.Settling && s.spec.Phase != record.Asleep
	if isRestoring && result.Count.Replicas > 0 && (scales || !s.spec.Stopping && c.Replicas > 0) {
		c.restored = true
	}
	if isRestoring && scales && scale.To.Replicas > 0 && !scale.Fence && !scale.KeepsAPod {
		s.noteScaledUp(r, scale.To.Replicas)
	}
}

func (s *step) replicas(r workload.Ref) int32 { return s.count(r).Replicas }

// atZero reports false for a kind that is not watched, whose count may have changed unseen.
func (s *step) atZero(r workload.Ref) bool { return s.Workloads[r] != nil && s.replicas(r) == 0 }

func (s *step) allAtZero(refs []workload.Ref) bool {
	return len(refs) > 0 && !slices.ContainsFunc(refs, func(r workload.Ref) bool { return !s.atZero(r) })
}

func (s *step) isToBeRestored(r workload.Ref) bool { return s.restore[r] > 0 }

// isDown reports whether something else has scaled a Service to zero. It then stays so through the group's sleeps
// and wakes, as a canary that has been retired.
func (s *step) isDown(service *group.Service) bool {
	return s.allAtZero(service.Targets) && !slices.ContainsFunc(service.Targets, s.isToBeRestored)
}

// noteScaledDownByOthers keeps the count that each workload of a Service which is down last had.
func (s *step) noteScaledDownByOthers() {
	// The counts wait a while for a Service that has gone, since it may be being replaced.
	if len(s.Members) > 0 || s.Service(s.Name) != nil {
		s.hadService = s.clock.Now
	} else if s.clock.Within(keepMissing, s.hadService) {
		return
	}
	was := s.scaledDownByOthers
	s.scaledDownByOthers = workload.Counts{}
	for _, service := range s.Members {
		if !service.Policy.OptedIn || service.Policy.NoTargets {
			continue
		}
		// After a restore from a backup, the Service may have come before its workloads.
		stored := s.CountsOf(service.State.Targets)
		if service.Stopped != nil {
			stored = nil
		}
		var wentDown time.Time
		for _, r := range service.Targets {
			wentDown = clock.Later(wentDown, s.count(r).stoppedAt)
		}
		for _, r := range slices.Concat(service.Targets, stored.Refs()) {
			c := s.count(r)
			wasInUse := len(service.Policy.Targets) > 0 || wentDown.Sub(c.stoppedAt) <= together
			switch {
			case c.Replicas > 0 || s.isToBeRestored(r) || s.Lends(r):
			case was[r] > 0:
				s.scaledDownByOthers[r] = was[r]
			case c.lastUp > 0 && wasInUse && s.isDown(service):
				s.scaledDownByOthers[r] = c.lastUp
			case stored[r] > 0:
				s.scaledDownByOthers[r] = stored[r]
			}
		}
	}
}
