package blocker

import (
	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

// clientCannotWake finds a workload that goes on running, and that finds the group's pods in DNS.
func clientCannotWake(f *Facts) *finding {
	for _, s := range f.Bystanders {
		for _, w := range s.Dialers {
			if w.PodLabels != nil && w.Replicas > 0 && !f.Sleeps(f.TopOf(w.Ref())) {
				return found("%s stays up, and could not wake it through the headless Service %s", w.Ref(), s.Name).
					withRemedy("have that workload use a Service with a cluster IP, or let it sleep too")
			}
		}
	}
	return nil
}

func hasTooManyPods(f *Facts) *finding {
	if !f.Listed.TooLarge {
		return nil
	}
	return found("what sleeps as one can have at most %d pods, and its headless Services %d ports", group.MaxListedPods, group.MaxListedPorts).
		withRemedy("leave some workloads out with %s: %s", annotation.IdleAfter, annotation.Never)
}

// unresolvedLeadsToPod goes by addresses, and so also finds a Service with no selector.
func unresolvedLeadsToPod(f *Facts) *finding {
	for _, s := range f.Unresolved {
		for _, p := range f.Listed.Pods {
			if s.LeadsTo(p) {
				return f.cannotWake(s, f.WorkloadOf(p))
			}
		}
	}
	return nil
}

// podsAreUnknown says why the nodes cannot tell a group's own traffic from use.
func podsAreUnknown(f *Facts) *finding {
	if f.Spec.Phase != record.Awake {
		return nil
	}
	if f.Listed.Unlisted {
		return found("the controller has not listed its pods")
	}
	for _, p := range f.Listed.Pods {
		switch of := f.WorkloadOf(p); {
		case p.Ended:
			return found("%s has only just ended", of)
		case f.Listed.BehindHeadless[of] && len(p.IPs) > 0 && !f.Fleet.MustReport(p.Node):
			return found("%s has a pod on node %s, where no agent sees its use", of, p.Node).withRemedy(runAgent)
		}
	}
	return nil
}
