package controller

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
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

func (c *Controller) namespaceChanged(ctx context.Context, n *lifecycle.Namespace, how change) {
	if n.Refused && how != deleted {
		klog.ErrorS(nil, "The annotations of this Namespace are ignored, as the cluster's own parts would sleep; annotate its Services", "namespace", n.Name)
	}
	c.watchPods(ctx, n.Name, how != deleted && n.Defaults.Together())
	c.agenda.noteChange(member{n.Name, lifecycle.UnitRef}, len(n.Defaults) > 0, routine)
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
	unit := []member{{namespace, lifecycle.UnitRef}}
	b := batch{strip: c.settings.strip}
	source := cache.NewListWatchFromClient(c.routine.api.CoreV1().RESTClient(), "pods", namespace, fields.Everything())
	w := &podWatch{stop: stop, pods: b.follow(ctx, source, &corev1.Pod{}, nil, func(metav1.Object, change) { c.agenda.noteReport(unit) })}
	c.units.watches[namespace] = w
	go func() {
		synced := b.err == nil && cache.WaitFor(ctx, "", b.synced...)
		c.units.mu.Lock()
		w.listed = synced
		c.units.mu.Unlock()
		c.agenda.noteReport(unit)
	}()
}

func (u *unitPods) of(namespace string) (pods []*lifecycle.Pod, listed bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	w := u.watches[namespace]
	if w == nil || !w.listed {
		return nil, false
	}
	for _, object := range w.pods.List() {
		pods = append(pods, object.(*lifecycle.Pod))
	}
	return pods, true
}
