package workload

import (
	"cmp"
	"encoding/json"
	"errors"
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
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/mesh"
)

// A Ref names an object. It has no namespace, because nothing that sleeps reaches beyond its own.
type Ref struct {
	Kind schema.GroupKind
	Name string
}

func (r Ref) String() string { return strings.ToLower(r.Kind.Kind) + "/" + r.Name }

// InFull has the API group too. The API server does not check an owner reference's kind or name.
func (r Ref) InFull() string { return record.Line(fmt.Sprintf("%.100s/%.253s", r.Kind, r.Name)) }

// WithCount returns the form in which a count is stored.
func (r Ref) WithCount(replicas int32) annotation.Target {
	return annotation.Target{Kind: r.Kind.Kind, Group: r.Kind.Group, Name: r.Name, Replicas: replicas}
}

// CompareRefs orders by kind, and then by name.
func CompareRefs(a, b Ref) int {
	return cmp.Or(strings.Compare(a.Kind.Kind, b.Kind.Kind), strings.Compare(a.Name, b.Name), strings.Compare(a.Kind.Group, b.Kind.Group))
}

// Distinct sorts refs in place, and returns each of them once.
func Distinct(refs []Ref) []Ref {
	slices.SortFunc(refs, CompareRefs)
	return slices.Compact(refs)
}

// A Workload is what is kept of a Deployment, StatefulSet or ReplicaSet, or of what counts as one.
type Workload struct {
	metav1.ObjectMeta
	Kind     schema.GroupKind
	Replicas int32
	// Owner is the workload's controller, if it has one.
	Owner Ref
	Template
	Rollout Rollout
	// Hazard is nil unless something would be lost if the workload, or its owner, were scaled to zero.
	// HazardOfOwner is only for an owner, which may delete the workload as it stops.
	Hazard, HazardOfOwner *Hazard
	// NoPodReady is set if it is to have pods, and its status shows none that is ready.
	NoPodReady bool
	// CannotCreate is why its pods are refused, as by a quota, or "".
	CannotCreate string
	// WorkloadPolicy is what its own annotations say.
	annotation.WorkloadPolicy
	Leftovers Leftovers
	// Schedule is set for a CronJob, and for a kind like it.
	Schedule *Schedule
	// Scaler is set for an autoscaler.
	Scaler *Scaler

	// IsOperators is set for an operator's kind that has pods. The fields below are only for operators' kinds.
	IsOperators bool
	// AddedLabels are those that the operator gives to pods as they run.
	AddedLabels []string
	// TemplateFrom lends it a pod template, and Needs must run whenever it does. Each may be zero.
	TemplateFrom, Needs Ref
	// MustRun says why it must not sleep, as in "follows another cluster", or is "".
	MustRun string
	// StoppedFrom is the count that wakeproxy has noted on the object as it stopped it, or 0.
	StoppedFrom int32
	// StillRuns is set if it has been told to stop, and its status says that it has not.
	StillRuns bool
}

// A Template is what is known of a workload's pods.
type Template struct {
	// HasTemplate is set if that is a whole pod template. An operator's kind may only have labels and requests.
	HasTemplate bool
	// Revision is a digest that changes with each deploy, or 0.
	Revision uint64
	// PodLabels is nil for a workload that no selector is to find, as a ReplicaSet that has an owner.
	PodLabels labels.Set
	// Selector has the labels that its pods have, whichever template they are of.
	Selector labels.Set
	// Ports are the named ports of its pods.
	Ports []NamedPort
	// Probes are those that its pods must pass to be ready. If a node could not make them all in full, there are
	// none, and NeedsKubelet completes "the workload has", as in "a readiness gate".
	Probes       []annotation.Probe
	NeedsKubelet error
	// Mesh is what it says of service meshes.
	Mesh mesh.Marks
	// Requests is what one replica takes.
	Requests  record.Resources
	LocalData LocalData
	// DoNotDisrupt is the annotation by which it asks not to be stopped, or "".
	DoNotDisrupt string
	// Hosts are the DNS names in it.
	Hosts []string
}

// HasPods reports false for Jobs, CronJobs, autoscalers, and ReplicaSets that have an owner.
func (w *Workload) HasPods() bool { return w.PodLabels != nil || w.IsOperators }

// IsJob reports whether it runs once, as a Job or a backup does.
func (w *Workload) IsJob() bool {
	return w.Kind == Job || w.Needs != (Ref{}) && !w.IsOperators && w.Schedule == nil
}

// A Hazard says why a workload must never be stopped.
type Hazard struct {
	// Loss completes "scaling it to zero would".
	Loss, Remedy string
}

// A NamedPort is one that a Service can name as its target.
type NamedPort struct {
	Name     string
	Protocol corev1.Protocol
	Number   int32
}

// SpeaksForOwner reports whether the workload says something of its owner that the owner itself does not.
func (w *Workload) SpeaksForOwner() bool {
	return w.Owner != Ref{} && (!isBuiltIn(w.Owner.Kind) || w.Hazard != nil)
}

// ControlledBy names the workload and its owner.
func (w *Workload) ControlledBy() string {
	return fmt.Sprintf("%s is controlled by %s", w.Ref(), w.Owner.InFull())
}

// Ref returns the workload's name.
func (w *Workload) Ref() Ref { return Ref{w.Kind, w.Name} }

// Count returns the replicas and the resourceVersion.
func (w *Workload) Count() Count { return Count{w.Replicas, w.ResourceVersion} }

// OwnerOf returns an object's controller, or zero.
func OwnerOf(m metav1.Object) Ref {
	owner := metav1.GetControllerOf(m)
	if owner == nil {
		return Ref{}
	}
	return refTo(owner.APIVersion, owner.Kind, owner.Name)
}

// refTo takes the fields by which one object names another.
func refTo(apiVersion, kind, name string) Ref {
	return Ref{schema.FromAPIVersionAndKind(apiVersion, kind).GroupKind(), name}
}

// withoutPods takes the annotations of the workload's templates.
func withoutPods(m metav1.Object, kind schema.GroupKind, replicas int32, templates ...map[string]string) *Workload {
	return &Workload{
		ObjectMeta:     metav1.ObjectMeta{Namespace: m.GetNamespace(), Name: m.GetName(), UID: m.GetUID(), ResourceVersion: m.GetResourceVersion()},
		Kind:           kind,
		Replicas:       replicas,
		Owner:          OwnerOf(m),
		Leftovers:      Leftovers{ManagedFields: slices.ContainsFunc(m.GetManagedFields(), isOurEntry)},
		WorkloadPolicy: annotation.ParseWorkload(append(templates, m.GetAnnotations())...),
	}
}

var errWindowsOfOwner = errors.New("for its kind of owner, the annotation " + annotation.Awake + " belongs on the Service")

func newWorkload(m metav1.Object, kind schema.GroupKind, selector *metav1.LabelSelector, template *corev1.PodTemplateSpec, replicas *int32) *Workload {
	w := withoutPods(m, kind, ptr.Deref(replicas, 1), template.Annotations)
	isOwned := kind == ReplicaSet && w.Owner != (Ref{})
	if isOwned && (w.Owner.Kind == Deployment || w.Replicas == 0) { // it has only copies of what its owner has, or had
		w.WorkloadPolicy = annotation.WorkloadPolicy{}
		return w
	}
	w.LocalData, w.DoNotDisrupt = localDataOf(template), DoNotDisrupt(template.Annotations)
	if isOwned {
		if w.Awake != nil { // once it is at zero, nothing shows that this is its owner's present template
			windows := cmp.Or(template.Annotations[annotation.Awake], m.GetAnnotations()[annotation.Awake])
			w.Unread = append(w.Unread, annotation.Unread{Key: annotation.Awake, Value: windows, Err: errWindowsOfOwner})
		}
		return w
	}
	w.PodLabels, w.Hosts = template.Labels, hostsOf(&template.Spec)
	if selector != nil {
		w.Selector = selector.MatchLabels
	}
	for _, c := range slices.Concat(template.Spec.InitContainers, template.Spec.Containers) {
		for _, p := range c.Ports {
			if p.Name != "" {
				w.Ports = append(w.Ports, NamedPort{p.Name, cmp.Or(p.Protocol, corev1.ProtocolTCP), p.ContainerPort})
			}
		}
	}
	w.Probes, w.NeedsKubelet = probesOf(&template.Spec)
	w.Mesh = mesh.MarksOf(&template.ObjectMeta)
	w.Requests = requestsOf(&template.Spec)
	// JSON leaves out the fields that are not set, so the digest outlasts an upgrade that adds one.
	encoded, _ := json.Marshal(template) // it has nothing that can fail
	w.HasTemplate, w.Revision = true, digestOf(encoded)
	return w
}

func digestOf(data []byte) uint64 {
	digest := fnv.New64a()
	digest.Write(data)
	return digest.Sum64()
}

// OfDeployment converts a Deployment.
func OfDeployment(o *appsv1.Deployment) *Workload {
	w := newWorkload(&o.ObjectMeta, Deployment, o.Spec.Selector, &o.Spec.Template, o.Spec.Replicas)
	w.Rollout, w.NoPodReady = deploymentRollout(o), w.Replicas > 0 && o.Status.ReadyReplicas == 0
	w.CannotCreate = condition(o, appsv1.DeploymentReplicaFailure).Message
	return w
}

// OfStatefulSet converts a StatefulSet.
func OfStatefulSet(o *appsv1.StatefulSet) *Workload {
	w := newWorkload(&o.ObjectMeta, StatefulSet, o.Spec.Selector, &o.Spec.Template, o.Spec.Replicas)
	w.Rollout, w.NoPodReady = statefulSetRollout(o), w.Replicas > 0 && o.Status.ReadyReplicas == 0
	hazardIf := func(policy appsv1.PersistentVolumeClaimRetentionPolicyType, field string) *Hazard {
		if len(o.Spec.VolumeClaimTemplates) == 0 || policy != appsv1.DeletePersistentVolumeClaimRetentionPolicyType {
			return nil
		}
		return &Hazard{"delete its volumes", "set its persistentVolumeClaimRetentionPolicy." + field + " to Retain"}
	}
	if policy := o.Spec.PersistentVolumeClaimRetentionPolicy; policy != nil {
		w.Hazard, w.HazardOfOwner = hazardIf(policy.WhenScaled, "whenScaled"), hazardIf(policy.WhenDeleted, "whenDeleted")
	}
	return w
}

// OfReplicaSet converts a ReplicaSet.
func OfReplicaSet(o *appsv1.ReplicaSet) *Workload {
	return newWorkload(&o.ObjectMeta, ReplicaSet, o.Spec.Selector, &o.Spec.Template, o.Spec.Replicas)
}

// ResolvePort turns a port's name into its number in the workload's pods. A name that they lack stays as it is.
func (w *Workload) ResolvePort(port intstr.IntOrString, protocol corev1.Protocol) intstr.IntOrString {
	for _, p := range w.Ports {
		if port.Type == intstr.String && p.Name == port.StrVal && p.Protocol == protocol {
			return intstr.FromInt32(p.Number)
		}
	}
	return port
}

// PortsServed returns for how many of a Service's ports the workload's pods would be endpoints.
func (w *Workload) PortsServed(ports []corev1.ServicePort) (count int) {
	for _, p := range ports {
		if w.IsOperators && !w.HasTemplate || w.ResolvePort(p.TargetPort, cmp.Or(p.Protocol, corev1.ProtocolTCP)).Type == intstr.Int {
			count++
		}
	}
	return count
}

// SelectedBy reports whether a Service's selector matches pods of the workload.
func (w *Workload) SelectedBy(selector map[string]string) bool {
	if w.PodLabels == nil || len(selector) == 0 {
		return false
	}
	matched := false
	for key, value := range selector {
		if slices.Contains(w.AddedLabels, key) {
			continue
		}
		matched = true
		// A StatefulSet's pods have these labels, though its template lacks them.
		perPod := w.Kind == StatefulSet && (key == appsv1.PodIndexLabel && len(selector) > 1 ||
			key == appsv1.StatefulSetPodNameLabel && value[:max(0, strings.LastIndex(value, "-"))] == w.Name)
		if have, ok := w.PodLabels[key]; !perPod && (!ok || have != value) {
			return false
		}
	}
	return matched
}

// MayBeSelectedBy also accepts a selector that asks for more labels than the template has. A pod may be given
// them as it runs, as the primary of a database is.
func (w *Workload) MayBeSelectedBy(selector map[string]string) bool {
	shared := false
	for key, value := range selector {
		have, has := w.PodLabels[key]
		if has && have != value {
			return false
		}
		shared = shared || has
	}
	return shared || w.SelectedBy(selector)
}
