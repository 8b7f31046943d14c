package lifecycle

import (
	"fmt"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

func (b *bench) webSaved(want string) {
	b.t.Helper()
	status := b.recordOfWeb().Status
	asleep := time.Duration(status.Savings.End(b.now).AsleepSeconds) * time.Second
	if got := fmt.Sprintf("%v, %d wakes, %v, observed %v", asleep, status.Savings.Wakes, status.Frees, status.Savings.Observed); got != want {
		b.t.Errorf("at %v:\ngot  %s\nwant %s", b.now.Sub(start), got, want)
	}
}

func (b *bench) withRequests() {
	for name, w := range b.workloads {
		if w.PodLabels != nil {
			b.editWorkload(name, func(w *workload.Workload) { w.Requests = record.Resources{Pods: 1, MilliCPU: 100, MemoryBytes: 1000} })
		}
	}
}

func TestSavings(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"each sleep counts from the scaling down to the call, whoever leads": func(b *bench) {
			b.withRequests()
			b.after(0).podsFollow().after(time.Hour).webSaved("1h0m0s, 0 wakes, {3 300 3000}, observed false")
			b.restart()
			b.call("web").after(time.Minute).podsFollow().after(9 * time.Minute).webSaved("1h0m0s, 1 wakes, {3 300 3000}, observed false")
			b.after(time.Minute).podsFollow().after(time.Hour).webSaved("2h0m0s, 1 wakes, {3 300 3000}, observed false")
			if got, want := b.services["web"].Annotations[annotation.SavingsKey], `{"asleepSeconds":3600,"wakes":1,"asleepSince":"2026-01-01T01:11:00Z","wakeMillis":60000}`; got != want {
				b.t.Errorf("got  %s\nwant %s", got, want)
			}
		},
		"a sleep that is called off is none": func(b *bench) {
			b.withRequests()
			b.settling()
			b.call("web").after(time.Minute).webSaved("0s, 0 wakes, {3 300 3000}, observed false")
		},
		"a unit counts each workload once": func(b *bench) {
			b.asUnit().withRequests()
			b.asleep()
			b.webSaved("1m0s, 0 wakes, {9 900 9000}, observed false")
		},
		"one that is observed only records": func(b *bench) {
			b.withRequests()
			b.annotate("web", "idle-after=", "hold=", "observe=true")
			b.after(time.Hour).did("web: +savings", "awake: it is only observed, and would have been asleep since 2026-01-01T00:00:00Z")
			b.nodes["node1"].silent = true
			b.restart()
			b.after(time.Hour).call("web").idle().did("SleepRefused, web: -phase", "awake")
			b.nodes["node1"].silent = false
			b.used["web"] = true
			b.after(time.Hour).did("web: +savings", "awake: used on node")
			b.webSaved("2h0m0s, 1 wakes, {3 300 3000}, observed true")
			b.annotate("web", "observe=", "idle-after=10m")
			b.after(0).webSaved("0s, 0 wakes, {3 300 3000}, observed false")
		},
		"a unit that is observed would wake as one": func(b *bench) {
			b.asUnit().annotateNamespace("observe=true")
			b.withRequests()
			b.after(time.Hour).has(unitUp).used["api"] = true
			b.after(time.Hour).webSaved("1h0m0s, 1 wakes, {9 900 9000}, observed true")
		},
		"to observe one that sleeps wakes it": func(b *bench) {
			b.asleep()
			b.annotateNamespace("observe=true")
			b.after(0).podsFollow().after(time.Hour).has("web=3")
		},
		"one that has opted in by itself is still woken": func(b *bench) {
			b.annotateNamespace("observe=true")
			b.after(time.Hour).has("web=3").scale("web", 0)
			b.podsFollow().call("web").has("web=3")
		},
		"one that is observed keeps a shared workload up": func(b *bench) {
			b.addService("admin", "web", "observe=true")
			b.after(time.Hour).has("web=3").did("", "awake: it is only observed")
		},
	})
}
