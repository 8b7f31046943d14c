package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// scraper has pods that other Services ignore. They are unready, so that no rule of its own has their addresses.
var scraper = lab.Service{Name: "scraper", Namespace: "monitoring", IP: "10.96.0.20", Ports: lab.TCPOnly}

const (
	leaves, stays, comes = "203.0.113.8 unready", "203.0.113.9 unready", "203.0.113.10 unready"
	ignoresScraper       = "namespace/monitoring, service/monitoring/scraper, service/absent/scraper, namespace/monitoring"
)

func TestIgnoredPodsAreSharedAndFollowed(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		relayed := sleepy.Annotated(annotation.IgnoreSources, ignoresScraper)
		queued := other.Annotated(unidle, "true", annotation.Hold, "packet", annotation.IgnoreSources, ignoresScraper)
		addresses := slices.Concat(lab.Twins(clusterIP), lab.Twins(nodePort), lab.Twins(other.IP+":80"))
		store := lab.NewManifests(t, relayed, queued, scraper.With(leaves, stays))
		agent := p.Start(t, node, store)
		mustBeRefused := func(c lab.Client) {
			t.Helper()
			for _, to := range addresses {
				lab.Must(t, c.Patient().Try(lab.TCP, to).Is(lab.Refused))
			}
		}
		copies := func() int { return strings.Count(p.Listing(t, node), "203.0.113.9") }
		mustBeRefused(n.OutFrom(8))

		store.Put(t, scraper.With(stays, comes))
		flags := append(p.RuleFlags(node), "-f", string(store))
		lab.Must(t, lab.Has(node.Run(t, wakeproxy(append([]string{"render"}, flags...)...)...), "203.0.113.10"))
		lab.Eventually(t, func() error { return lab.Has(agent.Get("/rules").Body, "203.0.113.10") })
		// The iptables mode has the pods in two tables.
		lab.Must(t, lab.Equal("how often the rules have one pod", copies(), map[string]int{"nftables": 1, "iptables": 2}[p.Mode]))
		for from, outcome := range map[string]string{"203.0.113.8": "held", "203.0.113.10": "refused"} {
			explained := node.Run(t, wakeproxy(slices.Concat([]string{"explain", clusterIP, "--from", from, "-o", "json"}, flags)...)...)
			lab.Must(t, lab.Has(explained, `"outcome": "`+outcome, "the pods of namespace/monitoring are not held"))
		}
		mustBeRefused(n.OutFrom(9))
		mustBeRefused(n.OutFrom(10))
		lab.Must(t, lab.Equal("the calls for pods", strings.Count(agent.Log(), "needs pods"), 0))

		var held []<-chan lab.Result
		for _, to := range addresses {
			held = append(held, n.OutFrom(8).Patient().Start(lab.TCP, to))
		}
		agent.AwaitMetric(t, waitingForWeb, 4)
		agent.AwaitMetric(t, strings.Replace(waitingForWeb, "web", other.Name, 1), 2)
		store.Put(t, relayed.With(here1), queued.With(here1))
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
		}
		// With no Service held, the rules have none of the pods.
		lab.Eventually(t, func() error {
			return lab.Equal("how often the rules have one pod", copies(), 0)
		})
	})
}

// While a sleep settles, an ignored pod goes on to the endpoints. The iptables mode finds it by the bit that asks for masquerading.
func TestAnIgnoredPodKeepsItsAddress(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		settling := []string{annotation.IdledAt, "2026-01-01T00:00:00Z", annotation.IgnoreSources, ignoresScraper}
		relayed := web.With(there1).Annotated(settling...).Annotated(annotation.Hold, "relay")
		queued := other.With(there1).Annotated(settling...).Annotated(annotation.Hold, "packet")
		agent := p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, relayed, queued, scraper.With(n.Pod().IP.String())))
		for _, to := range slices.Concat(lab.Twins(clusterIP), lab.Twins(other.IP+":80")) {
			r := n.Pod().Patient().Try(lab.TCP, to)
			lab.Must(t, r.By(there1))
			lab.Must(t, lab.Equal("the client that the endpoint sees", r.Seen.Addr(), n.Pod().Address(to)))
		}
		lab.Must(t, lab.Equal("the calls for pods", strings.Count(agent.Log(), "needs pods"), 0))
	})
}

func TestDryRunPrintsAnIgnoredPodThatLeaves(t *testing.T) {
	t.Parallel()
	for _, p := range []lab.Proxy{lab.NFTables, lab.IPTables} {
		node := lab.NewHost(t, "node1")
		store := lab.NewManifests(t, sleepy.Annotated(annotation.IgnoreSources, ignoresScraper), scraper.With(leaves, stays))
		dry := node.Start(t, lab.Command{Args: wakeproxy(slices.Concat([]string{"--dry-run"}, p.RuleFlags(node), store.Flags(t, node))...), Capabilities: []uintptr{}})
		lab.Eventually(t, func() error { return lab.Has(dry.Output(), "203.0.113.8") })
		store.Put(t, scraper.With(stays))
		lab.Eventually(t, func() error {
			_, change, _ := strings.Cut(dry.Output(), "# the ignored pods of monitoring/ changed\n- ")
			return lab.Has(change, "203.0.113.8")
		})
		lab.Must(t, lab.Equal("the exit code", dry.Stop(t), 0))
		lab.Must(t, lab.Equal("the changes of the Service", strings.Count(dry.Output(), "# default/web changed"), 0))
	}
}
