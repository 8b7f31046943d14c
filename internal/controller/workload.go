package controller

import (
	"context"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

var (
	deployments  = schema.GroupKind{Group: "apps", Kind: "Deployment"}
	statefulSets = schema.GroupKind{Group: "apps", Kind: "StatefulSet"}
	replicaSets  = schema.GroupKind{Group: "apps", Kind: "ReplicaSet"}
	builtinKinds = []schema.GroupKind{deployments, statefulSets, replicaSets}
)

// A ref names a workload of an allowed kind. It has no namespace: that is always the Service's.
type ref struct {
	kind schema.GroupKind
	name string
}

func (r ref) String() string { return strings.ToLower(r.kind.Kind) + "/" + r.name }

// A workload is what the controller keeps of a Deployment, StatefulSet or ReplicaSet.
type workload struct {
	metav1.ObjectMeta
	kind schema.GroupKind
	// podLabels is nil for a ReplicaSet that has an owner, which no selector is to find.
	podLabels labels.Set
	replicas  int32
	// deletesVolumes is set for a StatefulSet whose claims are deleted with the pods that it scales away.
	deletesVolumes bool
	// owner is the workload's controller, if it has one.
	owner ref
}

func (w *workload) ref() ref { return ref{w.kind, w.Name} }

// workloadOf converts a workload, and returns nil for any other object.
func workloadOf(object any) *workload {
	convert := func(m *metav1.ObjectMeta, kind schema.GroupKind, podLabels labels.Set, replicas *int32) *workload {
		w := &workload{
			ObjectMeta: metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, ResourceVersion: m.ResourceVersion},
			kind:       kind,
			podLabels:  podLabels,
			replicas:   ptr.Deref(replicas, 1),
		}
		if owner := metav1.GetControllerOf(m); owner != nil {
			w.owner = ref{schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind(), owner.Name}
		}
		return w
	}
	switch o := object.(type) {
	case *appsv1.Deployment:
		return convert(&o.ObjectMeta, deployments, o.Spec.Template.Labels, o.Spec.Replicas)
	case *appsv1.StatefulSet:
		w := convert(&o.ObjectMeta, statefulSets, o.Spec.Template.Labels, o.Spec.Replicas)
		policy := o.Spec.PersistentVolumeClaimRetentionPolicy
		w.deletesVolumes = len(o.Spec.VolumeClaimTemplates) > 0 && policy != nil && policy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType
		return w
	case *appsv1.ReplicaSet:
		if metav1.GetControllerOf(o) != nil {
			return convert(&o.ObjectMeta, replicaSets, nil, o.Spec.Replicas)
		}
		return convert(&o.ObjectMeta, replicaSets, o.Spec.Template.Labels, o.Spec.Replicas)
	}
	return nil
}

// selectedBy reports whether a Service's selector matches pods of the workload.
func (w *workload) selectedBy(selector map[string]string) bool {
	if w.podLabels == nil || len(selector) == 0 {
		return false
	}
	for key, value := range selector {
		// A StatefulSet's pods have these labels, though its template lacks them.
		perPod := w.kind == statefulSets && (key == appsv1.PodIndexLabel && len(selector) > 1 ||
			key == appsv1.StatefulSetPodNameLabel && value[:max(0, strings.LastIndex(value, "-"))] == w.Name)
		if have, ok := w.podLabels[key]; !perPod && (!ok || have != value) {
			return false
		}
	}
	return true
}

type label struct{ key, value string }

// A labelIndex spares matching every Service against every workload, which a wake would wait for.
type labelIndex struct {
	all     []*workload
	byLabel map[label][]*workload
}

func (x labelIndex) add(w *workload) {
	for key, value := range w.podLabels {
		x.byLabel[label{key, value}] = append(x.byLabel[label{key, value}], w)
	}
}

// candidates returns at least the workloads that a selector matches.
func (x labelIndex) candidates(selector map[string]string) []*workload {
	fewest := x.all
	for key, value := range selector {
		if with := x.byLabel[label{key, value}]; key != appsv1.PodIndexLabel && key != appsv1.StatefulSetPodNameLabel && len(with) < len(fewest) {
			fewest = with
		}
	}
	return fewest
}

// Limits bound what a Service's annotations can have scaled.
type Limits struct {
	// Kinds are those beyond Deployments, StatefulSets and ReplicaSets.
	Kinds           []schema.GroupKind
	MaxWakeReplicas int32
}

// refOf is the only way from an annotation to a workload.
func (l Limits) refOf(t annotation.Target) (ref, error) {
	for _, kinds := range [][]schema.GroupKind{builtinKinds, l.Kinds} {
		for _, k := range kinds {
			if strings.EqualFold(t.Kind, k.Kind) && (t.Group == "" || t.Group == k.Group) {
				return ref{k, t.Name}, nil
			}
		}
	}
	return ref{}, fmt.Errorf("kind %s may not be scaled; the controller's --scalable-kinds can allow it", schema.GroupKind{Group: t.Group, Kind: t.Kind})
}

// A scaler reads and writes the scale subresource.
type scaler struct {
	client dynamic.Interface
	mapper meta.ResettableRESTMapper
}

// A scale is a workload's count, as of a version.
type scale struct {
	replicas int32
	version  string
}

func (s scaler) resource(namespace string, r ref) (dynamic.ResourceInterface, error) {
	if r.kind == deployments || r.kind == statefulSets || r.kind == replicaSets {
		return s.client.Resource(appsv1.SchemeGroupVersion.WithResource(strings.ToLower(r.kind.Kind) + "s")).Namespace(namespace), nil
	}
	mapping, err := s.mapper.RESTMapping(r.kind)
	if err != nil {
		s.mapper.Reset() // its definition may yet be installed
		return nil, err
	} else if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		return nil, fmt.Errorf("kind %s is not namespaced", r.kind)
	}
	return s.client.Resource(mapping.Resource).Namespace(namespace), nil
}

func (s scaler) get(ctx context.Context, namespace string, r ref) (scale, error) {
	resource, err := s.resource(namespace, r)
	if err != nil {
		return scale{}, err
	}
	object, err := resource.Get(ctx, r.name, metav1.GetOptions{}, "scale")
	if err != nil {
		return scale{}, err
	}
	replicas, _, err := unstructured.NestedInt64(object.Object, "spec", "replicas")
	return scale{int32(replicas), object.GetResourceVersion()}, err
}

// write sets a workload's count. It fails with a conflict unless the workload still has that version.
func (s scaler) write(ctx context.Context, namespace string, r ref, to scale) error {
	resource, err := s.resource(namespace, r)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, to.version, to.replicas)
	_, err = resource.Patch(ctx, r.name, types.MergePatchType, patch, metav1.PatchOptions{}, "scale")
	return err
}

// raise scales a workload up if it is at zero, and reports whether it was. cached, which may be nil,
// spares a read if it is at zero: a stale one fails the write.
func (s scaler) raise(ctx context.Context, namespace string, g goal, cached *workload) (raised bool, err error) {
	err = retry.OnError(retry.DefaultRetry, apierrors.IsConflict, func() (err error) {
		var now scale
		if cached != nil && cached.replicas == 0 {
			now.version = cached.ResourceVersion
			cached = nil
		} else if now, err = s.get(ctx, namespace, g.ref); err != nil {
			return err
		}
		raised = now.replicas == 0
		if !raised {
			return nil
		}
		return s.write(ctx, namespace, g.ref, scale{g.replicas, now.version})
	})
	if err != nil {
		return false, fmt.Errorf("scaling %s: %w", g.ref, err)
	}
	return raised, nil
}

// lower scales a workload to zero. judged is the version that was found fit to sleep, or nil for a
// kind that is not watched. Any edit since then is a conflict, as it may have made the sleep unsafe.
func (s scaler) lower(ctx context.Context, namespace string, r ref, judged *workload) error {
	now, err := s.get(ctx, namespace, r)
	if err == nil && now.replicas > 0 {
		if judged != nil {
			now.version = judged.ResourceVersion
		}
		err = s.write(ctx, namespace, r, scale{0, now.version})
	}
	if err != nil {
		return fmt.Errorf("scaling %s: %w", r, err)
	}
	return nil
}
