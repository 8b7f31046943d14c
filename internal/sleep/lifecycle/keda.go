package lifecycle

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// PausedReplicas is the annotation by which KEDA keeps a workload at a count, and leaves off scaling it.
const PausedReplicas = "autoscaling.keda.sh/paused-replicas"

// PausedForSleep goes with PausedReplicas where the pause is ours. A Service can lose its record of that.
const PausedForSleep = "wakeproxy.io/paused-for-sleep"

// otherPauses are the annotations that stop some of KEDA's scaling, and leave the count as it is.
var otherPauses = []string{"autoscaling.keda.sh/paused", "autoscaling.keda.sh/paused-scale-in", "autoscaling.keda.sh/paused-scale-out"}

var scaledObjects = schema.GroupKind{Group: "keda.sh", Kind: "ScaledObject"}

// IsScaledObject reports whether to scale the workload is to pause or resume KEDA.
func (r Ref) IsScaledObject() bool { return r.Kind == scaledObjects }

// A ScaledObject is KEDA's, with the fields that the lifecycle reads.
type ScaledObject struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		ScaleTargetRef struct {
			APIVersion string `json:"apiVersion"`
			Kind       string `json:"kind"`
			Name       string `json:"name"`
		} `json:"scaleTargetRef"`
		MinReplicaCount  int32  `json:"minReplicaCount"`
		IdleReplicaCount *int32 `json:"idleReplicaCount"`
	} `json:"spec"`
}

// A Scaler is what a ScaledObject does to its workload.
type Scaler struct {
	Target Ref
	// Pinned is set if its owner has paused it with pods.
	Pinned bool
	// PausedForSleep is set if it is paused, and not by its owner.
	PausedForSleep bool
	// StaleMark is set if its owner has replaced our pause by another, and left the annotation PausedForSleep.
	StaleMark bool
	// GoesToZero is set if KEDA takes the last pod away whenever its triggers are quiet.
	GoesToZero bool
}

// OfScaledObject converts a ScaledObject. It has one replica, or none while it is paused at zero, and so sleeps
// as any workload does.
func OfScaledObject(o *ScaledObject) *Workload {
	count, hasCount := o.Annotations[PausedReplicas]
	// If someone has removed only KEDA's annotation, a wake still has to remove ours.
	marked := o.Annotations[PausedForSleep] == "true"
	ours := marked && (count == "0" || !hasCount)
	w := withoutPods(&o.ObjectMeta, scaledObjects, oneIf(count != "0" && !ours))
	pausedOtherwise := slices.ContainsFunc(otherPauses, func(key string) bool {
		on, _ := strconv.ParseBool(o.Annotations[key])
		return on
	})
	target := o.Spec.ScaleTargetRef
	kind := schema.FromAPIVersionAndKind(cmp.Or(target.APIVersion, "apps/v1"), cmp.Or(target.Kind, deployments.Kind))
	w.Scaler = &Scaler{
		Target:         Ref{kind.GroupKind(), target.Name},
		Pinned:         count != "0" && (hasCount || pausedOtherwise),
		PausedForSleep: ours,
		StaleMark:      marked && !ours,
		GoesToZero:     o.Spec.MinReplicaCount == 0 || o.Spec.IdleReplicaCount != nil,
	}
	return w
}

// removeStaleMarks keeps an owner's later pause at zero from passing for ours.
func (d *decider) removeStaleMarks() {
	for _, r := range slices.SortedFunc(maps.Keys(d.scalers), compareRefs) {
		if scaler := d.scalers[r]; scaler.Scaler.StaleMark {
			d.do(Action{Request: RemoveMark{scaler.Ref(), scaler.ResourceVersion}})
		}
	}
}

// scalersOf returns the ScaledObjects of some workloads.
func (v *view) scalersOf(refs []Ref) (scalers []Ref) {
	for _, r := range refs {
		if scaler := v.scalers[r]; scaler != nil {
			scalers = append(scalers, scaler.Ref())
		}
	}
	return scalers
}

// unfitForKEDA says why KEDA would undo a Service's sleep or its wake, or returns nil.
func (v *view) unfitForKEDA(s *service) error {
	for _, r := range s.sleepers() {
		switch scaler := v.scalers[r]; {
		case scaler == nil:
		case scaler.Scaler.Pinned:
			return refuse("%s is paused by its owner", scaler.Ref())
		case scaler.Scaler.GoesToZero && slices.Contains(s.targets, r):
			return refuse("%s scales %s to zero by itself, and would do so right after a wake; give it a minReplicaCount of 1 and no idleReplicaCount, or set %s to none",
				scaler.Ref(), r, annotation.Targets)
		}
	}
	return nil
}

// pausedByOwner says why a workload must stay at zero, or returns nil.
func (v *view) pausedByOwner(r Ref) error {
	scaler := v.scalers[r]
	if scaler == nil || !v.knownAtZero(r) || scaler.Scaler.PausedForSleep {
		return nil
	}
	if scaler.Replicas == 0 || scaler.Scaler.Pinned {
		return refuse("%s is paused by its owner", scaler.Ref())
	}
	return nil
}

// withKEDA leaves out the goals that their owner has paused, and adds the ScaledObjects that a sleep has.
func (v *view) withKEDA(wanted []goal) (goals []goal, refused error) {
	for _, g := range wanted {
		if err := v.pausedByOwner(g.Ref); err != nil {
			refused = err
			continue
		}
		goals = append(goals, g)
		if scaler := v.scalers[g.Ref]; scaler != nil && scaler.Scaler.PausedForSleep && !hasGoal(wanted, scaler.Ref()) {
			goals = append(goals, goal{scaler.Ref(), 1})
		}
	}
	return goals, refused
}

// awaitsKEDA reports whether a wake has yet to resume a workload's ScaledObject, which would scale it down again.
func (d *decider) awaitsKEDA(r Ref, goals []goal, w *wake) bool {
	scaler := d.scalers[r]
	if scaler == nil || !hasGoal(goals, scaler.Ref()) {
		return false
	}
	resumed, _ := d.stepUp(goal{scaler.Ref(), 1}, w.checkFrom)
	return !resumed && d.failureSince(scaler.Ref(), w.began) == nil
}
