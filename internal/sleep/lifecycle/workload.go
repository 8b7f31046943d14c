package lifecycle

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

var (
	deployments  = schema.GroupKind{Group: "apps", Kind: "Deployment"}
	statefulSets = schema.GroupKind{Group: "apps", Kind: "StatefulSet"}
	replicaSets  = schema.GroupKind{Group: "apps", Kind: "ReplicaSet"}
	watchedKinds = []schema.GroupKind{deployments, statefulSets, replicaSets, cronJobs, scaledObjects}
)

// A Ref names a workload of an allowed kind, or in an Index a Service. It has no namespace: that is always the Service's.
type Ref struct {
	Kind schema.GroupKind
	Name string
}

func (r Ref) String() string { return strings.ToLower(r.Kind.Kind) + "/" + r.Name }

// Watched reports whether workloads of this kind are among the Objects. Of the others only the count can
// be read.
func (r Ref) Watched() bool { return slices.Contains(watchedKinds, r.Kind) }

func (r Ref) withCount(replicas int32) annotation.Target {
	return annotation.Target{Kind: r.Kind.Kind, Group: r.Kind.Group, Name: r.Name, Replicas: replicas}
}

func compareRefs(a, b Ref) int {
	return cmp.Or(strings.Compare(a.Kind.Kind, b.Kind.Kind), strings.Compare(a.Name, b.Name), strings.Compare(a.Kind.Group, b.Kind.Group))
}

// distinctRefs sorts refs in place, and returns each of them once.
func distinctRefs(refs []Ref) []Ref {
	slices.SortFunc(refs, compareRefs)
	return slices.Compact(refs)
}

// A Count is a workload's replicas, as of a version.
type Count struct {
	Replicas int32
	Version  string
}

// A Workload is what the lifecycle reads of a Deployment, StatefulSet or ReplicaSet, or of what counts as one.
type Workload struct {
	metav1.ObjectMeta
	Kind schema.GroupKind
	// PodLabels is nil for one that no selector is to find, as a ReplicaSet that has an owner.
	PodLabels labels.Set
	Replicas  int32
	// DeletesVolumes is set for a StatefulSet whose claims are deleted with the pods that it scales away.
	DeletesVolumes bool
	// Owner is the workload's controller, if it has one.
	Owner Ref
	// Ports are the named ports of its pods.
	Ports []NamedPort
	// Probes are those of its pods that a node can make.
	Probes []annotation.Probe
	// Template is a digest of its pod template.
	Template uint64
	Rollout  Rollout
	// CannotCreate is why its pods are refused, as by a quota, or "".
	CannotCreate string
	// Requests is what one replica takes.
	Requests Resources
	// NeverSleeps is set if its own annotation leaves it out.
	NeverSleeps bool
	// Scaler is set for a ScaledObject.
	Scaler *Scaler
}

// A NamedPort is one that a Service can name as its target.
type NamedPort struct {
	Name     string
	Protocol corev1.Protocol
}

// speaksForOwner reports whether the workload says something of its owner that the owner itself does not.
func (w *Workload) speaksForOwner() bool {
	return w.Owner != Ref{} && (!w.Owner.Watched() || w.DeletesVolumes)
}

// Ref returns the workload's name.
func (w *Workload) Ref() Ref { return Ref{w.Kind, w.Name} }

// Count returns the workload's.
func (w *Workload) Count() Count { return Count{w.Replicas, w.ResourceVersion} }

func ownerOf(m *metav1.ObjectMeta) Ref {
	owner := metav1.GetControllerOf(m)
	if owner == nil {
		return Ref{}
	}
	return Ref{schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind(), owner.Name}
}

func withoutPods(m *metav1.ObjectMeta, kind schema.GroupKind, replicas int32) *Workload {
	return &Workload{
		ObjectMeta:  metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, ResourceVersion: m.ResourceVersion},
		Kind:        kind,
		Replicas:    replicas,
		Owner:       ownerOf(m),
		NeverSleeps: strings.TrimSpace(m.Annotations[annotation.IdleAfter]) == annotation.Never,
	}
}

func newWorkload(m *metav1.ObjectMeta, kind schema.GroupKind, template *corev1.PodTemplateSpec, replicas *int32) *Workload {
	w := withoutPods(m, kind, ptr.Deref(replicas, 1))
	if kind == replicaSets && w.Owner != (Ref{}) {
		return w
	}
	w.PodLabels = template.Labels
	for _, c := range slices.Concat(template.Spec.InitContainers, template.Spec.Containers) {
		for _, p := range c.Ports {
			if p.Name != "" {
				w.Ports = append(w.Ports, NamedPort{p.Name, cmp.Or(p.Protocol, corev1.ProtocolTCP)})
			}
		}
	}
	w.Probes = probesOf(&template.Spec)
	w.Requests = requestsOf(&template.Spec)
	encoded, _ := template.Marshal() // it has nothing that can fail
	digest := fnv.New64a()
	digest.Write(encoded)
	w.Template = digest.Sum64()
	return w
}

// OfDeployment converts a Deployment.
func OfDeployment(o *appsv1.Deployment) *Workload {
	w := newWorkload(&o.ObjectMeta, deployments, &o.Spec.Template, o.Spec.Replicas)
	w.Rollout = deploymentRollout(o)
	w.CannotCreate = condition(o, appsv1.DeploymentReplicaFailure).Message
	return w
}

// OfStatefulSet converts a StatefulSet.
func OfStatefulSet(o *appsv1.StatefulSet) *Workload {
	w := newWorkload(&o.ObjectMeta, statefulSets, &o.Spec.Template, o.Spec.Replicas)
	w.Rollout = statefulSetRollout(o)
	policy := o.Spec.PersistentVolumeClaimRetentionPolicy
	w.DeletesVolumes = len(o.Spec.VolumeClaimTemplates) > 0 && policy != nil && policy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType
	return w
}

// OfReplicaSet converts a ReplicaSet.
func OfReplicaSet(o *appsv1.ReplicaSet) *Workload {
	return newWorkload(&o.ObjectMeta, replicaSets, &o.Spec.Template, o.Spec.Replicas)
}

// portsServed returns for how many of a Service's ports the workload's pods would be endpoints.
func (w *Workload) portsServed(ports []corev1.ServicePort) (count int) {
	for _, p := range ports {
		if p.TargetPort.Type == intstr.Int || slices.Contains(w.Ports, NamedPort{p.TargetPort.StrVal, cmp.Or(p.Protocol, corev1.ProtocolTCP)}) {
			count++
		}
	}
	return count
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

// mayBeSelectedBy also accepts a selector that asks for more labels than the template has. A pod may be given
// them as it runs, as the primary of a database is.
func (w *Workload) mayBeSelectedBy(selector map[string]string) bool {
	shared := false
	for key, value := range selector {
		have, has := w.PodLabels[key]
		if has && have != value {
			return false
		}
		shared = shared || has
	}
	return shared || w.selectedBy(selector)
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
