package lifecycle

import (
	"slices"
	"strconv"

	"github.com/wakeproxy/wakeproxy/internal/sleep/blocker"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// At zero replicas any rollout succeeds at once, so a visitor would be the first to meet a broken image.

// revisionOf returns "" for a workload that has no pod template, as far as is known.
func (s *step) revisionOf(r workload.Ref) string {
	if w := s.Workloads[r]; w != nil && w.Revision != 0 {
		return strconv.FormatUint(w.Revision, 36)
	}
	return ""
}

func (s *step) revisions() map[string]string {
	revisions := map[string]string{}
	for _, r := range s.Sleepers {
		if revision := s.revisionOf(r); revision != "" {
			revisions[r.InFull()] = revision
		}
	}
	return revisions
}

// deployed returns a workload that a wake would start, and that has got a new pod template during the sleep.
func (s *step) deployed() (r workload.Ref, found bool) {
	for _, r := range s.restore.Refs() {
		if was, is := s.sleep.revisions[r.InFull()], s.revisionOf(r); was != is && was != "" && is != "" {
			return r, true
		}
	}
	return r, false
}

// wakeForDeploy is urgent, because the tool that deploys is looking at the workload's status just now.
func (s *step) wakeForDeploy(r workload.Ref) {
	s.deploy = blocker.Deploy{Workload: r, At: s.clock.Now}
	s.requestWake(wakeRequest{cause: r.String() + " has a new pod template", urgent: true})
}

func (s *step) noteDeployProven() {
	if !slices.ContainsFunc(s.Members, func(m *group.Service) bool { return !m.IsUp() && slices.Contains(m.Targets, s.deploy.Workload) }) {
		s.deploy = blocker.Deploy{}
	}
}
