package blocker

import (
	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

// jobIsRunning wakes a unit too, since the Job would be refused by the Services that sleep.
func jobIsRunning(f *Facts) *finding {
	if !f.IsUnit || f.RunningJob == nil {
		return nil
	}
	return found("%s is running", f.RunningJob.Ref())
}

func unitIsTooLarge(f *Facts) *finding {
	if !f.Unit.TooLarge {
		return nil
	}
	return found("a unit can have at most %d pods, and its headless Services %d ports", group.MaxUnitPods, group.MaxUnitPorts).
		withRemedy("remove the annotation %s", annotation.Together)
}

// unresolvedLeadsIntoUnit goes by addresses, and so also finds a Service with no selector.
func unresolvedLeadsIntoUnit(f *Facts) *finding {
	for _, s := range f.Unresolved {
		for _, p := range f.Unit.Pods {
			if s.LeadsTo(p) {
				return cannotWake(s, f.WorkloadOf(p))
			}
		}
	}
	return nil
}

// unitPodsAreUnknown says why the nodes cannot tell a unit's own traffic from use.
func unitPodsAreUnknown(f *Facts) *finding {
	if f.Spec.Phase != record.Awake {
		return nil
	}
	if f.Unit.Unlisted {
		return found("the controller has not listed the pods of its unit")
	}
	for _, p := range f.Unit.Pods {
		switch of := f.WorkloadOf(p); {
		case p.Ended:
			return found("%s has only just ended", of)
		case f.Unit.BehindHeadless[of] && len(p.IPs) > 0 && !f.Fleet.MustReport(p.Node):
			return found("%s has a pod on node %s, where no agent sees its use", of, p.Node).withRemedy(runAgent)
		}
	}
	return nil
}
