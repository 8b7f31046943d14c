package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// commits returns how many transactions of nftables the node has had, whichever program made them.
func (tr *trial) commits() uint64 {
	count, err := tr.kernel.Generation()
	lab.Must(tr.t, err)
	return count
}

// change makes the next step of a Service, on a node where nothing else happens. It returns the time from the first sign
// of the write to the last commit, or false for a step that changes no rule. A watch can bring the event before the
// writer has its answer. Connections could not time this, since only one in many shows a step.
func (tr *trial) change(service int) (took time.Duration, changedRules bool) {
	r := tr.rollout(service)
	made := r.next
	seen := tr.commits()
	answered, watched := r.advanceWatched()
	start := slices.MinFunc([]time.Time{answered, watched}, time.Time.Compare)
	for took == 0 && made != remove || time.Since(start) < took+tr.afterwards(took) {
		if now := tr.commits(); now != seen {
			seen = now
			took = time.Since(start)
		}
		backOff(tr.t, start)
	}
	// Once for a Service is enough. In a pool of thousands, more would use up the client's ports.
	if made == add && !tr.sticky && !r.shown {
		r.shown = true
		awaitInBursts(tr.t, tr.network.Pod(), tr.address(service), 1+tr.endpoints(service)/10, r.byNewest)
	}
	return took, made != remove
}

// afterwards is how long a proxy may take from one commit of a change to the next. Where the change has been slow
// so far, its next commit is slow too.
func (tr *trial) afterwards(soFar time.Duration) time.Duration {
	if tr.agent.Reference {
		return 1500 * time.Millisecond
	}
	return max(30*time.Millisecond, 2*soFar)
}

// changes replaces some pods. It returns the median time and the mean CPU of the steps.
func (tr *trial) changes(pods int) (latency, cpu time.Duration) {
	var samples []time.Duration
	before := tr.agent.CPU()
	for i := range pods {
		for range steps {
			if took, changedRules := tr.change(i * 37 % tr.services); changedRules {
				samples = append(samples, took)
			}
		}
	}
	return median(samples), (tr.agent.CPU() - before) / time.Duration(pods*int(steps))
}

// loneChanges replaces some pods with a pause after each step, so that no two share any work. It returns the mean CPU of the
// steps, with all that the proxy does in the pauses. Before each step, use is given the Service.
func (tr *trial) loneChanges(pods int, use func(service int)) time.Duration {
	pause := time.Second
	if tr.agent.Reference {
		pause = 2 * time.Second
	}
	before := tr.agent.CPU()
	for range pods {
		service := rand.IntN(tr.services)
		for range steps {
			use(service)
			tr.rollout(service).advance()
			time.Sleep(pause)
		}
	}
	return (tr.agent.CPU() - before) / time.Duration(pods*int(steps))
}

func unused(int) {}

// used connects to a Service so often that each endpoint is all but sure to be picked.
func (tr *trial) used(service int) {
	for range 10 * tr.endpoints(service) {
		lab.Must(tr.t, tr.network.Pod().Patient().Try(lab.TCP, tr.address(service)).Is(lab.Answered))
	}
}

// addition goes on to a Service's next new pod, and times it from the API server's answer to the first connection
// there. Other changes do not disturb that.
func (tr *trial) addition(service int) time.Duration {
	r := tr.rollout(service)
	for r.next != add {
		r.advance()
		time.Sleep(10 * time.Millisecond)
	}
	r.advance()
	return awaitInBursts(tr.t, tr.network.Pod(), tr.address(service), tr.endpoints(service), r.byNewest)
}

// A watcher does nothing with the slices' events but note when one comes.
type watcher struct {
	awaited atomic.Value
	seen    chan time.Time
}

func (c *cluster) startWatcher() *watcher {
	api := c.DiscoveryV1().EndpointSlices("default")
	list, err := api.List(context.Background(), metav1.ListOptions{Limit: 1})
	lab.Must(c.t, err)
	// The API server ends a watch that falls behind.
	events, err := watchtools.NewRetryWatcherWithContext(context.Background(), list.ResourceVersion, &cache.ListWatch{WatchFuncWithContext: api.Watch})
	lab.Must(c.t, err)
	c.t.Cleanup(events.Stop)
	w := &watcher{seen: make(chan time.Time, 1)}
	go func() {
		for e := range events.ResultChan() {
			if slice, ok := e.Object.(metav1.Object); ok && w.awaited.CompareAndSwap(slice.GetName(), "") {
				w.seen <- time.Now()
			}
		}
	}()
	return w
}

// advanceWatched makes the next step, and returns when the API server answered and when a bare watcher had the event.
func (r *rollout) advanceWatched() (answered, seen time.Time) {
	w := r.watcher()
	w.awaited.Store(r.slice.Name)
	r.advance()
	answered = time.Now()
	select {
	case seen = <-w.seen:
	case <-time.After(lab.Patience):
		r.t.Fatalf("the watch has ended")
	}
	return answered, seen
}
