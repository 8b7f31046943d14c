// Package controller feeds the lifecycle from a cluster and carries its actions out: continually as the
// Controller, and for one command as the Client. It must not decide anything about a Service.
package controller

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/report"
)

// component is the source of the Events.
const component = "wakeproxy-controller"

// workers only decide. No request is ever waited for in one, so a slow one holds up nothing but its object.
const workers = 4

// A Controller decides for one namespace at a time in each worker, and runs each action by itself.
type Controller struct {
	limits lifecycle.Limits
	// Wakes have an executor to themselves, so that they never wait at the rate limit behind other work.
	wakes, routine *executor
	metrics        *metrics
	events         record.EventRecorder
	queue          workqueue.TypedDelayingInterface[string]
	cache          caches
	running        sync.WaitGroup

	mu sync.Mutex
	// namespaces has those with something that concerns the lifecycle.
	namespaces map[string]*namespace
	reports    map[string]*lifecycle.NodeReport
	// fleet is shared by decisions until a Node or a report changes, which sets it to nil.
	fleet *lifecycle.Fleet
}

type namespace struct {
	// calls and results await the next decision. The Controller's lock guards them.
	calls   map[string]lifecycle.Call
	results []lifecycle.Result

	// Only the worker that has the namespace touches these.
	memory   lifecycle.Memory
	measured measured
}

// New returns a Controller.
func New(config *rest.Config, limits lifecycle.Limits, registerer prometheus.Registerer) (*Controller, error) {
	wakes, err := newExecutor(config)
	if err != nil {
		return nil, err
	}
	routine, err := newExecutor(config)
	if err != nil {
		return nil, err
	}
	return &Controller{
		limits:     limits,
		wakes:      wakes,
		routine:    routine,
		metrics:    newMetrics(registerer),
		queue:      workqueue.NewTypedDelayingQueue[string](),
		namespaces: map[string]*namespace{},
		reports:    map[string]*lifecycle.NodeReport{},
	}, nil
}

// Run works until ctx ends. It calls synced once it has seen all that a wake depends on.
func (c *Controller) Run(ctx context.Context, synced func()) error {
	defer context.AfterFunc(ctx, c.queue.ShutDown)()
	// By default a recorder drops all but one Event in five minutes once an object has had 25.
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{QPS: 1, BurstSize: 100}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.routine.api.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})

	if err := c.watch(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	synced()
	for range workers {
		c.running.Go(func() {
			for name, stop := c.queue.Get(); !stop && ctx.Err() == nil; name, stop = c.queue.Get() {
				c.decide(ctx, name)
				c.queue.Done(name)
			}
		})
	}
	c.running.Wait()
	return nil
}

// namespace needs the lock.
func (c *Controller) namespace(name string) *namespace {
	if c.namespaces[name] == nil {
		c.namespaces[name] = &namespace{calls: map[string]lifecycle.Call{}}
	}
	return c.namespaces[name]
}

// currentFleet needs the lock.
func (c *Controller) currentFleet() lifecycle.Fleet {
	if !c.cache.hasFleet() {
		return lifecycle.Fleet{Err: errors.New("the controller cannot list the Nodes, or the Leases in " + report.Namespace)}
	}
	if c.fleet == nil {
		c.fleet = new(lifecycle.NewFleet(c.cache.allNodes(), maps.Clone(c.reports)))
	}
	return *c.fleet
}

func (c *Controller) decide(ctx context.Context, name string) {
	c.mu.Lock()
	n := c.namespace(name)
	in := lifecycle.Input{Limits: c.limits, Fleet: c.currentFleet(), Memory: n.memory, Calls: slices.Collect(maps.Values(n.calls)), Results: n.results}
	clear(n.calls)
	n.results = nil
	c.mu.Unlock()

	in.Objects = c.cache.objects(name)
	in.Now = time.Now()
	decision := lifecycle.Decide(in)
	n.memory = decision.Memory
	for _, a := range decision.Actions {
		c.running.Go(func() { c.carryOut(ctx, name, a) })
	}
	for _, e := range decision.Events {
		klog.InfoS(string(e.Reason), "service", klog.KRef(name, e.Service), "message", e.Message)
		about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: name, Name: e.Service, UID: e.UID}
		c.events.Event(about, e.Type, string(e.Reason), e.Message)
	}
	for _, workload := range decision.Restored {
		klog.InfoS("Restored a workload whose Service has gone or opted out", "namespace", name, "workload", workload)
	}
	n.measured = c.metrics.measure(name, n.measured, decision, in.Now)

	if !decision.Again.IsZero() {
		c.queue.AddAfter(name, time.Until(decision.Again))
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(n.calls) == 0 {
		delete(c.namespaces, name)
	}
}

func (c *Controller) carryOut(ctx context.Context, name string, a lifecycle.Action) {
	executor := c.routine
	if a.ForWake {
		executor = c.wakes
	}
	result := executor.do(ctx, name, a)
	if result.Err != nil && !result.Outdated() && ctx.Err() == nil {
		klog.ErrorS(result.Err, "A request failed", "namespace", name)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.namespace(name)
	n.results = append(n.results, result)
	c.queue.Add(name)
}
