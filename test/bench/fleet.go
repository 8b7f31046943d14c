package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const (
	fleetInterval  = 10 * time.Second
	fleetIdleAfter = 30 * time.Second
	fleetReplicas  = 3
	// called is the Service whose wakes are timed.
	called = "called"
)

// A fleet is a cluster whose nodes are simulated. Each of its Services is in use from every node.
type fleet struct {
	nodes, services, namespaces int
}

func (f fleet) String() string {
	return fmt.Sprintf("%d nodes × %d Services, namespaces: %d", f.nodes, max(f.services, 1), f.namespaces)
}

func (f fleet) namespace(service int) string { return fmt.Sprint("team-", service%f.namespaces) }

func (f fleet) nodeOf(service, replica int) string {
	return fmt.Sprint("node", 1+(service*fleetReplicas+replica)*7919%f.nodes)
}

func fleets(t *lab.Script) {
	header("The controller, with simulated nodes", "", "NeedPods to scaling request", "into etcd, a node and interval", "controller's CPU", "API server's CPU",
		"until all sleep", "into etcd meanwhile", "controller's peak memory")
	for _, f := range []fleet{{2, 0, 1}, {5000, 2000, 1}, {5000, 2000, 200}} {
		if strings.Contains(f.String(), *named) {
			t.Scope(f.measure)
		}
	}
}

func (f fleet) measure(t *lab.Script) {
	progress(t, "%s: starting the control plane", f)
	var etcd string
	c := lab.NewSeededCluster(t, func(url string) {
		etcd = url
		seed(t, url, f.fill)
	})
	c.Controller = *controllerBinary
	c.Deploy(t)
	_, err := c.NetworkingV1().Ingresses(f.namespace(f.services)).Get(context.Background(), called, metav1.GetOptions{})
	lab.Must(t, err) // the API server finds the Ingresses where they were stored
	agents := startAgents(t, c, f)
	wake := f.timeWakes(t, c)
	if f.services == 0 {
		row(f.String(), show(wake), "", "", "", "", "", "")
		return
	}

	progress(t, "%s: at rest", f)
	controller, _ := c.StartController(t, c.Config.Host)
	controller.AwaitLog(t, "Watching for idle")
	time.Sleep(fleetInterval)
	// written returns a function for the bytes that have gone into etcd since, for each node and interval.
	written := func() func() string {
		before, start := etcdBytes(t, etcd), time.Now()
		return func() string {
			return fmt.Sprintf("%.0f B", (etcdBytes(t, etcd)-before)/float64(f.nodes)/(time.Since(start).Seconds()/fleetInterval.Seconds()))
		}
	}
	const rest = report.HeartbeatIntervals * fleetInterval
	share := func(cpu time.Duration) string {
		return fmt.Sprintf("%.1f%% of a core", 100*cpu.Seconds()/rest.Seconds())
	}
	atRest, ownCPU, serverCPU := written(), controller.CPU(), c.APIServer().CPU()
	time.Sleep(rest)
	cells := []string{f.String(), show(wake), atRest(), share(controller.CPU() - ownCPU), share(c.APIServer().CPU() - serverCPU)}
	lab.Must(t, lab.Equal("the number of Services that began to sleep while in use", agents.count(annotation.State.Idled), 0))

	progress(t, "%s: falling idle", f)
	agents.stopUse()
	time.Sleep(fleetIdleAfter)
	meanwhile, idle := written(), time.Now()
	for asleep := 0; asleep < f.services; asleep = agents.count(annotation.State.Asleep) {
		if time.Since(idle) > 10*time.Minute {
			t.Fatalf("only %d are asleep", asleep)
		}
		time.Sleep(500 * time.Millisecond)
	}
	row(append(cells, show(time.Since(idle)), meanwhile(), mebibytes(lab.Memory(controller.PID(), "VmHWM")))...)
	lab.Must(t, lab.Equal("the number of sleeps that were called off", strings.Count(controller.Log(), `"Awake"`), 0))
}

// timeWakes returns the median from the start of the write of NeedPods until the controller's request
// reaches a proxy in front of the API server.
func (f fleet) timeWakes(t *lab.Script, c *lab.Cluster) time.Duration {
	progress(t, "%s: waking", f)
	ctx := context.Background()
	namespace := f.namespace(0)
	requests := make(chan time.Time, 100)
	controller, _ := c.StartController(t, c.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
		if r.Method == http.MethodPatch && strings.HasSuffix(r.URL.Path, "/"+called+"/scale") {
			requests <- time.Now()
		}
		pass()
	}))
	defer controller.Stop(t)
	controller.AwaitLog(t, "Watching for idle")
	time.Sleep(2 * fleetInterval)
	return timed(31, func(int) (took time.Duration) {
		start := time.Now()
		callForPods(t, c, namespace, called)
		select {
		case at := <-requests:
			took = at.Sub(start)
		case <-time.After(lab.Patience):
			t.Fatalf("it was not scaled")
		}
		time.Sleep(1200 * time.Millisecond) // no pod comes, and the wake ends
		_, err := c.AppsV1().Deployments(namespace).Patch(ctx, called, types.MergePatchType, []byte(`{"spec":{"replicas":0}}`), metav1.PatchOptions{}, "scale")
		lab.Must(t, err)
		time.Sleep(200 * time.Millisecond)
		return took
	})
}

func (f fleet) fill(s *seeder) {
	for i := range f.nodes {
		s.store("minions", fullNode(1+i))
	}
	for i := range f.namespaces {
		s.store("namespaces", namespaceObject(f.namespace(i)))
	}
	add := func(i int, name string, replicas int32, annotations ...string) {
		service := lab.Service{Name: name, Namespace: f.namespace(i), IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: corev1.IPv4Protocol, EditSlice: asControllerWrites}
		service = service.Selecting(name).Annotated(annotation.HoldChosen, "relay").Annotated(annotations...)
		for j := range int(replicas) {
			service.Endpoints = append(service.Endpoints, lab.Bulk(lab.BulkCIDR, 1+i*fleetReplicas+j)+" on="+f.nodeOf(i, j))
		}
		s.storeService(service)
		d := rolledOut(lab.Deployment(name, replicas, nil))
		d.Namespace = service.Namespace
		s.store("deployments", d)
		s.store("ingress", ingressTo(service))
	}
	for i := range f.services {
		add(i, fmt.Sprint("s", i), fleetReplicas, annotation.IdleAfter, fleetIdleAfter.String())
	}
	add(f.services, called, 0, annotation.Unidle, "true", annotation.HoldTimeout, "1s")
}

func namespaceObject(name string) *corev1.Namespace {
	return &corev1.Namespace{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}, ObjectMeta: metav1.ObjectMeta{Name: name},
		Status: corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
	}
}

func ingressTo(service lab.Service) *networkingv1.Ingress {
	backend := &networkingv1.IngressServiceBackend{Name: service.Name, Port: networkingv1.ServiceBackendPort{Number: 80}}
	return &networkingv1.Ingress{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "Ingress"},
		ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name},
		Spec:       networkingv1.IngressSpec{DefaultBackend: &networkingv1.IngressBackend{Service: backend}},
	}
}

// rolledOut gives a Deployment the status that kube-controller-manager would, which does not run here.
func rolledOut(d *appsv1.Deployment) *appsv1.Deployment {
	replicas := *d.Spec.Replicas
	d.TypeMeta = metav1.TypeMeta{APIVersion: "apps/v1", Kind: "Deployment"}
	d.Generation = 1
	d.Status = appsv1.DeploymentStatus{
		ObservedGeneration: 1, Replicas: replicas, UpdatedReplicas: replicas, ReadyReplicas: replicas, AvailableReplicas: replicas,
		Conditions: []appsv1.DeploymentCondition{{Type: appsv1.DeploymentProgressing, Status: corev1.ConditionTrue, Reason: "NewReplicaSetAvailable"}},
	}
	return d
}

// fullNode returns a Node of about the size that kubelet and a cloud make it.
func fullNode(number int) *corev1.Node {
	n := lab.NodeObject(1)
	n.Name = fmt.Sprint("node", number)
	n.Spec = corev1.NodeSpec{}
	if number <= 2 {
		n = lab.NodeObject(number) // the lab writes these again
	}
	for i := range 20 {
		n.Labels[fmt.Sprint("cloud.example.com/label-", i)] = n.Name
	}
	for i := range 40 {
		image := fmt.Sprint("registry.example.com/team/image-", i)
		n.Status.Images = append(n.Status.Images, corev1.ContainerImage{Names: []string{image + "@sha256:" + strings.Repeat("0", 64), image + ":v1"}, SizeBytes: 1 << 27})
	}
	n.Status.Capacity = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("16"), corev1.ResourceMemory: resource.MustParse("64Gi")}
	return n
}
