package lifecycle

import (
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// The pod of the client that has woken a group is looked for between these two times after the wake began. kubelet
// takes a moment to report a new pod's address, and a node to report the client.
const earliestPodSearch, latestPodSearch = 3 * time.Second, 10 * time.Minute

// A podSearch says where that pod has been looked for.
type podSearch int

const (
	nowhere podSearch = iota
	inNamespace
	everywhere
)

// recordWake is for a wake that is about to begin.
func (s *step) recordWake(r wakeRequest) {
	status := &s.status
	// A sleep that was called off before anything stopped must not push a real one out.
	if last := status.LastWake; !last.IdledAt.IsZero() || last.Service != "" {
		status.EarlierWakes = slices.Concat([]record.Wake{last}, status.EarlierWakes[:min(len(status.EarlierWakes), record.MaxEarlierWakes-1)])
	}
	status.LastWake = record.Wake{At: record.Time(s.clock.Now), Cause: record.Line(r.cause), Service: r.service, Connection: r.connection}
	if s.spec.Phase == record.Asleep || s.spec.Stopping {
		status.LastWake.IdledAt, status.LastWake.SleepCause = s.spec.IdledAt, status.SleepCause
	}
	status.SleepCause, s.podSearch = "", nowhere
}

// findWakersPod is for a client whose pod its node did not know, as that of a Job. A tenant can name any address in an
// Event, and must not learn other tenants' pods that way. So other namespaces are searched only for a client that a
// node's report names too.
func (s *step) findWakersPod() {
	wake := s.status.LastWake
	if !wake.Client.IsValid() || wake.Pod != "" || s.in.ByHand || s.clock.Now.Sub(wake.At) > latestPodSearch || s.clock.Within(earliestPodSearch, wake.At) {
		return
	}
	search := inNamespace
	if slices.ContainsFunc(s.Members, func(m *group.Service) bool { return slices.Contains(s.in.Fleet.Services[m.Key()].Callers, wake.Client) }) {
		search = everywhere
	}
	if search > s.podSearch {
		s.wanted = append(s.wanted, request.Action{Request: request.FindPod{IP: wake.Client, At: wake.At, Everywhere: search == everywhere}, Priority: request.Routine})
	}
}

// applyWakersPod does not try again after a failure, as the address is recorded either way.
func (s *step) applyWakersPod(sent request.FindPod, r request.Result) {
	if wake := &s.status.LastWake; wake.At.Equal(sent.At) && wake.Client == sent.IP && (r.Err == nil || r.Failed()) {
		wake.Pod, s.podSearch = r.Pod, inNamespace
		if sent.Everywhere {
			s.podSearch = everywhere
		}
	}
}
