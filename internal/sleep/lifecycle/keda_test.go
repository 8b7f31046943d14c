package lifecycle

import (
	"fmt"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	byCPU   = "{type: cpu}"
	byQueue = "{type: rabbitmq}"
)

// addScaler makes the ScaledObject keda, whose trigger is quiet.
func (a *api) addScaler(target, trigger string, least int) {
	a.merge("keda", fmt.Sprintf(`{apiVersion: keda.sh/v1alpha1, kind: ScaledObject, spec: {scaleTargetRef: {name: %s}, minReplicaCount: %d, triggers: [%s]}}`, target, least, trigger))
	if trigger != byCPU {
		a.trigger(false)
	}
}

func (a *api) trigger(active bool) {
	a.merge("keda", fmt.Sprintf(`status: {triggersActivity: {s0-queue: {isActive: %v}}}`, active))
}

func (a *api) annotateScaler(annotations string) {
	a.merge("keda", "metadata: {annotations: {"+annotations+"}}")
}

func TestKEDAWithOnlyCPUTriggers(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"it is paused before the scaling down, and resumed before the scaling up": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.after(0).did(settles+", keda to 0, "+sleeps, "asleep")
			b.holds(b.t, "keda", "map[autoscaling.keda.sh/paused-replicas:0 wakeproxy.io/paused-for-sleep:true]")
			clear(b.ready)
			b.call("web").did("keda to 1, web: waking, web to 3, Waking", "waking")
			b.holds(b.t, "keda", "map[]")
		},
		"one that cannot be paused calls the sleep off": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.denied["keda"] = true
			b.after(time.Minute).has("keda=1 web=3")
		},
		"it is resumed if the Service goes": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.asleep()
			delete(b.services, "web")
			b.after(0).has("keda=1 web=3")
		},
		"and at the wake of a Service that has lost its state and its record": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.asleep()
			b.addService("web", "web", "idle-after=10m")
			b.forget().after(time.Minute).has("keda=0 web=0").call("web").has("keda=1 web=1")
		},
		"our mark goes from a pause that has become its owner's": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.annotateScaler(`autoscaling.keda.sh/paused-replicas: "2", wakeproxy.io/paused-for-sleep: "true"`)
			b.after(time.Hour).did("SleepRefused, keda tidied", "awake")
			b.holds(b.t, "keda", "map[autoscaling.keda.sh/paused-replicas:2]")
		},
		"its owner's pause keeps the workload up": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.annotateScaler(`autoscaling.keda.sh/paused: "true"`)
			b.after(time.Hour).did("SleepRefused", "awake: scaledobject/keda is paused by its owner")
		},
		"or down": func(b *bench) {
			b.addScaler("web", byCPU, 1)
			b.annotateScaler(`autoscaling.keda.sh/paused-replicas: "0"`)
			b.scale("web", 0)
			b.podsFollow().has("keda=0 web=0").call("web").did("WakeRefused", "down")
			b.annotateScaler(`autoscaling.keda.sh/paused-replicas: null, autoscaling.keda.sh/paused: "true"`)
			b.after(time.Hour).call("web").has("keda=1 web=0")
		},
	})
}

func TestKEDAWithTriggers(t *testing.T) {
	const forced = `map[autoscaling.keda.sh/force-activation:true status.wakeproxy.io/previous:{"autoscaling.keda.sh/force-activation":null}]`
	runOnBench(t, map[string]func(*bench){
		"with a minimum of 0 it keeps a pod while the Service is awake, and none while it sleeps": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.used["web"] = true
			b.after(time.Hour).holds(b.t, "keda", forced)
			clear(b.used)
			b.after(time.Hour).podsFollow().has("keda=0 web=0").holds(b.t, "keda", "map[]")
			b.call("web").did("keda to 1, web: waking, web to 3, Waking", "waking")
			b.holds(b.t, "keda", forced)
		},
		"a connection starts what KEDA had taken to zero, and it stays up": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.scale("web", 0)
			b.podsFollow().after(time.Hour).has("keda=0 web=0").call("web").has("keda=1 web=1")
			b.podsFollow().after(9 * time.Minute).has("keda=1 web=1").after(2 * time.Minute).has("keda=0 web=0")
		},
		"an active trigger keeps it up, and so does the idle time after that": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.trigger(true)
			b.after(time.Hour).idle().has("keda=1 web=3").says("awake: scaledobject/keda wants pods for deployment/web")
			b.trigger(false)
			b.after(9 * time.Minute).has("keda=1 web=3").after(2 * time.Minute).has("keda=0 web=0")
		},
		"KEDA may end each sleep, and that is no fight": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			for range 2 * fightLength {
				b.after(11*time.Minute).podsFollow().has("keda=0 web=0").scale("web", 1)
				b.podsFollow().has("keda=1 web=1")
			}
			if got := b.recordOfWeb().Status.LastWake.Cause; got != "scaledobject/keda has started deployment/web" {
				b.t.Errorf("it woke because %s", got)
			}
		},
		"it is no longer forced once the Service has gone": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.used["web"] = true
			b.after(0).holds(b.t, "keda", forced)
			delete(b.services, "web")
			b.restart()
			b.after(0).holds(b.t, "keda", "map[]")
		},
		"its owner's forced activation stays, and keeps it up": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.annotateScaler(`autoscaling.keda.sh/force-activation: "true"`)
			b.after(time.Hour).says("awake: scaledobject/keda wants pods")
			delete(b.services, "web")
			b.after(0).holds(b.t, "keda", "map[autoscaling.keda.sh/force-activation:true]")
		},
		"a KEDA that does not show each trigger is left alone": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.merge("keda", "status: null")
			b.after(time.Hour).did("SleepRefused", "awake: scaledobject/keda scales deployment/web to zero by itself, and its status does not show each trigger")
		},
		"with a minimum of 1 it gets an idle count, and goes on listening": func(b *bench) {
			b.asUnit().addScaler("worker", byQueue, 1)
			b.asleep()
			b.holds(b.t, "keda", `map[status.wakeproxy.io/previous:{"spec.idleReplicaCount":null}] idleReplicaCount=0`, "idleReplicaCount")
			b.scale("worker", 1)
			b.after(0).has("api=2 cron=1 keda=1 retired=0 web=3 worker=1").holds(b.t, "keda", "map[] idleReplicaCount=<nil>", "idleReplicaCount")
		},
		"a unit waits for KEDA to stop its worker, and wakes when KEDA starts it": func(b *bench) {
			b.asUnit().addScaler("worker", byQueue, 0)
			b.after(time.Hour).says("awake: scaledobject/keda has yet to scale deployment/worker to zero")
			b.scale("worker", 0)
			b.asleep()
			b.has("api=0 cron=0 keda=0 retired=0 web=0 worker=0").scale("worker", 1)
			b.after(0).has("api=2 cron=1 keda=0 retired=0 web=3 worker=1").holds(b.t, "keda", "map[]")
		},
		"the copies of our marks on KEDA's own HPA are left alone": func(b *bench) {
			b.merge("hpa", `{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, spec: {minReplicas: 1}, metadata: {
				annotations: {status.wakeproxy.io/previous: "{}"}, ownerReferences: [{apiVersion: keda.sh/v1alpha1, kind: ScaledObject, name: keda, controller: true}]}}`)
			b.after(time.Hour).holds(b.t, "hpa", "map[status.wakeproxy.io/previous:{}]")
		},
		"an old value of the wrong type is a stale mark": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.annotateScaler(`autoscaling.keda.sh/force-activation: "true", status.wakeproxy.io/previous: '{"autoscaling.keda.sh/force-activation":5}'`)
			b.after(0).holds(b.t, "keda", "map[autoscaling.keda.sh/force-activation:true]")
		},
		"an active formula keeps it up, though no single trigger shows that": func(b *bench) {
			b.asUnit().addScaler("worker", byQueue, 1)
			b.merge("keda", `{spec: {advanced: {scalingModifiers: {formula: a, target: "1"}}}, status: {conditions: [{type: Active, status: "True", reason: ScalerActive}]}}`)
			b.after(time.Hour).replicasAre("worker", 4)
		},
		"and with a minimum of 0, a formula is left to KEDA": func(b *bench) {
			b.addScaler("web", byQueue, 0)
			b.merge("keda", `{spec: {advanced: {scalingModifiers: {formula: a, target: "1"}}}, status: {conditions: [{type: Active, status: "True", reason: ScalerActive}]}}`)
			b.after(time.Hour).replicasAre("web", 3)
		},
		"so is a Service with only unidle": func(b *bench) {
			b.annotate("web", "idle-after=", "unidle=true")
			b.addScaler("web", byQueue, 0)
			b.after(3*time.Hour).holds(b.t, "keda", "map[]")
		},
		"or one that is observed": func(b *bench) {
			b.annotate("web", "observe=true")
			b.addScaler("web", byQueue, 0)
			b.after(time.Hour).holds(b.t, "keda", "map[]")
		},
		"or a workload that may not sleep": func(b *bench) {
			b.editWorkload("web", func(w *workload.Workload) { w.LocalData.Where = "the emptyDir data" })
			b.addScaler("web", byQueue, 0)
			b.after(3*time.Hour).holds(b.t, "keda", "map[]")
		},
		"our idle count goes once the workload runs, though the state is lost": func(b *bench) {
			b.addScaler("web", byQueue, 1)
			b.asleep()
			b.addService("web", "web", "idle-after=10m")
			b.forget().after(time.Minute).scale("web", 1)
			b.used["web"] = true
			b.podsFollow().after(time.Hour).holds(b.t, "keda", "map[] idleReplicaCount=<nil>", "idleReplicaCount")
		},
		"it keeps a pod of a kind that is not watched too": func(b *bench) {
			b.scale("rollout", 2)
			b.editWorkload("web", func(w *workload.Workload) { w.Owner = ref(rollouts, "rollout") })
			b.addScaler("rollout, kind: Rollout, apiVersion: example.com/v1", byQueue, 0)
			b.used["web"] = true
			b.after(time.Hour).replicasAre("keda", 1)
		},
		"a pause that an earlier release has made ends, since it hears no trigger": func(b *bench) {
			b.asUnit().addScaler("worker", byCPU, 1)
			b.asleep()
			b.addScaler("worker", byQueue, 0)
			b.after(0).podsFollow().after(time.Minute).has("api=2 cron=1 keda=0 retired=0 web=3 worker=4").holds(b.t, "keda", "map[]")
		},
	})
}

func TestAnHPAThatGoesToZero(t *testing.T) {
	const hpa = `{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, spec: {minReplicas: 0, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}`
	const wantsNone = `status: {desiredReplicas: 1, conditions: [{type: ScalingLimited, status: "True", reason: TooFewReplicas}]}`
	runOnBench(t, map[string]func(*bench){
		"it keeps a pod while the Service is awake, and takes the last one away itself": func(b *bench) {
			b.merge("hpa", hpa)
			b.merge("hpa", "status: {desiredReplicas: 3}")
			b.after(time.Hour).says("awake: horizontalpodautoscaler/hpa wants pods for deployment/web")
			b.holds(b.t, "hpa", `map[status.wakeproxy.io/previous:{"spec.minReplicas":0}] minReplicas=1`, "minReplicas")
			b.merge("hpa", wantsNone)
			b.scale("web", 1)
			b.after(10*time.Minute + 15*time.Second).has("hpa=0 web=1").says("settling")
			b.holds(b.t, "hpa", "map[] minReplicas=0", "minReplicas")
			b.scale("web", 0)
			b.podsFollow().says("asleep")
			b.call("web").has("hpa=1 web=1")
		},
		"one with a minimum of 1 is never written": func(b *bench) {
			b.merge("hpa", hpa)
			b.merge("hpa", "spec: {minReplicas: 1}")
			b.after(0).did(settles+", "+sleeps, "asleep")
		},
	})
}
