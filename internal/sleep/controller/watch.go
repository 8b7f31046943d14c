package controller

import (
	"context"
	"errors"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// callSelector finds the Events that call for pods.
var callSelector = fields.SelectorFromSet(fields.Set{"reason": report.NeedPods, "involvedObject.kind": "Service"})

func every(client rest.Interface, resource string) *cache.ListWatch {
	return cache.NewListWatchFromClient(client, resource, metav1.NamespaceAll, fields.Everything())
}

// watch starts the informers, and waits for those that a wake depends on. Only a sleep needs the nodes'
// reports and the TargetGroupBindings, so the reports count only once both have been listed.
func (c *Controller) watch(ctx context.Context) error {
	api := c.routine.api
	core := api.CoreV1().RESTClient()
	apps := api.AppsV1().RESTClient()
	batches := api.BatchV1().RESTClient()
	byNamespace := func() cache.Indexers { return cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc} }
	byService := cache.Indexers{serviceIndex: serviceOfSlice}

	forWake := batch{strip: c.settings.strip}
	namespaceChanged := func(object metav1.Object, how change) { c.namespaceChanged(ctx, object.(*lifecycle.Namespace), how) }
	c.cache = caches{
		namespaces: forWake.follow(ctx, every(core, "namespaces"), &corev1.Namespace{}, nil, namespaceChanged),
		services:   forWake.follow(ctx, every(core, "services"), &corev1.Service{}, byNamespace(), c.objectChanged),
		slices:     forWake.follow(ctx, every(api.DiscoveryV1().RESTClient(), "endpointslices"), &discoveryv1.EndpointSlice{}, byService, c.objectChanged),
		policies:   forWake.follow(ctx, every(api.NetworkingV1().RESTClient(), "networkpolicies"), &networkingv1.NetworkPolicy{}, byNamespace(), c.objectChanged),
		workloads: []cache.Indexer{
			forWake.follow(ctx, every(apps, "deployments"), &appsv1.Deployment{}, byNamespace(), c.objectChanged),
			forWake.follow(ctx, every(apps, "statefulsets"), &appsv1.StatefulSet{}, byNamespace(), c.objectChanged),
			forWake.follow(ctx, every(apps, "replicasets"), &appsv1.ReplicaSet{}, byNamespace(), c.objectChanged),
			forWake.follow(ctx, every(batches, "cronjobs"), &batchv1.CronJob{}, byNamespace(), c.objectChanged),
			forWake.follow(ctx, every(batches, "jobs"), &batchv1.Job{}, byNamespace(), c.objectChanged),
			forWake.follow(ctx, c.routine.everyCustom(scaledObjects), &unstructured.Unstructured{}, byNamespace(), c.objectChanged),
		},
	}
	forWake.follow(ctx, cache.NewListWatchFromClient(core, "events", metav1.NamespaceAll, callSelector), &corev1.Event{}, nil, c.eventChanged)

	forSleep := batch{strip: c.settings.strip}
	leases := cache.NewListWatchFromClient(api.CoordinationV1().RESTClient(), "leases", report.Namespace, fields.Everything())
	forSleep.follow(ctx, every(core, "nodes"), &corev1.Node{}, nil, c.nodes.nodeChanged)
	forSleep.follow(ctx, leases, &coordinationv1.Lease{}, nil, c.nodes.leaseChanged)
	for _, resource := range targetGroupBindings {
		c.cache.bindings = append(c.cache.bindings, forSleep.follow(ctx, c.routine.everyCustom(resource), &unstructured.Unstructured{}, byNamespace(), c.objectChanged))
	}
	if err := errors.Join(forWake.err, forSleep.err); err != nil {
		return err
	}
	c.running.Go(func() {
		if cache.WaitFor(ctx, "the caches that a sleep needs", forSleep.synced...) {
			c.nodes.sum(ctx)
		}
	})
	cache.WaitFor(ctx, "caches", forWake.synced...)
	return nil
}

func (c *Controller) objectChanged(object metav1.Object, how change) {
	p := urgent
	if how == listed {
		p = routine
	}
	namespace := object.GetNamespace()
	switch o := object.(type) {
	case *corev1.Service:
		c.agenda.noteChange(member{namespace, lifecycle.ServiceRef(o.Name)}, lifecycle.Concerns(o), p)
	case *lifecycle.Slice:
		c.agenda.noteChange(member{namespace, lifecycle.ServiceRef(o.Service)}, o.Placeholder != nil, p)
	case *lifecycle.Workload:
		c.agenda.noteChange(member{namespace, o.Ref()}, false, p)
	case *networkingv1.NetworkPolicy, *lifecycle.TargetGroupBinding:
		if how != listed { // every Service is decided once the first lists are in
			c.agenda.scheduleAll(namespace, false)
		}
	}
}

// eventChanged goes by the namespace that the Event is in, never by one that it names.
func (c *Controller) eventChanged(object metav1.Object, how change) {
	e := object.(*corev1.Event)
	if how == deleted || e.InvolvedObject.Namespace != e.Namespace {
		return
	}
	c.agenda.addCall(e.Namespace, lifecycle.Call{Service: e.InvolvedObject.Name, Listed: how == listed, At: e.LastTimestamp.Time})
}
