package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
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
	hanging []Action
	landed  []Result

	memory Memory
	calls  []Call
	until  time.Time
	last   Decision
	log    []string
	events []PastEvent
}

type benchNode struct {
	joined, restarted time.Time
	silent            bool
	obstacle          string
	// used has the Services that it sees in use.
	used map[string]bool
}

func newBench(t testing.TB) *bench {
	b := &bench{api: newAPI(), t: t, now: start, nodes: map[string]*benchNode{}, slow: map[string]bool{}}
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
	watched := report.MillisOf(b.now.Sub(later(n.joined, n.restarted)))
	r := report.Report{Interval: 10_000, Watched: watched, Services: map[string]report.Service{}}
	r.Obstacle = n.obstacle
	r.CannotHold = n.obstacle != ""
	if !b.behind {
		r.Confirms = report.ServiceVersion(b.version)
	}
	for service := range b.services {
		switch {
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

// run decides and acts until there is nothing to do at this time.
func (b *bench) run(memory Memory, command Command, names ...string) Memory {
	results := b.landed
	b.landed = nil
	for round := 0; round == 0 || len(results) > 0 || b.last.Again.Equal(b.now); round++ {
		if round > 100 {
			b.t.Fatalf("it never rests: %v", b.log)
		}
		b.last = Decide(Input{
			Objects: b.objects(), Limits: limits, Fleet: b.fleet(), Now: b.now,
			Memory: memory, Results: results, Running: len(b.hanging), Calls: b.calls, Command: command, Names: names, Until: b.until,
		})
		memory = b.last.Memory
		b.calls = nil
		results = nil
		for _, e := range b.last.Events {
			if command == NoCommand {
				b.log = append(b.log, string(e.Reason))
				b.events = append(b.events, PastEvent{e, b.now})
			}
		}
		for _, r := range b.last.Restored {
			b.log = append(b.log, "restored "+r.Name)
		}
		for _, err := range slices.Concat(b.last.Errors, b.last.LostCounts) {
			b.log = append(b.log, err.Error())
		}
		for _, a := range b.last.Actions {
			words := brief(a.Request)
			if b.slow[words] {
				b.hanging = append(b.hanging, a)
				continue
			}
			result := b.do(a)
			results = append(results, result)
			if words != "" && result.Err == nil {
				b.log = append(b.log, words)
			}
		}
	}
	return memory
}

// after runs the controller now, and whenever it asks for that within a time.
func (b *bench) after(d time.Duration) *bench {
	end := b.now.Add(d)
	b.memory = b.run(b.memory, NoCommand)
	for !b.last.Again.IsZero() && !b.last.Again.After(end) {
		b.now = b.last.Again
		b.memory = b.run(b.memory, NoCommand)
	}
	b.now = end
	return b
}

func (b *bench) command(c Command, names ...string) *bench {
	memory := b.run(Memory{}, c, names...)
	for !b.last.Again.IsZero() {
		b.now = b.last.Again
		memory = b.run(memory, c, names...)
	}
	return b
}

func (b *bench) call(name string) *bench {
	b.calls = append(b.calls, Call{Service: name})
	return b.after(0)
}

// land lets the slow writes take effect, as the API server has already been asked for them.
func (b *bench) land() *bench {
	for _, a := range b.hanging {
		count, err := b.send(a.Request)
		b.landed = append(b.landed, Result{Action: a, Err: err, Count: count})
		b.log = append(b.log, brief(a.Request))
	}
	b.hanging = nil
	return b.after(0)
}

// did checks the writes and Events since it was last called, and the state and reason of web in status.
func (b *bench) did(want, wantStatus string) {
	b.t.Helper()
	if got := strings.Join(b.log, ", "); got != want {
		b.t.Errorf("at %v:\ngot  %s\nwant %s", b.now.Sub(start), got, want)
	}
	b.log = nil
	status := "gone"
	in := Input{Objects: b.objects(), Limits: limits, Fleet: b.fleet(), Now: b.now, Command: Describe, PastEvents: b.events}
	for _, read := range Decide(in).Actions {
		in.Results = append(in.Results, b.do(read))
	}
	for _, s := range Decide(in).Services {
		if s.Name == "web" {
			status = fmt.Sprint(s.State, ": ", s.Reason)
		}
	}
	if !strings.HasPrefix(status, wantStatus) {
		b.t.Errorf("at %v the status is %q, want %q", b.now.Sub(start), status, wantStatus)
	}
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

const (
	settles = "web: +idled-at settling +unidle-targets, +placeholder"
	forces  = "web: +idled-at forced +unidle-targets, +placeholder"
	sleeps  = "web to 0, web: -phase, Asleep"
	wakes   = "web to 3, web: waking, Waking"
	clears  = "web: -idled-at -phase -unidle-targets"
	isWoken = clears + ", Awake, -placeholder"
	yields  = "web: -idled-at -unidle-targets, Awake, -placeholder"

	withRefusedKind = `unidle-targets=[{"kind":"Deployment","name":"web","replicas":3},{"kind":"Other","name":"other","replicas":2}]`
)

var transitions = map[string]func(*bench){
	"awake stays awake while it is used, and for idle-after more": func(b *bench) {
		b.used["web"] = true
		b.after(time.Hour).did("", "awake: used on node node1")
		clear(b.used) // as if that node had been replaced
		b.after(9*time.Minute).did("", "awake")
		b.after(time.Minute).did(settles+", "+sleeps, "asleep")
	},
	"awake to settling to asleep": func(b *bench) {
		b.behind = true
		b.after(30*time.Second).did(settles, "settling: waiting for every node")
		b.behind = false
		b.after(0).did(sleeps, "asleep")
	},
	"awake to down to awake": func(b *bench) {
		b.scale("web", 0)
		b.ready["web"] = false
		b.after(time.Hour).did("+placeholder", "down")
		b.call("web").did("web to 1, Waking", "awake: no endpoint is ready")
		b.ready["web"] = true
		b.after(9*time.Minute).did("-placeholder", "awake")
	},
	"awake with nothing to go by stays awake": func(b *bench) {
		b.fleetErr = errors.New("no reports")
		b.after(time.Hour).did("", "awake: no reports")
	},
	"awake with an unknown annotation stays awake": func(b *bench) {
		b.annotate("web", "target=none")
		b.after(time.Hour).did("SleepRefused", `awake: this version of wakeproxy has no annotation "wakeproxy.io/target"; did you mean wakeproxy.io/targets?`)
	},
	"awake beside a proxy that cannot be gone ahead of stays awake, even if it is asked to sleep": func(b *bench) {
		b.nodes["node1"].obstacle = "it has\n\x1bCilium"
		const status = "awake: node node1 cannot hold connections: it has Cilium"
		b.after(time.Hour).did("", status)
		b.command(RequestSleep, "web").after(0).did("web: requested, web: +idled-at forced +unidle-targets, SleepRefused, +placeholder, "+isWoken, status)
	},
	"asleep has its placeholder hidden from kube-proxy, though an earlier release wrote it": func(b *bench) {
		b.asleep()
		for _, slice := range b.placeholders {
			delete(slice.Labels, corev1.IsHeadlessService)
		}
		b.after(0).did("+placeholder", "asleep")
		b.after(time.Hour).did("", "asleep")
	},
	"awake chooses how to hold before it settles": func(b *bench) {
		b.annotate("web", "hold=")
		b.policies = []*networkingv1.NetworkPolicy{{}}
		b.after(0).did("web: packet, "+settles+", "+sleeps, "asleep")
	},
	"settling to awake at a call": func(b *bench) {
		b.settling()
		b.call("web").did(isWoken, "awake")
	},
	"settling to awake at a use": func(b *bench) {
		b.settling()
		b.used["web"] = true
		b.after(0).did(isWoken, "awake")
	},
	"settling to awake when the nodes never confirm": func(b *bench) {
		b.settling()
		b.after(89*time.Second).did("", "settling")
		b.after(time.Second).did("SleepRefused, "+isWoken, "awake")
	},
	"settling to awake when it becomes unfit": func(b *bench) {
		b.settling()
		b.behind = false
		b.editWorkload("web", func(w *Workload) { w.DeletesVolumes = true })
		b.after(0).did("SleepRefused, "+clears+", Awake, SleepRefused, -placeholder", "awake: scaling deployment/web to zero would delete its volumes")
	},
	"settling to awake when one of its targets cannot be scaled": func(b *bench) {
		b.withWorker()
		b.denied["worker"] = true
		b.after(0).did(settles+", web to 0, SleepRefused", "settling")
		b.ready["web"] = false
		b.after(0).did(wakes, "waking: no endpoint is ready yet")
	},
	"settling to awake when it can have no placeholder": func(b *bench) {
		b.denied["placeholders"] = true
		b.after(0).did("web: +idled-at settling +unidle-targets, SleepRefused, "+clears+", Awake", "awake: idle, and waiting for the controller, whose last refusal was: denied")
	},
	"settling to awake when its placeholder never comes": func(b *bench) {
		b.slow["+placeholder"] = true
		b.after(89*time.Second).did("web: +idled-at settling +unidle-targets", "settling")
		b.after(time.Second).did("SleepRefused, "+clears+", Awake", "awake")
	},
	"settling outlasts a new controller's wait for the reports": func(b *bench) {
		b.settling()
		b.memory = Memory{}
		b.fleetErr = errors.New("no reports")
		b.after(9*time.Second).did("", "settling")
		b.after(time.Second).did(isWoken, "awake")
	},
	"settling records what an autoscaler has done": func(b *bench) {
		b.settling()
		b.scale("web", 5)
		b.behind = false
		b.after(0).did("web: +unidle-targets, "+sleeps, "asleep")
		b.ready["web"] = false
		b.call("web").did("web to 5, web: waking, Waking", "waking")
	},
	"asleep to waking to awake": func(b *bench) {
		b.asleep()
		b.call("web").did(wakes, "waking: no endpoint is ready yet")
		b.ready["web"] = true
		b.after(0).did(isWoken, "awake")
	},
	"asleep wakes with no reports": func(b *bench) {
		b.asleep()
		b.fleetErr = errors.New("no reports")
		b.call("web").did(wakes, "waking")
	},
	"asleep wakes while every other request hangs": func(b *bench) {
		b.asleep()
		for i := range 2 * MaxRoutineActions {
			name := fmt.Sprint("a", i)
			b.addApp(name, 1, "hold=")
			b.slow[name+": relay"] = true
		}
		b.slow["web: waking"] = true
		b.after(time.Second)
		b.call("web").did("web to 3, Waking", "asleep")
	},
	"asleep waits for its old endpoints to go": func(b *bench) {
		b.after(0).did(settles+", "+sleeps, "asleep")
		b.call("web").after(2*time.Second).did("", "asleep")
		b.ready["web"] = false
		b.after(0).did(wakes, "waking")
	},
	"the wait for old endpoints counts from a scaling that lands late": func(b *bench) {
		b.slow["web to 0"] = true
		b.after(0).did(settles, "settling")
		b.call("web").after(5*time.Second).did("web: waking", "waking")
		b.land().after(2*time.Second).did("web to 0", "waking")
		b.ready["web"] = false
		b.after(0).did("web to 3, Waking", "waking")
	},
	"old endpoints that are slow to go delay the release, and not the scaling": func(b *bench) {
		b.after(0).did(settles+", "+sleeps, "asleep")
		b.call("web").after(10*time.Second).did(wakes, "waking")
		b.ready["web"] = false
		b.after(0).did("", "waking")
		b.ready["web"] = true
		b.after(0).did(isWoken, "awake")
	},
	"old endpoints that never go are trusted in the end": func(b *bench) {
		b.after(0).did(settles+", "+sleeps, "asleep")
		b.call("web").after(14*time.Second).did(wakes, "waking")
		b.after(time.Second).did(isWoken, "awake")
	},
	"old endpoints are doubted by each Service that shares them": func(b *bench) {
		b.addService("admin", "web", "idle-after=10m", "hold=relay")
		b.after(0).log = nil
		b.call("admin").after(14*time.Second).did("web to 3, admin: waking, web: waking, Waking", "waking")
	},
	"endpoints that have outlasted a long sleep are trusted": func(b *bench) {
		b.after(30*time.Second).did(settles+", "+sleeps, "asleep")
		b.call("web").after(3*time.Second).did(wakes+", "+isWoken, "awake")
	},
	"asleep wakes for an Event from before the controller only if it is of this sleep": func(b *bench) {
		b.asleep()
		for _, at := range []time.Time{start.Add(-time.Second), b.now.Add(time.Hour)} {
			b.calls = []Call{{Service: "web", Listed: true, At: at}}
			b.after(0).did("", "asleep")
		}
		b.calls = []Call{{Service: "web", Listed: true, At: start}}
		b.after(0).did(wakes, "waking")
	},
	"asleep to waking when it opts out": func(b *bench) {
		b.asleep()
		b.annotate("web", "idle-after=")
		b.after(0).did(wakes, "waking")
	},
	"asleep to awake when something else scales it up": func(b *bench) {
		b.asleep()
		b.scale("web", 2)
		b.ready["web"] = true
		b.after(9*time.Minute).did(yields, "awake")
		b.after(time.Minute).did(settles+", "+sleeps, "asleep")
	},
	"asleep by OpenShift's tools gets time to be scaled down": func(b *bench) {
		b.annotate("web", "idle-after=", annotation.OpenShiftIdledAt+"="+start.Format(time.RFC3339))
		b.after(29*time.Second).did("", "asleep")
		b.after(time.Second).did("web: -idled-at, Awake", "awake")
	},
	"asleep has its workload restored when the Service goes": func(b *bench) {
		b.asleep()
		delete(b.services, "web")
		b.after(time.Minute).did("web to 3, restored web", "gone")
		if !b.last.Again.IsZero() {
			b.t.Error("the namespace is not forgotten")
		}
	},
	"waking to awake when its pods never come, and to asleep after idle-after": func(b *bench) {
		b.asleep()
		b.call("web").after(119*time.Second).did(wakes, "waking: no endpoint is ready yet")
		b.after(time.Second).did(clears+", WakeTimedOut", "awake: no endpoint is ready")
		b.after(10*time.Minute).did("web: +idled-at settling +unidle-targets, "+sleeps, "asleep")
	},
	"a placeholder that is only kept does not bring back that of the other family": func(b *bench) {
		b.services["web"].Spec.ClusterIPs = []string{"10.96.0.1", "fd00::1"}
		b.asleep()
		b.call("web").after(2 * time.Minute)
		b.log = nil
		// A command removes both, and the controller sees one go first.
		delete(b.placeholders, "web-wakeproxy-ipv4")
		b.after(0).did("", "awake: no endpoint is ready")
	},
	"pods that start slowly keep their placeholder, and their clients keep them up": func(b *bench) {
		b.asleep()
		for range 20 {
			b.call("web").after(time.Minute)
		}
		b.did(wakes+", "+clears+", WakeTimedOut", "awake: no endpoint is ready")
		b.ready["web"] = true
		b.after(0).did("-placeholder", "awake")
	},
	"waking warns once of two targets that cannot be scaled": func(b *bench) {
		b.withWorker()
		b.asleep()
		b.denied["web"] = true
		b.denied["worker"] = true
		b.call("web").after(time.Hour).did("web: waking, WakeFailed, WakeTimedOut, web: -phase", "asleep: its last wake failed: web is denied worker is denied")
	},
	"waking to awake when something else serves it": func(b *bench) {
		b.asleep()
		b.denied["web"] = true
		b.call("web").did("web: waking, WakeFailed", "waking")
		b.ready["web"] = true
		b.after(2*time.Minute).did("WakeTimedOut, web: -idled-at, -placeholder", "down")
	},
	"waking takes the present targets if the recorded one has gone": func(b *bench) {
		b.scale("rollout", 4)
		b.annotate("web", "targets=rollout/rollout")
		b.asleep()
		delete(b.workloads, "rollout")
		b.scale("web", 0)
		b.annotate("web", "targets=")
		b.call("web").did("web: waking, web to 1, Waking", "waking")
	},
	"waking keeps the count of a kind that may not be scaled": func(b *bench) {
		b.asleep()
		b.annotate("web", withRefusedKind)
		b.call("web").did("WakeRefused, "+wakes, "waking")
		b.ready["web"] = true
		b.after(time.Hour).did("web: -idled-at +unidle-targets, Awake, -placeholder", "awake: kind Other may not be scaled")
	},
	"a workload that is still owed outlasts a request to sleep, and keeps no other from waking": func(b *bench) {
		b.withWorker()
		b.asleep()
		b.denied["worker"] = true
		b.call("web")
		b.ready["web"] = true
		b.after(time.Hour)
		b.log = nil
		b.command(RequestSleep, "web").command(WithdrawSleep, "web").did("web: requested, web: waking", "awake: deployment/worker")
		b.scale("web", 0)
		b.ready["web"] = false
		b.after(time.Minute).did("+placeholder", "down")
		b.call("web").did("web to 1, Waking", "awake")
	},
	"waking to asleep when nothing can be scaled, and on when it can": func(b *bench) {
		b.asleep()
		b.denied["web"] = true
		b.call("web").did("web: waking, WakeFailed", "waking: deployment/web has not been scaled up to 3")
		b.after(2*time.Minute).did("WakeTimedOut, web: -phase", "asleep: its last wake failed: web is denied")
		clear(b.denied)
		b.after(5*time.Second).did("web to 3, Waking, web: waking", "waking")
	},
	"waking to awake with one target that cannot be scaled, whose count is kept": func(b *bench) {
		b.withWorker()
		b.asleep()
		b.denied["worker"] = true
		b.call("web").did("web to 3, web: waking, WakeFailed, Waking", "waking: deployment/worker has not been scaled up to 2")
		b.ready["web"] = true
		b.after(0).did("web: -idled-at +unidle-targets, Awake, -placeholder", "awake: deployment/worker has not been scaled up to 2")
		b.after(time.Hour).did("WakeTimedOut", "awake: deployment/worker")
		b.memory = Memory{}
		clear(b.denied)
		b.after(0).did("worker to 2, Waking, web: -phase -unidle-targets", "awake")
	},
	"waking does not fight one who scales it down": func(b *bench) {
		b.asleep()
		b.call("web").did(wakes, "waking")
		b.scale("web", 0)
		b.after(2*time.Minute).did("WakeTimedOut, web: -phase", "asleep")
	},
	"waking is finished by the next controller": func(b *bench) {
		b.asleep()
		b.annotate("web", "phase=waking")
		b.memory = Memory{}
		b.after(0).did("web to 3, Waking", "waking")
	},
	"a dependency sleeps with the last that needs it, and wakes with it": func(b *bench) {
		b.addApp("db", 1, "placeholder=false")
		b.annotate("web", "depends-on=db")
		b.used["web"] = true
		b.after(time.Hour).did("", "awake")
		clear(b.used)
		b.after(10 * time.Minute)
		b.asleep()
		b.call("web").did("db to 1, db: waking, web to 3, web: waking, Waking, Waking", "waking")
	},
	"a shared workload waits for every Service": func(b *bench) {
		b.addService("admin", "web", "targets=none")
		b.after(time.Hour).did("SleepRefused", "awake: Service admin uses the same workload and has not opted in")
		b.annotate("admin", "targets=")
		b.annotate("admin", "idle-after=10m", "hold=relay")
		b.used["admin"] = true
		b.after(time.Hour).did("", "awake: Service admin, which uses the same workload, is awake")
	},
	"a shared workload has one count in every Service": func(b *bench) {
		b.addService("admin", "web", "idle-after=10m", "hold=relay")
		b.settling()
		b.scale("web", 2)
		b.behind = false
		b.slow["web: +unidle-targets"] = true
		b.after(time.Second).did("admin: +unidle-targets", "settling")
	},
	"a kind that is not watched sleeps and wakes": func(b *bench) {
		b.scale("rollout", 4)
		b.annotate("web", "targets=rollout/rollout")
		b.after(0).did(settles+", rollout to 0, web: -phase, Asleep", "asleep")
		b.ready["web"] = false
		b.call("web").did("rollout to 4, web: waking, Waking", "waking")
	},
	"idle sleeps one that is used, and a call meanwhile is kept": func(b *bench) {
		b.used["web"] = true
		b.behind = true
		b.command(RequestSleep, "web").did("web: requested", "settling: it was asked to sleep")
		b.call("web").after(9*time.Second).did(forces, "settling")
		b.after(time.Second).did(sleeps, "asleep")
		b.ready["web"] = false
		b.after(0).did(wakes, "waking")
	},
	"idle is answered for one that is at zero": func(b *bench) {
		b.scale("web", 0)
		b.ready["web"] = false
		b.command(RequestSleep, "web").after(0).did("web: requested, +placeholder, web: +idled-at forced, web: -phase, Asleep", "asleep")
	},
	"idle ends a wake": func(b *bench) {
		b.asleep()
		b.call("web").did(wakes, "waking")
		b.command(RequestSleep, "web").after(time.Minute).did("web: requested, web: +idled-at forced, "+sleeps, "asleep")
	},
	"idle takes a Service of the same workload with it": func(b *bench) {
		b.addService("admin", "web", "unidle=true", "hold=relay", "placeholder=false")
		b.command(RequestSleep, "web").after(0).did("web: requested, admin: +idled-at forced +unidle-targets, "+forces+
			", web to 0, admin: -phase, web: -phase, Asleep, Asleep", "asleep")
	},
	"idle allows for the write to such a Service that is waking": func(b *bench) {
		b.addService("admin", "web", "idle-after=10m", "hold=relay")
		b.asleep()
		b.call("web")
		b.log = nil
		b.slow["admin: +idled-at forced"] = true
		b.command(RequestSleep, "web").after(time.Second).did("web: requested, web: +idled-at forced", "settling")
	},
	"idle is called off if such a Service cannot be written": func(b *bench) {
		b.addService("admin", "web", "unidle=true", "hold=relay")
		b.denied["service/admin"] = true
		b.command(RequestSleep, "web").after(0).did("web: requested, web: +idled-at forced +unidle-targets, SleepRefused, SleepRefused, +placeholder, "+isWoken, "awake")
	},
	"idle is refused by the command, and by the controller": func(b *bench) {
		b.scale("web", 11)
		b.annotate("web", "idle-after=", "unidle=true")
		b.command(RequestSleep, "web").did("Service shop/web cannot sleep: deployment/web has 11 replicas, and would wake with only 10 (--max-wake-replicas)", "awake")
		b.annotate("web", "phase=requested")
		b.after(0).did("web: -phase, SleepRefused", "awake")
	},
	"idle is withdrawn to where it was": func(b *bench) {
		b.command(RequestSleep, "web").command(WithdrawSleep, "web").did("web: requested, web: -phase", "awake")
		b.settling()
		b.command(RequestSleep, "web").command(WithdrawSleep, "web").did("web: requested, web: waking", "waking")
	},
	"wake stores the phase before it scales, and needs no controller": func(b *bench) {
		b.asleep()
		b.command(Wake, "web").did("web: waking, web to 3", "waking")
		b.ready["web"] = true
		b.command(Wake, "web").did(clears+", -placeholder", "awake")
	},
	"wake restores what a controller scales down behind its back": func(b *bench) {
		b.withWorker()
		b.settling()
		memory := b.run(Memory{}, Wake, "web")
		b.did("web: waking", "waking")
		b.scale("worker", 0)
		b.now = b.last.Again
		b.run(memory, Wake, "web")
		b.did("worker to 2, "+clears+", -placeholder", "awake")
	},
	"wake names what it cannot do": func(b *bench) {
		b.asleep()
		b.denied["web"] = true
		b.command(Wake, "web").did("web: waking, Service shop/web: web is denied", "waking")
		b.command(Wake, "none").did("there is no Service shop/none", "waking")
		b.command(AbandonWake, "web").command(RemovePlaceholders, "web").did("web: -idled-at, -placeholder", "down")
	},
	"wake scales what it may": func(b *bench) {
		b.asleep()
		b.annotate("web", withRefusedKind)
		b.command(Wake, "web").did("web: waking, web to 3, Service shop/web: kind Other may not be scaled; the controller's --scalable-kinds can allow it", "waking")
	},
	"leave removes everything": func(b *bench) {
		b.annotate("web", "hold=")
		b.asleep()
		b.command(Leave).did("Deployment shop/web may not be up; it had 3 replicas, so scale it to that yourself, -placeholder, web: -hold-chosen -idled-at -unidle-targets", "down")
	},
	"a phase with no state is removed": func(b *bench) {
		b.used["web"] = true
		b.annotate("web", "phase=forced")
		b.after(0).did("web: -phase", "awake")
	},
}

func TestTransitions(t *testing.T) {
	runOnBench(t, transitions)
}

func runOnBench(t *testing.T, tests map[string]func(*bench)) {
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { test(newBench(t)) })
	}
}
