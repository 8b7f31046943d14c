package lifecycle

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	unitUp     = "api=2 cron=1 retired=0 web=3 worker=4"
	unitAsleep = "api=0 cron=0 retired=0 web=0 worker=0"
)

// asUnit has two Services, a worker with none, and two CronJobs that sleep with it, of which one is suspended.
func (b *bench) asUnit() *bench {
	b.underDefaults("together=true")
	b.addApp("api", 2, "idle-after=", "hold=")
	b.scale("worker", 4)
	b.ready["worker"] = true
	b.add(workload.CronJob, "cron", 1)
	b.add(workload.CronJob, "retired", 0)
	for _, name := range []string{"cron", "retired"} {
		b.annotateWorkload(name, "cronjobs=suspend")
	}
	return b
}

func (b *bench) lists(want string) {
	b.t.Helper()
	var listed []string
	if slice := b.placeholders["wakeproxy.unit-ipv4"]; slice != nil {
		for _, e := range slice.Endpoints {
			listed = append(listed, e.Addresses[0])
		}
	}
	if got := strings.Join(listed, " "); got != want {
		b.t.Errorf("at %v the unit's pods are %q, want %q", b.now.Sub(start), got, want)
	}
}

func TestUnits(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"all sleeps, and one call brings all back as it was": func(b *bench) {
			b.asUnit().asleep()
			b.has(unitAsleep).says("asleep")
			b.call("api").has(unitUp).says("waking")
			b.podsFollow().says("awake")
		},
		"use of one member keeps all up": func(b *bench) {
			b.asUnit().used["api"] = true
			b.after(time.Hour).has(unitUp).did("", "awake: Service api: used on node node1")
			b.says("awake: Service api: used on node node1")
		},
		"so does one that must not sleep": func(b *bench) {
			b.asUnit().editWorkload("worker", func(w *workload.Workload) { w.Hazard = deletesVolumes })
			b.after(time.Hour).has(unitUp).says("awake: scaling deployment/worker to zero would delete its volumes")
		},
		"and a Service with never": func(b *bench) {
			b.asUnit().annotate("api", "idle-after=never")
			b.after(time.Hour).has(unitUp).did("", "awake: Service api: it has wakeproxy.io/idle-after: never")
		},
		"a workload with never is left out, with its Service, and its pods are clients": func(b *bench) {
			b.asUnit()
			for _, name := range []string{"api", "cron"} {
				b.editWorkload(name, func(w *workload.Workload) { w.NeverSleeps = true })
			}
			b.add(workload.Job, "job", 1)
			b.editWorkload("job", func(w *workload.Workload) { w.Owner = ref(workload.CronJob, "cron") })
			b.otherPods = []*group.Pod{podOf(ref(workload.Job, "job"), "10.244.2.1"), podOf(workload.Ref{}, "10.244.2.2")}
			b.after(0).has("api=2 cron=1 job=1 retired=0 web=0 worker=0").inherits("api", "")
			b.lists("10.244.1.5 10.244.1.6")
		},
		"a member that is paused at zero keeps it up": func(b *bench) {
			b.asUnit().annotate("api", "paused=true")
			b.after(0).scale("api", 0)
			b.podsFollow().after(time.Hour).has("api=0 cron=1 retired=0 web=3 worker=4")
		},
		"so does a window on a headless Service, which also wakes it": func(b *bench) {
			b.asUnit().addHeadless("peers", "worker", "awake=Thu 08:00-19:00 UTC")
			b.asleep()
			b.has(unitAsleep).after(8 * time.Hour).podsFollow().after(time.Hour).has(unitUp)
			b.after(10*time.Hour).podsFollow().has(unitAsleep).annotate("peers", "awake=by day")
			b.after(0).podsFollow().after(time.Hour).has(unitUp).says("awake: Service peers: its windows cannot be read")
		},
		"a running Job keeps it up, and its pod is the unit's for a while after": func(b *bench) {
			b.asUnit().add(workload.Job, "job", 1)
			b.otherPods = []*group.Pod{podOf(ref(workload.Job, "job"), "10.244.2.1")}
			b.after(time.Hour).says("awake: job/job is running")
			b.log = nil
			b.idle().did("SleepRefused, web: -phase", "awake: job/job is running")
			b.scale("job", 0)
			b.otherPods[0].Ended = true
			b.otherPods[0].EndedAt = b.now
			b.after(14 * time.Second).has("api=2 cron=1 job=0 retired=0 web=3 worker=4").lists("10.244.1.1 10.244.1.5 10.244.1.6 10.244.2.1")
			b.after(time.Second).has("api=0 cron=0 job=0 retired=0 web=0 worker=0").podsFollow().lists("")
		},
		"a Job that starts wakes it": func(b *bench) {
			b.asUnit().asleep()
			b.add(workload.Job, "job", 1)
			b.after(0).has("api=2 cron=1 job=1 retired=0 web=3 worker=4")
		},
		"so does a new workload": func(b *bench) {
			b.asUnit().asleep()
			b.scale("new", 1)
			b.after(0).has("api=2 cron=1 new=1 retired=0 web=3 worker=4")
		},
		"and one with a Service": func(b *bench) {
			b.asUnit().asleep()
			b.addApp("new", 1, "idle-after=")
			b.after(0).has("api=2 cron=1 new=1 retired=0 web=3 worker=4")
		},
		"a member that its owner scaled to zero stays so, until it is called itself": func(b *bench) {
			b.asUnit().used["web"] = true
			b.after(0).scale("api", 0)
			clear(b.used)
			b.podsFollow().after(10 * time.Minute).podsFollow().has(unitAsleep)
			b.call("web").podsFollow().has("api=0 cron=1 retired=0 web=3 worker=4")
			b.idle().podsFollow().has(unitAsleep)
			b.call("api").has(unitUp)
		},
		"one member's sleep by hand is the whole unit's, and so is its wake with no controller": func(b *bench) {
			b.asUnit().used["api"] = true
			b.idle().after(0).podsFollow().has(unitAsleep)
			b.wakeByHand("api")
			b.has(unitUp)
		},
		"without together all wakes, and the worker stays up": func(b *bench) {
			b.asUnit().asleep()
			b.annotateNamespace("together=")
			b.after(0).has(unitUp).podsFollow().after(time.Hour).has("api=0 cron=1 retired=0 web=0 worker=4").lists("")
		},
		"without its annotations nothing is left": func(b *bench) {
			b.asUnit().asleep()
			b.defaults = nil
			b.annotateWorkload("cron")
			b.annotateWorkload("retired")
			b.after(0).podsFollow().after(time.Minute).has(unitUp).nothingIsWritten()
		},
		"the counts outlast any one Service": func(b *bench) {
			b.asUnit().asleep()
			delete(b.services, "api")
			b.restart()
			b.call("web").has(unitUp)
		},
		"and one that is replaced": func(b *bench) {
			b.asUnit().asleep()
			b.addService("api", "api")
			b.restart()
			b.after(time.Hour).has(unitAsleep).call("web").has(unitUp)
		},
		"a CronJob that cannot be suspended costs no pod": func(b *bench) {
			b.asUnit().denied["cron"] = true
			b.after(time.Hour)
			if log := fmt.Sprint(b.log); strings.Contains(log, " to 0") || !strings.Contains(log, string(SleepRefused)) {
				b.t.Error(log)
			}
		},
		"a CronJob that is deleted meanwhile is not waited for": func(b *bench) {
			b.asUnit().asleep()
			delete(b.workloads, "cron")
			b.after(time.Hour).call("web").podsFollow().has("api=2 retired=0 web=3 worker=4").says("awake")
			if b.stored("web").Phase != "" {
				b.t.Errorf("it still has %+v", b.stored("web"))
			}
		},
		"it stays up while the nodes cannot be told its pods": func(b *bench) {
			b.asUnit().denied["placeholders"] = true
			b.after(time.Hour)
			if !strings.Contains(fmt.Sprint(b.log), string(SleepRefused)) {
				b.t.Errorf("there is no Warning in %v", b.log)
			}
			b.has(unitUp)
		},
		"its members are held as packets": func(b *bench) {
			b.asUnit().asleep()
			if got := b.services["web"].Annotations[prefix+"hold-chosen"]; got != "packet" {
				b.t.Errorf("got %q", got)
			}
		},
	})
}

func TestTheNodesAreToldWhatAHeadlessServiceLeadsTo(t *testing.T) {
	b := newBench(t).asUnit()
	b.addHeadless("peers", "worker")
	b.setPorts("peers", "sql", "metrics")
	b.addHeadless("grpc", "api")
	o := b.objects()
	o.Slices = append(o.Slices, group.OfSlice(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "peers", corev1.IsHeadlessService: ""}},
		Ports:      []discoveryv1.EndpointPort{{Name: new("sql"), Port: new(int32(5432))}, {Name: new("metrics"), Port: new(int32(9187))}},
	}))
	var got []string
	for _, a := range Decide(Input{Objects: o, Limits: limits, Now: b.now}, Machines{}).Outcomes[0].Actions {
		if write, ok := a.Request.(request.WriteSlice); ok {
			for _, p := range write.Slice.Ports {
				got = append(got, *p.Name)
			}
			for _, e := range write.Slice.Endpoints {
				got = append(got, fmt.Sprint(e.Addresses, *e.Conditions.Serving))
			}
		}
	}
	if want := "[tcp-5432 [10.244.1.1] true [10.244.1.4] false [10.244.1.5] true]"; fmt.Sprint(got) != want {
		t.Errorf("got  %v\nwant %s", got, want)
	}
}

// BenchmarkDecidingForAUnit has 200 Services, and 50 workloads with none, that sleep.
func BenchmarkDecidingForAUnit(b *testing.B) {
	unit := newBench(b).asUnit()
	for i := range 198 {
		unit.addApp(fmt.Sprint("app", i), 1, "idle-after=")
		unit.scale(fmt.Sprint("worker", i%47), 1)
	}
	unit.asleep()
	in := Input{Objects: unit.objects(), Limits: limits, Fleet: unit.fleet(), Now: unit.now}
	for b.Loop() {
		if spec := Decide(in, unit.machines).Outcomes[0].Record.Spec; spec.Phase != record.Asleep || len(spec.Restore) < 240 {
			b.Fatalf("it is %s, with %d counts", spec.Phase, len(spec.Restore))
		}
	}
}
