package controller

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

// unitPods has the pods of each namespace that is a unit. Those of the whole cluster would be too many to watch.
type unitPods struct {
	mu      sync.Mutex
	watches map[string]*podWatch
}

type podWatch struct {
	pods   cache.Indexer
	listed bool
	stop   context.CancelFunc
}

// watchPods starts or stops the watch of a namespace's pods.
func (c *Controller) watchPods(ctx context.Context, namespace string, wanted bool) {
	c.units.mu.Lock()
	defer c.units.mu.Unlock()
	running := c.units.watches[namespace]
	if running != nil && !wanted {
		running.stop()
		delete(c.units.watches, namespace)
	}
	if running != nil || !wanted {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	decide := func() { c.queue.schedule(reportDelay, key{namespace, group.UnitRef}) }
	informers := cluster.Informers{API: c.api}
	w := &podWatch{stop: stop, pods: informers.Follow(ctx, cluster.Pods, namespace, nil, func(metav1.Object, cluster.Change) { decide() })}
	c.units.watches[namespace] = w
	go func() {
		synced := informers.Wait(ctx, "")
		c.units.mu.Lock()
		w.listed = synced
		c.units.mu.Unlock()
		decide()
	}()
}

func (u *unitPods) of(namespace string) (pods []*group.Pod, listed bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	w := u.watches[namespace]
	if w == nil || !w.listed {
		return nil, false
	}
	for _, object := range w.pods.List() {
		pods = append(pods, object.(*group.Pod))
	}
	return pods, true
}
