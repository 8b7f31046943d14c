package lifecycle

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// creationLag is how long a record that was created may take to reach the cache, before it counts as deleted.
const creationLag = 5 * time.Second

// loadRecords takes in what others have written: an earlier or a later leader, a restore from a backup, or a person.
// A record with no resourceVersion is a Machine's.
func (s *step) loadRecords() {
	var own *record.SleepGroup
	merged := map[string]string{}
	for _, r := range s.Records {
		if r.Name == s.Name && r.ResourceVersion != "" {
			own = r
		}
	}
	if !s.requests.Running(request.WriteRecord{Record: &record.SleepGroup{ObjectMeta: metav1.ObjectMeta{Name: s.Name}}}) { // else the cache may show that write before its reply
		s.loadOwnRecord(own)
	}
	for _, r := range s.Records {
		if r.Name != s.Name && (r.ResourceVersion == "" || s.store.merged[r.Name] != r.ResourceVersion) {
			s.addToRestore(s.CountsOf(r.Spec.Restore))
			if !r.Spec.IdledAt.IsZero() {
				s.adoptSleep(r.Spec.IdledAt, r.Spec.IdledByOthers, r.Spec.Phase == record.Asleep)
			}
		}
		if r.ResourceVersion != "" {
			merged[r.Name] = r.ResourceVersion
		}
	}
	s.store.merged = merged
}

func (s *step) loadOwnRecord(own *record.SleepGroup) {
	stored, age := s.store.record, s.clock.Now.Sub(s.store.writtenAt)
	wasCached := s.store.cached
	s.store.cached = own != nil
	switch {
	case own == nil && stored != nil && (wasCached || !s.clock.Within(creationLag, s.store.writtenAt)):
		s.store.record = nil
	case own == nil:
	case stored != nil && own.ResourceVersion == stored.ResourceVersion:
		s.store.record = own // one copy is enough
	case stored == nil || workload.IsNewer(own.ResourceVersion, stored.ResourceVersion) || age > replyOverrules:
		gist := s.store.gist
		s.store.load(own, s.clock.Now, s.in.RefreshPeriod)
		// Two controllers that each kept their own totals would go on overwriting each other's.
		if s.store.gist != gist && len(own.Status.Conditions) > 0 && own.Status.Savings.Wakes >= s.status.Savings.Wakes {
			refusal := s.status.LastRefusal
			if s.status = own.Status; refusal.At.After(own.Status.LastRefusal.At) {
				s.status.LastRefusal = refusal
			}
		}
		if !sameSpec(own.Spec, s.wholeSpec()) && (stored == nil || !sameSpec(own.Spec, stored.Spec)) {
			s.takeOver(own.Spec)
		}
		if len(own.Spec.Revisions) > 0 && own.Spec.IdledAt.Equal(s.spec.IdledAt) {
			s.revisions = own.Spec.Revisions
		}
	}
}

// takeOver goes on from another writer's spec. That can end no wake, and take away no count that is still needed.
func (s *step) takeOver(spec record.Spec) {
	needed := s.restore
	s.restore, s.scaledDownByOthers = s.CountsOf(spec.Restore), s.CountsOf(spec.ScaledDownByOthers)
	for r, replicas := range needed {
		if (s.replicas(r) == 0 || s.spec.Stopping) && !s.isToBeRestored(r) {
			s.restore[r] = replicas
		}
	}
	for _, m := range s.memories {
		m.requestVersion = ""
	}
	s.forgetRestored()
	stopping, wasIdled := spec.Stopping || spec.Phase == record.Settling || s.spec.Stopping, !s.spec.IdledAt.IsZero()
	if s.wake != nil {
		s.spec.Stopping = stopping
		return
	}
	if spec.Phase == record.Settling && !wasIdled && spec.IdledAt.Equal(s.sleep.idledAt) {
		spec.Phase = record.Waking // this Machine has called that sleep off, and had not heard that it was stored
	}
	s.spec = record.Spec{Phase: record.Awake, Stopping: stopping}
	if spec.Phase == record.Settling || spec.Phase == record.Asleep || !spec.IdledAt.IsZero() {
		s.adoptSleep(spec.IdledAt, spec.IdledByOthers, true)
	}
	switch spec.Phase {
	case record.Settling:
		s.spec.Phase, s.spec.Forced, s.spec.IdledByOthers = record.Settling, spec.Forced, false
	case record.Waking:
		unfinished := wakeRequest{cause: "its last wake was not finished", awaitsAll: true}
		s.beginWake(unfinished)
		s.requestWake(unfinished)
	case record.Awake, record.Down:
		if wasIdled {
			s.idle.Restart(s.clock.Now)
		}
	default:
	}
}

// adoptSleep takes a sleep that this Machine has not begun for its own. One that is not finished becomes a wake.
func (s *step) adoptSleep(idledAt time.Time, byOthers, finished bool) {
	if !annotation.CanStore(idledAt) {
		idledAt = s.clock.Now
	}
	if s.spec.Phase == record.Awake || s.spec.Phase == record.Down {
		s.spec.Phase, s.spec.IdledAt, s.spec.IdledByOthers = record.Asleep, record.Time(idledAt), byOthers
		s.sleep = s.newSleep()
	}
	if !finished {
		s.spec.Stopping = true
		s.requestWake(wakeRequest{cause: "its last sleep or wake was not finished"})
	}
}

func (s *step) addToRestore(counts workload.Counts) {
	for r, replicas := range counts {
		if !s.isToBeRestored(r) {
			s.restore[r] = replicas
			s.count(r).restored = false
		}
	}
}

// loadAnnotations takes in the Services' copy of the state. That is all there is of a sleep by an earlier release or
// by OpenShift's tools, or of one whose record was deleted. It also finds the requests by hand.
func (s *step) loadAnnotations() {
	if i := slices.IndexFunc(s.Members, s.hasUnknownSleep); i >= 0 {
		halfWay := slices.ContainsFunc(s.Members, func(m *group.Service) bool { return m.State.Idled() && !m.State.Asleep() })
		s.adoptSleep(s.Members[i].State.IdledAt, !s.Members[i].State.Own, !halfWay)
		for _, service := range s.Members {
			s.addToRestore(service.Stopped)
		}
	}
	recorded := s.spec.IdledAt
	for _, service := range s.Services {
		// The record may be that of an earlier sleep, as after a return to an earlier release.
		isLater := service.State.IdledAt.After(recorded)
		if isLater && s.spec.Phase == record.Asleep {
			s.spec.IdledAt = clock.Later(s.spec.IdledAt, record.Time(service.State.IdledAt))
		}
		for r, replicas := range service.Stopped {
			if s.replicas(r) == 0 && isLater && s.isToBeRestored(r) {
				s.restore[r] = replicas
			} else if s.replicas(r) == 0 {
				s.addToRestore(workload.Counts{r: replicas})
			}
		}
		s.loadSavings(service.State.Savings)
		switch m := s.memoryOf(service); {
		case service.State.Phase == annotation.Waking && !m.waking:
			s.requestWake(wakeRequest{cause: askedToWake, service: service.Name, urgent: true})
		case service.State.Phase == annotation.Requested && m.requestVersion != service.ResourceVersion && !s.in.ByHand:
			m.requestVersion, s.sleepRequested = service.ResourceVersion, true
		}
	}
}

// hasUnknownSleep reports false for what a Service still shows of a sleep that this Machine has ended, unless its
// workload is back at zero, as after a restore from a backup.
func (s *step) hasUnknownSleep(service *group.Service) bool {
	if !service.State.Idled() || s.spec.Phase != record.Awake && s.spec.Phase != record.Down {
		return false
	}
	for r := range service.Stopped {
		if s.atZero(r) && !s.isToBeRestored(r) {
			return true
		}
	}
	return !service.State.IdledAt.Equal(s.memoryOf(service).idledAt)
}

// loadSavings takes a Service's totals if the record has lost them. Real sleeps do not go on from observed ones, or the reverse.
func (s *step) loadSavings(stored annotation.Savings) {
	own := &s.status.Savings
	if observed := s.isObserved(); own.Observed != observed {
		*own = annotation.Savings{Observed: observed}
	}
	if stored.Observed == own.Observed && (stored.Wakes > own.Wakes || own.Encode() == "") {
		*own = stored
	}
}
