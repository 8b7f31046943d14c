package controller

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

// serviceIndex finds the slices of namespace/name.
const serviceIndex = "service"

func serviceOfSlice(object any) ([]string, error) {
	s := object.(*lifecycle.Slice)
	return []string{s.Namespace + "/" + s.Service}, nil
}

type caches struct {
	namespaces, services, slices, policies cache.Indexer
	workloads, bindings                    []cache.Indexer
}

// strip keeps what the lifecycle reads of an object.
func (s Settings) strip(object metav1.Object) metav1.Object {
	object.SetManagedFields(nil)
	switch o := object.(type) {
	case *appsv1.Deployment:
		return lifecycle.OfDeployment(o)
	case *appsv1.StatefulSet:
		return lifecycle.OfStatefulSet(o)
	case *appsv1.ReplicaSet:
		return lifecycle.OfReplicaSet(o)
	case *batchv1.CronJob:
		return lifecycle.OfCronJob(o)
	case *batchv1.Job:
		return lifecycle.OfJob(o)
	case *unstructured.Unstructured:
		return ofCustom(o)
	case *corev1.Namespace:
		return lifecycle.OfNamespace(o)
	case *corev1.Pod:
		return lifecycle.OfPod(o)
	case *discoveryv1.EndpointSlice:
		return lifecycle.OfSlice(o)
	case *corev1.Node:
		return reports.NodeOf(o, s.NodesWithoutAgent)
	}
	return object
}

func byIndex[T any](index cache.Indexer, name, key string) (found []T) {
	objects, _ := index.ByIndex(name, key) // the index exists
	for _, o := range objects {
		found = append(found, o.(T))
	}
	return found
}

// get returns nil for an object that has gone.
func get[T any](index cache.Indexer, m member) *T {
	object, _, _ := index.GetByKey(m.namespace + "/" + m.Name) // it cannot fail
	found, _ := object.(*T)
	return found
}

// members returns a namespace's workloads, then its Services, and then itself.
func (c caches) members(namespace string) (refs []lifecycle.Ref) {
	for _, index := range c.workloads {
		for _, w := range byIndex[*lifecycle.Workload](index, cache.NamespaceIndex, namespace) {
			refs = append(refs, w.Ref())
		}
	}
	for _, s := range byIndex[*corev1.Service](c.services, cache.NamespaceIndex, namespace) {
		refs = append(refs, lifecycle.ServiceRef(s.Name))
	}
	return append(refs, lifecycle.UnitRef)
}

// update gives an index a member as it is now.
func (c caches) update(index *lifecycle.Index, m member) (loosened []lifecycle.Ref) {
	if m.Ref == lifecycle.UnitRef {
		object, _, _ := c.namespaces.GetByKey(m.namespace) // it cannot fail
		n, _ := object.(*lifecycle.Namespace)
		return index.SetNamespace(n)
	}
	if m.IsService() {
		return index.SetService(m.Ref, get[corev1.Service](c.services, m))
	}
	for _, kind := range c.workloads {
		if w := get[lifecycle.Workload](kind, m); w != nil && w.Kind == m.Kind {
			return index.SetWorkload(m.Ref, w)
		}
	}
	return index.SetWorkload(m.Ref, nil)
}

// objects returns the group of a member, with all that a decision reads beside the index.
func (c *Controller) objects(n *namespace, first lifecycle.Ref) (members []lifecycle.Ref, o lifecycle.Objects) {
	members, o = n.workspace.index.Group(first)
	o.Namespace = n.name
	for _, key := range keysOf(o.Services) {
		o.Slices = append(o.Slices, byIndex[*lifecycle.Slice](c.cache.slices, serviceIndex, key)...)
	}
	o.Policies = byIndex[*networkingv1.NetworkPolicy](c.cache.policies, cache.NamespaceIndex, n.name)
	for _, index := range c.cache.bindings {
		o.Bindings = append(o.Bindings, byIndex[*lifecycle.TargetGroupBinding](index, cache.NamespaceIndex, n.name)...)
	}
	if slices.Contains(members, lifecycle.UnitRef) {
		o.Unit = &lifecycle.UnitObjects{Slices: byIndex[*lifecycle.Slice](c.cache.slices, serviceIndex, n.name+"/"+annotation.UnitName)}
		o.Unit.Pods, o.Unit.Listed = c.units.of(n.name)
	}
	return members, o
}
