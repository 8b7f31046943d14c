package lifecycle

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// mustKeepAPod reports whether an autoscaler has to be changed before its workload can stay up.
func (s *step) mustKeepAPod(scaler *workload.Workload) bool {
	return scaler.Scaler.SetForSleep || s.NeedsAPod(scaler) && s.replicas(scaler.Ref()) == 0
}

// keepPods is for a group that is awake. An autoscaler that goes to zero knows nothing of its workload's clients.
func (s *step) keepPods() {
	for _, r := range s.Sleepers {
		scaler := s.Scalers[r]
		if scaler == nil || !s.mustKeepAPod(scaler) || s.isToBeRestored(scaler.Ref()) {
			continue
		}
		if s.atZero(r) || !s.Watches(r) && !slices.ContainsFunc(s.Users(r), (*group.Service).IsUp) {
			continue
		}
		switch c := s.count(scaler.Ref()); {
		case c.outdated:
			s.want(request.ReadScale{Workload: scaler.Ref()})
		case c.Replicas == 0:
			s.want(request.Scale{Workload: scaler.Ref(), To: workload.Count{Replicas: 1, Version: c.Version}, KeepsAPod: true})
		}
	}
}

// startedByScaler returns the autoscaler that may have started a workload during a sleep, or nil.
func (s *step) startedByScaler(r workload.Ref) *workload.Workload {
	scaler := s.Scalers[r]
	if scaler == nil || !scaler.Scaler.HasTriggers || s.replicas(scaler.Ref()) > 0 {
		return nil
	}
	return scaler
}

// Tidying returns the requests that take from the workloads what wakeproxy no longer needs there. With all, every
// autoscaler is to be as its owner wrote it.
func Tidying(n *group.Namespace, all bool) (requests []request.Tidy) {
	for _, w := range n.Workloads {
		undo := w.Scaler != nil && (w.Scaler.KeepsAPod && (all || !n.NeedsAPod(w)) || w.Scaler.SetForSleep && all)
		if undo || w.Leftovers != (workload.Leftovers{}) {
			requests = append(requests, request.Tidy{Workload: w, Undo: undo})
		}
	}
	return requests
}
