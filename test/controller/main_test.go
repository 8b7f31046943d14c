// Package controller runs the controller inside the test process, under the race detector, against a real API server
// and with the role that deploy/ gives it. The tests write what the nodes would report, so none waits for idle time.
package controller

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/client"
	"github.com/wakeproxy/wakeproxy/internal/sleep/controller"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var settings = controller.Settings{Limits: workload.Limits{MaxWakeReplicas: 5}}

// A cluster has two nodes that have seen no use of any Service for a day.
type cluster struct {
	*lab.Cluster
	client *client.Client
	// registry is that of the last controller that was started.
	registry *prometheus.Registry
	counter  atomic.Int32
}

// newCluster installs some custom resource definitions too.
func newCluster(t *testing.T, definitions string) *cluster {
	c := &cluster{Cluster: lab.NewCluster(t)}
	c.Deploy(t)
	c.Kubectl(t, definitions, "apply", "-f", "-")
	c.Kubectl(t, definitions, "wait", "--for=condition=Established", "-f", "-")
	var err error
	c.client, err = client.New(c.Config, settings.Limits)
	lab.Must(t, err)
	// This tells the commands that a controller is at work. Unlike an election, it outlasts any stall.
	held := lab.JSON(coordinationv1.LeaseSpec{HolderIdentity: new("test"), RenewTime: new(metav1.NewMicroTime(time.Now().Add(time.Hour)))})
	c.Kubectl(t, "", "patch", "lease/wakeproxy-controller", "--namespace=kube-system", "--type=merge", "--patch", `{"spec":`+held+`}`)
	runDuring(t, "the nodes", c.reportQuiet)
	return c
}

// startController runs a controller until the test ends.
func (c *cluster) startController(t *testing.T) { c.startControllerWith(t, c.controllerConfig(t)) }

func (c *cluster) startControllerWith(t *testing.T, config *rest.Config) {
	c.registry = prometheus.NewRegistry()
	subject, err := controller.New(config, settings, c.registry)
	lab.Must(t, err)
	runDuring(t, "the controller", func(ctx context.Context) error { return subject.Run(ctx, func() {}) })
}

func (c *cluster) controllerConfig(t *testing.T) *rest.Config {
	config := rest.CopyConfig(c.Config)
	config.BearerToken = c.AccountToken(t, "wakeproxy-controller")
	return config
}

func runDuring(t *testing.T, name string, task func(context.Context) error) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		if err := task(t.Context()); err != nil && t.Context().Err() == nil {
			t.Errorf("%s: %v", name, err)
		}
	})
}

// reportQuiet stands in for the agents, which confirm each sleep at once.
func (c *cluster) reportQuiet(ctx context.Context) error {
	day := report.MillisOf(24 * time.Hour)
	for pause.For(ctx, 250*time.Millisecond) {
		services, err := c.CoreV1().Services("").List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		r := report.Report{
			Interval: report.MillisOf(time.Minute), Watched: day, Confirms: report.ServiceVersionOf(services.ResourceVersion),
			Services: map[string]report.Service{},
		}
		for _, s := range services.Items {
			r.Services[s.Namespace+"/"+s.Name] = report.Service{Quiet: day}
		}
		for _, node := range []string{"node1", "node2"} {
			lease := &coordinationv1.Lease{
				TypeMeta:   metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "Lease"},
				ObjectMeta: metav1.ObjectMeta{Name: node, Annotations: map[string]string{report.Annotation: r.Encode()}},
				Spec:       coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())},
			}
			options := metav1.PatchOptions{FieldManager: "test"}
			if _, err := c.CoordinationV1().Leases(report.Namespace).Patch(ctx, node, types.ApplyPatchType, []byte(lab.JSON(lease)), options); err != nil {
				return err
			}
		}
	}
	return nil
}

// A tenant is one test's namespace.
type tenant struct {
	*cluster
	t         *testing.T
	namespace string
}

func (c *cluster) tenant(t *testing.T) *tenant {
	n := &tenant{c, t, fmt.Sprint("tenant", c.counter.Add(1))}
	_, err := c.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: n.namespace}}, lab.Create)
	lab.Must(t, err)
	return n
}

// in returns the same namespace, for a subtest.
func (n *tenant) in(t *testing.T) *tenant { return &tenant{n.cluster, t, n.namespace} }

func (n *tenant) kubectl(stdin string, args ...string) string {
	n.t.Helper()
	return n.Kubectl(n.t, stdin, append(args, "--namespace", n.namespace)...)
}

// deploy makes a Deployment of two replicas, whose rollout has ended.
func (n *tenant) deploy(name string, owners ...metav1.OwnerReference) {
	deployments := n.AppsV1().Deployments(n.namespace)
	d := lab.Deployment(name, 2, nil)
	d.OwnerReferences = owners
	d, err := deployments.Create(n.t.Context(), d, lab.Create)
	lab.Must(n.t, err)
	d.Status.ObservedGeneration = d.Generation
	d.Status.Replicas, d.Status.UpdatedReplicas, d.Status.ReadyReplicas, d.Status.AvailableReplicas = 2, 2, 2, 2
	_, err = deployments.UpdateStatus(n.t.Context(), d, lab.Update)
	lab.Must(n.t, err)
}

// expose makes a Service with a ready endpoint, for the Deployment of the same name.
func (n *tenant) expose(name string, annotations ...string) {
	s := lab.Service{Name: name, Namespace: n.namespace, IP: lab.Bulk(lab.ServiceCIDR, 256+int(n.counter.Add(1)))}
	s = s.Selecting(name).Annotated(annotations...).With("10.244.1.10")
	n.PutSlices(n.t, s)
	n.PutService(n.t, s.Object())
}

// callForWeb takes the endpoints of the sleeping Service web away, and writes the Event that a node would.
// A controller that is still starting finds the Event in its first list, where the Event counts only if it is
// later than the sleep, and not far in the future. Its time is in whole seconds, and is therefore set a little ahead.
func (n *tenant) callForWeb() {
	const name = "web"
	n.PutSlices(n.t, lab.Service{Name: name, Namespace: n.namespace})
	_, err := n.CoreV1().Events(n.namespace).Create(n.t.Context(), &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: "call"}, Reason: report.NeedPods, LastTimestamp: metav1.NewTime(time.Now().Add(10 * time.Second)),
		InvolvedObject: corev1.ObjectReference{Kind: "Service", Namespace: n.namespace, Name: name},
	}, lab.Create)
	lab.Must(n.t, err)
}

func (n *tenant) replicas(name string) int32 {
	d, err := n.AppsV1().Deployments(n.namespace).Get(n.t.Context(), name, lab.Get)
	lab.Must(n.t, err)
	return *d.Spec.Replicas
}

func (n *tenant) awaitReplicas(name string, want int32) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		if got := n.replicas(name); got != want {
			return fmt.Errorf("%s has %d replicas, want %d; the status is:\n%s", name, got, want, n.status())
		}
		return nil
	})
}

// checkNeverScaled also sees a sleep that has since been undone.
func (n *tenant) checkNeverScaled(name string) {
	n.t.Helper()
	d, err := n.AppsV1().Deployments(n.namespace).Get(n.t.Context(), name, lab.Get)
	lab.Must(n.t, err)
	lab.Must(n.t, lab.Equal("the generation of "+name, d.Generation, 1))
}

// status returns the rows of wakeproxy status.
func (n *tenant) status() string {
	groups, err := n.client.Status(n.t.Context(), client.Query{Namespace: n.namespace})
	lab.Must(n.t, err)
	var rows strings.Builder
	for _, g := range groups {
		shown := g.Rows()
		if g.Together {
			shown = []client.Status{g.Status}
		}
		for _, row := range shown {
			fmt.Fprintf(&rows, "%s is %s: %s\n", row.Name.Name, row.State, row.Reason)
		}
	}
	return rows.String()
}

func (n *tenant) awaitStatus(parts ...string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error { return lab.Has(n.status(), parts...) })
}

var optsIn = []string{annotation.IdleAfter, "10s"}
