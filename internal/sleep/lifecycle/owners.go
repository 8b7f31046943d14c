package lifecycle

import (
	"maps"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// podOwnersPause is the least time between two reads for a Service whose pods keep changing.
const podOwnersPause = 5 * time.Second

// lacksPodOwners reports whether a Service has pods whose owners matter, and are not known. During a sleep or a wake
// only some of the pods exist, so the last answer stands.
func (s *step) lacksPodOwners(service *group.Service) bool {
	changed := service.PodsDigest != 0 && service.PodsDigest != s.memoryOf(service).podsDigest
	return changed && s.wake == nil && s.spec.IdledAt.IsZero() && !s.in.ByHand && s.NeedsPodOwners(service)
}

// awaitsPodOwners takes a Service of any group.
func (s *step) awaitsPodOwners(service *group.Service) bool {
	other := s.others[service.Group]
	if other == nil {
		return false
	}
	unwritten := other.WorkloadsToRemember(service, other.memoryOf(service).podOwners) != service.Annotations[annotation.Workloads]
	return unwritten || other.lacksPodOwners(service)
}

func (s *step) readPodOwners() {
	for _, service := range s.Services {
		if s.lacksPodOwners(service) && !s.clock.Within(podOwnersPause, s.memoryOf(service).podOwnersReadAt) {
			s.want(request.ReadPodOwners{Service: service.Name, Selector: service.Spec.Selector, PodsDigest: service.PodsDigest})
		}
	}
}

// updatePodOwners follows the owners further, as more of them come into the group's component of the Index.
func (s *step) updatePodOwners(service *group.Service) {
	m := s.memoryOf(service)
	if !maps.Equal(m.selector, service.Spec.Selector) {
		m.podOwners, m.podsDigest, m.selector = nil, 0, service.Spec.Selector
	}
	for i, r := range m.podOwners {
		m.podOwners[i] = s.TopOf(r)
	}
}

func (s *step) applyPodOwners(sent request.ReadPodOwners, r request.Result) {
	service := s.Service(sent.Service)
	if service == nil || service.Group != s.Group || r.Err != nil || !s.spec.IdledAt.IsZero() || !maps.Equal(sent.Selector, service.Spec.Selector) {
		return
	}
	m := s.memoryOf(service)
	m.podOwners, m.podsDigest, m.podOwnersReadAt = r.PodOwners, sent.PodsDigest, s.clock.Now
}
