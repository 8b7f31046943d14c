package controller

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// inBubble runs a test of an agenda on a clock of its own.
func inBubble(t *testing.T, test func(*testing.T, *agenda)) {
	synctest.Test(t, func(t *testing.T) {
		a := newAgenda()
		defer a.queues[urgent].ShutDown()
		defer a.queues[routine].ShutDown()
		test(t, a)
	})
}

func service(namespace, name string) member { return member{namespace, lifecycle.ServiceRef(name)} }

// work does as a queue's workers do, with a given decision, until the queue is empty. It returns the Services that were decided.
func work(a *agenda, p priority, decide func(lifecycle.Input) lifecycle.Decision) (decided []string) {
	for synctest.Wait(); a.queues[p].Len() > 0; synctest.Wait() {
		m, _ := a.queues[p].Get()
		if n := a.find(m.namespace); n != nil {
			if _, due := a.begin(n, m.Ref); due {
				members := []lifecycle.Ref{m.Ref}
				a.end(n, members, decide(a.take(n, members)), 0)
				decided = append(decided, m.Name)
			}
		}
		a.queues[p].Done(m)
	}
	return decided
}

func againInAnHour(lifecycle.Input) lifecycle.Decision {
	return lifecycle.Decision{Again: time.Now().Add(time.Hour)}
}

func expect(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("decided %q, want %q", got, want)
	}
}

func TestAGroupIsDecidedAgainOnTimeAndThenForgotten(t *testing.T) {
	inBubble(t, func(t *testing.T, a *agenda) {
		a.noteChange(service("plain", "web"), false, urgent)
		a.noteChange(service("shop", "web"), true, urgent)
		expect(t, work(a, urgent, againInAnHour), "web")
		time.Sleep(time.Hour - time.Millisecond)
		expect(t, work(a, routine, againInAnHour))
		time.Sleep(batchPeriod + time.Millisecond)
		expect(t, work(a, routine, func(lifecycle.Input) lifecycle.Decision { return lifecycle.Decision{} }), "web")
		if len(a.namespaces) > 0 {
			t.Errorf("the agenda still has %v", a.namespaces)
		}
	})
}

func TestReportsAreGatheredButACallIsNot(t *testing.T) {
	inBubble(t, func(t *testing.T, a *agenda) {
		web := service("shop", "web")
		a.noteChange(web, true, routine)
		expect(t, work(a, routine, againInAnHour), "web")
		for range 50 {
			a.noteReport([]member{web})
			time.Sleep(time.Millisecond)
			expect(t, work(a, routine, againInAnHour))
		}
		time.Sleep(reportDelay + batchPeriod)
		expect(t, work(a, routine, againInAnHour), "web")

		a.noteReport([]member{web})
		a.addCall("shop", lifecycle.Call{Service: "web"})
		expect(t, work(a, urgent, againInAnHour), "web")
	})
}

func TestAChangeDuringADecisionLeadsToAnother(t *testing.T) {
	inBubble(t, func(t *testing.T, a *agenda) {
		web := service("shop", "web")
		a.noteChange(web, true, urgent)
		n := a.find("shop")
		a.begin(n, web.Ref)
		a.noteChange(web, true, urgent)
		a.take(n, []lifecycle.Ref{web.Ref})
		if changed, due := a.begin(n, web.Ref); !due || !slices.Equal(changed, []lifecycle.Ref{web.Ref}) {
			t.Errorf("due is %v, and %v have changed", due, changed)
		}
	})
}

func TestASleepThatHasBegunGetsRoomBeforeOneThatHasNot(t *testing.T) {
	inBubble(t, func(t *testing.T, a *agenda) {
		decideOnce := func(name string, d lifecycle.Decision) {
			d.Again = time.Now().Add(time.Hour)
			a.noteChange(service("shop", name), true, routine)
			expect(t, work(a, routine, func(lifecycle.Input) lifecycle.Decision { return d }), name)
		}
		write := lifecycle.Action{Request: lifecycle.Annotate{Service: "busy"}}
		decideOnce("busy", lifecycle.Decision{Actions: slices.Repeat([]lifecycle.Action{write}, lifecycle.MaxRoutineActions)})
		decideOnce("awake", lifecycle.Decision{Deferred: true})
		decideOnce("settling", lifecycle.Decision{Deferred: true, Services: []lifecycle.Status{{Name: "settling", State: lifecycle.Settling}}})

		a.addResult(a.find("shop"), lifecycle.Result{Action: write})
		expect(t, work(a, routine, againInAnHour), "busy", "settling", "awake")
	})
}

func TestWhichEventsCallForPods(t *testing.T) {
	type seen struct {
		how       change
		namespace string
		second    int64
	}
	for name, c := range map[string]struct {
		events []seen
		want   string
	}{
		"a new one":                         {[]seen{{written, "shop", 1}}, "[web 1 listed:false]"},
		"the latest of those at the start":  {[]seen{{listed, "shop", 2}, {listed, "shop", 3}, {listed, "shop", 1}}, "[web 3 listed:true]"},
		"a new one, whatever time it gives": {[]seen{{written, "shop", 1}, {listed, "shop", 9}}, "[web 1 listed:false]"},
		"not one that expires":              {[]seen{{deleted, "shop", 1}}, "[]"},
		"not one from another namespace":    {[]seen{{written, "stranger", 1}}, "[]"},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, a *agenda) {
				for _, e := range c.events {
					(&Controller{agenda: a}).eventChanged(&corev1.Event{
						ObjectMeta:     metav1.ObjectMeta{Namespace: e.namespace},
						InvolvedObject: corev1.ObjectReference{Namespace: "shop", Name: "web"},
						LastTimestamp:  metav1.Unix(e.second, 0),
					}, e.how)
				}
				var calls []string
				work(a, urgent, func(in lifecycle.Input) lifecycle.Decision {
					for _, call := range in.Calls {
						calls = append(calls, fmt.Sprint(call.Service, " ", call.At.Unix(), " listed:", call.Listed))
					}
					return lifecycle.Decision{}
				})
				if got := fmt.Sprint(calls); got != c.want {
					t.Errorf("got %s, want %s", got, c.want)
				}
			})
		})
	}
}
