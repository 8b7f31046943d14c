package lifecycle

import (
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// isStray reports whether a Service has endpoints, and nothing says of which workload. If that workload slept, the
// Service's clients could not wake it.
func (s *service) isStray() bool {
	unexplained := len(s.selects) == 0 && len(s.policy.Targets) == 0 && !s.policy.NoTargets
	return unexplained && (s.ready || len(s.nodes) > 0) && (!s.passive || s.policy.NeverSleeps)
}

// keptByStray says which stray Service may lead to some workloads, by their labels, or returns nil.
func (v *view) keptByStray(refs []Ref) error {
	for _, stray := range v.strays {
		for _, r := range refs {
			if w := v.workloads[r]; w != nil && w.mayBeSelectedBy(stray.Spec.Selector) {
				return stray.cannotWake(r)
			}
		}
	}
	return nil
}

// strayIntoUnit says which stray Service leads to a pod of the unit, or returns nil. It also finds one with no selector.
func (v *view) strayIntoUnit(p *Pod) error {
	for _, stray := range v.strays {
		if slices.ContainsFunc(p.ips, func(ip netip.Addr) bool { return slices.Contains(stray.someEndpoints, ip) }) {
			return stray.cannotWake(v.workloadOf(p))
		}
	}
	return nil
}

func (s *service) cannotWake(r Ref) error {
	return refuse("Service %s may lead to the pods of %s, and could not wake them; on that Service, set %s to its workloads or to none", s.Name, r, annotation.Targets)
}
