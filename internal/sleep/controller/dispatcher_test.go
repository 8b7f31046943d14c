package controller

import (
	"fmt"
	"slices"
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// A recorder has a dispatcher whose jobs run only when the test lets them.
type recorder struct {
	dispatcher
	started []func()
	ran     []string
}

func newRecorder() *recorder {
	r := &recorder{}
	r.dispatcher = dispatcher{spawn: func(run func()) { r.started = append(r.started, run) }, namespaces: map[string]*backlog{}}
	return r
}

func (r *recorder) add(namespace, group string, priority request.Priority, count int) {
	one := job{request.Action{Priority: priority}, func() { r.ran = append(r.ran, group) }}
	r.submit(namespace, group, slices.Repeat([]job{one}, count))
}

// finish runs the jobs in the order in which they were started, and returns the groups in that order.
func (r *recorder) finish() []string {
	for i := 0; i < len(r.started); i++ {
		r.started[i]()
	}
	return slices.Compact(r.ran)
}

func TestAClientGoesFirstWhenManyWindowsOpen(t *testing.T) {
	r := newRecorder()
	for i := range 300 {
		r.add(fmt.Sprint("unit", i), "window", request.ForWake, 10)
	}
	r.add("shop", "client", request.ForClient, 1)
	if len(r.started) != maxRequests+1 {
		t.Errorf("%d requests have started", len(r.started))
	}
	expect(t, r.finish(), "window", "client", "window")
	if len(r.ran) != 3001 || len(r.namespaces) > 0 {
		t.Errorf("%d requests were sent, and %d namespaces are left", len(r.ran), len(r.namespaces))
	}
}

func TestRequestsGoByPriorityAndAGroupKeepsItsPlace(t *testing.T) {
	r := newRecorder()
	r.add("shop", "busy", request.Routine, maxRequestsInNamespace)
	r.add("shop", "first", request.Routine, 2)
	r.add("shop", "second", request.Routine, 1)
	r.add("shop", "taken back", request.ForWake, 1)
	r.add("shop", "settling", request.ForSleep, 1)
	r.add("shop", "window", request.ForWake, 1)
	r.add("other", "elsewhere", request.Routine, 1)
	if withdrawn := slices.Concat(r.withdraw("shop", "busy"), r.withdraw("shop", "first"), r.withdraw("shop", "taken back")); len(withdrawn) != 3 {
		t.Errorf("%d requests were taken back", len(withdrawn))
	}
	r.add("shop", "first", request.Routine, 1)
	expect(t, r.finish(), "busy", "elsewhere", "window", "settling", "first", "second")
}
