package controller

import (
	"context"
	"maps"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// watchedPods has the pods of each namespace in which a group has a PodList. Those of the whole cluster would be too many to watch.
type watchedPods struct {
	mu      sync.Mutex
	watches map[string]*podWatch
}

type podWatch struct {
	pods   cache.Indexer
	listed bool
	stop   context.CancelFunc
	// neededBy has a name for each group that needs the pods.
	neededBy map[workload.Ref]bool
}

// watchPods starts or stops the watch of a namespace's pods, after a decision for some names.
func (c *Controller) watchPods(ctx context.Context, namespace string, refs []workload.Ref, hadPods bool, decision lifecycle.Decision) {
	c.pods.mu.Lock()
	defer c.pods.mu.Unlock()
	w := c.pods.watches[namespace]
	for _, r := range refs {
		if w != nil {
			delete(w.neededBy, r)
		}
	}
	for _, outcome := range decision.Outcomes {
		if g := outcome.Group; g.PodList != "" {
			w = c.podWatchOf(ctx, namespace)
			name := group.UnitRef // a unit's component has this name whichever Services come and go
			if !g.IsUnit {
				name = group.ServiceRef(g.Members[0].Name)
			}
			w.neededBy[name] = true
			if w.listed && !hadPods {
				c.queue.schedule(0, key{namespace, name})
			}
		}
	}
	if w != nil && len(w.neededBy) == 0 {
		w.stop()
		delete(c.pods.watches, namespace)
	}
}

// watchPodsOfUnit is called ahead of any decision, so that a new leader's lists do not compete with its first wakes.
func (c *Controller) watchPodsOfUnit(ctx context.Context, namespace string) {
	c.pods.mu.Lock()
	defer c.pods.mu.Unlock()
	c.podWatchOf(ctx, namespace).neededBy[group.UnitRef] = true
}

// podWatchOf starts the watch, unless it runs. It needs the lock.
func (c *Controller) podWatchOf(ctx context.Context, namespace string) *podWatch {
	if w := c.pods.watches[namespace]; w != nil {
		return w
	}
	ctx, stop := context.WithCancel(ctx)
	w := &podWatch{stop: stop, neededBy: map[workload.Ref]bool{}}
	c.pods.watches[namespace] = w
	decide := func(refs []workload.Ref) {
		for _, r := range refs {
			c.queue.schedule(reportDelay, key{namespace, r})
		}
	}
	informers := cluster.Informers{API: c.api}
	w.pods = informers.Follow(ctx, cluster.Pods, namespace, nil, func(pod metav1.Object, how cluster.Change) {
		c.pods.mu.Lock()
		isUnit := w.neededBy[group.UnitRef]
		c.pods.mu.Unlock()
		if isUnit {
			decide([]workload.Ref{group.UnitRef})
		} else if how != cluster.Listed {
			decide(pod.(*group.Pod).Workloads())
		}
	})
	go func() {
		listed := informers.Wait(ctx, "")
		c.pods.mu.Lock()
		defer c.pods.mu.Unlock()
		w.listed = listed
		decide(slices.Collect(maps.Keys(w.neededBy)))
	}()
	return w
}

// of returns a namespace's pods, if one of some names needs them.
func (p *watchedPods) of(namespace string, refs []workload.Ref) (pods []*group.Pod, listed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	w := p.watches[namespace]
	if w == nil || !w.listed || !slices.ContainsFunc(refs, func(r workload.Ref) bool { return w.neededBy[r] }) {
		return nil, false
	}
	for _, object := range w.pods.List() {
		pods = append(pods, object.(*group.Pod))
	}
	return pods, true
}
