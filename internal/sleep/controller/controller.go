// Package controller feeds the lifecycle from a cluster and carries its actions out: continually as the
// Controller, and for one command as the Client. It must not decide anything about a Service.
package controller

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// component is the source of the Events.
const component = "wakeproxy-controller"

// workers is the number for each queue. They only decide. No request is ever waited for in one, so a slow
// one holds up nothing but its object.
const workers = 4

// Settings are what the controller and the commands must agree on, to judge alike.
type Settings struct {
	lifecycle.Limits
	// NodesWithoutAgent selects the nodes that need not report. It is nil if there are none.
	NodesWithoutAgent labels.Selector
}

// A Controller decides for one group of Services at a time in each worker, and runs each action by itself.
type Controller struct {
	settings Settings
	// Wakes have an executor to themselves, so that they never wait at the rate limit behind other work.
	wakes, routine *executor
	metrics        *metrics
	events         record.EventRecorder
	cache          caches
	units          unitPods
	nodes          *nodes
	agenda         *agenda
	running        sync.WaitGroup
}

// A workspace is what the decisions in one namespace share. They take turns, by its lock.
type workspace struct {
	sync.Mutex
	// index is nil until the first decision.
	index    *lifecycle.Index
	memory   lifecycle.Memory
	measured map[string]measured
}

// New returns a Controller.
func New(config *rest.Config, settings Settings, registerer prometheus.Registerer) (*Controller, error) {
	wakes, err := newExecutor(config)
	if err != nil {
		return nil, err
	}
	routine, err := newExecutor(config)
	if err != nil {
		return nil, err
	}
	agenda := newAgenda()
	return &Controller{
		settings: settings, wakes: wakes, routine: routine, metrics: newMetrics(registerer),
		units: unitPods{watches: map[string]*podWatch{}}, nodes: newNodes(agenda), agenda: agenda,
	}, nil
}

// Run works until ctx ends. It calls synced once it has seen all that a wake depends on.
func (c *Controller) Run(ctx context.Context, synced func()) error {
	// By default a recorder drops all but one Event in five minutes once an object has had 25.
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{QPS: 1, BurstSize: 100}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.routine.api.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})

	for _, queue := range c.agenda.queues {
		defer context.AfterFunc(ctx, queue.ShutDown)()
	}
	if err := c.watch(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	synced()
	for _, queue := range c.agenda.queues {
		for range workers {
			c.running.Go(func() {
				for m, stop := queue.Get(); !stop && ctx.Err() == nil; m, stop = queue.Get() {
					c.decide(ctx, m)
					queue.Done(m)
				}
			})
		}
	}
	c.running.Wait()
	return nil
}

// decide makes one decision for the group of a member, if that is due.
func (c *Controller) decide(ctx context.Context, m member) {
	n := c.agenda.find(m.namespace)
	if n == nil {
		return
	}
	n.workspace.Lock()
	defer n.workspace.Unlock()
	changed, due := c.agenda.begin(n, m.Ref)
	if !due {
		return
	}
	c.updateIndex(n, changed)

	began := time.Now()
	members, objects := c.objects(n, m.Ref)
	in := c.agenda.take(n, members)
	in.Objects = objects
	in.Limits = c.settings.Limits
	in.Memory = n.workspace.memory.Take(members)
	in.Fleet = c.nodes.view(objects.Services)
	in.Now = time.Now()
	decision := lifecycle.Decide(in)
	if !decision.Again.IsZero() {
		n.workspace.memory.Put(decision.Memory)
	}
	c.agenda.end(n, members, decision, time.Since(began))
	for _, a := range decision.Actions {
		c.running.Go(func() { c.carryOut(ctx, n, a) })
	}
	c.announce(n.name, decision)
	c.metrics.measure(n.name, n.workspace.measured, members, decision, in.Now)
}

func (c *Controller) updateIndex(n *namespace, changed []lifecycle.Ref) {
	w := &n.workspace
	if w.index == nil {
		w.index = lifecycle.NewIndex(c.settings.Limits)
		w.memory = lifecycle.NewMemory()
		w.measured = map[string]measured{}
		changed = c.cache.members(n.name)
	}
	for _, r := range changed {
		for _, loosened := range c.cache.update(w.index, member{n.name, r}) {
			c.agenda.schedule(member{n.name, loosened}, urgent)
		}
	}
}

func (c *Controller) announce(namespace string, decision lifecycle.Decision) {
	for _, e := range decision.Events {
		klog.InfoS(string(e.Reason), "service", klog.KRef(namespace, e.Service), "message", e.Message)
		about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: namespace, Name: e.Service, UID: e.UID}
		c.events.Event(about, e.Type, string(e.Reason), e.Message)
	}
	for _, workload := range decision.Restored {
		klog.InfoS("Restored a workload whose Service has gone or opted out", "namespace", namespace, "workload", workload)
	}
}

func (c *Controller) carryOut(ctx context.Context, n *namespace, a lifecycle.Action) {
	executor := c.routine
	if a.ForWake {
		executor = c.wakes
	}
	result := executor.do(ctx, n.name, a)
	if result.Err != nil && !result.Outdated() && ctx.Err() == nil {
		klog.ErrorS(result.Err, "A request failed", "namespace", n.name)
	}
	c.agenda.addResult(n, result)
}
