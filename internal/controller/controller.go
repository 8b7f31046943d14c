// Package controller puts idle workloads to sleep and wakes them. All state is in the API, and each
// step is safe to take again, so a controller that is killed anywhere is finished by the next. It
// must not trust an Event or an annotation beyond the namespace that it is in.
package controller

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

const (
	workers = 8
	// passTimeout keeps a request that hangs from stopping its namespace.
	passTimeout = 30 * time.Second
	// resync keeps the metrics moving, and finds changes to workloads of kinds that are not watched.
	resync = 15 * time.Second
)

// A Controller works on one namespace at a time in each worker.
type Controller struct {
	*Client
	metrics *metrics
	events  record.EventRecorder
	queue   workqueue.TypedRateLimitingInterface[string]
	cache   caches

	mu sync.Mutex
	// namespaces has those with a Service that concerns the controller.
	namespaces map[string]*namespace
	demands    map[string]map[string]demand
	reports    map[string]*nodeReport
	// snapshot is shared by passes until a Node or a report changes, which sets it to nil.
	snapshot *fleet
}

// New returns a Controller.
func New(client *Client, registry prometheus.Registerer) *Controller {
	return &Controller{
		Client: client, metrics: newMetrics(registry),
		queue:      workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](5*time.Millisecond, 5*time.Second)),
		namespaces: map[string]*namespace{}, demands: map[string]map[string]demand{}, reports: map[string]*nodeReport{},
	}
}

// Run works until ctx ends. It calls synced once it has seen the whole cluster.
func (c *Controller) Run(ctx context.Context, synced func()) error {
	// By default a recorder drops all but one Event in five minutes once an object has had 25.
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{QPS: 1, BurstSize: 100}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.api.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "wakeproxy-controller"})

	if err := c.watch(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	synced()
	defer context.AfterFunc(ctx, c.queue.ShutDown)()
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for name, stop := c.queue.Get(); !stop; name, stop = c.queue.Get() {
				c.work(ctx, name)
				c.queue.Done(name)
			}
		})
	}
	wg.Wait()
	return nil
}

func (c *Controller) work(ctx context.Context, name string) {
	if ctx.Err() != nil {
		return
	}
	c.mu.Lock()
	n := c.namespaces[name]
	if n == nil {
		n = &namespace{name: name, memories: map[string]*memory{}, scaledDown: map[ref]int32{}}
		c.namespaces[name] = n
	}
	if c.snapshot == nil {
		c.snapshot = &fleet{nodes: reporters(c.cache.allNodes()), reports: maps.Clone(c.reports)}
	}
	demands, f := c.demands[name], *c.snapshot
	delete(c.demands, name)
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	p := &pass{Controller: c, view: newView(c.cache.objects(name), c.limits), namespace: n, fleet: f, now: time.Now()}
	if err := p.run(ctx, demands); err == nil {
		c.queue.Forget(name)
	} else {
		if slices.ContainsFunc(p.errors, func(err error) bool { return !outdated(err) }) {
			klog.ErrorS(err, "Some steps failed, and will be taken again", "namespace", name)
		}
		c.queue.AddRateLimited(name)
	}
	if len(n.scaledDown) > 0 || slices.ContainsFunc(p.services, func(s *service) bool { return concerns(s.Service) || len(s.placeholders) > 0 }) {
		p.lookAgain(resync)
		c.queue.AddAfter(name, p.again)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.namespaces, name)
}
