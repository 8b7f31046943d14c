package group

import (
	"cmp"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// UnitRef stands for the namespace itself, in an Index.
var UnitRef = ServiceRef(annotation.UnitName)

func (n *Namespace) findUnserved() {
	// A Service whose workload keeps running is no member, and its clients may need the other workloads all the same.
	d := n.defaults
	n.goesByWindows = d.Together && d.IdleAfter > 0 && d.Awake.Repeats() && !d.Observe && annotation.Unknown(nil, n.objects.Settings.Defaults) == nil && !n.hasClients()
	if !slices.ContainsFunc(n.Services, (*Service).InUnit) && !n.goesByWindows {
		return
	}
	// With no Service there is no use to go by, so the windows say when work is wanted.
	suspendsByDefault := annotation.No
	if n.goesByWindows {
		suspendsByDefault = annotation.Yes
	}
	for _, w := range n.ordered {
		switch r := n.TopOf(w.Ref()); {
		case n.isJobOfUnit(w):
			n.jobs = append(n.jobs, w)
		case !n.maySleep(r):
		case w.Kind == workload.CronJob && cmp.Or(n.TreatmentOf(r).SuspendsCronJobs, suspendsByDefault) == annotation.No:
			n.jobs = append(n.jobs, w)
		case !n.isServed(r) && (w.HasPods() || w.Kind == workload.CronJob || n.isOnlyScalable(r)):
			n.unserved = append(n.unserved, r)
		}
	}
	n.unserved = workload.Distinct(n.unserved)
}

// hasClients reports whether some Service has a cluster IP, and a port that is not ignored.
func (n *Namespace) hasClients() bool {
	return slices.ContainsFunc(n.Services, func(s *Service) bool { return !s.Passive })
}

// UnwatchedService returns a headless Service whose clients no node would see, as a unit with no member has none watch
// its pods. It returns nil if there is none.
func (g *Group) UnwatchedService() *Service {
	for _, s := range g.Bystanders {
		if g.WindowsOnly != nil && s.Headless && !s.hasOnlyPortsIgnoredBy(g.policyOfHeadless(s)) {
			return s
		}
	}
	return nil
}

// isServed reports whether a workload is behind a Service that can hold a connection.
func (n *Namespace) isServed(r workload.Ref) bool {
	return slices.ContainsFunc(n.users[r], func(s *Service) bool { return !s.Passive })
}

func (n *Namespace) isJobOfUnit(w *workload.Workload) bool {
	return w != nil && w.Kind == workload.Job && !w.NeverSleeps && n.maySleep(w.Owner)
}
