package lifecycle

import (
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const hasData = " may have data in the emptyDir cart, at /data"

func (b *bench) giveLocalData(name string) {
	b.editWorkload(name, func(w *workload.Workload) { w.LocalData.Where = "the emptyDir cart, at /data" })
}

func TestLocalData(t *testing.T) {
	const remedy = "; use a PersistentVolumeClaim, or set wakeproxy.io/local-data: discard"
	runOnBench(t, map[string]func(*bench){
		"it keeps its Service awake, even if that is asked to sleep": func(b *bench) {
			b.giveLocalData("web")
			b.after(time.Hour).did("SleepRefused", "awake: deployment/web"+hasData+remedy)
			b.idle().after(time.Hour).has("web=3")
		},
		"under a Namespace's defaults too, which says why": func(b *bench) {
			b.underDefaults()
			b.giveLocalData("web")
			b.after(time.Hour).did("", "awake: deployment/web"+hasData+remedy)
		},
		"in a unit it keeps running, and the rest sleeps": func(b *bench) {
			b.asUnit().giveLocalData("api")
			b.asleep()
			b.podsFollow().has("api=2 cron=0 retired=0 web=0 worker=0").says("asleep: deployment/api" + hasData + ", so it keeps running" + remedy)
			b.call("web").has(unitUp)
		},
		"outside use of its Service keeps the unit up, and wakes it": func(b *bench) {
			b.asUnit().giveLocalData("api")
			b.used["api"] = true
			b.after(time.Hour).has(unitUp).says("awake: Service api: used on node node1")
			b.inherits("api", `{"idle-after":"10m","observe":"true","together":"true"}`)
			clear(b.used)
			b.after(0).podsFollow().has("api=2 cron=0 retired=0 web=0 worker=0")
			b.used["api"] = true // as the last packets of the unit's own pods are
			b.after(2 * time.Minute).has("api=2 cron=0 retired=0 web=0 worker=0")
			b.after(2 * time.Minute).has(unitUp)
		},
		"its owner can keep what the pod template would let go": func(b *bench) {
			b.editWorkload("web", func(w *workload.Workload) { w.LocalData = workload.LocalData{Where: "there", MayGo: true} })
			b.annotate("web", "local-data=keep")
			b.after(time.Hour).has("web=3").annotate("web", "local-data=")
			b.after(0).has("web=0")
		},
		"a ReplicaSet speaks for a kind that is not watched": func(b *bench) {
			b.scale("rollout", 2)
			b.annotate("web", "targets=rollout/rollout")
			b.add(workload.ReplicaSet, "set", 2)
			b.editWorkload("set", func(w *workload.Workload) { w.Owner = ref(rollouts, "rollout") })
			b.giveLocalData("set")
			b.after(time.Hour).has("rollout=2 set=2 web=3").says("awake: rollout/rollout" + hasData)
		},
		"what something else has scaled down is still woken": func(b *bench) {
			b.giveLocalData("web")
			b.goDown("web").call("web").has("web=3")
		},
	})
}

func TestWhoMaySayThatDataCanGo(t *testing.T) {
	const discard, keep = "local-data=discard", "local-data=keep"
	for name, c := range map[string]struct {
		workload, service, otherService, namespace string
		want                                       string
	}{
		"the workload":                     {workload: discard, want: "web=0"},
		"the Service":                      {service: "local-data= Discard ", want: "web=0"},
		"the Namespace":                    {namespace: discard, want: "web=0"},
		"a workload overrules its Service": {workload: keep, service: discard, want: "web=3"},
		"a Service its Namespace":          {service: keep, namespace: discard, want: "web=3"},
		"Services that disagree":           {service: keep, otherService: discard, want: "web=3"},
		"a bad value":                      {namespace: "local-data=true", want: "web=3"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			b.underDefaults(c.namespace)
			b.giveLocalData("web")
			b.annotate("web", c.service)
			b.addService("admin", "web", c.otherService)
			b.annotateWorkload("web", strings.Fields(c.workload)...)
			b.after(time.Hour).has(c.want)
		})
	}
}

func TestPodsThatAskNotToBeDisrupted(t *testing.T) {
	const key = "karpenter.sh/do-not-disrupt"
	runOnBench(t, map[string]func(*bench){
		"by their template, they keep their Service awake": func(b *bench) {
			b.editWorkload("web", func(w *workload.Workload) { w.DoNotDisrupt = key })
			b.after(time.Hour).did("SleepRefused", "awake: the pods of deployment/web ask not to be disrupted, by "+key+"; remove that annotation")
		},
		"and keep running while their unit sleeps": func(b *bench) {
			b.asUnit().editWorkload("worker", func(w *workload.Workload) { w.DoNotDisrupt = key })
			b.after(time.Hour).has("api=0 cron=0 retired=0 web=0 worker=4").says("asleep: the pods of deployment/worker ask not to be disrupted")
		},
		"one running pod keeps its group awake for as long as it asks": func(b *bench) {
			b.otherPods = append(b.otherPods, podOf(ref(workload.Deployment, "web"), "10.244.2.1"))
			b.otherPods[0].DoNotDisrupt = key
			b.after(time.Hour).did("", "awake: pod web-10.244.2.1 asks not to be disrupted, by "+key)
			b.otherPods = nil
			b.after(time.Minute).has("web=0")
		},
		"but not a pod of another workload": func(b *bench) {
			b.otherPods = append(b.otherPods, podOf(ref(workload.Deployment, "other"), "10.244.2.1"))
			b.otherPods[0].DoNotDisrupt = key
			b.after(0).has("web=0")
		},
	})
}

func TestAnnotationsOnWorkloads(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"never counts in any spelling": func(b *bench) {
			b.asUnit().annotateWorkload("worker", "idle-after= Never")
			b.after(time.Hour).has("api=0 cron=0 retired=0 web=0 worker=4")
		},
		"a window wakes the group, and keeps it up": func(b *bench) {
			b.asUnit().annotateWorkload("worker", "awake=Thu 08:00-19:00 UTC")
			b.asleep()
			b.has(unitAsleep).after(8 * time.Hour).podsFollow().after(time.Hour).has(unitUp).says("awake: the window of deployment/worker is open until Thu 19:00 UTC")
			b.after(10 * time.Hour).has(unitAsleep)
		},
		"also that of a CronJob which runs on time": func(b *bench) {
			b.asUnit().annotateWorkload("cron", "awake=Mon-Sun 00:00-24:00 UTC")
			b.after(time.Hour).has(unitUp).says("awake: the window of cronjob/cron is open")
		},
		"one that is misspelt keeps the group up with a Warning, and wakes it": func(b *bench) {
			b.asUnit().asleep()
			b.annotateWorkload("worker", "idle-afer=never")
			b.after(0).podsFollow().after(time.Hour).has(unitUp).mentions("deployment/worker", "did you mean wakeproxy.io/idle-after?")
		},
		"so does one with a bad value": func(b *bench) {
			b.annotateWorkload("web", "awake=by day")
			b.after(time.Hour).has("web=3").mentions("deployment/web: annotation wakeproxy.io/awake has the value")
		},
		"and one that is out of place": func(b *bench) {
			b.annotateWorkload("web", "paused=true")
			b.after(time.Hour).has("web=3").mentions("it belongs on a Service or a Namespace")
		},
		"whoever opts in a workload, and not its Service, is told": func(b *bench) {
			b.annotate("web", "idle-after=", "hold=")
			b.annotateWorkload("web", "idle-after=10m")
			b.after(time.Hour).has("web=3").mentions("a duration belongs on its Service or Namespace")
		},
		"a copy of the Service's does no harm": func(b *bench) {
			b.annotateWorkload("web", "idle-after=10m", "hold=relay")
			b.after(0).has("web=0")
		},
		"unless it says something else": func(b *bench) {
			b.annotateWorkload("web", "idle-after=24h")
			b.after(time.Hour).has("web=3")
		},
	})
}
