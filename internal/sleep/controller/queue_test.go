package controller

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// inBubble runs a test of a workQueue on a clock of its own.
func inBubble(t *testing.T, test func(*testing.T, *workQueue)) {
	synctest.Test(t, func(t *testing.T) {
		q := newWorkQueue()
		defer q.urgent.ShutDown()
		defer q.routine.ShutDown()
		test(t, q)
	})
}

func webIn(namespace string) key { return key{namespace, group.ServiceRef("web")} }

// work does as a queue's workers do, until the queue is empty. It returns the Services that were decided. Each is
// to be decided again in an hour, unless its decision took no time.
func work(q *workQueue, queue workqueue.TypedDelayingInterface[key], decide func(lifecycle.Input) lastDecision) (decided []string) {
	for synctest.Wait(); queue.Len() > 0; synctest.Wait() {
		k, _ := queue.Get()
		if n := q.find(k.namespace); n != nil {
			if _, due := q.begin(n, k.Ref); due {
				refs := []workload.Ref{k.Ref}
				last, again := decide(q.take(n, refs)), time.Now().Add(time.Hour)
				if last.refs, last.ended = refs, time.Now(); last.took == 0 {
					again = time.Time{}
				}
				q.end(n, &last, k.Name, again)
				decided = append(decided, k.Name)
			}
		}
		queue.Done(k)
	}
	return decided
}

func taking(took time.Duration) func(lifecycle.Input) lastDecision {
	return func(lifecycle.Input) lastDecision { return lastDecision{took: took} }
}

func expect(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAComponentIsDecidedAgainOnTimeAndThenForgotten(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		q.noteChange(webIn("plain"), false)
		q.noteChange(webIn("shop"), true)
		expect(t, work(q, q.routine, taking(1)), "web")
		time.Sleep(time.Hour - time.Millisecond)
		expect(t, work(q, q.routine, taking(1)))
		time.Sleep(batchPeriod + time.Millisecond)
		expect(t, work(q, q.routine, taking(0)), "web")
		if len(q.namespaces) > 0 {
			t.Errorf("the queue still has %v", q.namespaces)
		}
	})
}

func TestReportsAreGathered(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		web := webIn("shop")
		q.noteChange(web, true)
		expect(t, work(q, q.routine, taking(1)), "web")
		for range 50 {
			q.schedule(reportDelay, web)
			time.Sleep(time.Millisecond)
			expect(t, work(q, q.routine, taking(1)))
		}
		time.Sleep(reportDelay + batchPeriod)
		expect(t, work(q, q.routine, taking(1)), "web")
	})
}

func TestALargeComponentRestsButNotForACall(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		web := webIn("shop")
		var decided []string
		for range 1000 {
			q.noteChange(web, true)
			decided = append(decided, work(q, q.routine, taking(10*time.Millisecond))...)
			time.Sleep(time.Millisecond)
		}
		expect(t, decided, "web", "web", "web", "web")
		q.addCall("shop", lifecycle.Call{Service: "web"})
		expect(t, work(q, q.urgent, taking(1)), "web")
	})
}

func TestADecisionThatWasStalledEarnsNoLongRest(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		q.noteChange(webIn("shop"), true)
		expect(t, work(q, q.routine, taking(5*time.Second)), "web")
		q.noteChange(webIn("shop"), true)
		time.Sleep(3 * time.Second)
		expect(t, work(q, q.routine, taking(1)), "web")
	})
}

func TestAChangeDuringADecisionLeadsToAnother(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		web := webIn("shop")
		q.noteChange(web, true)
		n := q.find("shop")
		q.begin(n, web.Ref)
		q.noteChange(web, true)
		q.take(n, []workload.Ref{web.Ref})
		if changed, due := q.begin(n, web.Ref); !due || !slices.Equal(changed, []workload.Ref{web.Ref}) {
			t.Errorf("due is %v, and %v have changed", due, changed)
		}
	})
}

func TestAnObjectThatHasGoneIsForgotten(t *testing.T) {
	inBubble(t, func(t *testing.T, q *workQueue) {
		for i := range 100 {
			job := key{"shop", workload.Ref{Kind: workload.Job, Name: fmt.Sprint(i)}}
			q.noteChange(job, true)
			n, refs := q.find("shop"), []workload.Ref{job.Ref, group.UnitRef}
			q.begin(n, job.Ref)
			q.take(n, refs)
			q.end(n, &lastDecision{refs: refs}, group.UnitRef.Name, time.Now().Add(time.Hour))
		}
		if n := q.find("shop"); len(n.due) != 1 || len(n.last) != 2 {
			t.Errorf("%d names are due, and %d have a last decision", len(n.due), len(n.last))
		}
	})
}

func TestWhichEventsCallForPods(t *testing.T) {
	type seen struct {
		how       cluster.Change
		namespace string
		second    int64
	}
	for name, c := range map[string]struct {
		events []seen
		want   string
	}{
		"a new one":                         {[]seen{{cluster.Written, "shop", 1}}, "[web 1 listed:false]"},
		"the latest of those at the start":  {[]seen{{cluster.Listed, "shop", 2}, {cluster.Listed, "shop", 3}, {cluster.Listed, "shop", 1}}, "[web 3 listed:true]"},
		"a new one, whatever time it gives": {[]seen{{cluster.Written, "shop", 1}, {cluster.Listed, "shop", 9}}, "[web 1 listed:false]"},
		"not one that expires":              {[]seen{{cluster.Deleted, "shop", 1}}, "[]"},
		"not one from another namespace":    {[]seen{{cluster.Written, "stranger", 1}}, "[]"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, q *workQueue) {
				for _, e := range c.events {
					(&Controller{queue: q}).eventChanged(&corev1.Event{
						ObjectMeta:     metav1.ObjectMeta{Namespace: e.namespace},
						InvolvedObject: corev1.ObjectReference{Namespace: "shop", Name: "web"},
						LastTimestamp:  metav1.Unix(e.second, 0),
					}, e.how)
				}
				var calls []string
				work(q, q.urgent, func(in lifecycle.Input) lastDecision {
					for _, call := range in.Calls {
						calls = append(calls, fmt.Sprint(call.Service, " ", call.At.Unix(), " listed:", call.Listed))
					}
					return lastDecision{}
				})
				if got := fmt.Sprint(calls); got != c.want {
					t.Errorf("got %s, want %s", got, c.want)
				}
			})
		})
	}
}
