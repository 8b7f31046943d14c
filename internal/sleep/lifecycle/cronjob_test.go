package lifecycle

import (
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// schedule makes the CronJob cron, which has just run.
func (b *bench) schedule(times string, annotations ...string) {
	cron := workload.OfCronJob(&batchv1.CronJob{
		ObjectMeta: metav1.ObjectMeta{Name: "cron", CreationTimestamp: metav1.NewTime(b.now), Annotations: changesOf(annotations)},
		Spec:       batchv1.CronJobSpec{Schedule: times},
	})
	b.editWorkload("cron", func(w *workload.Workload) { *w = *cron })
}

func TestCronJobs(t *testing.T) {
	const nightly, scheduled = "0 3 * * *", "api=0 cron=1 retired=0 web=0 worker=0"
	runOnBench(t, map[string]func(*bench){
		"a unit is up in time for a run, and sleeps again after it": func(b *bench) {
			b.asUnit().schedule(nightly)
			b.asleep()
			b.runTo(1, 1, 2, 58).has(scheduled)
			b.after(time.Minute).has(unitUp).podsFollow().says("awake: cronjob/cron is about to run")
			b.after(time.Minute).schedule(nightly)
			b.add(workload.Job, "job", 1)
			b.after(time.Hour).says("awake: job/job is running")
			delete(b.workloads, "job")
			b.after(0).has(scheduled)
		},
		"one that runs all the time keeps it up, and names the remedies": func(b *bench) {
			b.asUnit().schedule("*/5 * * * *")
			b.after(time.Hour).has(unitUp).says("awake: cronjob/cron is about to run; to skip its runs during a sleep, set wakeproxy.io/cronjobs: suspend")
		},
		"one that is left out wakes nothing": func(b *bench) {
			b.asUnit().schedule("*/5 * * * *", "idle-after=never")
			b.after(time.Hour).has(scheduled)
		},
		"the Namespace can have them suspended": func(b *bench) {
			b.asUnit().schedule(nightly)
			b.annotateNamespace("cronjobs=suspend")
			b.asleep()
			b.after(24 * time.Hour).has(unitAsleep)
		},
		"but for one that says otherwise": func(b *bench) {
			b.asUnit().schedule(nightly, "cronjobs=run")
			b.annotateNamespace("cronjobs=suspend")
			b.asleep()
			b.has(scheduled).runTo(1, 1, 3, 0).has(unitUp)
		},
		"one that a sleep has suspended is resumed once that is no longer wanted": func(b *bench) {
			b.asUnit().asleep()
			b.annotateWorkload("cron")
			b.after(0).has(unitUp).podsFollow().after(time.Hour).has(scheduled)
		},
		"a Job's pod is not listed, and so is held, until every member has begun to wake": func(b *bench) {
			b.asUnit().asleep()
			b.denied["service/api"] = true
			b.add(workload.Job, "job", 1)
			b.otherPods = append(b.otherPods, podOf(ref(workload.Job, "job"), "10.244.2.1"))
			b.after(0).lists("")
			clear(b.denied)
			b.after(time.Minute).lists("10.244.2.1")
		},
	})
}
