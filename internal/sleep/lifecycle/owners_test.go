package lifecycle

import (
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

var (
	postgres = ref(schema.GroupKind{Group: "postgresql.cnpg.io", Kind: "Cluster"}, "db")
	pooler   = ref(schema.GroupKind{Group: "postgresql.cnpg.io", Kind: "Pooler"}, "pool")
	argo     = ref(schema.GroupKind{Group: "argoproj.io", Kind: "Rollout"}, "argo")
	queue    = ref(schema.GroupKind{Group: "example.test", Kind: "Queue"}, "queue")
)

// withPostgres replaces web by a Cluster of one instance, whose Service for writes has the name web.
func (b *bench) withPostgres() *bench {
	clear(b.workloads)
	b.merge("db", `{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, spec: {instances: 1, resources: {requests: {cpu: 500m}}}, status: {phase: Cluster in healthy state}}`)
	b.selectBy("web", map[string]string{"cnpg.io/cluster": "db", "cnpg.io/instanceRole": "primary"}, "idle-after=10m")
	b.selectBy("db-ro", map[string]string{"cnpg.io/cluster": "db", "cnpg.io/instanceRole": "replica"})
	b.podOwners["web"] = postgres
	return b
}

func (b *bench) withPooler() *bench {
	b.merge("pool", `{apiVersion: postgresql.cnpg.io/v1, kind: Pooler, spec: {instances: 2, cluster: {name: db}}}`)
	b.editWorkload("bouncer", func(w *workload.Workload) {
		w.Replicas, w.Owner, w.LocalData.Where = 2, pooler, "the emptyDir scratch-data"
	})
	b.addService("pool", "bouncer")
	b.ready["bouncer"] = true
	return b
}

// hibernated lets the group go to sleep, and the operator do its part.
func (b *bench) hibernated() *bench {
	b.after(11 * time.Minute)
	b.merge("db", `status: {conditions: [{type: cnpg.io/hibernation, status: "True"}]}`)
	clear(b.podOwners)
	b.asleep()
	return b
}

func TestCloudNativePG(t *testing.T) {
	runOnBench(t, map[string]func(*bench){
		"a Cluster hibernates, and gets its old value back": func(b *bench) {
			b.withPostgres().merge("db", `metadata: {annotations: {cnpg.io/hibernation: "off"}}`)
			b.hibernated().holds(b.t, "db", `map[cnpg.io/hibernation:on status.wakeproxy.io/previous:{"cnpg.io/hibernation":"off"}]`)
			if got := b.recordOfWeb().Status.Frees.MilliCPU; got != 500 {
				b.t.Errorf("it frees %dm", got)
			}
			b.restart()
			b.call("web").holds(b.t, "db", "map[cnpg.io/hibernation:off]")
		},
		"the Service of its replicas, which has no endpoint, does not hold up a wake": func(b *bench) {
			b.withPostgres().hibernated().call("web").says("waking")
			b.podOwners["web"] = postgres
			b.after(0).says("awake: Service db-ro: it woke")
			if len(b.placeholders) > 0 {
				b.t.Errorf("there are still slices: %v", b.placeholders)
			}
		},
		"but with two instances that Service is held until the replica is up": func(b *bench) {
			b.withPostgres().merge("db", "spec: {instances: 2}")
			b.podOwners["db-ro"] = postgres
			b.hibernated().call("web")
			b.podOwners["web"] = postgres
			b.after(time.Second)
			if !b.stored("db-ro").Idled() {
				b.t.Errorf("db-ro has no endpoint, and is released; %d placeholders", len(b.placeholders))
			}
		},
		"one that does not stop is told of": func(b *bench) {
			b.withPostgres().after(11 * time.Minute).says("asleep: cluster/db has not stopped yet")
			b.log = nil
			b.after(stopTime).did("StillRunning", "asleep")
		},
		"a wake lets a hibernation finish first, but does not wait long": func(b *bench) {
			b.withPostgres().annotate("web", "idle-after=48h")
			b.after(0).idle().call("web").after(10 * time.Second).has("db=0")
			b.merge("db", `status: {conditions: [{type: cnpg.io/hibernation, status: "True"}]}`)
			b.after(0).has("db=1").merge("db", "status: {conditions: null}")
			b.after(time.Minute).idle().call("web").after(stopWait + time.Second).has("db=1")
		},
		"one that is not healthy stays up": func(b *bench) {
			b.withPostgres().merge("db", "status: {phase: Switchover in progress}")
			b.after(time.Hour).has("db=1").says("awake: cluster/db is in mid-rollout")
		},
		"and so does a replica cluster": func(b *bench) {
			b.withPostgres().merge("db", "spec: {replica: {enabled: true}}")
			b.after(time.Hour).idle().has("db=1").says("awake: cluster/db follows another cluster")
		},
		"one that its owner has hibernated wakes at a connection": func(b *bench) {
			b.withPostgres().merge("db", `metadata: {annotations: {cnpg.io/hibernation: "on"}}`)
			clear(b.podOwners)
			b.after(time.Hour).call("web").holds(b.t, "db", "map[]")
		},
		"a Pooler sleeps with it, and its client waits for the database": func(b *bench) {
			b.withPostgres().withPooler().hibernated().has("bouncer=2 db=0 pool=0").call("pool").has("bouncer=2 db=1 pool=2")
			b.ready["bouncer"] = true
			if b.after(time.Minute); !b.stored("pool").Idled() {
				b.t.Error("the pooler's connections have been released")
			}
			b.podOwners["web"] = postgres
			b.after(0).says("awake")
		},
		"the one annotation may be on the Pooler's Service": func(b *bench) {
			b.withPostgres().withPooler().annotate("web", "idle-after=")
			b.annotate("pool", "idle-after=10m")
			b.hibernated().has("bouncer=2 db=0 pool=0").call("web").has("bouncer=2 db=1 pool=2")
		},
		"it is up for a scheduled backup, and until that has ended": func(b *bench) {
			b.withPostgres().merge("nightly", fmt.Sprintf(`{apiVersion: postgresql.cnpg.io/v1, kind: ScheduledBackup,
				spec: {cluster: {name: db}, schedule: "0 30 2 * * *"}, status: {lastCheckTime: %q}}`, b.now.Format(time.RFC3339)))
			b.hibernated().runTo(1, 1, 2, 28).has("db=0 nightly=1").after(time.Minute).has("db=1 nightly=1")
			b.podOwners["web"] = postgres
			b.merge("backup", `{apiVersion: postgresql.cnpg.io/v1, kind: Backup, spec: {cluster: {name: db}}, status: {phase: running}}`)
			b.after(time.Hour).says("awake: backup/backup is running")
			b.merge("backup", "status: {phase: completed}")
			b.after(0).has("backup=0 db=0 nightly=1")
		},
		"in a unit it sleeps with the rest": func(b *bench) {
			b.withPostgres().withPooler().asUnit().hibernated().has("api=0 bouncer=2 cron=0 db=0 pool=0 retired=0 worker=0")
			b.says("asleep: ")
			if got := b.recordOfWeb().Status.Reason; got != "" {
				b.t.Errorf("the reason is %q", got)
			}
		},
	})
}

const rolloutOfWeb = `{apiVersion: argoproj.io/v1alpha1, kind: Rollout, spec: {replicas: 2, template: {metadata: {labels: {app: web}}, spec: {containers: [{name: c, image: one}]}}}}`

func (b *bench) remembers(service, want string) {
	b.t.Helper()
	if got := b.services[service].Annotations[annotation.Workloads]; got != want {
		b.t.Errorf("%s remembers %q, want %q", service, got, want)
	}
}

func TestArgoRollouts(t *testing.T) {
	lends := func(b *bench) {
		b.scale("web", 0)
		b.merge("argo", `{apiVersion: argoproj.io/v1alpha1, kind: Rollout, spec: {replicas: 2, workloadRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}`)
	}
	runOnBench(t, map[string]func(*bench){
		"a Service that selects one revision finds it": func(b *bench) {
			clear(b.workloads)
			b.merge("argo", rolloutOfWeb)
			b.services["web"].Spec.Selector["rollouts-pod-template-hash"] = "abc"
			b.asleep()
			b.has("argo=0").call("web").has("argo=2")
		},
		"a canary that is paused stays up": func(b *bench) {
			clear(b.workloads)
			b.merge("argo", rolloutOfWeb)
			b.merge("argo", "status: {phase: Paused}")
			b.after(time.Hour).has("argo=2").says("awake: rollout/argo is in mid-rollout")
		},
		"a Deployment that lends its template is never started": func(b *bench) {
			lends(b)
			b.asleep()
			b.has("argo=0 web=0").call("web").has("argo=2 web=0")
		},
		"not even if nothing records what to start": func(b *bench) {
			lends(b)
			b.merge("argo", "spec: {replicas: 0}")
			b.podsFollow().call("web").has("argo=1 web=0")
		},
		"a new template in that Deployment wakes the Rollout": func(b *bench) {
			lends(b)
			b.redeploy("web").asleep()
			b.redeploy("web").has("argo=2 web=0")
		},
		"never in a lent pod template counts": func(b *bench) {
			b.asUnit().scale("worker", 0)
			b.annotateWorkload("worker", "idle-after=never")
			b.merge("argo", `{apiVersion: argoproj.io/v1alpha1, kind: Rollout, spec: {replicas: 2, workloadRef: {apiVersion: apps/v1, kind: Deployment, name: worker}}}`)
			b.after(time.Hour).replicasAre("argo", 2)
		},
		"one that only its pods lead to sleeps with its namespace": func(b *bench) {
			clear(b.workloads)
			clear(b.ready)
			b.underDefaults("together=true")
			b.merge("argo", `{apiVersion: argoproj.io/v1alpha1, kind: Rollout, spec: {replicas: 2}}`)
			b.add(workload.ReplicaSet, "set", 2)
			b.editWorkload("set", func(w *workload.Workload) { w.Owner = argo })
			b.podOwners["web"] = ref(workload.ReplicaSet, "set")
			b.after(11*time.Minute).has("argo=0 set=2").remembers("web", "Rollout.argoproj.io/argo for app=web")
		},
	})
}

func TestOwners(t *testing.T) {
	primary := map[string]string{"app": "web", "role": "primary"}
	withQueue := func(b *bench) {
		b.merge("queue", `{apiVersion: example.test/v1, kind: Queue, spec: {nodes: {count: 5}}}`)
		b.editWorkload("web", func(w *workload.Workload) { w.Owner = queue })
	}
	runOnBench(t, map[string]func(*bench){
		"a label that is given at run time needs no targets, and the answer outlasts the pods": func(b *bench) {
			b.selectBy("web", primary, "idle-after=10m")
			b.podOwners["web"] = ref(workload.Deployment, "web")
			b.after(11*time.Minute).has("web=0").remembers("web", "Deployment.apps/web for app=web,role=primary")
			clear(b.podOwners)
			clear(b.ready)
			b.restart()
			b.after(time.Hour).has("web=0").call("web").has("web=3")
		},
		"such a Service follows another, with no Warning, and forgets when that opts out": func(b *bench) {
			b.selectBy("primary", primary)
			b.podOwners["primary"] = ref(workload.Deployment, "web")
			b.after(11*time.Minute).has("web=0").inherits("primary", `{"hold":"relay","idle-after":"10m"}`)
			for _, e := range b.events {
				if e.Reason == SleepRefused {
					b.t.Errorf("it warned: %s", e.Message)
				}
			}
			b.annotate("web", "idle-after=", "hold=")
			b.after(time.Hour).has("web=3").nothingIsWritten()
		},
		"a wake holds such a Service until a pod has the label": func(b *bench) {
			b.asUnit().scale("db", 2)
			b.ready["db"] = true
			b.addService("db-all", "db")
			b.selectBy("primary", map[string]string{"tier": "db", "role": "primary"})
			b.podOwners["primary"] = ref(workload.Deployment, "db")
			b.after(11 * time.Minute)
			clear(b.podOwners)
			b.asleep()
			b.replicasAre("db", 0)
			b.call("web").podsFollow()
			if !b.stored("primary").Idled() {
				b.t.Errorf("primary has no endpoint, and is released; placeholders: %v", len(b.placeholders))
			}
		},
		"it forgets its workload when its selector changes": func(b *bench) {
			b.selectBy("web", map[string]string{"app": "web", "role": "primary"}, "idle-after=10m")
			b.podOwners["web"] = ref(workload.Deployment, "web")
			b.after(time.Minute)
			b.services["web"].Spec.Selector = map[string]string{"app": "next"}
			b.annotate("web")
			clear(b.podOwners)
			b.after(time.Hour).replicasAre("web", 3)
		},
		"an owner's old count is on the owner too": func(b *bench) {
			b.merge("queue", `{apiVersion: example.test/v1, kind: Queue, spec: {nodes: {count: 5}}}`)
			b.editWorkload("web", func(w *workload.Workload) { w.Owner = queue })
			b.asleep()
			b.addService("web", "web", "idle-after=10m")
			b.forget().after(time.Minute).call("web").replicasAre("queue", 5)
		},
		"the Job of an owner's CronJob keeps it up": func(b *bench) {
			b.merge("queue", `{apiVersion: example.test/v1, kind: Queue, spec: {nodes: {count: 5}}}`)
			b.editWorkload("web", func(w *workload.Workload) { w.Owner = queue })
			b.add(workload.CronJob, "backup", 1)
			b.editWorkload("backup", func(w *workload.Workload) { w.Owner = queue })
			b.add(workload.Job, "backup-1", 1)
			b.editWorkload("backup-1", func(w *workload.Workload) { w.Owner = ref(workload.CronJob, "backup") })
			b.after(time.Hour).replicasAre("queue", 5)
		},
		"pods of an unknown owner stay up": func(b *bench) {
			b.selectBy("web", map[string]string{"cache": "main"}, "idle-after=10m")
			b.podOwners["web"] = ref(schema.GroupKind{Group: "example.test", Kind: "Cache"}, "main")
			b.after(time.Hour).has("web=3").says("awake: its pods are controlled by Cache.example.test/main")
		},
		"a workload sleeps through its owner, and only the owner is written": func(b *bench) {
			withQueue(b)
			b.asleep()
			b.has("queue=0 web=3").call("web").has("queue=5 web=3").holds(b.t, "queue", "map[] nodes=map[count:5]", "nodes")
		},
		"the operator may delete that workload during the sleep": func(b *bench) {
			withQueue(b)
			b.asleep()
			delete(b.workloads, "web")
			b.after(time.Hour).has("queue=0").call("web").has("queue=5")
		},
		"but not if its volumes would go with it": func(b *bench) {
			withQueue(b)
			b.editWorkload("web", func(w *workload.Workload) { w.HazardOfOwner = deletesVolumes })
			b.after(time.Hour).says("awake: scaling deployment/web to zero would delete its volumes")
		},
		"an owner that has an unknown owner stays up": func(b *bench) {
			withQueue(b)
			b.merge("queue", `metadata: {ownerReferences: [{apiVersion: example.test/v1, kind: Cache, name: main, controller: true}]}`)
			b.after(time.Hour).has("queue=5 web=3").says("awake: queue/queue " + operated)
		},
		"owners in a cycle stay up": func(b *bench) {
			withQueue(b)
			b.merge("queue", `metadata: {ownerReferences: [{apiVersion: example.test/v1, kind: Queue, name: queue, controller: true}]}`)
			b.after(time.Hour).has("queue=5 web=3")
		},
		"an owner of --scalable-kinds is followed too": func(b *bench) {
			b.scale("rollout", 2)
			b.editWorkload("web", func(w *workload.Workload) { w.Owner = ref(rollouts, "rollout") })
			b.asleep()
			b.has("rollout=0 web=3").call("web").has("rollout=2 web=3")
		},
		"a kind that would lose data is refused, even if targets names its workload": func(b *bench) {
			b.editWorkload("web", func(w *workload.Workload) {
				w.Owner = ref(schema.GroupKind{Group: "elasticsearch.k8s.elastic.co", Kind: "Elasticsearch"}, "logs")
			})
			b.annotate("web", "targets=deployment/web")
			b.after(time.Hour).idle().has("web=3").says("awake: scaling deployment/web to zero would delete its claims")
		},
	})
}
