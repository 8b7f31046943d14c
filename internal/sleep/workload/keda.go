package workload

import (
	"cmp"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// PausedReplicas is the annotation by which KEDA keeps a workload at a count, and stops scaling it.
const PausedReplicas = "autoscaling.keda.sh/paused-replicas"

// otherPauses are the annotations that stop some of KEDA's scaling, and leave the count as it is.
var otherPauses = []string{"autoscaling.keda.sh/paused", "autoscaling.keda.sh/paused-scale-in", "autoscaling.keda.sh/paused-scale-out"}

// A Scaler is what a ScaledObject does to its workload.
type Scaler struct {
	Target Ref
	// Pinned is set if its owner has paused it with pods.
	Pinned bool
	// PausedForSleep is set if it is paused, and not by its owner.
	PausedForSleep bool
	// StaleMark is set if it has the annotation PausedForSleep, and no pause of ours.
	StaleMark bool
	// GoesToZero is set if KEDA takes the last pod away whenever its triggers are quiet.
	GoesToZero bool
}

// OfScaledObject converts one of KEDA's, whose schema has checked the types.
func OfScaledObject(o *unstructured.Unstructured) *Workload {
	annotations := o.GetAnnotations()
	count, hasCount := annotations[PausedReplicas]
	mark, marked := annotations[annotation.PausedForSleep]
	// If someone has removed only KEDA's annotation, a wake still has to remove ours.
	ours := mark == "true" && (count == "0" || !hasCount)
	w := withoutPods(o, ScaledObject, oneIf(count != "0" && !ours))
	pausedOtherwise := slices.ContainsFunc(otherPauses, func(key string) bool {
		on, _ := strconv.ParseBool(annotations[key])
		return on
	})
	target := func(field string) string {
		value, _, _ := unstructured.NestedString(o.Object, "spec", "scaleTargetRef", field)
		return value
	}
	least, _, _ := unstructured.NestedInt64(o.Object, "spec", "minReplicaCount")
	_, hasIdleCount, _ := unstructured.NestedInt64(o.Object, "spec", "idleReplicaCount")
	kind := schema.FromAPIVersionAndKind(cmp.Or(target("apiVersion"), "apps/v1"), cmp.Or(target("kind"), Deployment.Kind))
	w.Scaler = &Scaler{
		Target:         Ref{kind.GroupKind(), target("name")},
		Pinned:         count != "0" && (hasCount || pausedOtherwise),
		PausedForSleep: ours,
		StaleMark:      marked && !ours,
		GoesToZero:     least == 0 || hasIdleCount,
	}
	return w
}

// PausedByOwner reports whether a ScaledObject's owner has stopped it, so that its workload must be left as it is.
func (w *Workload) PausedByOwner() bool {
	return !w.Scaler.PausedForSleep && (w.Replicas == 0 || w.Scaler.Pinned)
}

func switchScaledObject(on bool) Patch {
	if on {
		return Patch{Annotations: map[string]*string{PausedReplicas: nil, annotation.PausedForSleep: nil}}
	}
	return Patch{Annotations: map[string]*string{PausedReplicas: new("0"), annotation.PausedForSleep: new("true")}}
}

// touchScaledObject leaves a stale mark, which is then removed as any other is.
var touchScaledObject = Patch{Annotations: map[string]*string{annotation.PausedForSleep: new("false")}}
