// Package workload has one adapter for each kind that can sleep: how to read it, how to stop and restore it, and
// why it must not be stopped. It must not know of Services.
package workload

import (
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// The kinds that are built in.
var (
	Deployment   = schema.GroupKind{Group: appsv1.GroupName, Kind: "Deployment"}
	StatefulSet  = schema.GroupKind{Group: appsv1.GroupName, Kind: "StatefulSet"}
	ReplicaSet   = schema.GroupKind{Group: appsv1.GroupName, Kind: "ReplicaSet"}
	CronJob      = schema.GroupKind{Group: batchv1.GroupName, Kind: "CronJob"}
	Job          = schema.GroupKind{Group: batchv1.GroupName, Kind: "Job"}
	HPA          = schema.GroupKind{Group: autoscalingv2.GroupName, Kind: "HorizontalPodAutoscaler"}
	ScaledObject = schema.GroupKind{Group: "keda.sh", Kind: "ScaledObject"}
)

// A Kind is the adapter for one kind of workload.
type Kind struct {
	schema.GroupKind
	Version, Resource string
	// Example is an empty object of the type that Read takes.
	Example runtime.Object
	Read    func(runtime.Object) *Workload
	// Switch returns the patch that gives an object a count. It is nil for a kind that is scaled through its scale
	// subresource. A workload that is only on or off counts as one replica, or as none.
	Switch func(o *unstructured.Unstructured, replicas int32) Patch
	// Settings are those that Switch may have changed.
	Settings []Setting
	// ReadOnly is set for a kind that is never stopped.
	ReadOnly bool
	// StopOrder is negative for a kind that must be stopped before the pods are taken away.
	StopOrder int
}

// BuiltIn has the kinds that are watched in every cluster.
var BuiltIn = []Kind{
	{GroupKind: Deployment, Version: "v1", Resource: "deployments", Example: &appsv1.Deployment{}, Read: typed(OfDeployment)},
	{GroupKind: StatefulSet, Version: "v1", Resource: "statefulsets", Example: &appsv1.StatefulSet{}, Read: typed(OfStatefulSet)},
	{GroupKind: ReplicaSet, Version: "v1", Resource: "replicasets", Example: &appsv1.ReplicaSet{}, Read: typed(OfReplicaSet)},
	{GroupKind: Job, Version: "v1", Resource: "jobs", Example: &batchv1.Job{}, Read: typed(OfJob), ReadOnly: true},
	// A CronJob goes first, since a failure to suspend it then costs no pod.
	{GroupKind: CronJob, Version: "v1", Resource: "cronjobs", Example: &batchv1.CronJob{}, Read: typed(OfCronJob), Switch: switchCronJob, StopOrder: -2},
	// An autoscaler would scale its workload up again.
	{
		GroupKind: ScaledObject, Version: "v1alpha1", Resource: "scaledobjects", Example: &unstructured.Unstructured{}, Read: typed(OfScaledObject),
		Switch: switchScaledObject, Settings: scaledObjectSettings, StopOrder: -1,
	},
	{
		GroupKind: HPA, Version: "v2", Resource: "horizontalpodautoscalers", Example: &autoscalingv2.HorizontalPodAutoscaler{}, Read: typed(OfHPA),
		Switch: switchHPA, Settings: []Setting{onePod}, StopOrder: -1,
	},
}

// Location returns where the API has the kind.
func (k Kind) Location() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: k.Group, Version: k.Version, Resource: k.Resource}
}

func typed[T runtime.Object](read func(T) *Workload) func(runtime.Object) *Workload {
	return func(o runtime.Object) *Workload { return read(o.(T)) }
}

func isBuiltIn(kind schema.GroupKind) bool {
	return slices.ContainsFunc(BuiltIn, func(k Kind) bool { return k.GroupKind == kind })
}

// Limits bound what a Service's annotations or a record can have scaled.
type Limits struct {
	Catalog
	// Scalable has the kinds of --scalable-kinds. They are not watched, and only their scale subresource is known.
	Scalable        []schema.GroupKind
	MaxWakeReplicas int32
}

// KindOf returns a workload's kind, and whether that is watched.
func (c Catalog) KindOf(r Ref) (kind Kind, watched bool) {
	for _, kinds := range [...][]Kind{BuiltIn, c.Defined} {
		for i := range kinds {
			if kinds[i].GroupKind == r.Kind {
				return kinds[i], true
			}
		}
	}
	return Kind{GroupKind: r.Kind}, false
}

// Watches reports whether the controller keeps workloads of this kind in its cache.
func (c Catalog) Watches(r Ref) bool {
	_, watched := c.KindOf(r)
	return watched
}

// RefOf is the only way from stored text to a workload. With an error, the result only serves to store it again.
func (l Limits) RefOf(t annotation.Target) (Ref, error) {
	matches := func(k schema.GroupKind) bool {
		return strings.EqualFold(t.Kind, k.Kind) && (t.Group == "" || t.Group == k.Group)
	}
	for i := range BuiltIn {
		if k := &BuiltIn[i]; matches(k.GroupKind) && !k.ReadOnly {
			return Ref{k.GroupKind, t.Name}, nil
		}
	}
	// A name with no group, as rollout/web, means the kind that the administrator has named.
	if i := slices.IndexFunc(l.Scalable, matches); i >= 0 {
		return Ref{l.Scalable[i], t.Name}, nil
	}
	for i := range l.Defined {
		if k := &l.Defined[i]; matches(k.GroupKind) && !k.ReadOnly {
			return Ref{k.GroupKind, t.Name}, nil
		}
	}
	r := Ref{schema.GroupKind{Group: t.Group, Kind: t.Kind}, t.Name}
	return r, fmt.Errorf("kind %s may not be scaled; the chart's controller.kinds or the controller's --scalable-kinds can allow it", r.Kind)
}

// Allows returns an error unless a workload's kind may be scaled.
func (l Limits) Allows(r Ref) error {
	_, err := l.RefOf(r.WithCount(0))
	return err
}
