package group

import (
	"cmp"
	"maps"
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
	for _, r := range slices.SortedFunc(maps.Keys(n.Workloads), workload.CompareRefs) {
		switch w := n.Workloads[r]; {
		case n.isJobOfUnit(w) && w.Replicas > 0:
			n.RunningJob = cmp.Or(n.RunningJob, w)
		case n.maySleep(r) && !n.isServed(r) && (w.PodLabels != nil || w.Kind == workload.CronJob):
			n.unserved = append(n.unserved, r)
		}
	}
}

// isServed reports whether a workload is behind a Service that can hold a connection.
func (n *Namespace) isServed(r workload.Ref) bool {
	return slices.ContainsFunc(n.users[r], func(s *Service) bool { return !s.Passive })
}

func (n *Namespace) isJobOfUnit(w *workload.Workload) bool {
	return w != nil && w.Kind == workload.Job && !w.NeverSleeps && n.maySleep(w.Owner)
}

// KeptRunning returns the operators' workloads that go on running while a unit sleeps, in order.
func (g *Group) KeptRunning() (kept []*workload.Workload) {
	for _, r := range slices.SortedFunc(maps.Keys(g.Operated), workload.CompareRefs) {
		if w := g.Operated[r]; g.IsUnit && w.Replicas > 0 && !g.Sleeps(w.Owner) {
			kept = append(kept, w)
		}
	}
	return kept
}
