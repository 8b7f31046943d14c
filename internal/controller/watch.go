package controller

import (
	"context"
	"errors"
	"time"

	appsv1 "k8s.io/api/apps/v1"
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

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/report"
)

type caches struct {
	services, slices, policies, nodes cache.Indexer
	workloads                         []cache.Indexer
	// fleetListed is closed once the Nodes and their reports have been seen.
	fleetListed chan struct{}
}

func inNamespace[T any](index cache.Indexer, namespace string) (found []T) {
	objects, _ := index.ByIndex(cache.NamespaceIndex, namespace) // the index exists
	for _, o := range objects {
		found = append(found, o.(T))
	}
	return found
}

func (c caches) objects(namespace string) lifecycle.Objects {
	o := lifecycle.Objects{
		Namespace: namespace,
		Services:  inNamespace[*corev1.Service](c.services, namespace),
		Slices:    inNamespace[*discoveryv1.EndpointSlice](c.slices, namespace),
		Policies:  inNamespace[*networkingv1.NetworkPolicy](c.policies, namespace),
	}
	for _, index := range c.workloads {
		o.Workloads = append(o.Workloads, inNamespace[*lifecycle.Workload](index, namespace)...)
	}
	return o
}

func (c caches) hasFleet() bool {
	select {
	case <-c.fleetListed:
		return true
	default:
		return false
	}
}

func (c caches) allNodes() (nodes []*corev1.Node) {
	for _, n := range c.nodes.List() {
		nodes = append(nodes, n.(*corev1.Node))
	}
	return nodes
}

// strip keeps what the lifecycle reads of an object.
func strip(object any) (any, error) {
	if m, ok := object.(metav1.Object); ok {
		m.SetManagedFields(nil)
	}
	switch o := object.(type) {
	case *appsv1.Deployment:
		return lifecycle.OfDeployment(o), nil
	case *appsv1.StatefulSet:
		return lifecycle.OfStatefulSet(o), nil
	case *appsv1.ReplicaSet:
		return lifecycle.OfReplicaSet(o), nil
	case *corev1.Node:
		o.Annotations = nil
		o.Status = corev1.NodeStatus{Conditions: o.Status.Conditions}
	case *discoveryv1.EndpointSlice:
		if !lifecycle.IsPlaceholder(o) {
			o.Endpoints = []discoveryv1.Endpoint{{Conditions: discoveryv1.EndpointConditions{Ready: new(lifecycle.HasReadyEndpoint(o))}}}
			o.Ports = nil
		}
	}
	return object, nil
}

// A change is how an informer came to tell of an object.
type change int

const (
	listed change = iota
	written
	deleted
)

// A group is some informers that are waited for together.
type group struct {
	synced []cache.DoneChecker
	err    error
}

func (g *group) follow(ctx context.Context, informer cache.SharedIndexInformer, changed func(metav1.Object, change)) cache.Indexer {
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(object any, inFirstList bool) {
			how := written
			if inFirstList {
				how = listed
			}
			changed(object.(metav1.Object), how)
		},
		UpdateFunc: func(old, object any) {
			// A new list repeats every object, and must not make an old report or Event new.
			if old.(metav1.Object).GetResourceVersion() != object.(metav1.Object).GetResourceVersion() {
				changed(object.(metav1.Object), written)
			}
		},
		DeleteFunc: func(object any) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if m, ok := object.(metav1.Object); ok {
				changed(m, deleted)
			}
		},
	})
	g.err = errors.Join(g.err, err, informer.SetTransform(strip))
	if g.err == nil {
		g.synced = append(g.synced, registration.HasSyncedChecker())
		go informer.RunWithContext(ctx)
	}
	return informer.GetIndexer()
}

// watch starts the informers, and waits for those that a wake depends on. Only a sleep needs the fleet.
func (c *Controller) watch(ctx context.Context) error {
	const all = metav1.NamespaceAll
	api := c.routine.api
	byNamespace := func() cache.Indexers { return cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc} }
	var needed, fleet group
	c.cache = caches{
		services: needed.follow(ctx, coreinformers.NewServiceInformer(api, all, 0, byNamespace()), c.objectChanged),
		slices:   needed.follow(ctx, discoveryinformers.NewEndpointSliceInformer(api, all, 0, byNamespace()), c.objectChanged),
		policies: needed.follow(ctx, networkinginformers.NewNetworkPolicyInformer(api, all, 0, byNamespace()), c.objectChanged),
		workloads: []cache.Indexer{
			needed.follow(ctx, appsinformers.NewDeploymentInformer(api, all, 0, byNamespace()), c.objectChanged),
			needed.follow(ctx, appsinformers.NewStatefulSetInformer(api, all, 0, byNamespace()), c.objectChanged),
			needed.follow(ctx, appsinformers.NewReplicaSetInformer(api, all, 0, byNamespace()), c.objectChanged),
		},
		nodes:       fleet.follow(ctx, coreinformers.NewNodeInformer(api, 0, nil), func(metav1.Object, change) { c.fleetChanged() }),
		fleetListed: make(chan struct{}),
	}
	fleet.follow(ctx, coordinationinformers.NewLeaseInformer(api, report.Namespace, 0, nil), c.leaseChanged)
	needed.follow(ctx, coreinformers.NewFilteredEventInformer(api, all, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = "reason=" + report.NeedPods + ",involvedObject.kind=Service"
	}), c.eventChanged)
	if err := errors.Join(needed.err, fleet.err); err != nil {
		return err
	}
	c.running.Go(func() {
		if cache.WaitFor(ctx, "the nodes' reports", fleet.synced...) {
			close(c.cache.fleetListed)
			c.fleetChanged()
		}
	})
	cache.WaitFor(ctx, "caches", needed.synced...)
	return nil
}

func (c *Controller) objectChanged(object metav1.Object, _ change) {
	concerns := false
	switch o := object.(type) {
	case *corev1.Service:
		concerns = lifecycle.Concerns(o)
	case *discoveryv1.EndpointSlice:
		concerns = lifecycle.IsPlaceholder(o)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if concerns || c.namespaces[object.GetNamespace()] != nil {
		c.queue.Add(object.GetNamespace())
	}
}

func (c *Controller) fleetChanged() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fleet = nil
	// The delay gathers many nodes' reports into one decision, and keeps the queue free for wakes.
	delay := min(100*time.Millisecond+4*time.Millisecond*time.Duration(len(c.namespaces)), 2*time.Second)
	for name := range c.namespaces {
		c.queue.AddAfter(name, delay)
	}
}

func (c *Controller) leaseChanged(object metav1.Object, how change) {
	r := lifecycle.ReportIn(object.(*coordinationv1.Lease), how == listed, time.Now())
	c.mu.Lock()
	if how == deleted {
		delete(c.reports, object.GetName())
	} else {
		c.reports[object.GetName()] = r
	}
	c.mu.Unlock()
	c.fleetChanged()
}

// eventChanged goes by the namespace that the Event is in, never by one that it names.
func (c *Controller) eventChanged(object metav1.Object, how change) {
	e := object.(*corev1.Event)
	if how == deleted || e.InvolvedObject.Namespace != e.Namespace {
		return
	}
	call := lifecycle.Call{Service: e.InvolvedObject.Name, Listed: how == listed, At: e.LastTimestamp.Time}
	c.mu.Lock()
	defer c.mu.Unlock()
	calls := c.namespace(e.Namespace).calls
	if earlier, found := calls[call.Service]; !found || !call.Listed || earlier.Listed && earlier.At.Before(call.At) {
		calls[call.Service] = call
	}
	c.queue.Add(e.Namespace)
}
