package lifecycle

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const operated = "is controlled by Cache.example.test/main"

func (b *bench) giveToOperator(workloads ...string) {
	for _, name := range workloads {
		b.editWorkload(name, func(w *workload.Workload) {
			w.Owner = ref(schema.GroupKind{Group: "example.test", Kind: "Cache"}, "main")
		})
	}
}

func TestAnOperatorsWorkloadIsNeverScaled(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"alone, its Service stays awake and names the owner": func(b *bench) {
			b.giveToOperator("web")
			b.after(0).did("SleepRefused", "awake: deployment/web "+operated)
			b.after(time.Hour).idle().has("web=3")
		},
		"under a Namespace's defaults too": func(b *bench) {
			b.underDefaults()
			b.giveToOperator("web")
			b.after(time.Hour).did("", "awake: deployment/web "+operated)
			b.inherits("web", "")
		},
		"a call does not start what the operator has stopped": func(b *bench) {
			b.giveToOperator("web")
			b.after(0).goDown("web").call("web").after(time.Hour).has("web=0")
		},
		"a Service that selects another workload too stays awake": func(b *bench) {
			b.editWorkload("replica", func(w *workload.Workload) { w.Replicas, w.PodLabels = 1, map[string]string{"app": "web"} })
			b.giveToOperator("replica")
			b.after(time.Hour).did("SleepRefused", "awake: deployment/replica "+operated)
		},
		"targets allow it, also for a Service that follows": func(b *bench) {
			b.giveToOperator("web")
			b.annotate("web", "targets=deployment/web")
			b.addService("admin", "web")
			b.asleep()
			b.has("web=0").call("admin").has("web=3")
		},
		"one that is asleep already still wakes with its count": func(b *bench) {
			b.asleep()
			b.giveToOperator("web")
			b.call("web").has("web=3").podsFollow().after(time.Hour).has("web=3")
		},
		"in a unit it goes on running, and the rest sleeps": func(b *bench) {
			b.asUnit().giveToOperator("api", "worker", "cron")
			b.asleep()
			b.podsFollow().after(time.Hour).has("api=2 cron=1 retired=0 web=0 worker=4").says("asleep")
			b.says(strings.ReplaceAll("asleep: cronjob/cron KEPT; deployment/api KEPT; deployment/worker KEPT", "KEPT", operated+", so it keeps running"))
			b.call("web").has(unitUp)
		},
	})
}
