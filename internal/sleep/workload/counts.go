package workload

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A Count is a workload's replicas, as of a resourceVersion.
type Count struct {
	Replicas int32
	Version  string
}

// IsNewer reports whether a resourceVersion is later than another of the same kind of object. Any is later than "".
func IsNewer(version, than string) bool {
	order, err := resourceversion.CompareResourceVersion(version, than)
	return order > 0 || err != nil && version != than && version != ""
}

// Counts has the replicas that some workloads are to return with.
type Counts map[Ref]int32

// CountsOf reads what an annotation or a record has stored. It leaves out a name that no object can have.
func (l Limits) CountsOf(targets []annotation.Target) Counts {
	counts := Counts{}
	for _, t := range targets {
		if !t.Malformed() {
			r, _ := l.RefOf(t) // the kind is checked again before any request
			counts[r] = max(counts[r], t.Replicas, 1)
		}
	}
	return counts
}

// Refs returns the workloads in order.
func (c Counts) Refs() []Ref { return slices.SortedFunc(maps.Keys(c), CompareRefs) }

// Targets returns the stored form of the counts of some workloads, and leaves out those that have none.
func (c Counts) Targets(refs []Ref) (targets []annotation.Target) {
	for _, r := range refs {
		if c[r] > 0 {
			targets = append(targets, r.WithCount(c[r]))
		}
	}
	return targets
}
