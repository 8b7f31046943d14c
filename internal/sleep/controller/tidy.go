package controller

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// The pause after a workload has been tidied doubles up to longestTidyPause, for as long as the workload needs tidying
// again within tidyCalm. The request may be failing, or something may be undoing it.
const (
	firstTidyPause, longestTidyPause = 50 * time.Millisecond, 10 * time.Minute
	tidyCalm                         = 5 * time.Second
)

type tidier struct {
	// busy has the workloads that are being tidied, or whose pause has not ended.
	busy   sync.Map
	pauses workqueue.TypedRateLimiter[key]
}

// tidy sends requests that belong to no group. Until each has been made, a server-side apply can fail on a conflict.
func (c *Controller) tidy(ctx context.Context, namespace string, requests []request.Tidy) {
	sender, t := &cluster.Sender{Namespace: namespace, Kinds: c.settings.Catalog}, &c.tidier
	for _, r := range requests {
		k, action := key{namespace, r.Workload.Ref()}, request.Action{Request: r, Priority: request.ForWake}
		if _, busy := t.busy.LoadOrStore(k, true); busy {
			continue
		}
		c.dispatcher.submit(namespace, "", []job{{action, func() {
			if c.leads() {
				if result := sender.Send(ctx, c.api, action); result.Failed() && ctx.Err() == nil {
					klog.ErrorS(nil, "A request failed", "namespace", namespace, "err", record.Line(result.Err.Error()))
				}
			}
			time.AfterFunc(t.pauses.When(k), func() {
				attempts := t.pauses.NumRequeues(k)
				t.busy.Delete(k)
				c.queue.noteChange(k, true) // it may have changed again meanwhile
				time.AfterFunc(tidyCalm, func() {
					if t.pauses.NumRequeues(k) == attempts {
						t.pauses.Forget(k)
					}
				})
			})
		}}})
	}
}
