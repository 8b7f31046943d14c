package lifecycle

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

func (b *bench) saved(s Status, want string) {
	b.t.Helper()
	if got := fmt.Sprintf("%v, %d wakes, %v, observed %v", s.TimeAsleep, s.Wakes, s.Frees, s.Observed); got != want {
		b.t.Errorf("at %v:\ngot  %s\nwant %s", b.now.Sub(start), got, want)
	}
}

func (b *bench) webSaved(want string) {
	b.t.Helper()
	b.saved(b.described().Services[0], want)
}

func (b *bench) withRequests() {
	for name, w := range b.workloads {
		if w.PodLabels != nil {
			b.editWorkload(name, func(w *Workload) { w.Requests = Resources{1, 100, 1000} })
		}
	}
}

func TestSavings(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"each sleep counts from the scaling down to the call, whoever leads": func(b *bench) {
			b.withRequests()
			b.after(0).podsFollow().after(time.Hour).webSaved("1h0m0s, 0 wakes, {3 300 3000}, observed false")
			b.memory = Memory{}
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
			b.saved(*b.described().Unit, "1m0s, 0 wakes, {9 900 9000}, observed false")
		},
		"one that is observed only records": func(b *bench) {
			b.withRequests()
			b.annotate("web", "idle-after=", "hold=", "observe=true")
			b.after(time.Hour).did("web: +savings", "awake: it is only observed, and would have been asleep since 2026-01-01T00:00:00Z")
			b.nodes["node1"].silent = true
			b.memory = Memory{}
			b.after(time.Hour).call("web").command(RequestSleep, "web").did("Service shop/web cannot sleep: it is only observed, by the annotation wakeproxy.io/observe", "awake")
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
			b.after(time.Hour).saved(b.described().Services[1], "1h0m0s, 1 wakes, {3 300 3000}, observed true")
			b.saved(*b.described().Unit, "1h0m0s, 1 wakes, {9 900 9000}, observed true")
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
			b.after(time.Hour).has("web=3").did("", "awake: Service admin needs it, and is only observed")
		},
	})
}

func TestRequestsOfAPod(t *testing.T) {
	var pod corev1.PodSpec
	err := yaml.Unmarshal([]byte(`
initContainers:
  - {name: migrate, resources: {requests: {cpu: 100m}}}
  - {name: sidecar, restartPolicy: Always, resources: {requests: {cpu: 50m, memory: 1Ki}}}
containers:
  - {name: app, resources: {requests: {cpu: 200m}, limits: {cpu: "2", memory: 2Ki}}}`), &pod)
	if got, want := requestsOf(&pod), (Resources{1, 250, 3072}); err != nil || got != want {
		t.Errorf("got %v, want %v (%v)", got, want, err)
	}
}
