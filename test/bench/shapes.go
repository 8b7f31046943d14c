package main

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func shapes(t *lab.Script) {
	sleepy := plain(5000, 10)
	sleepy.name += ", and 5000 asleep"
	sleepy.asleep = 5000
	header("Other shapes, with nftables", "Services × endpoints", "bare list", "start", "restart", "its commits", "peak memory", "longest transaction",
		"change", "CPU for a change", "connect, over the floor")
	for _, s := range []shape{
		plain(3000, 10), plain(30_000, 10), plain(30_000, 10).withOnePort(), mixed(10_000), plain(44_000, 1), plain(5000, 50), plain(1, 10), plain(1, 5000), sleepy,
		plain(5000, 10), plain(5000, 10).with("affinity", withAffinity), plain(15_000, 10).with("affinity", withAffinity),
		plain(2000, 10).with("affinity, load balancers, Local", func(s *lab.Service, i int) { withAffinity(s, i); asLocalBalancer(s, i) }),
		plain(4000, 10).with("load balancers, Local", asLocalBalancer),
	} {
		if !strings.Contains(s.name, *named) {
			continue
		}
		t.Scope(func(t *lab.Script) {
			c := s.cluster(t)
			tr := begin(t, c, lab.NFTables)
			// This comes first: looking for a new pod among thousands leaves the client short of ports.
			connects := connectTimes(t, noRules(t), tr.anyService)
			change, cpu := tr.changes(30)
			longest := tr.longestTransaction()
			restart, commits := tr.restart()
			longest = max(longest, tr.longestTransaction())
			tr.agent.Kill()
			row(s.name, show(bareList(t, c)), show(tr.start), show(restart), fmt.Sprint(commits), mebibytes(int(tr.peak.Load())), show(longest),
				show(change), show(cpu), show(connects[1]-connects[0]))
		})
	}
}

func withAffinity(s *lab.Service, _ int) { s.Affinity = 10800 }

func asLocalBalancer(s *lab.Service, i int) {
	first := int32(20000 + 3*i)
	s.Balancer = lab.Bulk("198.18.0.0/15", 1+i)
	s.ExternalLocal = true
	s.HealthPort = first
	edit := s.Edit
	s.Edit = func(o *corev1.Service) {
		edit(o)
		for j := range o.Spec.Ports {
			o.Spec.Ports[j].NodePort = first + 1 + int32(j)
		}
	}
}
