package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A giant is a Service that is near some of the limits.
type giant struct {
	ports, externalIPs, balancers, ranges, ignored, endpoints int
	affinity                                                  bool
}

var giants = []giant{
	{ports: 100, externalIPs: 200, ignored: 256, endpoints: 3},
	{ports: 20_000, endpoints: 3},
	{ports: 1900, ignored: 256, endpoints: 3},
	{ports: 64, externalIPs: 1000, endpoints: 6},
	{ports: 1, externalIPs: 60_000, endpoints: 7},
	{ports: 1, externalIPs: 490, endpoints: 1000},
	{ports: 100, endpoints: 4900},
	{ports: 1, endpoints: 100_000},
	{ports: 100, balancers: 10, ranges: 480, endpoints: 3},
	{ports: 1000, endpoints: 20, affinity: true},
	{ports: 1, endpoints: 10_000, affinity: true},
}

func (g giant) String() string {
	text := fmt.Sprint(g.ports, " × ", g.endpoints)
	for _, part := range []struct {
		count int
		what  string
	}{{g.externalIPs, "external IPs"}, {g.balancers, "load balancer IPs"}, {g.ranges, "source ranges"}, {g.ignored, "ignored sources"}} {
		if part.count > 0 {
			text += fmt.Sprint(", ", part.count, " ", part.what)
		}
	}
	if g.affinity {
		text += ", affinity"
	}
	return text
}

func bulk(count int, cidr, suffix string) (all []string) {
	for i := range count {
		all = append(all, lab.Bulk(cidr, 1+2*i)+suffix)
	}
	return all
}

func (g giant) service() lab.Service {
	s := lab.Service{Name: "giant", IP: "10.96.200.1", Only: corev1.IPv4Protocol}
	for i := range g.ports {
		s.Ports = append(s.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Protocol: corev1.ProtocolTCP, Port: int32(1000 + i)})
	}
	for i := range g.endpoints {
		s.Endpoints = append(s.Endpoints, fmt.Sprint(lab.Bulk(lab.BulkCIDR, 1<<20+i), " on=elsewhere slice=s", i/1000))
	}
	if g.affinity {
		s.Affinity = 10800
	}
	if g.ignored > 0 {
		s = s.Annotated(annotation.Unidle, "true", annotation.IgnoreSources, strings.Join(bulk(g.ignored, "172.16.0.0/12", "/32"), ","))
	}
	s.Edit = func(o *corev1.Service) {
		o.Spec.ExternalIPs = bulk(g.externalIPs, "100.64.0.0/10", "")
		if g.balancers > 0 {
			o.Spec.Type = corev1.ServiceTypeLoadBalancer
			o.Spec.AllocateLoadBalancerNodePorts = new(false)
			o.Spec.LoadBalancerSourceRanges = bulk(g.ranges, "172.16.0.0/12", "/32")
		}
		for _, ip := range bulk(g.balancers, "198.18.0.0/15", "") {
			o.Status.LoadBalancer.Ingress = append(o.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: ip})
		}
	}
	return s
}

// large measures how long a small Service's changes take while a giant one is edited.
func large(t *lab.Script) {
	small := plain(100, 10)
	c := small.cluster(t)
	header("The slowest change of a small Service, beside a large one", "ports × endpoints", "back end",
		"created", "gets endpoints", "labelled", "loses an endpoint", "deleted", "longest edit of its own")
	for i, g := range giants {
		for _, p := range lab.Backends {
			if p == lab.IPTablesLegacy && i > 0 {
				continue // it has no steps, and each change costs it the whole table
			}
			if strings.Contains(g.String(), *named) && strings.Contains(p.Name, *backend) {
				t.Scope(func(t *lab.Script) { g.measure(t, begin(t, c, p)) })
			}
		}
	}
}

func (g giant) measure(t *lab.Script, tr *trial) {
	c := tr.cluster
	s := g.service()
	fewer := s.With(s.Endpoints[1:]...).Slices()[0]
	ctx := context.Background()
	cells := []string{g.String(), tr.agent.Name}
	var longest time.Duration
	for _, edit := range []func(){
		func() { c.PutService(t, s.Object()) },
		func() { c.PutSlices(t, s) },
		func() {
			_, err := c.CoreV1().Services("default").Patch(ctx, s.Name, types.MergePatchType, []byte(`{"metadata":{"labels":{"a":"b"}}}`), metav1.PatchOptions{})
			lab.Must(t, err)
		},
		func() {
			_, err := c.DiscoveryV1().EndpointSlices("default").Update(ctx, fewer, lab.Update)
			lab.Must(t, err)
		},
		func() { c.Delete(t, s) },
	} {
		slowest, took := tr.slowestChangeDuring(edit)
		cells = append(cells, show(slowest))
		longest = max(longest, took)
	}
	lab.Must(t, lab.Equal("the number of failed syncs", strings.Count(tr.agent.Log(), "Sync failed"), 0))
	lab.Must(t, lab.Equal("whether it was past a limit", strings.Contains(tr.agent.Log(), "ServiceTooLarge"), false))
	row(append(cells, show(longest))...)
	tr.agent.Kill()
}

// slowestChangeDuring changes small Services, one after the other, until an edit has been made and the agent has
// nothing left to write. It also returns how long that took.
func (tr *trial) slowestChangeDuring(edit func()) (slowest, took time.Duration) {
	const quietChanges = 10
	start := time.Now()
	edited := make(chan struct{})
	go func() {
		defer close(edited)
		edit()
	}()
	for i, quiet := 0, 0; quiet < quietChanges; i++ {
		slowest = max(slowest, tr.addition(i%tr.services))
		time.Sleep(30 * time.Millisecond)
		select {
		case <-edited:
			quiet++
		default:
		}
		if tr.agent.Metric("wakeproxy_services_being_written") > 0 {
			quiet = 0
		}
		if quiet <= 1 {
			took = time.Since(start)
		}
	}
	return slowest, took
}
