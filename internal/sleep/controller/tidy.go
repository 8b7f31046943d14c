package controller

import (
	"context"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// tidyRetry is the pause after a failure. A role that lacks the right would otherwise fail at each decision.
const tidyRetry = 30 * time.Second

// A tidier has the workloads that are being tidied, or that wait to be tried again.
type tidier struct{ busy sync.Map }

// tidy sends requests that belong to no group. Until each has been made, a server-side apply can fail on a conflict.
func (c *Controller) tidy(ctx context.Context, namespace string, requests []request.Tidy) {
	sender := &cluster.Sender{Namespace: namespace, Kinds: c.settings.Catalog}
	for _, r := range requests {
		k, action := key{namespace, r.Workload.Ref()}, request.Action{Request: r, Priority: request.ForWake}
		if _, busy := c.tidier.busy.LoadOrStore(k, true); busy {
			continue
		}
		c.dispatcher.submit(namespace, "", []job{{action, func() {
			result, pause := request.Result{Action: action, Err: errNotLeading}, reportDelay
			if c.leads() {
				result = sender.Send(ctx, c.api, action)
			}
			if result.Failed() && ctx.Err() == nil {
				klog.ErrorS(nil, "A request failed", "namespace", namespace, "err", record.Line(result.Err.Error()))
				pause = tidyRetry
			}
			// The workload may have changed again meanwhile.
			time.AfterFunc(pause, func() {
				c.tidier.busy.Delete(k)
				c.queue.noteChange(k, true)
			})
		}}})
	}
}
