package controller

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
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

// callSelector finds the Events that call for pods.
const callSelector = "reason=" + report.NeedPods + ",involvedObject.kind=Service"

// A change is how an informer came to tell of an object.
type change int

const (
	listed change = iota
	written
	deleted
)

// A batch is some informers that are waited for together.
type batch struct {
	strip  cache.TransformFunc
	synced []cache.DoneChecker
	err    error
}

func (b *batch) follow(ctx context.Context, informer cache.SharedIndexInformer, changed func(metav1.Object, change)) cache.Indexer {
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
	b.err = errors.Join(b.err, err, informer.SetTransform(b.strip))
	if b.err == nil {
		b.synced = append(b.synced, registration.HasSyncedChecker())
		go informer.RunWithContext(ctx)
	}
	return informer.GetIndexer()
}

// watch starts the informers, and waits for those that a wake depends on. Only a sleep needs the nodes.
func (c *Controller) watch(ctx context.Context) error {
	const all = metav1.NamespaceAll
	api := c.routine.api
	byNamespace := func() cache.Indexers { return cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc} }
	needed := batch{strip: c.settings.strip}
	nodes := batch{strip: c.settings.strip}
	c.cache = caches{
		services: needed.follow(ctx, coreinformers.NewServiceInformer(api, all, 0, byNamespace()), c.objectChanged),
		slices:   needed.follow(ctx, discoveryinformers.NewEndpointSliceInformer(api, all, 0, cache.Indexers{serviceIndex: serviceOfSlice}), c.objectChanged),
		policies: needed.follow(ctx, networkinginformers.NewNetworkPolicyInformer(api, all, 0, byNamespace()), c.objectChanged),
		workloads: []cache.Indexer{
			needed.follow(ctx, appsinformers.NewDeploymentInformer(api, all, 0, byNamespace()), c.objectChanged),
			needed.follow(ctx, appsinformers.NewStatefulSetInformer(api, all, 0, byNamespace()), c.objectChanged),
			needed.follow(ctx, appsinformers.NewReplicaSetInformer(api, all, 0, byNamespace()), c.objectChanged),
		},
	}
	needed.follow(ctx, coreinformers.NewFilteredEventInformer(api, all, 0, nil, func(o *metav1.ListOptions) { o.FieldSelector = callSelector }), c.eventChanged)
	nodes.follow(ctx, coreinformers.NewNodeInformer(api, 0, nil), c.nodes.nodeChanged)
	nodes.follow(ctx, coordinationinformers.NewLeaseInformer(api, report.Namespace, 0, nil), c.nodes.leaseChanged)
	if err := errors.Join(needed.err, nodes.err); err != nil {
		return err
	}
	c.running.Go(func() {
		if cache.WaitFor(ctx, "the nodes' reports", nodes.synced...) {
			c.nodes.sum(ctx)
		}
	})
	cache.WaitFor(ctx, "caches", needed.synced...)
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
	case *networkingv1.NetworkPolicy:
		if how != listed { // nothing has been decided without it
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
