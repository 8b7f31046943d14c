package lifecycle

import (
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

func TestKEDA(t *testing.T) {
	web := ref(workload.Deployment, "web")
	runOnBench(t, map[string]func(*bench){
		"it is paused before the scaling down, and resumed before the scaling up": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web})
			b.after(0).did(settles+", keda to 0, "+sleeps, "asleep")
			clear(b.ready)
			b.call("web").did("keda to 1, web: waking, web to 3, Waking", "waking")
		},
		"one that cannot be paused calls the sleep off": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web})
			b.denied["keda"] = true
			b.after(time.Minute).has("keda=1 web=3")
		},
		"it is resumed if the Service goes": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web})
			b.asleep()
			delete(b.services, "web")
			b.after(0).has("keda=1 web=3")
		},
		"and at the wake of a Service that has lost its state and its record": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web})
			b.asleep()
			b.addService("web", "web", "idle-after=10m")
			b.forget().after(time.Minute).has("keda=0 web=0").call("web").has("keda=1 web=1")
		},
		"our mark goes from a pause that has become its owner's": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web, Pinned: true, StaleMark: true})
			b.after(time.Hour).did("SleepRefused, keda: -mark", "awake")
		},
		"its owner's pause keeps the workload up": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web, Pinned: true})
			b.after(time.Hour).did("SleepRefused", "awake: scaledobject/keda is paused by its owner")
		},
		"or down": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web})
			b.scale("keda", 0)
			b.scale("web", 0)
			b.podsFollow().has("keda=0 web=0").call("web").did("WakeRefused", "down")
			b.addScaler(workload.Scaler{Target: web, Pinned: true})
			b.after(time.Hour).call("web").has("keda=1 web=0")
		},
		"one that goes to zero by itself would undo a wake": func(b *bench) {
			b.addScaler(workload.Scaler{Target: web, GoesToZero: true})
			b.after(time.Hour).did("SleepRefused", "awake: scaledobject/keda scales deployment/web to zero by itself")
		},
		"but may, for a unit's worker": func(b *bench) {
			b.asUnit().addScaler(workload.Scaler{Target: ref(workload.Deployment, "worker"), GoesToZero: true})
			b.scale("worker", 0)
			b.asleep()
			b.has("api=0 cron=0 keda=0 retired=0 web=0 worker=0").call("web").has("api=2 cron=1 keda=1 retired=0 web=3 worker=0")
		},
	})
}
