package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestServiceMetrics(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		s := guarded(externalLocal, "192.168.10.0/24")
		store := lab.NewManifests(t, s.With(here1), other.With(here2))
		agent := p.Start(t, node, store, "--service-metrics")
		expect := func(when string, all, refused float64) {
			t.Helper()
			const labels = `{namespace="default",port="udp",service="web"}`
			// With legacy iptables, a scrape that is slow to read the counters answers with those of the last.
			lab.Eventually(t, func() error {
				page := agent.Get("/metrics")
				got := fmt.Sprint(page.Metric("wakeproxy_service_connections_total"+labels), page.Metric("wakeproxy_service_connections_refused_total"+labels))
				return errors.Join(page.Is(200), lab.Equal(when+", the number of all and of refused connections", got, fmt.Sprint(all, refused)))
			})
		}
		// Each has a port of its own, and a datagram is not sent again.
		port := uint16(20000)
		try := func(c lab.Client, want lab.Outcome, addresses ...string) {
			t.Helper()
			if want != lab.Dropped {
				c = c.Patient()
			}
			for _, address := range addresses {
				for _, to := range lab.Twins(address) {
					port++
					c.Port = port
					lab.Must(t, c.Try(lab.UDP, to).Is(want))
				}
			}
		}
		expect("before the first", -1, -1)
		try(n.Out(), lab.Answered, everyAddress...)
		try(n.Node(), lab.Answered, clusterIP)
		try(n.OutFrom(9), lab.Dropped, balancerIP)
		conn := dial(t, n.Pod(), lab.UDP, lab.At(clusterIP))
		for range 5 {
			r, _ := lab.Ask(conn, "")
			lab.Must(t, r.By(here1))
		}
		expect("with an endpoint", 11, 0)

		// The other Service grows by more than this one shrinks, so each change has a total of its own to wait for.
		others := 1
		change := func(s lab.Service) {
			others += 2
			store.Put(t, s, other.With(pool(others)...))
			agent.AwaitMetric(t, "wakeproxy_endpoints", float64(6*(len(s.Endpoints)+others)))
		}
		change(s.With(there1))
		try(n.Out(), lab.Dropped, nodePort, externalIP)
		try(n.Pod(), lab.Answered, clusterIP)
		expect("with none on this node", 17, 4)
		change(s)
		try(n.Out(), lab.Refused, everyAddress...)
		expect("with none", 25, 12)
		change(web.With(here1))
		expect("with fewer addresses", 25, 12)

		// What has not been scraped yet outlasts a rewrite.
		try(n.Pod(), lab.Answered, clusterIP)
		drift := []string{"nft", "flush", "chain", "ip", "wakeproxy", "dispatch"}
		removal := []string{"nft", "flush", "ruleset"}
		if p.Mode == "iptables" {
			drift = []string{"iptables-" + p.Variant, "--wait", "-t", "nat", "-F", "WAKE-SERVICES"}
			removal = []string{"iptables-" + p.Variant, "--wait", "-t", "nat", "-F"}
		}
		for repairs, command := range [][]string{drift, removal} {
			node.Run(t, command...)
			agent.AwaitMetric(t, `kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}`, float64(2+repairs))
			expect("after a repair", float64(27+2*repairs), 12)
			try(n.Pod(), lab.Answered, clusterIP)
			expect("after a repair, and more connections", float64(29+2*repairs), 12)
		}

		store.Delete(t, web)
		lab.Eventually(t, func() error {
			return lab.Equal("whether the Service has metrics", strings.Contains(agent.Get("/metrics").Body, `service="web"`), false)
		})
	})
}
