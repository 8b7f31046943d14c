package lifecycle

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
)

// A bench has a Service web with a ready Deployment of 3, one node, and a controller whose requests
// take no time and whose caches are never behind.
type bench struct {
	*api
	t     testing.TB
	now   time.Time
	nodes map[string]*benchNode
	// used is that of node1. behind is set while the nodes do not confirm that they hold.
	used     map[string]bool
	behind   bool
	fleetErr error
	// slow has, in brief, the writes that wait in hanging until the test lands them.
	slow    map[string]bool
	hanging map[string][]request.Action
	landed  map[string][]request.Result

	machines Machines
	calls    []Call
	last     Decision
	// log has the writes and Events, and recordLog the writes of records.
	log, recordLog []string
	failures       int
	events         []Event
}

type benchNode struct {
	joined, restarted time.Time
	silent            bool
	obstacle          string
	// cannotHold has the Services that it would refuse connections to.
	cannotHold []string
	// used has the Services that it sees in use.
	used    map[string]bool
	callers map[string]netip.Addr
}

func newBench(t testing.TB) *bench {
	b := &bench{api: newAPI(), t: t, now: start, nodes: map[string]*benchNode{}, slow: map[string]bool{}}
	b.restart()
	b.used = b.join("node1", longAgo).used
	b.addApp("web", 3)
	return b
}

func (b *bench) addApp(name string, replicas int32, annotations ...string) {
	b.scale(name, replicas)
	b.ready[name] = replicas > 0
	b.addService(name, name, append([]string{"idle-after=10m", "hold=relay"}, annotations...)...)
}

func (b *bench) fleet() reports.View {
	aggregator := reports.NewAggregator()
	for name, n := range b.nodes {
		aggregator.SetNode(name, node(name, n.joined), b.now)
		if !n.silent {
			aggregator.SetReport(name, received(b.reportOf(name, n).Encode(), n.joined, b.now), b.now)
		}
	}
	view := b.viewOf(aggregator, b.now)
	view.Err = b.fleetErr
	return view
}

// reportOf has a node list the Services with a pod on it, and those that it sees in use.
func (b *bench) reportOf(name string, n *benchNode) report.Report {
	watched := report.MillisOf(b.now.Sub(clock.Later(n.joined, n.restarted)))
	r := report.Report{Interval: 10_000, Watched: watched, Services: map[string]report.Service{}}
	r.Obstacle, r.Callers = n.obstacle, n.callers
	r.CannotHold = n.obstacle != ""
	if !b.behind {
		r.Confirms = report.ServiceVersion(b.version)
	}
	for service := range b.services {
		switch {
		case slices.Contains(n.cannotHold, service):
			r.Services[namespace+"/"+service] = report.Service{Quiet: watched, CannotHold: true}
		case n.used[service]:
			r.Services[namespace+"/"+service] = report.Service{Used: true}
		case b.nodeOf(service) == name && b.isReady(service):
			r.Services[namespace+"/"+service] = report.Service{Quiet: watched}
		}
	}
	return r
}

func (b *bench) join(name string, at time.Time) *benchNode {
	b.nodes[name] = &benchNode{joined: at, used: map[string]bool{}}
	return b.nodes[name]
}

// restart has a new controller take over.
func (b *bench) restart() { b.machines, b.hanging = Machines{}, map[string][]request.Action{} }

// run decides and acts until there is nothing to do at this time.
func (b *bench) run(machines Machines, byHand bool) {
	results := b.landed
	b.landed = nil
	for round := 0; round == 0 || len(results) > 0; round++ {
		if round > 100 {
			b.t.Fatalf("it never rests: %v %v", b.log, b.recordLog[max(0, len(b.recordLog)-5):])
		}
		in := Input{Objects: b.objects(), Limits: limits, Fleet: b.fleet(), Now: b.now, Results: results, Calls: b.calls, RefreshPeriod: time.Minute, ByHand: byHand}
		if byHand {
			in.Fleet = reports.View{Err: errors.New("no controller")}
		}
		b.last, b.calls, results = Decide(in, machines), nil, map[string][]request.Result{}
		for _, outcome := range b.last.Outcomes {
			if outcome.Record.Spec.Phase == record.Awake && len(outcome.Record.Status.Blockers) == 0 {
				b.t.Errorf("at %v %s is awake with no blocker", b.now.Sub(start), outcome.Group.Name)
			}
			for _, e := range outcome.Events {
				if !byHand {
					b.log, b.events = append(b.log, string(e.Reason)), append(b.events, e)
				}
			}
			for _, a := range outcome.Actions {
				b.act(outcome.Group.Name, a, results)
			}
		}
		for _, r := range b.last.Tidying {
			if !byHand && !b.denied[r.Workload.Name] {
				b.act("", request.Action{Request: r}, results)
			}
		}
	}
}

func (b *bench) act(name string, a request.Action, results map[string][]request.Result) {
	words := brief(a.Request)
	if b.slow[words] {
		b.hanging[name] = append(b.hanging[name], a)
		return
	}
	result := b.do(a)
	results[name] = append(results[name], result)
	switch {
	case result.Err != nil:
		b.failures++
	case words == "":
	case request.IsForRecord(a.Request):
		b.recordLog = append(b.recordLog, words)
	default:
		b.log = append(b.log, words)
	}
}

// after runs the controller now, and whenever it asks for that within a time.
func (b *bench) after(d time.Duration) *bench {
	end := b.now.Add(d)
	b.run(b.machines, false)
	for !b.last.Again.IsZero() && !b.last.Again.After(end) {
		b.now = b.last.Again
		b.run(b.machines, false)
	}
	b.now = end
	return b
}

// idle writes what wakeproxy idle web does, and runs the controller.
func (b *bench) idle() *bench {
	b.annotate("web", "phase=requested")
	return b.after(0)
}

// wakeByHand does what wakeproxy wake does at first.
func (b *bench) wakeByHand(name string) {
	b.calls = []Call{{Service: name}}
	b.run(Machines{}, true)
}

func (b *bench) call(name string) *bench {
	b.calls = append(b.calls, Call{Service: name})
	return b.after(0)
}

// land lets the slow writes take effect, as the API server has already been asked for them.
func (b *bench) land() *bench {
	b.landed = map[string][]request.Result{}
	for name, actions := range b.hanging {
		for _, a := range actions {
			count, err := b.send(a.Request)
			b.landed[name] = append(b.landed[name], request.Result{Action: a, Err: err, Count: count})
			if err == nil {
				b.log = append(b.log, brief(a.Request))
			}
		}
	}
	clear(b.hanging)
	clear(b.slow)
	return b.after(0)
}

// recordOfWeb returns the record of web's group as of the last decision, or nil.
func (b *bench) recordOfWeb() *record.SleepGroup {
	for _, outcome := range b.last.Outcomes {
		if s := outcome.Group.Service("web"); s != nil && s.Group == outcome.Group {
			return outcome.Record
		}
	}
	return nil
}

// says checks the phase and the reason of the group of web.
func (b *bench) says(want string) {
	b.t.Helper()
	status := "gone"
	if r := b.recordOfWeb(); r != nil {
		status = strings.ToLower(string(r.Spec.Phase)) + ": " + r.Status.Reason
	}
	if !strings.HasPrefix(status, want) {
		b.t.Errorf("at %v the status is %q, want %q", b.now.Sub(start), status, want)
	}
}

// did checks the writes and Events since it was last called, and then as says does.
func (b *bench) did(want, wantStatus string) {
	b.t.Helper()
	if got := strings.Join(b.log, ", "); got != want {
		b.t.Errorf("at %v:\ngot  %s\nwant %s", b.now.Sub(start), got, want)
	}
	b.log = nil
	b.says(wantStatus)
}

// settling takes every Service as far as it goes while the node is behind.
func (b *bench) settling() {
	b.behind = true
	b.after(0)
	b.log = nil
}

func (b *bench) asleep() {
	b.after(0)
	clear(b.ready)
	b.after(time.Minute)
	b.log = nil
}

func (b *bench) withWorker() {
	b.scale("worker", 2)
	b.annotate("web", "targets=deployment/web,deployment/worker")
}
