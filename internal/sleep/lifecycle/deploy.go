package lifecycle

import (
	"strconv"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// At zero replicas any rollout succeeds at once, so a visitor would be the first to meet a broken image.

// unprovenTime is longer than a deploy pipeline waits.
const unprovenTime = 24 * time.Hour

// revisionOf returns "" for a workload that has no pod template, as far as is known.
func (s *step) revisionOf(r workload.Ref) string {
	if w := s.Workloads[r]; w != nil && w.Revision != 0 {
		return strconv.FormatUint(w.Revision, 36)
	}
	return ""
}

// noteRevisions is for the start of a sleep.
func (s *step) noteRevisions() {
	s.revisions = map[string]string{}
	for _, r := range s.Sleepers {
		if revision := s.revisionOf(r); revision != "" {
			s.revisions[r.InFull()] = revision
		}
	}
}

// isRedeployed reports whether a workload has got a new pod template since the last sleep began.
func (s *step) isRedeployed(r workload.Ref) bool {
	if len(s.revisions) == 0 {
		return false
	}
	was, is := s.revisions[r.InFull()], s.revisionOf(r)
	return was != is && was != "" && is != ""
}

// wakeForDeploy is urgent, because the tool that deploys is looking at the workload's status just now. It leaves a
// deploy that has set the count too.
func (s *step) wakeForDeploy() (woken bool) {
	for _, r := range s.restore.Refs() {
		if s.isRedeployed(r) && s.replicas(r) == 0 {
			changed := "pod template"
			if !s.Workloads[r].HasTemplate {
				changed = "spec"
			}
			s.requestWake(wakeRequest{cause: r.String() + " has a new " + changed, urgent: true})
			return true
		}
	}
	return false
}

func (s *step) isUnproven(r workload.Ref) bool {
	w := s.Workloads[r]
	return s.isRedeployed(r) && w.NoPodReady && !w.Rollout.Failed && s.clock.Within(unprovenTime, s.status.LastWake.At)
}

// forgetProvenRevisions is for a group that is awake.
func (s *step) forgetProvenRevisions() {
	var left map[string]string
	for _, r := range s.Sleepers {
		if s.isUnproven(r) {
			if left == nil {
				left = map[string]string{}
			}
			left[r.InFull()] = s.revisions[r.InFull()]
		}
	}
	s.revisions = left
}
