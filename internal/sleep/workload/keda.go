package workload

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// These annotations have KEDA keep a workload at a count, and above zero.
const (
	PausedReplicas  = "autoscaling.keda.sh/paused-replicas"
	ForceActivation = "autoscaling.keda.sh/force-activation"
)

// otherPauses are the annotations that stop some of KEDA's scaling, and leave the count as it is.
var otherPauses = []string{"autoscaling.keda.sh/paused", "autoscaling.keda.sh/paused-scale-in", "autoscaling.keda.sh/paused-scale-out"}

// A ScaledObject that goes to zero is forced to be active while its group is awake. One with a minimum above zero is given
// an idle count of zero for a sleep. Its triggers go on in both, and Git has neither field, so no GitOps tool sees drift.
// Only one with no trigger but CPU and memory is paused, since KEDA always takes that for active.
var (
	forced               = Setting{Annotation: ForceActivation, Value: json.RawMessage(`"true"`)}
	idleAtZero           = Setting{Field: "spec.idleReplicaCount", Value: json.RawMessage("0")}
	scaledObjectSettings = []Setting{forced, idleAtZero}
)

// OfScaledObject converts one of KEDA's.
func OfScaledObject(o *unstructured.Unstructured) *Workload {
	s := scalerOf(o)
	count := o.GetAnnotations()[PausedReplicas]
	allowsZero := count == "0" || s.SetForSleep || s.GoesToZero && !forced.isSetIn(o)
	w := withoutPods(o, ScaledObject, oneIf(!allowsZero))
	w.Scaler, w.CreationTimestamp = s, o.GetCreationTimestamp()
	w.noteMarks(o, s.SetForSleep || s.KeepsAPod)
	return w
}

// isPausedForSleep is also true if someone has removed only KEDA's annotation. A wake still has to remove ours.
func isPausedForSleep(o *unstructured.Unstructured) bool {
	annotations := o.GetAnnotations()
	return annotations[annotation.PausedForSleep] == "true" && cmp.Or(annotations[PausedReplicas], "0") == "0"
}

func scalerOf(o *unstructured.Unstructured) *Scaler {
	spec, _ := decodeIn[struct {
		ScaleTargetRef  struct{ APIVersion, Kind, Name string }
		MinReplicaCount int32
		Triggers        []struct{ Type string }
		Advanced        struct{ ScalingModifiers struct{ Formula string } }
	}]("spec", o)
	status, _ := decodeIn[struct {
		Conditions       []metav1.Condition
		TriggersActivity map[string]struct{ IsActive bool }
	}]("status", o)
	annotations := o.GetAnnotations()
	isOn := func(key string) bool {
		on, _ := strconv.ParseBool(annotations[key])
		return on
	}
	count, hasCount := annotations[PausedReplicas]
	paused, target := isPausedForSleep(o), spec.ScaleTargetRef
	s := &Scaler{
		Target:      refTo(cmp.Or(target.APIVersion, "apps/v1"), cmp.Or(target.Kind, Deployment.Kind), target.Name),
		Pinned:      count != "0" && (hasCount || slices.ContainsFunc(otherPauses, isOn)),
		KeepsAPod:   forced.isOursIn(o),
		SetForSleep: paused || idleAtZero.isOursIn(o),
		HasTriggers: slices.ContainsFunc(spec.Triggers, func(t struct{ Type string }) bool { return t.Type != "cpu" && t.Type != "memory" }),
	}
	s.PausedByOwner = !paused && (hasCount || s.Pinned)
	if !s.HasTriggers {
		return s
	}
	s.Deaf = paused
	s.GoesToZero = spec.MinReplicaCount == 0 || idleAtZero.Field.textIn(o) != "" && !idleAtZero.isOursIn(o)
	// The condition Active is true whenever it is forced. KEDA has shown each trigger by itself since 2.19, but not under a formula.
	onlyActive := len(status.TriggersActivity) == 0 || spec.Advanced.ScalingModifiers.Formula != ""
	s.HidesTriggers = s.GoesToZero && onlyActive
	active := onlyActive && meta.IsStatusConditionTrue(status.Conditions, "Active")
	for _, trigger := range status.TriggersActivity {
		active = active || trigger.IsActive
	}
	s.Triggered = count != "0" && (active || isOn(ForceActivation) && !s.KeepsAPod)
	return s
}

func switchScaledObject(o *unstructured.Unstructured, replicas int32) Patch {
	p := Undo(o, scaledObjectSettings...)
	switch s := scalerOf(o); {
	case s.GoesToZero && replicas > 0 && (s.KeepsAPod || !forced.isSetIn(o)):
		forced.applyTo(p, o)
	case s.GoesToZero || replicas > 0:
	case s.HasTriggers:
		idleAtZero.applyTo(p, o)
	default:
		p.WithAnnotation(PausedReplicas, "0").WithAnnotation(annotation.PausedForSleep, "true")
	}
	return p
}
