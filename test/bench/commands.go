package main

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/process"
	sleepcluster "github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	sleeprequest "github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A previews is a cluster whose Services all sleep, and have a full history of wakes by several clients.
type previews struct {
	namespaces, services int
	units                bool
	// nodes and pods are those of other teams, which have no Service.
	nodes, pods int
}

func (p previews) String() string {
	groups := p.services
	if p.units {
		groups = p.namespaces
	}
	return fmt.Sprintf("%d namespaces, %d Services, %d groups, %d nodes, %d pods", p.namespaces, p.services, groups, p.nodes, p.pods)
}

func commands(t *lab.Script) {
	lines := []string{"status -A", "status -A -l env=preview", "status -A -o json", "status team-0/s0", "check", "check -n team-0", "explain team-0/s0 --node node1", "render --node node1"}
	header("The commands, median of 7", append([]string{""}, lines...)...)
	for _, p := range []previews{{1, 10, false, 2, 0}, {200, 2000, true, 2, 0}, {200, 2000, false, 2, 0}, {200, 2000, false, 5000, 30_000}} {
		if strings.Contains(p.String(), *named) {
			t.Scope(func(t *lab.Script) { p.measure(t, lines) })
		}
	}
}

func (p previews) measure(t *lab.Script, lines []string) {
	progress(t, "%s: starting", p)
	c := lab.NewSeededCluster(t, func(etcd string) { seed(t, etcd, p.fill) })
	c.Deploy(t)
	controller, _ := c.StartController(t, c.Config.Host)
	lab.Within(t, 10*time.Minute, func() error {
		time.Sleep(time.Second)
		return lab.Has(lab.Self().Run(t, lab.Wakeproxy(), "status", "-A", "--kubeconfig", c.Admin), fmt.Sprintf("frees %d pods", p.services))
	})
	controller.Stop(t)
	addHistories(t, c)
	cells := []string{p.String()}
	for _, line := range lines {
		cells = append(cells, show(timed(7, func(int) time.Duration {
			start := time.Now()
			command := lab.Self().Exec(t, lab.Command{Args: slices.Concat([]string{lab.Wakeproxy()}, strings.Fields(line), []string{"--kubeconfig", c.Admin})})
			took := time.Since(start)
			// No agent runs, so check finds problems.
			lab.Must(t, lab.Equal("whether "+line+" has failed", command.Wait(t) == 1 || command.Output() == "", false))
			return took
		})))
	}
	row(cells...)
}

func (p previews) fill(s *seeder) {
	for i := range p.nodes {
		s.store("minions", fullNode(1+i))
	}
	for i := range p.pods {
		ip := lab.Bulk(lab.BulkCIDR, 1+i)
		s.store("pods", &corev1.Pod{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: fmt.Sprint("p", i)},
			Spec:   corev1.PodSpec{NodeName: fmt.Sprint("node", 1+i%p.nodes), Containers: []corev1.Container{{Name: "app", Image: "app"}}},
			Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: ip, PodIPs: []corev1.PodIP{{IP: ip}}},
		})
	}
	for i := range p.namespaces {
		namespace := namespaceObject(fmt.Sprint("team-", i))
		namespace.Labels = map[string]string{"env": "preview"}
		namespace.Annotations = map[string]string{annotation.IdleAfter: "30m", annotation.Together: fmt.Sprint(p.units)}
		s.store("namespaces", namespace)
	}
	for i := range p.services {
		d := rolledOut(lab.Deployment(fmt.Sprint("s", i), 0, nil))
		d.Namespace = fmt.Sprint("team-", i%p.namespaces)
		s.store("deployments", d)
		counts := annotation.EncodeTargets([]annotation.Target{{Kind: "Deployment", Group: "apps", Name: d.Name, Replicas: 1}})
		service := lab.Service{Name: d.Name, Namespace: d.Namespace, IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: corev1.IPv4Protocol}
		s.storeService(service.Selecting(d.Name).Annotated(annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.UnidleTargets, counts))
	}
}

// addHistories makes each record as large as it is after a week, and gives it a client of its own.
func addHistories(t lab.T, c *lab.Cluster) {
	ctx := context.Background()
	api, err := sleepcluster.Connect(process.Unthrottled(c.Config))
	lab.Must(t, err)
	records, err := api.ListRecords(ctx, metav1.NamespaceAll)
	lab.Must(t, err)
	var writes errgroup.Group
	writes.SetLimit(8)
	for i, r := range records {
		client, at := netip.MustParseAddr(lab.Bulk(lab.BulkCIDR, 1+i)), record.Time(time.Now())
		wake := record.Wake{
			At: at, Cause: "a connection is waiting", Service: "s0", IdledAt: at, SleepCause: "it was unused for 30m0s",
			Connection: record.Connection{Client: client, Pod: "ingress-nginx/ingress-nginx-controller-7d4db76476-8x2kq", Port: "80/tcp"},
		}
		// The last use is by another client, which the record does not name. Every other one is a pod, if there are pods.
		user := netip.MustParseAddr(lab.Bulk(lab.BulkCIDR, 10_000+i+i%2<<20))
		r.Status.LastWake, r.Status.EarlierWakes, r.Status.LastUse = wake, slices.Repeat([]record.Wake{wake}, record.MaxEarlierWakes), record.Use{At: at, Client: user}
		r.APIVersion, r.Kind = record.Kind.ToAPIVersionAndKind()
		writes.Go(func() error {
			return (&sleepcluster.Sender{Namespace: r.Namespace}).Send(ctx, api, sleeprequest.Action{Request: sleeprequest.WriteRecord{Record: r}}).Err
		})
	}
	lab.Must(t, writes.Wait())
}
