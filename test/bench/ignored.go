package main

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const sleepingServices, ignoredPods, leavingPods = 1000, 100, 20

// ignored measures what a pod that leaves costs, if all the Services that sleep ignore its namespace.
func ignored(t *lab.Script) {
	s := plain(1, 10).withOnePort()
	s.asleep = sleepingServices
	s.whenAsleep = []string{annotation.IgnoreSources, "namespace/monitoring"}
	c := s.cluster(t)
	_, err := c.CoreV1().Namespaces().Create(context.Background(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "monitoring"}}, lab.Create)
	lab.Must(t, err)
	ips := bulk(ignoredPods, lab.BulkCIDR, "")
	bystander := lab.Service{Name: "bystander", IP: "10.96.200.1", Only: corev1.IPv4Protocol, Ports: lab.TCPOnly, Endpoints: bulk(ignoredPods, lab.BulkCIDR, " on=elsewhere")}
	scraper := bystander
	scraper.Name, scraper.Namespace, scraper.IP = "scraper", "monitoring", "10.96.200.2"
	header(fmt.Sprintf("%d sleeping Services that ignore a namespace of %d pods", sleepingServices, ignoredPods),
		"back end", "CPU for an ignored pod that leaves", "for a pod that none ignores", "peak memory")
	for _, p := range lab.Backends {
		if !strings.Contains(p.Name, *backend) {
			continue
		}
		c.Put(t, scraper, bystander)
		tr := begin(t, c, p)
		row(p.Name, show(tr.podsLeave(scraper)), show(tr.podsLeave(bystander)), mebibytes(int(tr.peak.Load())))
		// The last pod that left is held, and so hears nothing. The first that stayed is still ignored.
		for i, want := range map[int]lab.Outcome{leavingPods - 1: lab.Dropped, leavingPods: lab.Refused} {
			pod := lab.Client{Host: tr.network.Nodes[0].Endpoints, From: netip.MustParseAddr(ips[i])}
			lab.Must(t, pod.Try(lab.TCP, s.address(sleepingServices)).Is(want))
		}
		tr.agent.Kill()
	}
}

// podsLeave takes endpoints from a Service one by one, and returns the agent's mean CPU until it is idle again.
func (tr *trial) podsLeave(s lab.Service) time.Duration {
	before := tr.agent.CPU()
	for gone := 1; gone <= leavingPods; gone++ {
		tr.PutSlices(tr.t, s.With(s.Endpoints[gone:]...))
		settle(tr.agent.CPU)
	}
	return (tr.agent.CPU() - before) / leavingPods
}
