package controller

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reprobe"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

const (
	// These bound the Services whose pods are watched at a time, in a namespace and in all.
	maxAwaitedInNamespace, maxAwaited = 32, 128
	// reprobesPerSecond is for the whole cluster. Each is a write that goes to every watcher of pods.
	reprobesPerSecond = 50
	// awaitedFor is how long a decision's word stands. A group that is waking is decided far more often, unless it has gone.
	awaitedFor = time.Minute
)

// A reprober has kubelet probe the pods that clients wait for. It watches a Service's pods only while that lasts.
type reprober struct {
	limiter *rate.Limiter

	mu sync.Mutex
	// watches is keyed by Service.Key.
	watches map[string]*awaitedPods
}

type awaitedPods struct {
	namespace string
	stop      context.CancelFunc
	expiry    *time.Timer
}

func newReprober() *reprober {
	return &reprober{limiter: rate.NewLimiter(reprobesPerSecond, reprobesPerSecond), watches: map[string]*awaitedPods{}}
}

// watchAwaitedPods makes the watches of a group's Services match a decision.
func (c *Controller) watchAwaitedPods(ctx context.Context, outcome *lifecycle.Outcome) {
	r := c.reprober
	r.mu.Lock()
	defer r.mu.Unlock()
	awaited := map[*group.Service]bool{}
	for _, s := range outcome.Awaited {
		awaited[s] = true
		if w := r.watches[s.Key()]; w != nil {
			w.expiry.Reset(awaitedFor)
		} else if r.hasRoomIn(s.Namespace) {
			ctx, stop := context.WithCancel(ctx)
			r.watches[s.Key()] = &awaitedPods{s.Namespace, stop, time.AfterFunc(awaitedFor, stop)}
			c.running.Go(func() {
				c.reprobePods(ctx, s)
				<-ctx.Done()
				r.mu.Lock()
				defer r.mu.Unlock()
				delete(r.watches, s.Key())
			})
		}
	}
	for _, s := range outcome.Group.Services {
		if w := r.watches[s.Key()]; w != nil && !awaited[s] {
			w.stop()
		}
	}
}

// hasRoomIn needs the lock.
func (r *reprober) hasRoomIn(namespace string) bool {
	count := 0
	for _, w := range r.watches {
		if w.namespace == namespace {
			count++
		}
	}
	return count < maxAwaitedInNamespace && len(r.watches) < maxAwaited
}

// reprobePods works until ctx ends, or until the API server rejects a change.
func (c *Controller) reprobePods(ctx context.Context, s *group.Service) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	changed := make(chan struct{}, 1)
	index := (&cluster.Informers{API: c.api}).Follow(ctx, cluster.StartingPods(s.Spec.Selector), s.Namespace, nil, func(metav1.Object, cluster.Change) {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	var schedule reprobe.Schedule
	for ctx.Err() == nil {
		var pods []*reprobe.Pod
		for _, object := range index.List() {
			pods = append(pods, object.(*reprobe.Pod))
		}
		now := &clock.Clock{Now: time.Now()}
		for _, pod := range schedule.Due(pods, now) {
			if c.reprober.limiter.Wait(ctx) != nil || !c.leads() {
				break
			}
			if err := c.api.Reprobe(ctx, pod); request.IsRejection(err) && !apierrors.IsNotFound(err) {
				klog.ErrorS(nil, "Could not annotate a starting pod, so its clients wait for kubelet's next probe", "pod", klog.KObj(pod), "err", record.Line(err.Error()))
				return
			}
		}
		now.Within(awaitedFor, now.Now)
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(time.Until(now.Again)):
		}
	}
}
