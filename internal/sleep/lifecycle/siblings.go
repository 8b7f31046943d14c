package lifecycle

import (
	"fmt"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func (v *view) siblingsOf(s *service) (found []*service) {
	seen := map[*service]bool{s: true}
	add := func(other *service) {
		if !seen[other] {
			seen[other] = true
			found = append(found, other)
		}
	}
	for _, r := range slices.Concat(s.sleepers(), s.recorded) {
		for _, other := range v.users[r] {
			add(other)
		}
	}
	for _, other := range v.unit.members {
		if s.inUnit() && (other.sleepsWithUnit() || other.policy.Paused) {
			add(other)
		}
	}
	return slices.Clip(found)
}

// callsSibling names one as the subject of a sentence.
func (s *service) callsSibling(other *service) string {
	if s.inUnit() && other.inUnit() {
		return fmt.Sprintf("Service %s, of the same unit,", other.Name)
	}
	return fmt.Sprintf("Service %s, which uses the same workload,", other.Name)
}

func (v *view) dependencies(s *service) (found []*service) {
	for _, name := range s.policy.DependsOn {
		if d := v.byName[name]; d != nil && d != s {
			found = append(found, d)
		}
	}
	return found
}

// withPassiveSiblings returns a Service, and those whose annotations it must honour, as they never sleep or wake themselves.
func (s *service) withPassiveSiblings() []*service {
	all := []*service{s}
	for _, other := range s.siblings {
		if other.passive {
			all = append(all, other)
		}
	}
	return all
}

// staysDownBeside reports whether something else has scaled a sibling to zero, and a Service would start none of its
// workloads. Such a one is a canary that has been retired, and whose pods the Service selects too.
func (d *decider) staysDownBeside(sibling, s *service) bool {
	if sibling.state() != Down {
		return false
	}
	goals, _ := d.wantedGoals(s)
	return !slices.ContainsFunc(sibling.targets, func(r Ref) bool { return hasGoal(goals, r) })
}

// wakesWith returns a Service, and after it all that wake with it.
func (d *decider) wakesWith(first *service) []*service {
	all := []*service{first}
	seen := map[*service]bool{first: true}
	for i := 0; i < len(all); i++ {
		siblings := slices.DeleteFunc(slices.Clone(all[i].siblings), func(other *service) bool { return d.staysDownBeside(other, all[i]) })
		for _, next := range slices.Concat(siblings, d.dependencies(all[i])) {
			if next.policy.Holds() && next.pausedBy == nil && !seen[next] {
				seen[next] = true
				all = append(all, next)
			}
		}
	}
	return all
}

func (s *service) pauser() *service {
	if s.policy.Paused {
		return s
	}
	for _, other := range s.siblings {
		if other.policy.Paused {
			return other
		}
	}
	return nil
}

// whyPaused returns nil unless the Service's workloads are to be left as they are.
func (s *service) whyPaused() error {
	switch s.pausedBy {
	case nil:
		return nil
	case s:
		return fmt.Errorf("it is paused by the annotation %s", annotation.Paused)
	}
	return fmt.Errorf("%s is paused", s.callsSibling(s.pausedBy))
}
