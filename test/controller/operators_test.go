package controller

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	apicluster "github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// chartValues turn one shipped kind on, and add one whose field is nested.
const chartValues = `
image: none
controller:
  kinds:
    RabbitmqCluster.rabbitmq.com: {enabled: true}
    Cache.example.test:
      version: v1
      resource: caches
      stop: {field: spec.power.state, value: "Off"}`

var operatorsDefinitions = strings.Join([]string{
	lab.Definition("Cluster", "clusters", "postgresql.cnpg.io/v1", "instances"),
	lab.Definition("Pooler", "poolers", "postgresql.cnpg.io/v1", "instances"),
	lab.Definition("Backup", "backups", "postgresql.cnpg.io/v1", ""),
	lab.Definition("Rollout", "rollouts", "argoproj.io/v1alpha1", "replicas"),
	lab.Definition("RabbitmqCluster", "rabbitmqclusters", "rabbitmq.com/v1beta1", ""),
	lab.Definition("Cache", "caches", "example.test/v1", ""),
}, "\n---")

// applyAsHelm fails on a conflict, as Helm 4 does.
func (n *tenant) applyAsHelm(manifest string) {
	n.t.Helper()
	n.kubectl(manifest, "apply", "--server-side", "--field-manager=helm", "-f", "-")
}

func (n *tenant) setStatus(object, status string) {
	n.t.Helper()
	patch, err := yaml.YAMLToJSON([]byte("status: {" + status + "}"))
	lab.Must(n.t, err)
	n.kubectl("", "patch", object, "--subresource=status", "--type=merge", "-p", string(patch))
}

// awaitFields waits until an object gives a text for a JSONPath, and the controller manages none of its fields.
func (n *tenant) awaitFields(object, path, want string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		got, managers, _ := strings.Cut(n.kubectl("", "get", object, "--show-managed-fields", "-o", "jsonpath="+path+"|{.metadata.managedFields[*].manager}"), "|")
		if got != want || strings.Contains(managers, "wakeproxy") || strings.Contains(managers, "before-first-apply") {
			return fmt.Errorf("%s has %q, want %q; its managers are %s, and the status is:\n%s", object, got, want, managers, n.status())
		}
		return nil
	})
}

// exposeBy makes the Service web, whose one ready endpoint is the pod web-0.
func (n *tenant) exposeBy(selector string) {
	n.kubectl(fmt.Sprintf(`
{apiVersion: v1, kind: Service, metadata: {name: web, annotations: {%s: 10s}}, spec: {selector: {%s}, ports: [{port: 80}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: "", port: 80}]
endpoints: [{addresses: [10.244.1.10], nodeName: node1, targetRef: {kind: Pod, name: web-0}}]`, annotation.IdleAfter, selector), "apply", "-f", "-")
}

// wakeForGood calls for the pods of the Service web, and keeps it from sleeping again.
func (n *tenant) wakeForGood() {
	n.awaitStatus(" is asleep")
	n.kubectl("", "annotate", "service/web", annotation.AwakeUntil+"=2999-01-01T00:00:00Z")
	n.kubectl("", "delete", "endpointslice/web", "--ignore-not-found")
	n.callForWeb()
}

func ownedBy(apiVersion, kind, name string) string {
	return fmt.Sprintf("ownerReferences: [{apiVersion: %s, kind: %s, name: %s, uid: '1', controller: true}]", apiVersion, kind, name)
}

const podsOfWeb = `selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: {containers: [{name: c, image: web}]}}`

// ownedDeployment makes the Deployment web, which has been rolled out.
func (n *tenant) ownedDeployment(owner string) {
	n.applyAsHelm(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: web, %s}, spec: {%s}}`, owner, podsOfWeb))
	n.setStatus("deployment/web", "observedGeneration: 1, replicas: 1, updatedReplicas: 1, readyReplicas: 1, availableReplicas: 1")
}

var operatorTests = map[string]func(*tenant){
	"a Cluster hibernates after its backup, with its Pooler, and its chart can be applied at any time": func(n *tenant) {
		const cluster = `{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, metadata: {name: db, annotations: {cnpg.io/hibernation: "off"}}, spec: {instances: 3}}`
		const pooler = `{apiVersion: postgresql.cnpg.io/v1, kind: Pooler, metadata: {name: pool}, spec: {instances: %d, cluster: {name: db}}}`
		const state = `{.metadata.annotations.cnpg\.io/hibernation} {.spec.instances}`
		n.applyAsHelm(cluster + "\n---\n" + fmt.Sprintf(pooler, 2))
		n.applyAsHelm(`{apiVersion: postgresql.cnpg.io/v1, kind: Backup, metadata: {name: first}, spec: {cluster: {name: db}}}`)
		n.exposeBy("cnpg.io/cluster: db, cnpg.io/instanceRole: primary")
		n.awaitStatus("backup/first is running")
		n.setStatus("cluster/db", "phase: Cluster in healthy state")
		n.setStatus("backup/first", "phase: completed")
		n.awaitFields("cluster/db", state, "on 3")
		n.awaitFields("pooler/pool", "{.spec.instances}", "0")
		n.kubectl(cluster, "apply", "--server-side", "--field-manager=helm", "--dry-run=server", "-f", "-")
		n.wakeForGood()
		n.awaitFields("cluster/db", "{.metadata.annotations} {.spec.instances}", `{"cnpg.io/hibernation":"off"} 3`)
		n.awaitFields("pooler/pool", "{.spec.instances}", "2")
		n.applyAsHelm(strings.Replace(cluster, "off", "on", 1) + "\n---\n" + fmt.Sprintf(pooler, 4))
	},
	"a Rollout that only its pods lead to sleeps with its namespace": func(n *tenant) {
		n.applyAsHelm(`{apiVersion: argoproj.io/v1alpha1, kind: Rollout, metadata: {name: web}, spec: {replicas: 2}}`)
		n.applyAsHelm(fmt.Sprintf(`{apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: web-1, %s}, spec: {replicas: 2, %s}}`, ownedBy("argoproj.io/v1alpha1", "Rollout", "web"), podsOfWeb))
		n.applyAsHelm(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: web-0, labels: {app: web}, %s}, spec: {containers: [{name: c, image: web}]}}`, ownedBy("apps/v1", "ReplicaSet", "web-1")))
		n.exposeBy("app: web")
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Together+"=true", annotation.IdleAfter+"=10s")
		n.awaitFields("rollout/web", "{.spec.replicas}", "0")
		n.awaitFields("replicaset/web-1", "{.metadata.generation}", "1")
		lab.Must(n.t, lab.Has(n.kubectl("", "get", "service/web", "-o", "yaml"), annotation.Workloads+": Rollout.argoproj.io/web for app=web"))
	},
	"a shipped kind that the chart has turned on returns with its count": func(n *tenant) {
		n.applyAsHelm(`{apiVersion: rabbitmq.com/v1beta1, kind: RabbitmqCluster, metadata: {name: mq}, spec: {replicas: 3}}`)
		n.setStatus("rabbitmqcluster/mq", `conditions: [{type: AllReplicasReady, status: "True"}]`)
		n.ownedDeployment(ownedBy("rabbitmq.com/v1beta1", "RabbitmqCluster", "mq"))
		n.exposeBy("app: web")
		n.awaitFields("rabbitmqcluster/mq", "{.spec.replicas}", "0")
		n.wakeForGood()
		n.awaitFields("rabbitmqcluster/mq", "{.spec.replicas}{.metadata.annotations}", "3")
		n.checkNeverScaled("web")
	},
	"a kind that the chart has added gets its old value back, and nothing else of it can be changed": func(n *tenant) {
		n.applyAsHelm(`{apiVersion: example.test/v1, kind: Cache, metadata: {name: main}, spec: {image: a, power: {state: Eco, source: grid}}}`)
		n.ownedDeployment(ownedBy("example.test/v1", "Cache", "main"))
		n.exposeBy("app: web")
		n.awaitFields("cache/main", "{.spec.power.state}", "Off")
		n.wakeForGood()
		n.awaitFields("cache/main", "{.spec.power}{.metadata.annotations}", `{"source":"grid","state":"Eco"}`)

		api := kubernetes.NewForConfigOrDie(n.controllerConfig(n.t)).CoreV1().RESTClient()
		const cache, deployment = "example.test/v1/namespaces/%s/caches/main", "apps/v1/namespaces/%s/deployments/web"
		for _, c := range []struct{ object, patch, want string }{
			{cache, `{"spec":{"image":"b"}}`, "nothing of the spec"},
			{cache, `{"spec":{"power":{"source":"sun"}}}`, "nothing of the spec"},
			{cache, `{"spec":{"power":null}}`, "nothing of the spec"},
			{cache, `{"metadata":{"annotations":{"cnpg.io/hibernation":"on"}}}`, "no annotation"},
			{deployment, `{"spec":{"template":{"spec":{"hostPID":true}}}}`, "nothing of the spec"},
			{deployment, `{"spec":{"replicas":9}}`, "nothing of the spec"},
		} {
			err := api.Patch(types.MergePatchType).AbsPath("/apis", fmt.Sprintf(c.object, n.namespace)).Body([]byte(c.patch)).Do(n.t.Context()).Error()
			lab.Must(n.t, lab.Has(fmt.Sprint(err), c.want))
		}
	},
	"an HPA with a minimum of 0 keeps a pod while its Service is awake": func(n *tenant) {
		n.deploy("web")
		n.applyAsHelm(`{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: web}, spec: {minReplicas: 0, maxReplicas: 3,
			scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web},
			metrics: [{type: External, external: {metric: {name: jobs}, target: {type: Value, value: "1"}}}]}}`)
		n.setStatus("hpa/web", "desiredReplicas: 2")
		n.exposeBy("app: web")
		n.awaitFields("hpa/web", "{.spec.minReplicas}", "1")
		n.kubectl("", "delete", "service/web")
		n.awaitFields("hpa/web", "{.spec.minReplicas}{.metadata.annotations}", "0")
	},
	"a deploy's wake does not lose to other writes, and overwrites no count": func(n *tenant) {
		api, err := apicluster.Connect(n.controllerConfig(n.t))
		lab.Must(n.t, err)
		kinds, err := workload.ReadCatalog(workload.ShippedKinds)
		lab.Must(n.t, err)
		n.applyAsHelm(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 0, ` + podsOfWeb + `}}`)
		n.applyAsHelm(`{apiVersion: argoproj.io/v1alpha1, kind: Rollout, metadata: {name: web}, spec: {replicas: 0}}`)
		for _, kind := range []schema.GroupKind{workload.Deployment, {Group: "argoproj.io", Kind: "Rollout"}} {
			scale := func(replicas int32) request.Result {
				r := request.Scale{Workload: workload.Ref{Kind: kind, Name: "web"}, To: workload.Count{Replicas: replicas, Version: "1"}, WhileAtZero: true}
				return (&apicluster.Sender{Namespace: n.namespace, Kinds: kinds}).Send(n.t.Context(), api, request.Action{Request: r})
			}
			lab.Must(n.t, scale(2).Err)
			lab.Must(n.t, lab.Equal("whether a second is outdated", scale(3).Outdated(), true))
			n.awaitFields(kind.Kind+"/web", "{.spec.replicas}", "2")
		}
	},
	"a suspended CronJob causes no conflict": func(n *tenant) {
		const cronJob = `{apiVersion: batch/v1, kind: CronJob, metadata: {name: report}, spec: {schedule: "0 3 * * *", suspend: %v,
			jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: report}]}}}}}}`
		n.applyAsHelm(fmt.Sprintf(cronJob, false))
		n.deploy("web")
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Together+"=true", annotation.CronJobs+"=suspend")
		n.exposeBy("app: web")
		n.awaitFields("cronjob/report", "{.spec.suspend}", "true")
		n.kubectl(fmt.Sprintf(cronJob, false), "apply", "--server-side", "--field-manager=helm", "--dry-run=server", "-f", "-")
		n.wakeForGood()
		n.awaitFields("cronjob/report", "{.spec.suspend}", "false")
		n.applyAsHelm(fmt.Sprintf(cronJob, true))
	},
	"nor does a count, though its owner had set it to zero": func(n *tenant) {
		const deployment = `{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: %d, ` + podsOfWeb + `}}`
		n.applyAsHelm(fmt.Sprintf(deployment, 0))
		n.expose("web", annotation.Unidle, "true")
		n.awaitStatus("web is down")
		n.callForWeb()
		n.awaitFields("deployment/web", "{.spec.replicas}", "1")
		n.applyAsHelm(fmt.Sprintf(deployment, 3))
	},
	"fields that an earlier release or a fence has taken are given up, though nothing sleeps there": func(n *tenant) {
		n.kubectl("", "create", "cronjob", "report", "--image=report", "--schedule=0 3 * * *")
		n.kubectl("", "patch", "cronjob/report", "--field-manager=wakeproxy", "--type=merge", "-p", `{"spec":{"suspend":true}}`)
		n.awaitFields("cronjob/report", "{.spec.suspend}", "true")
		n.deploy("web")
		for _, replicas := range []string{"--replicas=0", "--replicas=2"} { // the count then has no manager
			n.kubectl("", "scale", "deployment/web", replicas)
		}
		err := n.AppsV1().RESTClient().Patch(types.ApplyPatchType).Namespace(n.namespace).Resource("deployments").Name("web").SubResource("scale").
			Param("fieldManager", "wakeproxy-fence-1").Body([]byte(`{apiVersion: autoscaling/v1, kind: Scale, metadata: {name: web}, spec: {replicas: 2}}`)).Do(n.t.Context()).Error()
		lab.Must(n.t, err)
		n.awaitFields("deployment/web", "{.spec.replicas}", "2")
	},
}

// The operators' kinds are installed while the controller runs. Its role and its admission policy are the chart's.
func TestOperators(t *testing.T) {
	t.Parallel()
	lab.Need(t, "helm")
	c := newCluster(t, lab.KEDADefinition)
	values := filepath.Join(t.TempDir(), "values.yaml")
	lab.Must(t, os.WriteFile(values, []byte(chartValues), 0o644))
	chart := lab.Self().Run(t, "helm", "template", "wakeproxy", filepath.Join(lab.Root(), "deploy", "chart"), "--values", values,
		"--show-only=templates/controller-rbac.yaml", "--show-only=templates/controller-admission.yaml", "--show-only=templates/controller-config.yaml")
	c.Kubectl(t, chart, "apply", "-f", "-")
	c.startController(t)
	first := c.tenant(t)
	first.sleepingWeb()
	c.Kubectl(t, operatorsDefinitions, "apply", "-f", "-")
	c.Kubectl(t, operatorsDefinitions, "wait", "--for=condition=Established", "-f", "-")
	var all sync.WaitGroup
	for name, test := range operatorTests {
		all.Go(func() { t.Run(name, func(t *testing.T) { test(c.tenant(t)) }) })
	}
	all.Wait()
}
