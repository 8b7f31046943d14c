package lifecycle

import (
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

func (b *bench) redeploy(name string) *bench {
	b.editWorkload(name, func(w *workload.Workload) { w.Revision++ })
	return b.after(0)
}

// breakImage deploys a template whose pods never become ready.
func (b *bench) breakImage(name string) *bench {
	b.editWorkload(name, func(w *workload.Workload) { w.Revision, w.NoPodReady = w.Revision+1, true })
	return b.after(0)
}

func TestADeployWakes(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"for one idle period": func(b *bench) {
			b.redeploy("web").asleep()
			b.redeploy("web").has("web=3")
			if got := b.recordOfWeb().Status.LastWake.Cause; got != "deployment/web has a new pod template" {
				b.t.Errorf("it woke because %s", got)
			}
			b.podsFollow().after(9 * time.Minute).has("web=3").after(2 * time.Minute).has("web=0")
		},
		"also if no controller was running": func(b *bench) {
			b.redeploy("web").asleep()
			b.restart()
			b.redeploy("web").has("web=3")
		},
		"a new controller alone wakes nothing": func(b *bench) {
			b.redeploy("web").asleep()
			b.restart()
			b.after(time.Hour).has("web=0")
		},
		"a worker's wakes its unit": func(b *bench) {
			b.asUnit().editWorkload("worker", func(w *workload.Workload) { w.Revision = 1 })
			b.asleep()
			b.redeploy("worker").has(unitUp)
		},
		"but not one of a workload that its owner has scaled to zero": func(b *bench) {
			b.asUnit().editWorkload("worker", func(w *workload.Workload) { w.Revision, w.Replicas = 1, 0 })
			b.asleep()
			b.redeploy("worker").has(unitAsleep)
		},
		"one that is never ready stays up, so that no wait for it succeeds at zero": func(b *bench) {
			b.redeploy("web").asleep()
			b.breakImage("web").after(time.Hour).restart()
			b.after(22 * time.Hour).has("web=3").says("awake: no endpoint is ready; deployment/web was deployed during a sleep")
			b.after(2 * time.Hour).has("web=0")
		},
		"so does a worker, which is deployed just after the wake has begun": func(b *bench) {
			b.asUnit().editWorkload("worker", func(w *workload.Workload) { w.Revision = 1 })
			b.redeploy("web").asleep()
			b.redeploy("web").breakImage("worker").podsFollow().after(time.Hour).says("awake: deployment/worker was deployed during a sleep")
			b.editWorkload("worker", func(w *workload.Workload) { w.NoPodReady = false })
			b.after(0).has(unitAsleep)
		},
		"unless Kubernetes has found that it has failed": func(b *bench) {
			b.redeploy("web").asleep()
			b.breakImage("web").editWorkload("web", func(w *workload.Workload) { w.Rollout.Failed = true })
			b.after(time.Hour).has("web=0")
		},
	})
}
