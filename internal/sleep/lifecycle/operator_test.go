package lifecycle

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

const operated = "is controlled by Cache.example.test/main"

func (b *bench) giveToOperator(workloads ...string) {
	for _, name := range workloads {
		b.editWorkload(name, func(w *Workload) { w.Owner = Ref{schema.GroupKind{Group: "example.test", Kind: "Cache"}, "main"} })
	}
}

func TestAnOperatorsWorkloadIsNeverScaled(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"alone, its Service stays awake and names the owner": func(b *bench) {
			b.giveToOperator("web")
			b.after(0).did("SleepRefused", "awake: deployment/web "+operated)
			b.after(time.Hour).command(RequestSleep, "web").has("web=3")
		},
		"under a Namespace's defaults too": func(b *bench) {
			b.underDefaults()
			b.giveToOperator("web")
			b.after(time.Hour).did("", "awake: deployment/web "+operated)
			b.nothingIsWritten()
		},
		"a call does not start what the operator has stopped": func(b *bench) {
			b.giveToOperator("web")
			b.after(0).goDown("web").call("web").after(time.Hour).has("web=0")
		},
		"a Service that selects another workload too stays awake": func(b *bench) {
			b.editWorkload("replica", func(w *Workload) { w.Replicas, w.PodLabels = 1, map[string]string{"app": "web"} })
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
			b.podsFollow().after(time.Hour).has("api=2 cron=1 retired=0 web=0 worker=4").unitSays("asleep")
			want := "[cronjob/cron OPERATED deployment/api OPERATED deployment/worker OPERATED]"
			if got := fmt.Sprint(b.described().Unit.KeptRunning); got != strings.ReplaceAll(want, "OPERATED", operated) {
				b.t.Errorf("the unit keeps running %s", got)
			}
			b.call("web").has(unitUp)
		},
	})
}

func TestAnOwnersNameStaysText(t *testing.T) {
	o := Operated{Ref{deployments, "web"}, Ref{schema.GroupKind{Kind: "Ca\x1b[2Jche"}, "a\nb" + strings.Repeat("c", 1000)}}
	if got := o.String(); strings.ContainsAny(got, "\x1b\n") || len(got) > 400 {
		t.Errorf("got %q", got)
	}
}
