package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const idleAfter, reportInterval = 10 * time.Second, time.Second

// A world is a cluster that runs workloads, with deploy/'s roles. Its first node has nftables and
// its second iptables.
type world struct {
	*lab.Cluster
	*lab.Network
	// agents is empty if they run beside kube-proxy, and so have no rules to wait for.
	agents  []*lab.Agent
	counter atomic.Int32
}

func newWorldWithoutAgents(t *testing.T) *world {
	w := &world{Cluster: lab.NewCluster(t), Network: lab.NewNetwork(t)}
	w.Deploy(t)
	w.RunWorkloads(t, w.Network)
	return w
}

func newWorld(t *testing.T) *world {
	w := newWorldWithoutAgents(t)
	for i, p := range watchedBackends[:2] {
		w.agents = append(w.agents, p.Start(t, w.Nodes[i].Host, w.Cluster, fmt.Sprint("--report-interval=", reportInterval)))
	}
	return w
}

// A tenant is one test's namespace in a world.
type tenant struct {
	*world
	t         *testing.T
	ctx       context.Context
	namespace string
}

func (w *world) tenant(t *testing.T) *tenant {
	n := &tenant{w, t, context.Background(), fmt.Sprint("tenant", w.counter.Add(1))}
	_, err := w.CoreV1().Namespaces().Create(n.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: n.namespace}}, lab.Create)
	lab.Must(t, err)
	return n
}

func (n *tenant) newService(name, workload string, annotations ...string) *corev1.Service {
	s := lab.Service{Name: name, Namespace: n.namespace, IP: lab.Bulk(lab.ServiceCIDR, 256+int(n.counter.Add(1)))}
	return s.Selecting(workload).Annotated(annotations...).Object()
}

// service makes a Service that selects a workload, and returns its address.
func (n *tenant) service(name, workload string, annotations ...string) string {
	s := n.newService(name, workload, annotations...)
	n.PutService(n.t, s)
	return s.Spec.ClusterIP + ":80"
}

func (n *tenant) deploy(d *appsv1.Deployment) {
	_, err := n.AppsV1().Deployments(n.namespace).Create(n.ctx, d, lab.Create)
	lab.Must(n.t, err)
}

// app makes a Deployment and its Service, and waits for both nodes to serve it.
func (n *tenant) app(name string, replicas int32, annotations ...string) string {
	n.t.Helper()
	n.deploy(lab.Deployment(name, replicas, nil))
	n.awaitPods(name, int(replicas)) // first, or it could sleep before they have all started
	shown := []string{n.namespace + "/" + name + ":"}
	for _, pod := range n.pods(name) {
		for _, ip := range pod.Status.PodIPs {
			shown = append(shown, ip.IP)
		}
	}
	// On a busy machine it could sleep before the nodes have shown its pods, so its idle time comes afterwards.
	annotations = slices.Clone(annotations)
	if at := slices.Index(annotations, annotation.IdleAfter); at >= 0 && annotations[at+1] == idleAfter.String() {
		annotations[at+1] = "1h"
		defer n.setIdleAfter(name, idleAfter)
	}
	service := n.newService(name, name, annotations...)
	address := service.Spec.ClusterIP + ":80"
	if len(n.agents) == 0 {
		// It opts in only afterwards, or a connection that came before its endpoints would call for pods.
		plain := service.DeepCopy()
		plain.Annotations = nil
		n.PutService(n.t, plain)
		for _, c := range n.podsOfBothNodes() {
			for _, to := range lab.Twins(address) {
				lab.Eventually(n.t, func() error { return c.Try(lab.TCP, to).Is(lab.Answered) })
			}
		}
	}
	n.PutService(n.t, service)
	for _, a := range n.agents {
		a.AwaitRules(n.t, shown...)
	}
	return address
}

var (
	sleepsAlone = []string{annotation.IdleAfter, idleAfter.String()}
	// sleepsLater has the nodes watch a Service, which cannot sleep by itself until the test calls setIdleAfter.
	sleepsLater = []string{annotation.IdleAfter, time.Hour.String()}
)

// A client that makes a connection every seldom stays within longIdleAfter, even through a stall.
const (
	seldom        = lab.LongestStall + 3*time.Second
	longIdleAfter = 2 * seldom
)

// setIdleAfter does not restart the idle time, so a Service that has been unused for the period may sleep at once.
func (n *tenant) setIdleAfter(service string, period time.Duration) {
	n.annotate(service, annotation.IdleAfter+"="+period.String())
}

// awaitReported waits until a node's report lists a Service, or does not.
func (n *tenant) awaitReported(node, service string, want bool) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		r, err := reportOf(n.Cluster, node)
		if err != nil {
			return err
		}
		_, reported := r.Services[n.namespace+"/"+service]
		return lab.Equal("whether "+node+" reports "+service, reported, want)
	})
}

// awaitUse waits until the controller has heard of a use in the namespace.
func (n *tenant) awaitUse() {
	n.t.Helper()
	n.awaitStatus("used on node")
}

func (n *tenant) pods(app string) []corev1.Pod {
	list, err := n.CoreV1().Pods(n.namespace).List(n.ctx, metav1.ListOptions{LabelSelector: "app=" + app, FieldSelector: "status.phase=Running"})
	lab.Must(n.t, err)
	return list.Items
}

func (n *tenant) awaitPods(app string, want int) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Equal("the number of pods of "+app, len(n.pods(app)), want) })
}

func (n *tenant) deployment(name string) *appsv1.Deployment {
	d, err := n.AppsV1().Deployments(n.namespace).Get(n.ctx, name, lab.Get)
	lab.Must(n.t, err)
	return d
}

func (n *tenant) replicas(deployment string) int32 { return *n.deployment(deployment).Spec.Replicas }

func (n *tenant) awaitReplicas(deployment string, want int32) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Equal("the replicas of "+deployment, n.replicas(deployment), want) })
}

func (n *tenant) scaleWeb(replicas int) {
	_, err := n.AppsV1().Deployments(n.namespace).Patch(n.ctx, "web", types.MergePatchType, fmt.Appendf(nil, `{"spec":{"replicas":%d}}`, replicas), metav1.PatchOptions{})
	lab.Must(n.t, err)
}

func (n *tenant) annotations(service string) map[string]string {
	s, err := n.CoreV1().Services(n.namespace).Get(n.ctx, service, lab.Get)
	lab.Must(n.t, err)
	return s.Annotations
}

// annotate takes kubectl's KEY=VALUE and KEY-.
func (n *tenant) annotate(service string, changes ...string) {
	n.Kubectl(n.t, "", append([]string{"annotate", "--overwrite", "-n", n.namespace, "service", service}, changes...)...)
}

func (n *tenant) state(service string) annotation.State {
	return annotation.Parse(n.annotations(service)).State
}

func (n *tenant) awaitAsleep(service, app string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		return lab.Equal("whether "+service+" is asleep", n.state(service).Asleep(), true)
	})
	n.awaitPods(app, 0)
}

func (n *tenant) awaitIdled(service string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		return lab.Equal("whether "+service+" has begun to sleep", n.state(service).Idled(), true)
	})
}

func (n *tenant) awaitAwake(service string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Equal("whether "+service+" has state", n.state(service).Idled(), false) })
}

// staysUp fails if a Deployment is scaled down, or is about to be, in more than the time that takes.
func (n *tenant) staysUp(name string) {
	n.t.Helper()
	n.staysUpPast(name, idleAfter)
}

// staysUpPast is staysUp for a Service with another idle-after.
func (n *tenant) staysUpPast(name string, period time.Duration) {
	n.t.Helper()
	lab.Throughout(n.t, period+6*reportInterval, func() error {
		return lab.Equal("whether "+name+" is up", n.replicas(name) > 0 && !n.state(name).Idled(), true)
	})
}

// command gives idle longer than its default. A --timeout among the arguments comes later, and so overrules that.
func (n *tenant) command(args ...string) []string {
	if args[0] == "idle" {
		args = slices.Concat([]string{"idle", fmt.Sprint("--timeout=", lab.Patience)}, args[1:])
	}
	return wakeproxy(append(args, "--kubeconfig", n.Admin, "-n", n.namespace)...)
}

func (n *tenant) run(args ...string) string {
	n.t.Helper()
	return lab.Self().Run(n.t, n.command(args...)...)
}

func (n *tenant) awaitStatus(parts ...string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Has(n.run("status"), parts...) })
}

// connect stays connected until the test ends, so that however long the test takes to look at what
// has woken, it cannot have gone back to sleep.
func (n *tenant) connect(address string) {
	n.t.Helper()
	lab.Must(n.t, lab.Greeting(dial(n.t, n.Pod(), lab.TCP, lab.At(address))).Is(lab.Answered))
}

// needPods writes the Event that a node would.
func (n *tenant) needPods(namespace, service string) error {
	_, err := n.CoreV1().Events(n.namespace).Create(n.ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "need"}, Reason: "NeedPods", Type: corev1.EventTypeNormal,
		InvolvedObject: corev1.ObjectReference{Kind: "Service", Namespace: namespace, Name: service},
		LastTimestamp:  metav1.NewTime(time.Now().Add(time.Hour)), EventTime: metav1.NowMicro(), Action: "Ask", ReportingController: "lab/test", ReportingInstance: "test",
	}, lab.Create)
	return err
}

// forceSleep puts a Service to sleep under traffic, and waits until new pods serve it. A kube-controller-manager that
// lags for seconds can miss a sleep, and keep the pods. Such a sleep is made again.
func (n *tenant) forceSleep(name string) {
	n.t.Helper()
	const mayBeMissed = 2
	for range 1 + mayBeMissed {
		if n.sleepReplacesPods(name) {
			return
		}
	}
	n.t.Fatalf("%d sleeps in a row kept a pod of %s", 1+mayBeMissed, name)
}

// sleepReplacesPods fails unless the Deployment is scaled down and up again, and reports whether its pods are then new.
func (n *tenant) sleepReplacesPods(name string) bool {
	n.t.Helper()
	before, old := n.deployment(name), n.pods(name)
	n.run("idle", name)
	n.awaitAwake(name)
	after := n.deployment(name)
	lab.Must(n.t, lab.Equal("whether "+name+" was scaled down and up", after.Generation >= before.Generation+2, true))
	var now []corev1.Pod
	lab.Eventually(n.t, func() error {
		now = n.pods(name)
		ending := slices.ContainsFunc(now, func(p corev1.Pod) bool { return p.DeletionTimestamp != nil })
		return errors.Join(lab.Equal("whether a pod is ending", ending, false), lab.Equal("the number of pods", len(now), int(*before.Spec.Replicas)))
	})
	return !slices.ContainsFunc(now, func(pod corev1.Pod) bool {
		return slices.ContainsFunc(old, func(was corev1.Pod) bool { return was.UID == pod.UID })
	})
}

// awaitWebHeld waits until the first node holds the Service web in both families, whose slices empty one by one.
func (n *tenant) awaitWebHeld() {
	n.t.Helper()
	s, err := n.CoreV1().Services(n.namespace).Get(n.ctx, "web", lab.Get)
	lab.Must(n.t, err)
	for _, ip := range s.Spec.ClusterIPs {
		n.agents[0].AwaitRules(n.t, fmt.Sprintf(`%s . tcp . 80 comment "%s/web:echo" : jump hold-`, ip, n.namespace))
	}
}

// awaitNoEndpoints waits until a Service's slices have let go of its pods. A wake before that waits for it.
func (n *tenant) awaitNoEndpoints(service string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		pods := n.kubectl("get", "endpointslices", "-l", "kubernetes.io/service-name="+service, "-o", "jsonpath={..targetRef.name}")
		return lab.Equal("the pods in the slices of "+service, pods, "")
	})
}

// replicationController makes one named rc, and returns a function that reads its count.
func (n *tenant) replicationController(replicas int32) func() string {
	d := lab.Deployment("rc", replicas, nil)
	_, err := n.CoreV1().ReplicationControllers(n.namespace).Create(n.ctx, &corev1.ReplicationController{
		ObjectMeta: d.ObjectMeta, Spec: corev1.ReplicationControllerSpec{Replicas: &replicas, Template: &d.Spec.Template},
	}, lab.Create)
	lab.Must(n.t, err)
	return func() string {
		return n.Kubectl(n.t, "", "get", "rc", "rc", "-n", n.namespace, "-o", "jsonpath={.spec.replicas}")
	}
}

// denyScaling has the API server refuse to scale a Deployment, until the result is called.
func (n *tenant) denyScaling(name string) (allow func()) {
	n.Kubectl(n.t, fmt.Sprintf(`
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [deployments/scale]}]
  validations: [{expression: "request.namespace != '%[1]s' || request.name != '%[2]s'", message: frozen}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}`, n.namespace, name), "apply", "-f", "-")
	lab.Eventually(n.t, func() error {
		_, err := n.AppsV1().Deployments(n.namespace).Patch(n.ctx, name, types.MergePatchType, []byte("{}"), metav1.PatchOptions{}, "scale")
		return lab.Has(fmt.Sprint(err), "frozen")
	})
	return func() { n.Kubectl(n.t, "", "delete", "validatingadmissionpolicybinding", n.namespace) }
}
