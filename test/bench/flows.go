package main

import (
	"fmt"
	"net"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// flows measures conntrack clean-up. The table's size is the whole machine's, and is left as it is.
func flows(t *lab.Script) {
	const services, clients = 20, 10_000
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	tr := begin(t, c, lab.NFTables)
	var doomed []lab.Service
	for i := range services {
		doomed = append(doomed, lab.Service{
			Name: fmt.Sprint("u", i), IP: lab.Bulk(lab.ServiceCIDR, 1<<16+i), Only: corev1.IPv4Protocol,
			Ports: []corev1.ServicePort{{Name: "udp", Protocol: corev1.ProtocolUDP, Port: 80}},
		}.With(fmt.Sprintf("10.244.1.%d port=9", 10+i)))
	}
	c.Put(t, doomed...)
	quiet, _ := tr.changes(15)
	tr.network.Nodes[0].Sysctl(t, "netfilter/nf_conntrack_udp_timeout", "300")

	progress(t, "making flows")
	tr.network.Nodes[0].Pod.Do(func() {
		for i := range clients {
			conn, err := net.ListenUDP("udp4", &net.UDPAddr{Port: 10_000 + i})
			lab.Must(t, err)
			for _, s := range doomed {
				_, err := conn.WriteToUDPAddrPort(nil, lab.At(s.IP+":80"))
				lab.Must(t, err)
			}
			_ = conn.Close()
		}
	})
	before, start := lab.Memory(tr.agent.PID(), "VmRSS"), time.Now()
	for _, s := range doomed {
		c.Delete(t, s)
	}
	var samples []time.Duration
	peak := before
	for i := 0; tr.agent.Metric(`kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family="IPv4"}`) < services*clients; i++ {
		if time.Since(start) > lab.Patience {
			t.Fatalf("not every flow was deleted; is nf_conntrack_max below %d?", services*clients)
		}
		if took, changedRules := tr.change(i / int(steps) % s.services); changedRules {
			samples = append(samples, took)
		}
		peak = max(peak, lab.Memory(tr.agent.PID(), "VmRSS"))
		time.Sleep(50 * time.Millisecond)
	}
	header("Conntrack clean-up, at "+s.name+" with nftables", "stale UDP flows", "until all are deleted", "memory before", "peak memory", "a change before", "a change meanwhile")
	row(fmt.Sprint(services*clients), show(time.Since(start)), mebibytes(before), mebibytes(peak), show(quiet), show(median(samples)))
}
