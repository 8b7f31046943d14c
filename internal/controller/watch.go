package controller

import (
	"context"
	"errors"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsinformers "k8s.io/client-go/informers/apps/v1"
	coordinationinformers "k8s.io/client-go/informers/coordination/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	discoveryinformers "k8s.io/client-go/informers/discovery/v1"
	networkinginformers "k8s.io/client-go/informers/networking/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/report"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/unidler"
)

type caches struct {
	services, slices, policies, nodes cache.Indexer
	workloads                         []cache.Indexer
}

func inNamespace[T any](index cache.Indexer, namespace string) (found []T) {
	objects, _ := index.ByIndex(cache.NamespaceIndex, namespace) // the index exists
	for _, o := range objects {
		found = append(found, o.(T))
	}
	return found
}

func (c caches) objects(namespace string) objects {
	o := objects{
		services: inNamespace[*corev1.Service](c.services, namespace),
		slices:   inNamespace[*discoveryv1.EndpointSlice](c.slices, namespace),
		policies: inNamespace[*networkingv1.NetworkPolicy](c.policies, namespace),
	}
	for _, index := range c.workloads {
		o.workloads = append(o.workloads, inNamespace[*workload](index, namespace)...)
	}
	return o
}

func (c caches) allNodes() (nodes []*corev1.Node) {
	for _, n := range c.nodes.List() {
		nodes = append(nodes, n.(*corev1.Node))
	}
	return nodes
}

func concerns(s *corev1.Service) bool { return annotation.Parse(s.Annotations) != annotation.Default }

// strip keeps what the controller reads of an object.
func strip(object any) (any, error) {
	if w := workloadOf(object); w != nil {
		return w, nil
	}
	if m, ok := object.(metav1.Object); ok {
		m.SetManagedFields(nil)
	}
	switch o := object.(type) {
	case *corev1.Node:
		o.Annotations, o.Status = nil, corev1.NodeStatus{Conditions: o.Status.Conditions}
	case *discoveryv1.EndpointSlice:
		if o.Labels[discoveryv1.LabelManagedBy] != plan.ManagedBy {
			anyReady := slices.ContainsFunc(o.Endpoints, isReady)
			o.Ports, o.Endpoints = nil, []discoveryv1.Endpoint{{Conditions: discoveryv1.EndpointConditions{Ready: &anyReady}}}
		}
	}
	return object, nil
}

// watch starts the informers, and waits until their handlers have seen everything.
func (c *Controller) watch(ctx context.Context) (failed error) {
	var synced []cache.DoneChecker
	follow := func(informer cache.SharedIndexInformer, changed func(object metav1.Object, listed, gone bool)) cache.Indexer {
		tell := func(object any, listed, gone bool) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if m, ok := object.(metav1.Object); ok {
				changed(m, listed, gone)
			}
		}
		failed = errors.Join(failed, informer.SetTransform(strip))
		registration, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
			AddFunc: func(object any, listed bool) { tell(object, listed, false) },
			UpdateFunc: func(old, object any) {
				// A new list repeats every object, and must not make an old report or Event new.
				if old.(metav1.Object).GetResourceVersion() != object.(metav1.Object).GetResourceVersion() {
					tell(object, false, false)
				}
			},
			DeleteFunc: func(object any) { tell(object, false, true) },
		})
		if failed = errors.Join(failed, err); err == nil {
			synced = append(synced, registration.HasSyncedChecker())
			go informer.RunWithContext(ctx)
		}
		return informer.GetIndexer()
	}
	byNamespace := func() cache.Indexers { return cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc} }
	const all = metav1.NamespaceAll
	c.cache = caches{
		services: follow(coreinformers.NewServiceInformer(c.api, all, 0, byNamespace()), c.objectChanged),
		slices:   follow(discoveryinformers.NewEndpointSliceInformer(c.api, all, 0, byNamespace()), c.objectChanged),
		policies: follow(networkinginformers.NewNetworkPolicyInformer(c.api, all, 0, byNamespace()), c.objectChanged),
		nodes:    follow(coreinformers.NewNodeInformer(c.api, 0, nil), func(metav1.Object, bool, bool) { c.fleetChanged() }),
		workloads: []cache.Indexer{
			follow(appsinformers.NewDeploymentInformer(c.api, all, 0, byNamespace()), c.objectChanged),
			follow(appsinformers.NewStatefulSetInformer(c.api, all, 0, byNamespace()), c.objectChanged),
			follow(appsinformers.NewReplicaSetInformer(c.api, all, 0, byNamespace()), c.objectChanged),
		},
	}
	follow(coordinationinformers.NewLeaseInformer(c.api, report.Namespace, 0, nil), c.leaseChanged)
	follow(coreinformers.NewFilteredEventInformer(c.api, all, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = "reason=" + unidler.NeedPods + ",involvedObject.kind=Service"
	}), c.eventChanged)
	if failed == nil {
		cache.WaitFor(ctx, "caches", synced...)
	}
	return failed
}

func (c *Controller) objectChanged(object metav1.Object, _, _ bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, isService := object.(*corev1.Service)
	if c.namespaces[object.GetNamespace()] != nil || isService && concerns(s) || object.GetLabels()[discoveryv1.LabelManagedBy] == plan.ManagedBy {
		c.queue.Add(object.GetNamespace())
	}
}

func (c *Controller) fleetChanged() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.snapshot = nil
	// The delay gathers many nodes' reports into one pass, and keeps the queue free for wakes.
	delay := min(100*time.Millisecond+4*time.Millisecond*time.Duration(len(c.namespaces)), 2*time.Second)
	for name := range c.namespaces {
		c.queue.AddAfter(name, delay)
	}
}

func (c *Controller) leaseChanged(object metav1.Object, listed, gone bool) {
	r := reportIn(object.(*coordinationv1.Lease), listed, time.Now())
	c.mu.Lock()
	if c.reports[object.GetName()] = r; gone {
		delete(c.reports, object.GetName())
	}
	c.mu.Unlock()
	c.fleetChanged()
}

// eventChanged goes by the namespace that the Event is in, never by one that it names.
func (c *Controller) eventChanged(object metav1.Object, listed, gone bool) {
	e := object.(*corev1.Event)
	if gone || e.InvolvedObject.Namespace != e.Namespace {
		return
	}
	var d demand
	if listed {
		if d.old = e.LastTimestamp.Time; d.old.IsZero() {
			return
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.demands[e.Namespace] == nil {
		c.demands[e.Namespace] = map[string]demand{}
	}
	if earlier, ok := c.demands[e.Namespace][e.InvolvedObject.Name]; !ok || !listed || !earlier.old.IsZero() && earlier.old.Before(d.old) {
		c.demands[e.Namespace][e.InvolvedObject.Name] = d
	}
	c.queue.Add(e.Namespace)
}
