package e2e

import (
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// The last release has other chains and maps, so with nftables every Service moves.
func TestAnUpgradeAndItsRollbackLoseNoConnection(t *testing.T) {
	onEach(t, []lab.Proxy{lab.NFTables, lab.IPTables}, func(t *testing.T, today lab.Proxy, n *lab.Network) {
		released := today
		released.Released = true
		sticky := edited(other.With(pool(20)...), func(s *lab.Service) { s.Affinity = 600 })
		node := n.Nodes[0].Host
		store := lab.NewManifests(t, exposed.With(here1, there1), sticky)
		agent := released.Start(t, node, store)
		lasting := lab.NewTraffic(t).Established(t, n.Pod(), clusterIP).Established(t, n.Out(), balancerIP)
		var stickyClients []func() error
		for _, to := range lab.Twins("10.96.0.11:80") {
			bound := n.Out().Patient().Try(lab.TCP, to).Server.Addr().String()
			stickyClients = append(stickyClients, func() error { return n.Out().Patient().Try(lab.TCP, to).By(bound) })
		}

		var excused lostSYNs
		for _, next := range []lab.Proxy{today, released, today} {
			traffic := busyNetwork(t, n)
			for _, try := range stickyClients {
				traffic.Add(5*time.Millisecond, try)
			}
			agent.Stop(t)
			agent = next.Start(t, node, store)
			traffic.Let(t, 200)
			traffic.Finish(t)
			// The release deletes today's maps in the commit that replaces their rules. A SYN that is inside
			// those rules just then finds no endpoint and is dropped, so its connection is a retry late.
			if next.Released && today.Mode == lab.NFTables.Mode {
				excused = countLostSYNs(t, n)
				continue
			}
			lab.Must(t, lab.Equal("the number of lost SYNs", countLostSYNs(t, n), excused))
		}
		lasting.Finish(t)
		lab.Must(t, lab.Same("the rules, against a clean start's", cleanStart(t, today, store), today.Listing(t, node)))
	})
}
