package lifecycle

import (
	"fmt"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// An Operated is a workload that another object controls. That object's operator would put the replicas back, so
// to scale the workload would only kill its pods.
type Operated struct{ Workload, Owner Ref }

// String cuts the owner short, since the API server does not check an owner reference's kind or name.
func (o Operated) String() string {
	return oneLine(fmt.Sprintf("%s is controlled by %.100s/%.253s", o.Workload, o.Owner.Kind, o.Owner.Name))
}

func (o Operated) refusal() error {
	return refuse("%s, whose operator would undo a sleep; to scale it all the same, name it in %s", o, annotation.Targets)
}

// findOperated finds the workloads that are never scaled because of their owner. Whoever names one in targets
// vouches for its operator. A Deployment's ReplicaSets, Jobs and ScaledObjects have no pod labels, and are never
// found to be put to sleep by themselves.
func (v *view) findOperated() {
	for r, w := range v.workloads {
		if w.Owner != (Ref{}) && (w.PodLabels != nil || w.Kind == cronJobs) {
			v.operated[r] = Operated{r, w.Owner}
		}
	}
	for _, s := range v.services {
		for _, t := range s.ownPolicy.Targets {
			if r, err := v.refOf(t); err == nil {
				delete(v.operated, r)
			}
		}
	}
}

// withoutOperated returns the workloads that may be scaled, and says why one of the others may not.
func (v *view) withoutOperated(refs []Ref) (scalable []Ref, refused error) {
	for _, r := range refs {
		if o, operated := v.operated[r]; operated {
			refused = o.refusal()
		} else {
			scalable = append(scalable, r)
		}
	}
	return scalable, refused
}

// keptRunning returns the operators' workloads that go on running while the unit sleeps.
func (v *view) keptRunning() (kept []Operated) {
	for r, o := range v.operated {
		if !v.knownAtZero(r) && !slices.Contains(v.unit.sleepers, o.Owner) {
			kept = append(kept, o)
		}
	}
	slices.SortFunc(kept, func(a, b Operated) int { return compareRefs(a.Workload, b.Workload) })
	return kept
}
