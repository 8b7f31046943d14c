package workload

import (
	"encoding/json"
	"slices"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"
)

// A Scaler is what an autoscaler does to its workload. The autoscaler counts as one replica while it keeps at least
// one pod, and as none while it lets the workload stay at zero.
type Scaler struct {
	Target Ref
	// PausedByOwner is set if its workload must be left as it is, and Pinned if that pause is one with pods.
	PausedByOwner, Pinned bool
	// GoesToZero is set if its owner lets it take the last pod away. It then keeps a pod only while KeepsAPod is set.
	GoesToZero, KeepsAPod bool
	// SetForSleep is set if wakeproxy has it allow zero pods, though its owner does not.
	SetForSleep bool
	// HasTriggers is set if something outside the pods, such as a queue, can have it start the workload.
	HasTriggers bool
	// Triggered is set while it wants pods for a reason of its own. HidesTriggers is set if its status would not show that.
	Triggered, HidesTriggers bool
	// Deaf is set if wakeproxy has paused it, although it HasTriggers.
	Deaf bool
	// StopsTarget is set if it must take the last pod away itself.
	StopsTarget bool
}

// onePod keeps an HPA from going to zero.
var onePod = Setting{Field: "spec.minReplicas", Value: json.RawMessage("1")}

// OfHPA converts a HorizontalPodAutoscaler. One whose minimum is above zero needs nothing, as it rests while its
// workload is at zero. It gets no resourceVersion, so that an informer does not tell of each change to its status.
func OfHPA(o *autoscalingv2.HorizontalPodAutoscaler) *Workload {
	least := ptr.Deref(o.Spec.MinReplicas, 1)
	ours := least == 1 && onePod.previousIn(o) != nil
	w := withoutPods(o, HPA, oneIf(least > 0))
	w.noteMarks(o, ours)
	if least > 0 && !ours {
		if w.Leftovers == (Leftovers{}) {
			return &Workload{ObjectMeta: metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name}, Kind: HPA, Replicas: 1}
		}
		return w
	}
	wantsFewer := slices.ContainsFunc(o.Status.Conditions, func(c autoscalingv2.HorizontalPodAutoscalerCondition) bool {
		return c.Type == autoscalingv2.ScalingLimited && c.Status == corev1.ConditionTrue && c.Reason == "TooFewReplicas"
	})
	target := o.Spec.ScaleTargetRef
	w.Scaler = &Scaler{
		Target:     refTo(target.APIVersion, target.Kind, target.Name),
		GoesToZero: true, KeepsAPod: ours, HasTriggers: true, Triggered: o.Status.DesiredReplicas > 0 && !wantsFewer,
		// An HPA takes a zero that it has not set for a pause, and no longer heeds its metrics.
		StopsTarget: true,
	}
	return w
}

func switchHPA(o *unstructured.Unstructured, replicas int32) Patch {
	p := Undo(o, onePod)
	if replicas > 0 && (onePod.Field.countIn(o) == 0 || onePod.isOursIn(o)) {
		onePod.applyTo(p, o)
	}
	return p
}
