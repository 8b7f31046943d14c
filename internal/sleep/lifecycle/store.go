package lifecycle

import (
	"hash/maphash"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// statusPause is the least time between a write of a record and one that only changes its status.
const statusPause = time.Second

// A store is what a Machine knows of its record in the API.
type store struct {
	// record is nil if there is none. cached is set if the cache had one at the last decision.
	record *record.SleepGroup
	cached bool
	// since is when the Machine was made.
	since, writtenAt time.Time
	// gist is that of the record's status. A change beside the gist is written after refresh, which doubles each time.
	gist    uint64
	refresh time.Duration
	// merged has the resourceVersion at which each other record of the group was taken in.
	merged map[string]string
}

func (st *store) load(r *record.SleepGroup, now time.Time, refresh time.Duration) {
	st.record, st.writtenAt, st.gist, st.refresh = r, now, gistOf(r.Status), refresh
}

func (st *store) applyResult(sent request.WriteRecord, result request.Result, now time.Time) {
	if result.Err != nil {
		return
	}
	written := *sent.Record
	written.ResourceVersion = result.Count.Version
	refresh := 2 * statusPause
	if st.record != nil && sameSpec(st.record.Spec, written.Spec) && st.gist == gistOf(written.Status) {
		refresh = min(2*st.refresh, time.Hour)
	}
	st.load(&written, now, refresh)
}

// has reports whether the stored record knows of a sleep.
func (st *store) has(idledAt time.Time) bool {
	return st.record != nil && st.record.Spec.IdledAt.Equal(idledAt)
}

// hasPhase reports whether the stored record has got as far with a sleep.
func (st *store) hasPhase(spec record.Spec) bool {
	return st.has(spec.IdledAt) && st.record.Spec.Phase == spec.Phase
}

func (st *store) hasSpec(spec record.Spec) bool {
	return st.record != nil && sameSpec(st.record.Spec, spec)
}

func (st *store) lacksRefusal(refusal record.Refusal) bool {
	return st.record == nil || st.record.Status.LastRefusal.Message != refusal.Message || !st.record.Status.LastRefusal.At.Equal(refusal.At)
}

func sameSpec(a, b record.Spec) bool {
	return sameState(a, b) && slices.Equal(a.Restore, b.Restore) && slices.Equal(a.ScaledDownByOthers, b.ScaledDownByOthers)
}

func sameState(a, b record.Spec) bool {
	return a.Phase == b.Phase && a.IdledAt.Equal(b.IdledAt) && a.Forced == b.Forced && a.Stopping == b.Stopping && a.IdledByOthers == b.IdledByOthers
}

func isInUse(status record.Status) bool {
	return slices.ContainsFunc(status.Blockers, func(b record.Blocker) bool { return b.Reason == blocker.InUse })
}

func isPreparing(status record.Status) bool {
	return len(status.Blockers) == 1 && status.Blockers[0].Reason == blocker.Preparing
}

var gistSeed = maphash.MakeSeed()

// gistOf is a digest of a status, without what any report can change: when, where and by whom the group was last used.
func gistOf(status record.Status) uint64 {
	status.LastUse = record.Use{}
	status.Blockers = slices.Clone(status.Blockers)
	for i, b := range status.Blockers {
		if b.Reason == blocker.InUse || b.Reason == blocker.NotWatched {
			status.Reason = strings.Replace(strings.Replace(status.Reason, "Service "+b.Service+": "+b.Message, "", 1), b.Message, "", 1)
			status.Blockers[i] = record.Blocker{}
		}
	}
	return maphash.Bytes(gistSeed, record.Encode(&status))
}

func (m *Machine) wholeSpec() record.Spec {
	spec := m.spec
	if spec.Phase == record.Settling && m.sleep.begunHere {
		spec.Stopping = false // this spares a write
	}
	spec.Revisions = m.revisions
	spec.Restore = m.restore.Targets(m.restore.Refs())
	spec.ScaledDownByOthers = m.scaledDownByOthers.Targets(m.scaledDownByOthers.Refs())
	return spec
}

// record returns the group's as it stands. It keeps the labels and annotations that others have given the stored one.
func (s *step) record() *record.SleepGroup {
	r := &record.SleepGroup{
		TypeMeta:   metav1.TypeMeta{APIVersion: record.Kind.GroupVersion().String(), Kind: record.Kind.Kind},
		ObjectMeta: metav1.ObjectMeta{Name: s.Name}, Spec: s.wholeSpec(), Status: s.status,
	}
	if s.store.record != nil {
		r.ObjectMeta = s.store.record.ObjectMeta
	}
	return r
}

// saveRecord writes the group's record if something has changed, and deletes those that are no longer needed.
func (s *step) saveRecord() {
	next := s.record()
	s.out.Record = next
	needed := len(s.restore)+len(s.scaledDownByOthers) > 0 || s.spec.Phase != record.Awake && s.spec.Phase != record.Down || slices.ContainsFunc(s.Services, (*group.Service).HasSettings) ||
		s.WindowsOnly != nil || s.NoEffect != nil && (s.store.record != nil || s.hasSettledIn())
	for _, r := range s.Records {
		if r.ResourceVersion != "" && r.DeletionTimestamp == nil && (!needed || r.Name != s.Name && s.store.hasSpec(next.Spec)) {
			s.wanted = append(s.wanted, request.Action{Request: request.DeleteRecord{Record: r}, Priority: request.Routine})
		}
	}
	write := request.Action{Request: request.WriteRecord{Record: next}, Priority: request.Routine}
	switch {
	case !needed:
		return
	case s.recordComesFirst():
		write.Priority = s.priority()
	case s.store.record != nil && (!s.store.hasSpec(next.Spec) || s.store.lacksRefusal(s.status.LastRefusal)) || !s.spec.IdledAt.IsZero() && s.store.record == nil:
		write.Priority = max(s.priority(), request.ForWake)
	case s.in.Fleet.Err != nil && !s.in.ByHand && s.clock.Within(reportsWait, s.store.since):
		return // a new leader would otherwise write every record twice
	case isPreparing(next.Status) && s.clock.Within(statusPause, s.preparingSince):
		return // the sleep is most likely about to be written
	case s.store.record == nil:
	case gistOf(next.Status) != s.store.gist || isInUse(next.Status) && !isInUse(s.store.record.Status):
		if s.clock.Within(statusPause, s.store.writtenAt) && !s.in.ByHand {
			return
		}
	case next.Status.Reason == s.store.record.Status.Reason && next.Status.LastUse.At.Equal(s.store.record.Status.LastUse.At),
		s.clock.Within(min(s.store.refresh, s.in.RefreshPeriod), s.store.writtenAt):
		return
	}
	s.wanted = append(s.wanted, write)
}
