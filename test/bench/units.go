package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A unitCost is what one sleep and one wake take.
type unitCost struct {
	cpu, sleep, wake time.Duration
	bytes            int
}

func units(t *lab.Script) {
	if strings.Contains("sizes", *named) {
		unitSizes(t)
	}
	if strings.Contains("windows", *named) {
		header("A client's wake, while the windows of 300 units open", "NeedPods to a scaled workload, longest of 5", "until all units are scaled")
		t.Scope(measureWindows)
	}
}

func unitSizes(t *lab.Script) {
	header("A unit that sleeps and wakes", "Services", "workloads", "controller's CPU", "into etcd", "until all sleep", "until all are awake")
	var costs []unitCost
	for _, services := range []int{20, 200} {
		t.Scope(func(t *lab.Script) {
			workloads := services * 5 / 4
			cost := measureUnit(t, services, workloads)
			row(fmt.Sprint(services), fmt.Sprint(workloads), show(cost.cpu), fmt.Sprint(cost.bytes>>10, " KiB"), show(cost.sleep), show(cost.wake))
			costs = append(costs, cost)
		})
	}
	row("ten times as many", "", times(costs[1].cpu, costs[0].cpu), times(costs[1].bytes, costs[0].bytes), "", "")
}

func etcdBytes(t lab.T, etcd string) float64 {
	total := lab.Client{Host: lab.Self()}.Patient().Get(etcd + "/metrics").Metric("etcd_debugging_mvcc_total_put_size_in_bytes")
	lab.Must(t, lab.Equal("whether etcd counts its writes", total > 0, true))
	return total
}

func callForPods(t lab.T, c *lab.Cluster, namespace, service string) {
	_, err := c.CoreV1().Events(namespace).Create(context.Background(), &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "call"}, Reason: report.NeedPods,
		InvolvedObject: corev1.ObjectReference{Kind: "Service", Namespace: namespace, Name: service},
	}, lab.Create)
	lab.Must(t, err)
}

// measureUnit has real agents and a real kube-controller-manager. Each workload has one pod.
func measureUnit(t *lab.Script, services, workloads int) (cost unitCost) {
	progress(t, "a unit of %d Services: starting", services)
	const namespace = metav1.NamespaceDefault
	ctx := context.Background()
	var etcd string
	c, n := lab.NewSeededCluster(t, func(url string) { etcd = url }), lab.NewNetwork(t)
	c.Controller = *controllerBinary
	c.Deploy(t)
	c.RunWorkloads(t, n)
	for _, node := range n.Nodes[:2] {
		lab.NFTables.Start(t, node.Host, c, "--report-interval=2s")
	}
	for i := range workloads {
		name := fmt.Sprint("app", i)
		_, err := c.AppsV1().Deployments(namespace).Create(ctx, lab.Deployment(name, 1, nil), lab.Create)
		lab.Must(t, err)
		if i < services {
			c.PutService(t, lab.Service{Name: name, IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: corev1.IPv4Protocol}.Selecting(name).Object())
		}
	}
	await := func(pods, idled int) time.Duration {
		start := time.Now()
		lab.Within(t, 10*time.Minute, func() error {
			time.Sleep(500 * time.Millisecond)
			running, err1 := c.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Running"})
			all, err2 := c.CoreV1().Services(namespace).List(ctx, metav1.ListOptions{})
			lab.Must(t, errors.Join(err1, err2))
			asleep, busy := 0, 0
			for _, s := range all.Items {
				if state := annotation.Parse(s.Annotations).State; state.Asleep() {
					asleep++
				} else if state.Idled() {
					busy++
				}
			}
			return lab.Equal("the pods, and the Services that are asleep or half way", fmt.Sprint(len(running.Items), asleep, busy), fmt.Sprint(pods, idled, 0))
		})
		return time.Since(start)
	}
	await(workloads, 0)
	controller, _ := c.StartController(t, c.Config.Host)
	annotate := func(idleAfter string) {
		c.Kubectl(t, "", "annotate", "--overwrite", "namespace", namespace, annotation.Together+"=true", annotation.IdleAfter+"="+idleAfter)
	}
	// The annotations that the Services inherit are written before the measurement, and the nodes then watch for use.
	annotate("40s")
	time.Sleep(30 * time.Second)

	progress(t, "a unit of %d Services: sleeping and waking", services)
	cpu, bytes := controller.CPU(), etcdBytes(t, etcd)
	lab.Within(t, 10*time.Minute, func() error {
		s, err := c.CoreV1().Services(namespace).Get(ctx, "app0", lab.Get)
		lab.Must(t, err)
		return lab.Equal("whether the sleep has begun", annotation.Parse(s.Annotations).State.Idled(), true)
	})
	cost.sleep = await(0, services)
	callForPods(t, c, namespace, "app0")
	cost.wake = await(workloads, 0)
	time.Sleep(2 * time.Second) // for the last placeholders and Events
	cost.cpu, cost.bytes = controller.CPU()-cpu, int(etcdBytes(t, etcd)-bytes)
	return cost
}

// measureWindows starts the controller while every unit sleeps and has its window open. No pod comes.
func measureWindows(t *lab.Script) {
	const count, size, calls = 300, 5, 5
	progress(t, "%d windows: starting", count)
	c := lab.NewSeededCluster(t, func(etcd string) {
		seed(t, etcd, func(s *seeder) {
			for i := range count + 1 {
				namespace := namespaceObject(fmt.Sprint("unit", i))
				namespace.Annotations = map[string]string{annotation.IdleAfter: "1h", annotation.Together: "true", annotation.Awake: "Mon-Sun 00:00-24:00 UTC"}
				if i == count {
					namespace.Name, namespace.Annotations = called, map[string]string{annotation.IdleAfter: "1h"}
				}
				s.store("namespaces", namespace)
				for j := range size {
					d := rolledOut(lab.Deployment(fmt.Sprint("app", j), 0, nil))
					d.Namespace = namespace.Name
					s.store("deployments", d)
					service := lab.Service{Name: d.Name, Namespace: d.Namespace, IP: lab.Bulk(lab.ServiceCIDR, 256+i*size+j), Only: corev1.IPv4Protocol}
					counts := annotation.EncodeTargets([]annotation.Target{{Kind: "Deployment", Group: "apps", Name: d.Name, Replicas: 1}})
					s.storeService(service.Selecting(d.Name).Annotated(annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.UnidleTargets, counts))
				}
			}
		})
	})
	c.Controller = *controllerBinary
	c.Deploy(t)
	forClients, forWindows := make(chan time.Time, 100), atomic.Int32{}
	c.StartController(t, c.Intercept(t, func(_ http.ResponseWriter, r *http.Request, pass func()) {
		pass()
		switch scales := r.Method == http.MethodPatch && strings.HasSuffix(r.URL.Path, "/scale"); {
		case scales && strings.Contains(r.URL.Path, "/"+called+"/"):
			forClients <- time.Now()
		case scales:
			forWindows.Add(1)
		}
	}))
	lab.Eventually(t, func() error { return lab.Equal("whether a window has opened", forWindows.Load() > 0, true) })
	opened, longest := time.Now(), time.Duration(0)
	for i := range calls {
		start := time.Now()
		callForPods(t, c, called, fmt.Sprint("app", i))
		select {
		case at := <-forClients:
			longest = max(longest, at.Sub(start))
		case <-time.After(10 * time.Minute):
			t.Fatalf("it was not scaled")
		}
	}
	lab.Within(t, 10*time.Minute, func() error { return lab.Equal("whether all are scaled", forWindows.Load() >= count*size, true) })
	row(show(longest), show(time.Since(opened)))
}
