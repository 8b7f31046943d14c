package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

const (
	// discoveryPeriod is how often the controller looks for kinds of policy, and lists again those that have failed.
	discoveryPeriod = 5 * time.Second
	// discoveryGrace is how long the kinds that were found stand while the API server does not say which it has.
	// A restart of the API server would otherwise change how Services are held.
	discoveryGrace = time.Minute
)

var errKindsUnknown = errors.New("the controller has not found out which kinds of policy the cluster has")

// otherPolicies has the policies that are no NetworkPolicies.
type otherPolicies struct {
	// current is nil until the first search for their kinds has ended.
	current atomic.Pointer[policyCaches]
}

// policyCaches has a cache for each kind that is installed, unless doubt says why not.
type policyCaches struct {
	listed []cache.Indexer
	doubt  error
}

func (p *otherPolicies) addTo(o *group.Objects, namespace string) {
	current := p.current.Load()
	if current == nil {
		o.PolicyDoubt = errKindsUnknown
		return
	}
	o.PolicyDoubt = current.doubt
	for _, index := range current.listed {
		each(index, cache.NamespaceIndex, namespace, o.Add)
		each(index, cache.NamespaceIndex, metav1.NamespaceNone, o.Add)
	}
}

// A policyWatch is the informer of one kind. It ends at its first failure, which is then the cause of its context.
type policyWatch struct {
	ctx       context.Context
	stop      context.CancelCauseFunc
	informers *cluster.Informers
	index     cache.Indexer
}

type policyWatches map[schema.GroupVersionResource]*policyWatch

// watchOtherPolicies follows each kind for as long as it is installed. It closes a channel after its first attempt.
func (c *Controller) watchOtherPolicies(ctx context.Context) <-chan struct{} {
	tried := make(chan struct{})
	c.running.Go(func() {
		watches := policyWatches{}
		var discovered time.Time
		for again := true; again; again = pause.For(ctx, discoveryPeriod) {
			installed, err := c.api.InstalledPolicyKinds(ctx)
			next := &policyCaches{doubt: errKindsUnknown}
			switch {
			case err == nil:
				next, discovered = c.listPolicies(ctx, watches, installed), time.Now()
			case ctx.Err() != nil || time.Since(discovered) < discoveryGrace:
				continue
			default:
				klog.ErrorS(err, "Could not find out which kinds of policy the cluster has, so all pods count as guarded")
			}
			switch last := c.policies.current.Swap(next); {
			case last == nil:
				close(tried)
				fallthrough
			case !slices.Equal(last.listed, next.listed) || fmt.Sprint(last.doubt) != fmt.Sprint(next.doubt):
				c.queue.scheduleAll(metav1.NamespaceAll, false)
			}
		}
	})
	return tried
}

// listPolicies makes the watches match the installed kinds, and gives the new ones a moment to list their objects.
func (c *Controller) listPolicies(ctx context.Context, watches policyWatches, installed []schema.GroupVersionResource) *policyCaches {
	for kind, w := range watches {
		if w.ctx.Err() != nil || !slices.Contains(installed, kind) {
			w.stop(nil)
			delete(watches, kind)
		}
	}
	for _, kind := range installed {
		if watches[kind] == nil {
			w := &policyWatch{}
			w.ctx, w.stop = context.WithCancelCause(ctx)
			w.informers = &cluster.Informers{API: c.api, Failed: w.stop}
			w.index = w.informers.Follow(w.ctx, cluster.OtherPolicies(kind), metav1.NamespaceAll, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}, c.objectChanged)
			watches[kind] = w
		}
	}
	caches, deadline := &policyCaches{}, time.Now().Add(briefWait)
	for _, kind := range installed {
		w := watches[kind]
		briefly, cancel := context.WithDeadline(w.ctx, deadline)
		if w.informers.Wait(briefly, "") {
			caches.listed = append(caches.listed, w.index)
		} else {
			caches.doubt = fmt.Errorf("the controller cannot list %s", kind.GroupResource())
			klog.ErrorS(context.Cause(briefly), "Could not list a kind of policy, so all pods count as guarded", "resource", kind.GroupResource())
		}
		cancel()
	}
	return caches
}
