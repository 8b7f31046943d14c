package lifecycle

import (
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

var (
	deployments  = schema.GroupKind{Group: "apps", Kind: "Deployment"}
	statefulSets = schema.GroupKind{Group: "apps", Kind: "StatefulSet"}
	replicaSets  = schema.GroupKind{Group: "apps", Kind: "ReplicaSet"}
	watchedKinds = []schema.GroupKind{deployments, statefulSets, replicaSets}
)

// A Ref names a workload of an allowed kind. It has no namespace: that is always the Service's.
type Ref struct {
	Kind schema.GroupKind
	Name string
}

func (r Ref) String() string { return strings.ToLower(r.Kind.Kind) + "/" + r.Name }

// Watched reports whether workloads of this kind are among the Objects. Of the others only the count can
// be read.
func (r Ref) Watched() bool { return slices.Contains(watchedKinds, r.Kind) }

func compareRefs(a, b Ref) int { return strings.Compare(a.String(), b.String()) }

// A Count is a workload's replicas, as of a version.
type Count struct {
	Replicas int32
	Version  string
}

// A Workload is what the lifecycle reads of a Deployment, StatefulSet or ReplicaSet.
type Workload struct {
	metav1.ObjectMeta
	Kind schema.GroupKind
	// PodLabels is nil for a ReplicaSet that has an owner, which no selector is to find.
	PodLabels labels.Set
	Replicas  int32
	// DeletesVolumes is set for a StatefulSet whose claims are deleted with the pods that it scales away.
	DeletesVolumes bool
	// Owner is the workload's controller, if it has one.
	Owner Ref
}

// Ref returns the workload's name.
func (w *Workload) Ref() Ref { return Ref{w.Kind, w.Name} }

func newWorkload(m *metav1.ObjectMeta, kind schema.GroupKind, podLabels labels.Set, replicas *int32) *Workload {
	w := &Workload{
		ObjectMeta: metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, ResourceVersion: m.ResourceVersion},
		Kind:       kind,
		PodLabels:  podLabels,
		Replicas:   ptr.Deref(replicas, 1),
	}
	if owner := metav1.GetControllerOf(m); owner != nil {
		w.Owner = Ref{schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind(), owner.Name}
	}
	return w
}

// OfDeployment converts a Deployment.
func OfDeployment(o *appsv1.Deployment) *Workload {
	return newWorkload(&o.ObjectMeta, deployments, o.Spec.Template.Labels, o.Spec.Replicas)
}

// OfStatefulSet converts a StatefulSet.
func OfStatefulSet(o *appsv1.StatefulSet) *Workload {
	w := newWorkload(&o.ObjectMeta, statefulSets, o.Spec.Template.Labels, o.Spec.Replicas)
	policy := o.Spec.PersistentVolumeClaimRetentionPolicy
	w.DeletesVolumes = len(o.Spec.VolumeClaimTemplates) > 0 && policy != nil && policy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType
	return w
}

// OfReplicaSet converts a ReplicaSet.
func OfReplicaSet(o *appsv1.ReplicaSet) *Workload {
	w := newWorkload(&o.ObjectMeta, replicaSets, o.Spec.Template.Labels, o.Spec.Replicas)
	if w.Owner != (Ref{}) {
		w.PodLabels = nil
	}
	return w
}

// selectedBy reports whether a Service's selector matches pods of the workload.
func (w *Workload) selectedBy(selector map[string]string) bool {
	if w.PodLabels == nil || len(selector) == 0 {
		return false
	}
	for key, value := range selector {
		// A StatefulSet's pods have these labels, though its template lacks them.
		perPod := w.Kind == statefulSets && (key == appsv1.PodIndexLabel && len(selector) > 1 ||
			key == appsv1.StatefulSetPodNameLabel && value[:max(0, strings.LastIndex(value, "-"))] == w.Name)
		if have, ok := w.PodLabels[key]; !perPod && (!ok || have != value) {
			return false
		}
	}
	return true
}

type label struct{ key, value string }

// A labelIndex spares matching every Service against every workload, which a wake would wait for.
type labelIndex struct {
	all     []*Workload
	byLabel map[label][]*Workload
}

func (x labelIndex) add(w *Workload) {
	for key, value := range w.PodLabels {
		x.byLabel[label{key, value}] = append(x.byLabel[label{key, value}], w)
	}
}

// candidates returns at least the workloads that a selector matches.
func (x labelIndex) candidates(selector map[string]string) []*Workload {
	fewest := x.all
	for key, value := range selector {
		with := x.byLabel[label{key, value}]
		if key != appsv1.PodIndexLabel && key != appsv1.StatefulSetPodNameLabel && len(with) < len(fewest) {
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
func (l Limits) refOf(t annotation.Target) (Ref, error) {
	for _, kinds := range [][]schema.GroupKind{watchedKinds, l.Kinds} {
		for _, k := range kinds {
			if strings.EqualFold(t.Kind, k.Kind) && (t.Group == "" || t.Group == k.Group) {
				return Ref{k, t.Name}, nil
			}
		}
	}
	return Ref{}, fmt.Errorf("kind %s may not be scaled; the controller's --scalable-kinds can allow it", schema.GroupKind{Group: t.Group, Kind: t.Kind})
}
