// Package controller feeds the lifecycle from a cluster's informers, and has its requests sent. It must not decide
// anything about a group.
package controller

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	eventrecord "k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// component is the source of the Events.
	component = "wakeproxy-controller"
	// workers is the number for each queue. They only decide. No request is ever waited for in one, so a slow
	// one holds up nothing but its object.
	workers = 2
	// A record's last use is refreshed every shortestRefresh or, with many groups, so that all together are
	// written once in refreshPerGroup.
	shortestRefresh = time.Minute
	refreshPerGroup = 500 * time.Millisecond
)

var errNotLeading = errors.New("this controller has not renewed its Lease in time")

// Settings are the controller's flags.
type Settings struct {
	workload.Limits
	// NodesWithoutAgent selects the nodes that need not report. It is nil if there are none.
	NodesWithoutAgent labels.Selector
}

// A Controller decides for one component of a namespace at a time in each worker, and sends each request by itself.
type Controller struct {
	// Leads is asked before each request, unless it is nil.
	Leads    func() bool
	settings Settings
	// What a client waits for is sent at once, and has a rate limit in place of the dispatcher's bounds.
	forClients, api *cluster.API
	metrics         *metrics
	events          eventrecord.EventRecorder
	cache           caches
	pods            watchedPods
	policies        otherPolicies
	reprober        *reprober
	nodes           *nodes
	queue           *workQueue
	dispatcher      dispatcher
	tidier          tidier
	groups          atomic.Int64
	running         sync.WaitGroup
}

// decisions is what those in one namespace share. They take turns, by its lock.
type decisions struct {
	sync.Mutex
	// index is nil until the first decision.
	index    *group.Index
	machines lifecycle.Machines
	// measured is by Service, and measuredGroups by group.
	measured       map[string]measured
	measuredGroups map[string]measuredGroup
}

// New returns a Controller.
func New(config *rest.Config, settings Settings, registerer prometheus.Registerer) (*Controller, error) {
	forClients, err := cluster.Connect(config)
	if err != nil {
		return nil, err
	}
	// The dispatcher bounds the other requests, by how fast the API server answers them.
	config = rest.CopyConfig(config)
	config.QPS = -1
	api, err := cluster.Connect(config)
	if err != nil {
		return nil, err
	}
	c := &Controller{settings: settings, forClients: forClients, api: api, metrics: newMetrics(registerer), queue: newWorkQueue(), reprober: newReprober()}
	c.pods.watches = map[string]*podWatch{}
	c.tidier.pauses = workqueue.NewTypedItemExponentialFailureRateLimiter[key](firstTidyPause, longestTidyPause)
	c.nodes = newNodes(c.queue)
	c.dispatcher = dispatcher{spawn: c.running.Go, namespaces: map[string]*backlog{}}
	return c, nil
}

// Run works until ctx ends. It calls synced once it has seen all that a wake depends on.
func (c *Controller) Run(ctx context.Context, synced func()) error {
	// By default a recorder drops all but one Event in five minutes once an object has had 25.
	broadcaster := eventrecord.NewBroadcaster(eventrecord.WithContext(ctx), eventrecord.WithCorrelatorOptions(eventrecord.CorrelatorOptions{QPS: 1, BurstSize: 100}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: c.api.CoreV1().Events("")})
	c.events = broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})

	queues := []workqueue.TypedDelayingInterface[key]{c.queue.urgent, c.queue.routine}
	for _, queue := range queues {
		defer context.AfterFunc(ctx, queue.ShutDown)()
	}
	if err := c.watch(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	synced()
	for _, queue := range queues {
		for range workers {
			c.running.Go(func() {
				for k, stop := queue.Get(); !stop && ctx.Err() == nil; k, stop = queue.Get() {
					c.decide(ctx, k)
					queue.Done(k)
				}
			})
		}
	}
	c.running.Wait()
	return nil
}

// decide makes one decision for a component, if that is due.
func (c *Controller) decide(ctx context.Context, k key) {
	n := c.queue.find(k.namespace)
	if n == nil {
		return
	}
	n.decisions.Lock()
	defer n.decisions.Unlock()
	changed, due := c.queue.begin(n, k.Ref)
	if !due {
		return
	}
	c.updateIndex(n, changed)

	began := time.Now()
	refs, objects := c.objects(n, k.Ref)
	in := c.queue.take(n, refs)
	machines := lifecycle.Machines{}
	for _, r := range refs {
		if m := n.decisions.machines[r.Name]; m != nil && r.Kind == group.ServiceKind {
			machines[r.Name] = m
			delete(n.decisions.machines, r.Name)
			in.Results[r.Name] = append(in.Results[r.Name], c.dispatcher.withdraw(n.name, r.Name)...)
		}
	}
	in.Objects, in.Limits, in.Fleet, in.Now = objects, c.settings.Limits, c.nodes.view(objects.Services), time.Now()
	in.RefreshPeriod = max(shortestRefresh, time.Duration(c.groups.Load())*refreshPerGroup)
	before := len(machines)
	decision := lifecycle.Decide(in, machines)
	c.groups.Add(int64(len(machines) - before))

	last, name := &lastDecision{refs: refs, ended: time.Now(), took: time.Since(began)}, ""
	for _, outcome := range decision.Outcomes {
		name = outcome.Group.Name
		n.decisions.machines[name] = machines[name]
		last.forClient = last.forClient || outcome.Priority == request.ForClient
		last.settling = last.settling || outcome.Record.Spec.Phase == record.Settling
		c.carryOut(ctx, n.name, outcome)
		c.watchAwaitedPods(ctx, outcome)
	}
	c.tidy(ctx, n.name, decision.Tidying)
	c.watchPods(ctx, n.name, refs, objects.PodsListed, decision)
	c.queue.end(n, last, name, decision.Again)
	c.metrics.measure(n, refs, &in, decision)
}

func (c *Controller) updateIndex(n *namespaceState, changed []workload.Ref) {
	d := &n.decisions
	if d.index == nil {
		d.index, d.machines = group.NewIndex(c.settings.Limits), lifecycle.Machines{}
		d.measured, d.measuredGroups = map[string]measured{}, map[string]measuredGroup{}
		changed = c.cache.refs(n.name)
	}
	for _, r := range changed {
		for _, affected := range d.index.Set(r, c.cache.get(key{n.name, r})) {
			c.queue.schedule(0, key{n.name, affected})
		}
	}
}

func (c *Controller) leads() bool { return c.Leads == nil || c.Leads() }

func (c *Controller) carryOut(ctx context.Context, namespace string, outcome *lifecycle.Outcome) {
	sender, name := &cluster.Sender{Namespace: namespace, Kinds: c.settings.Catalog}, outcome.Group.Name
	var jobs []job
	for _, action := range outcome.Actions {
		api := c.api
		if action.Priority == request.ForClient {
			api = c.forClients
		}
		jobs = append(jobs, job{action, func() {
			result := request.Result{Action: action, Err: errNotLeading}
			if c.leads() {
				result = sender.Send(ctx, api, action)
			}
			if result.Failed() && ctx.Err() == nil && !apierrors.HasStatusCause(result.Err, corev1.NamespaceTerminatingCause) {
				klog.ErrorS(nil, "A request failed", "group", klog.KRef(namespace, name), "err", record.Line(result.Err.Error()))
			}
			c.queue.addResult(namespace, name, result)
		}})
	}
	c.dispatcher.submit(namespace, name, jobs)
	for _, e := range outcome.Events {
		// An Event about the Namespace is put inside it, where its tenant looks.
		about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Namespace", Namespace: namespace, Name: namespace}
		if w := outcome.Group.Subject; e.Service != nil {
			about.Kind, about.Name, about.UID = "Service", e.Service.Name, e.Service.UID
		} else if w != nil {
			kind, _ := c.settings.KindOf(w.Ref())
			about.APIVersion, about.Kind, about.Name, about.UID = kind.Location().GroupVersion().String(), kind.Kind, w.Name, w.UID
		}
		klog.InfoS(string(e.Reason), strings.ToLower(about.Kind), klog.KRef(namespace, about.Name), "message", e.Message)
		c.events.Event(about, e.Type, string(e.Reason), e.Message)
	}
}
