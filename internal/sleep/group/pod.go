package group

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const crashLoopLength = 3

// A Pod is what is kept of one.
type Pod struct {
	metav1.ObjectMeta
	// deployment is that of the owner, going by its name. A Deployment's ReplicaSets are not in its component of an Index.
	owner, deployment workload.Ref
	Node              string
	// IPs is empty on the host's network.
	IPs []netip.Addr
	// Ended is set once it has given up its addresses, and EndedAt is when its last container did end.
	Ended   bool
	EndedAt time.Time
	Ready   bool
	// CrashedAt is when a container last ended that has done so again and again, or zero.
	CrashedAt time.Time
	// DoNotDisrupt is the annotation by which it asks not to be stopped, or "".
	DoNotDisrupt string
	// MilliCPULimit is 0 unless each container has a limit.
	MilliCPULimit int64
}

// An Inspection is what the API server says of a group's pods, just before the group would sleep.
type Inspection struct {
	// Pods may have those of other groups too.
	Pods []*Pod
	// MilliCPU has what the pods use, by name. It is nil if the cluster has no metrics API, or if that was not asked.
	MilliCPU map[string]int64
	// Err says why the pods could not be listed, and MetricsErr why their use could not.
	Err, MetricsErr error
}

// OfPod converts a Pod.
func OfPod(o *corev1.Pod) *Pod {
	p := &Pod{
		ObjectMeta:   metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name, ResourceVersion: o.ResourceVersion},
		owner:        workload.OwnerOf(o),
		Node:         o.Spec.NodeName,
		Ended:        workload.HasEnded(o),
		Ready:        slices.ContainsFunc(o.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }),
		DoNotDisrupt: workload.DoNotDisrupt(o.Annotations),
	}
	p.DeletionTimestamp = o.DeletionTimestamp
	if name, found := strings.CutSuffix(p.owner.Name, "-"+o.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); found && p.owner.Kind == workload.ReplicaSet {
		p.deployment = workload.Ref{Kind: workload.Deployment, Name: name}
	}
	if !slices.ContainsFunc(o.Spec.Containers, func(c corev1.Container) bool { return c.Resources.Limits.Cpu().IsZero() }) {
		for _, c := range o.Spec.Containers {
			p.MilliCPULimit += c.Resources.Limits.Cpu().MilliValue()
		}
	}
	for _, text := range o.Status.PodIPs {
		if ip, ok := apiaddr.ParseIP(text.IP); ok && !o.Spec.HostNetwork {
			p.IPs = append(p.IPs, ip)
		}
	}
	for _, c := range slices.Concat(o.Status.InitContainerStatuses, o.Status.ContainerStatuses) {
		if last := c.LastTerminationState.Terminated; last != nil && c.RestartCount >= crashLoopLength {
			p.CrashedAt = clock.Later(p.CrashedAt, last.FinishedAt.Time)
		}
		if c.State.Terminated != nil {
			p.EndedAt = clock.Later(p.EndedAt, c.State.Terminated.FinishedAt.Time)
		}
	}
	return p
}

// WorkloadOf returns the one through which a pod is stopped.
func (n *Namespace) WorkloadOf(p *Pod) workload.Ref {
	if set := n.Workloads[p.owner]; set != nil && set.Kind == workload.ReplicaSet {
		return n.TopOf(cmp.Or(set.Owner, p.owner))
	}
	return n.TopOf(p.Owner())
}

// Owner returns the pod's controller or, in place of a ReplicaSet, what seems to be its Deployment. It may be zero.
func (p *Pod) Owner() workload.Ref { return cmp.Or(p.deployment, p.owner) }

// Workloads returns the names under which an Index may know the pod's workload.
func (p *Pod) Workloads() []workload.Ref {
	return slices.DeleteFunc([]workload.Ref{p.owner, p.deployment}, func(r workload.Ref) bool { return r.Name == "" })
}

// PodSelector returns labels that all pods of the group's sleepers have. They may be none.
func (g *Group) PodSelector() (shared labels.Set) {
	for _, r := range g.Sleepers {
		w := g.Workloads[r]
		switch {
		case w == nil || w.IsOperators && w.PodLabels == nil:
			return nil
		case w.PodLabels == nil:
		case shared == nil:
			shared = maps.Clone(w.Selector)
			if len(shared) == 0 {
				return nil
			}
		default:
			maps.DeleteFunc(shared, func(key, value string) bool { return w.Selector[key] != value })
		}
	}
	return shared
}
