package group

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// UnitRef stands for the namespace itself, in an Index.
var UnitRef = ServiceRef(annotation.UnitName)

func (n *Namespace) findUnserved() {
	if !slices.ContainsFunc(n.Services, (*Service).InUnit) {
		return
	}
	for _, w := range n.ordered {
		switch r := n.TopOf(w.Ref()); {
		case n.isJobOfUnit(w):
			n.jobs = append(n.jobs, w)
		case !n.maySleep(r):
		case w.Kind == workload.CronJob && n.TreatmentOf(r).SuspendsCronJobs != annotation.Yes:
			n.jobs = append(n.jobs, w)
		case !n.isServed(r) && (w.HasPods() || w.Kind == workload.CronJob || n.isOnlyScalable(r)):
			n.unserved = append(n.unserved, r)
		}
	}
	n.unserved = workload.Distinct(n.unserved)
}

// isServed reports whether a workload is behind a Service that can hold a connection.
func (n *Namespace) isServed(r workload.Ref) bool {
	return slices.ContainsFunc(n.users[r], func(s *Service) bool { return !s.Passive })
}

func (n *Namespace) isJobOfUnit(w *workload.Workload) bool {
	return w != nil && w.Kind == workload.Job && !w.NeverSleeps && n.maySleep(w.Owner)
}
