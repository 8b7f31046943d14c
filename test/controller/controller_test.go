package controller

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// bindingDefinition has the names of the AWS Load Balancer Controller's, and leaves the fields open. The cluster
// lacks EKS Auto Mode's.
const bindingDefinition = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: targetgroupbindings.elbv2.k8s.aws}
spec:
  group: elbv2.k8s.aws
  names: {kind: TargetGroupBinding, plural: targetgroupbindings}
  scope: Namespaced
  versions:
    - {name: v1beta1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`

func (n *tenant) bindWeb(targetType string) {
	n.kubectl(fmt.Sprintf(`
apiVersion: elbv2.k8s.aws/v1beta1
kind: TargetGroupBinding
metadata: {name: k8s-web}
spec: {serviceRef: {name: web, port: 80}, targetType: %s}`, targetType), "apply", "-f", "-")
}

var operator = metav1.OwnerReference{APIVersion: "example.test/v1", Kind: "Cache", Name: "main", UID: "1", Controller: new(true)}

var tests = map[string]func(*tenant){
	"a Service sleeps, and a node's call wakes it": func(n *tenant) {
		n.deploy("web")
		n.expose("web", optsIn...)
		n.awaitReplicas("web", 0)
		n.AwaitEvent(n.t, n.namespace, "web", "Asleep", "deployment/web")
		n.callForWeb()
		n.awaitReplicas("web", 2)
		n.AwaitEvent(n.t, n.namespace, "web", "Waking", "deployment/web to 2")
	},
	"an operator's workload keeps its Service awake, until targets names it": func(n *tenant) {
		n.deploy("cache", operator)
		n.expose("cache", optsIn...)
		n.AwaitEvent(n.t, n.namespace, "cache", "SleepRefused", "deployment/cache is controlled by Cache.example.test/main")
		n.awaitStatus("cache is awake", "Cache.example.test/main", annotation.Targets)
		n.checkNeverScaled("cache")
		n.kubectl("", "annotate", "service/cache", annotation.Targets+"=deployment/cache")
		n.awaitReplicas("cache", 0)
	},
	"a unit sleeps around an operator's workload": func(n *tenant) {
		n.deploy("cache", operator)
		n.deploy("web")
		n.expose("cache")
		n.expose("web")
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Together+"=true", annotation.IdleAfter+"=10s")
		n.awaitReplicas("web", 0)
		n.awaitStatus("deployment/cache is controlled by Cache.example.test/main, so it keeps running")
		n.checkNeverScaled("cache")
	},
	"a TargetGroupBinding for pods keeps a Service awake, and one for nodes does not": func(n *tenant) {
		// The Service sleeps first, as the controller could otherwise hear of it before the binding.
		n.deploy("web")
		n.bindWeb("instance")
		n.expose("web", optsIn...)
		n.awaitReplicas("web", 0)
		n.bindWeb("ip")
		n.awaitReplicas("web", 2)
		n.AwaitEvent(n.t, n.namespace, "web", "FrontEndCannotWake", "TargetGroupBinding k8s-web")
		err := n.client.Idle(n.t.Context(), []rules.Name{{Namespace: n.namespace, Name: "web"}}, func(rules.Name) { n.t.Error("it slept by hand") })
		lab.Must(n.t, lab.Has(fmt.Sprint(err), "AWS load balancer with IP targets"))
	},
	"an Ingress whose controller could not wake a Service wakes it, until the Ingress dials the cluster IP": func(n *tenant) {
		n.deploy("web")
		n.expose("web", optsIn...)
		n.kubectl("", "create", "ingress", "shop", "--class="+n.namespace, "--rule=/api=api:80", "--rule=/=web:80")
		n.awaitReplicas("web", 0)
		n.kubectl(`{apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: {name: `+n.namespace+`}, spec: {controller: nginx.org/ingress-controller}}`, "create", "-f", "-")
		n.awaitReplicas("web", 2)
		n.AwaitEvent(n.t, n.namespace, "web", "FrontEndCannotWake", "F5's NGINX Ingress (ingress/shop)")
		n.kubectl("", "annotate", "ingress/shop", "nginx.org/use-cluster-ip=true")
		lab.Must(n.t, n.client.Idle(n.t.Context(), []rules.Name{{Namespace: n.namespace, Name: "web"}}, func(rules.Name) {}))
		n.awaitReplicas("web", 0)
	},
	"a GKE endpoint group of pods keeps a Service awake, and one of nodes does not": func(n *tenant) {
		for name, port := range map[string]string{"pods": "80", "nodes": "0"} {
			n.deploy(name)
			n.expose(name, append(optsIn, "cloud.google.com/neg-status", `{"network_endpoint_groups":{"`+port+`":"k8s1-web"}}`)...)
		}
		n.awaitReplicas("nodes", 0)
		n.AwaitEvent(n.t, n.namespace, "pods", "FrontEndCannotWake", "GKE network endpoint group")
		n.awaitStatus("pods is awake: it is behind a GKE network endpoint group")
		n.checkNeverScaled("pods")
	},
}

func TestController(t *testing.T) {
	t.Parallel()
	c := newCluster(t, bindingDefinition+"\n---"+lab.KEDADefinition+"\n---"+metricsDefinition)
	sleeper := c.tenant(t)
	t.Run("with its role", func(t *testing.T) {
		sleeper.deploy("web")
		sleeper.expose("web", optsIn...)
		sleeper.in(t).awaitStatus("web is awake: no controller has written its SleepGroup yet")
		c.startController(t)
		var all sync.WaitGroup
		for _, table := range []map[string]func(*tenant){tests, recordTests, holdTests, reprobeTests, inspectionTests} {
			for name, test := range table {
				all.Go(func() { t.Run(name, func(t *testing.T) { test(c.tenant(t)) }) })
			}
		}
		all.Wait()
		sleeper.in(t).awaitReplicas("web", 0)
	})
	t.Run("a leader that has stalled stops nothing after another has woken the group", func(t *testing.T) { testStalledLeader(t, c) })
	t.Run("kinds of policy that are installed later guard pods too", func(t *testing.T) { testOtherKindsOfPolicy(t, c) })
	t.Run("forbidden to list a kind of policy, it takes all pods for guarded", func(t *testing.T) { testPoliciesThatCannotBeListed(t, c) })
	t.Run("forbidden to list TargetGroupBindings, it wakes Services and puts none to sleep", func(t *testing.T) {
		c.forbid(t, "elbv2.k8s.aws/v1beta1", "targetgroupbindings")
		c.startController(t)
		n := sleeper.in(t)
		n.callForWeb()
		n.awaitReplicas("web", 2)
		n.deploy("idle")
		n.expose("idle", optsIn...)
		lab.Throughout(t, 2*time.Second, func() error { return lab.Equal("the replicas of an idle workload", n.replicas("idle"), 2) })
		n.checkNeverScaled("idle")
	})
}

// forbid takes from the controller's role each rule that names a resource.
func (c *cluster) forbid(t *testing.T, apiVersion, resource string) {
	roles := c.RbacV1().ClusterRoles()
	role, err := roles.Get(t.Context(), "wakeproxy-controller", lab.Get)
	lab.Must(t, err)
	role.Rules = slices.DeleteFunc(role.Rules, func(r rbacv1.PolicyRule) bool { return slices.Contains(r.Resources, resource) })
	_, err = roles.Update(t.Context(), role, lab.Update)
	lab.Must(t, err)
	asController := kubernetes.NewForConfigOrDie(c.controllerConfig(t)).Discovery().RESTClient()
	lab.Eventually(t, func() error {
		err := asController.Get().AbsPath("/apis", apiVersion, resource).Do(t.Context()).Error()
		return lab.Equal("whether the list is forbidden", apierrors.IsForbidden(err), true)
	})
}
