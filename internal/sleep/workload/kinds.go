// Package workload has one adapter for each kind that can sleep: how to read it, how to stop and restore it, and
// why it must not be stopped. It must not know of Services.
package workload

import (
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// The kinds that are watched.
var (
	Deployment   = schema.GroupKind{Group: appsv1.GroupName, Kind: "Deployment"}
	StatefulSet  = schema.GroupKind{Group: appsv1.GroupName, Kind: "StatefulSet"}
	ReplicaSet   = schema.GroupKind{Group: appsv1.GroupName, Kind: "ReplicaSet"}
	CronJob      = schema.GroupKind{Group: batchv1.GroupName, Kind: "CronJob"}
	Job          = schema.GroupKind{Group: batchv1.GroupName, Kind: "Job"}
	ScaledObject = schema.GroupKind{Group: "keda.sh", Kind: "ScaledObject"}
)

// A Kind is the adapter for one kind of workload.
type Kind struct {
	schema.GroupKind
	Version, Resource string
	// Example is an empty object of the type that Read takes.
	Example runtime.Object
	Read    func(runtime.Object) *Workload
	// Switch is for a kind that is paused and resumed, and has no scale subresource. Such a workload counts as
	// one replica, or as none while it is paused.
	Switch func(on bool) Patch
	// Touch is for a kind whose Switch sets no field when it is on. It sets one that does no harm.
	Touch *Patch
	// ReadOnly is set for a kind that is never stopped.
	ReadOnly bool
	// StopOrder is negative for a kind that must be stopped before the pods are taken away.
	StopOrder int
}

// Kinds has those that are watched. Of any other kind only the scale subresource is known.
var Kinds = []Kind{
	{GroupKind: Deployment, Version: "v1", Resource: "deployments", Example: &appsv1.Deployment{}, Read: typed(OfDeployment)},
	{GroupKind: StatefulSet, Version: "v1", Resource: "statefulsets", Example: &appsv1.StatefulSet{}, Read: typed(OfStatefulSet)},
	{GroupKind: ReplicaSet, Version: "v1", Resource: "replicasets", Example: &appsv1.ReplicaSet{}, Read: typed(OfReplicaSet)},
	{GroupKind: Job, Version: "v1", Resource: "jobs", Example: &batchv1.Job{}, Read: typed(OfJob), ReadOnly: true},
	// A CronJob goes first, since a failure to suspend it then costs no pod.
	{GroupKind: CronJob, Version: "v1", Resource: "cronjobs", Example: &batchv1.CronJob{}, Read: typed(OfCronJob), Switch: switchCronJob, StopOrder: -2},
	// KEDA would scale its workload up again.
	{
		GroupKind: ScaledObject, Version: "v1alpha1", Resource: "scaledobjects", Example: &unstructured.Unstructured{}, Read: typed(OfScaledObject),
		Switch: switchScaledObject, Touch: &touchScaledObject, StopOrder: -1,
	},
}

// Location returns where the API has the kind.
func (k Kind) Location() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: k.Group, Version: k.Version, Resource: k.Resource}
}

func typed[T runtime.Object](read func(T) *Workload) func(runtime.Object) *Workload {
	return func(o runtime.Object) *Workload { return read(o.(T)) }
}

// A Patch has the fields by which a workload or a Service is changed. An annotation that is nil is removed.
type Patch struct {
	Annotations map[string]*string
	Spec        Spec
}

// Spec is the part of a Patch below spec.
type Spec struct {
	Replicas *int32 `json:"replicas,omitempty"`
	Suspend  *bool  `json:"suspend,omitempty"`
}

// Adapter returns the workload's kind, and whether that is watched.
func (r Ref) Adapter() (kind Kind, watched bool) {
	for _, kind := range Kinds {
		if kind.GroupKind == r.Kind {
			return kind, true
		}
	}
	return Kind{GroupKind: r.Kind}, false
}

// Watched reports whether the controller keeps workloads of this kind in its cache.
func (r Ref) Watched() bool {
	_, watched := r.Adapter()
	return watched
}

// Limits bound what a Service's annotations or a record can have scaled.
type Limits struct {
	// Kinds are those of --scalable-kinds.
	Kinds           []schema.GroupKind
	MaxWakeReplicas int32
}

// RefOf is the only way from stored text to a workload. With an error, the result only serves to store it again.
func (l Limits) RefOf(t annotation.Target) (Ref, error) {
	matches := func(k schema.GroupKind) bool {
		return strings.EqualFold(t.Kind, k.Kind) && (t.Group == "" || t.Group == k.Group)
	}
	for _, k := range Kinds {
		if matches(k.GroupKind) && !k.ReadOnly {
			return Ref{k.GroupKind, t.Name}, nil
		}
	}
	for _, k := range l.Kinds {
		if matches(k) {
			return Ref{k, t.Name}, nil
		}
	}
	r := Ref{schema.GroupKind{Group: t.Group, Kind: t.Kind}, t.Name}
	return r, fmt.Errorf("kind %s may not be scaled; the controller's --scalable-kinds can allow it", r.Kind)
}

// Allows returns an error unless a workload's kind may be scaled.
func (l Limits) Allows(r Ref) error {
	_, err := l.RefOf(r.WithCount(0))
	return err
}
