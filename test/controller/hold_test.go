package controller

import (
	"fmt"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	sources "github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var asksForPage = []string{annotation.Unidle, "true", annotation.WaitingPage, "true"}

func (n *tenant) awaitAnnotation(service, key, want string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		s, err := n.CoreV1().Services(n.namespace).Get(n.t.Context(), service, lab.Get)
		lab.Must(n.t, err)
		return lab.Equal(key, s.Annotations[key], want)
	})
}

// awaitGuard waits until web is held as packets, and its owner has been told why.
func (n *tenant) awaitGuard(guard string) {
	n.t.Helper()
	n.awaitAnnotation("web", annotation.HoldChosen, "packet")
	n.AwaitEvent(n.t, n.namespace, "web", "NeedsRelay", guard)
	n.awaitStatus("it gets no waiting page", guard)
}

func (n *tenant) relayedWeb() {
	n.t.Helper()
	n.deploy("web")
	n.expose("web", asksForPage...)
	n.awaitAnnotation("web", annotation.HoldChosen, "relay")
}

var holdTests = map[string]func(*tenant){
	"a Namespace that joins a mesh loses the relay": func(n *tenant) {
		n.relayedWeb()
		n.kubectl("", "label", "namespace", n.namespace, "istio.io/dataplane-mode=ambient")
		n.awaitGuard("Istio's ambient mesh")
	},
	"a unit's page is for a port of any name, and not for its database": func(n *tenant) {
		n.kubectl("", "annotate", "namespace", n.namespace, annotation.Together+"=true", annotation.IdleAfter+"=48h", annotation.WaitingPage+"=true")
		for name, port := range map[string]string{"ui": "3000", "db": "5432"} {
			n.deploy(name)
			n.kubectl("", "expose", "deployment", name, "--port", port)
		}
		n.awaitAnnotation("ui", annotation.HoldChosen, "relay")
		n.awaitAnnotation("db", annotation.HoldChosen, "packet")
	},
	"the nodes wait for kubelet where a probe runs a command": func(n *tenant) {
		n.deploy("web")
		n.kubectl("", "patch", "deployment/web", "-p", `{"spec":{"template":{"spec":{"containers":[{"name":"server","readinessProbe":{"exec":{"command":["true"]}}}]}}}}`)
		n.expose("web", annotation.Unidle, "true", annotation.Release, "probe")
		n.AwaitEvent(n.t, n.namespace, "web", "CannotProbe", "deployment/web has a probe in container server that runs a command")
		n.awaitAnnotation("web", annotation.ReadinessProbes, annotation.WaitForKubelet)
		n.awaitStatus("its connections wait for a ready pod")
	},
	"the role can read every kind of policy": func(n *tenant) {
		reviews := kubernetes.NewForConfigOrDie(n.controllerConfig(n.t)).AuthorizationV1().SelfSubjectAccessReviews()
		for group, resources := range sources.OtherPolicyKinds {
			for _, resource := range resources {
				for _, verb := range []string{"list", "watch"} {
					asked := &authorizationv1.ResourceAttributes{Group: group, Resource: resource, Verb: verb}
					answer, err := reviews.Create(n.t.Context(), &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: asked}}, lab.Create)
					lab.Must(n.t, err)
					lab.Must(n.t, lab.Equal(fmt.Sprint("whether it may ", verb, " ", resource, ".", group), answer.Status.Allowed, true))
				}
			}
		}
	},
}

// installCalicoKind makes a definition with Calico's names, in a version that Calico does not have.
func (n *tenant) installCalicoKind(kind, scope string) {
	definition := fmt.Sprintf(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %[1]s.crd.projectcalico.org}
spec:
  group: crd.projectcalico.org
  names: {kind: %[2]s, plural: %[1]s}
  scope: %[3]s
  versions:
    - {name: v7, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}`, strings.ToLower(strings.TrimSuffix(kind, "y"))+"ies", kind, scope)
	n.kubectl(definition, "apply", "-f", "-")
	n.kubectl(definition, "wait", "--for=condition=Established", "-f", "-")
}

func (n *tenant) calicoPolicy(verb, kind, name string) {
	n.kubectl("---\n{apiVersion: crd.projectcalico.org/v7, kind: "+kind+", metadata: {name: "+name+"}}", verb, "-f", "-")
}

// A policy of the whole cluster guards every tenant, so this runs alone.
func testOtherKindsOfPolicy(t *testing.T, c *cluster) {
	c.startController(t)
	guarded, neighbour := c.tenant(t), c.tenant(t)
	guarded.relayedWeb()
	neighbour.relayedWeb()
	guarded.installCalicoKind("NetworkPolicy", "Namespaced")
	guarded.installCalicoKind("GlobalNetworkPolicy", "Cluster")
	guarded.calicoPolicy("create", "NetworkPolicy", "ours")
	guarded.awaitGuard("NetworkPolicy.crd.projectcalico.org ours")
	neighbour.awaitAnnotation("web", annotation.HoldChosen, "relay")

	guarded.calicoPolicy("create", "GlobalNetworkPolicy", "everyones")
	neighbour.awaitGuard("GlobalNetworkPolicy.crd.projectcalico.org everyones")
	guarded.calicoPolicy("delete", "GlobalNetworkPolicy", "everyones")
	neighbour.awaitAnnotation("web", annotation.HoldChosen, "relay")
}

func testPoliciesThatCannotBeListed(t *testing.T, c *cluster) {
	n := c.tenant(t)
	n.installCalicoKind("GlobalNetworkPolicy", "Cluster")
	c.forbid(t, "crd.projectcalico.org/v7", "globalnetworkpolicies")
	c.startController(t)
	n.deploy("web")
	n.expose("web", asksForPage...)
	n.awaitGuard("the controller cannot list")
}
