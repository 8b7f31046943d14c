package e2e

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func pool(size int) (endpoints []string) {
	for i := range size {
		endpoints = append(endpoints, fmt.Sprint("10.244.1.", 10+i))
	}
	return endpoints
}

func TestBalanceIsUniformAndIndependent(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		// A second copy of an address must not double its share.
		p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, web.With(append(pool(5), here1+" slice=b")...)))
		for _, to := range lab.Twins(clusterIP) {
			// Counting pairs in a row catches taking turns, which would pass a count of singles.
			const pairs, cells = 1250, 25
			counts := map[[2]netip.AddrPort]int{}
			for range pairs {
				a, b := n.Pod().Patient().Try(lab.TCP, to), n.Pod().Patient().Try(lab.TCP, to)
				lab.Must(t, a.Is(lab.Answered))
				lab.Must(t, b.Is(lab.Answered))
				counts[[2]netip.AddrPort{a.Server, b.Server}]++
			}
			const expected = float64(pairs) / cells
			chiSquared := expected * float64(cells-len(counts))
			for _, c := range counts {
				chiSquared += (float64(c) - expected) * (float64(c) - expected) / expected
			}
			if chiSquared > 80 { // with 24 degrees of freedom, by chance less than once in ten million
				t.Errorf("%s: chi-squared is %.0f: %v", to, chiSquared, counts)
			}
		}
	})
}

// bindings returns the endpoint of each of 40 clients, which must be the same at every address.
func bindings(t *testing.T, n *lab.Network, addresses ...string) map[string]netip.Addr {
	t.Helper()
	bound := map[string]netip.Addr{}
	for client := range byte(40) {
		for _, address := range addresses {
			for family, to := range lab.Twins(address) {
				for _, protocol := range []rules.Protocol{lab.TCP, lab.UDP} {
					key := fmt.Sprint(client, family, protocol)
					r := n.OutFrom(1+client).Patient().Try(protocol, to)
					lab.Must(t, r.Is(lab.Answered))
					if was, ok := bound[key]; ok && was != r.Server.Addr() {
						t.Fatalf("client %d went to %s, and then through %s to %s", client, was, to, r.Server)
					}
					bound[key] = r.Server.Addr()
				}
			}
		}
	}
	return bound
}

func distinct(bound map[string]netip.Addr) int {
	seen := map[netip.Addr]bool{}
	for _, e := range bound {
		seen[lab.Six(e)] = true
	}
	return len(seen)
}

func TestAffinity(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		sticky := edited(exposed, func(s *lab.Service) { s.Affinity = 10800 })
		node, store := n.Nodes[0].Host, lab.NewManifests(t, sticky.With(here1, here2+" port=8081", there1, "192.168.10.11 on=node1"))
		agent := p.Start(t, node, store)
		everywhere := []string{clusterIP, nodePort, externalIP, balancerIP}
		first := bindings(t, n, everywhere...)
		lab.Must(t, lab.Equal("the number of endpoints in use", distinct(first), 4))
		stay := func(when string, except string) {
			t.Helper()
			now := bindings(t, n, clusterIP, nodePort)
			for client, was := range first {
				if gone := except != "" && lab.Six(was) == lab.Six(netip.MustParseAddr(except)); gone == (now[client] == was) {
					t.Fatalf("%s, client %s went from %s to %s", when, client, was, now[client])
				}
			}
			first = now
		}

		sticky.Affinity = 9000
		store.Put(t, sticky.With(here1, here2+" port=8081", there1, "192.168.10.11 on=node1", there2))
		agent.AwaitMetric(t, "wakeproxy_endpoints", 5*6)
		stay("after an endpoint came and the timeout changed", "")

		store.Put(t, sticky.With(here2+" port=8081", there1, "192.168.10.11 on=node1", there2))
		agent.AwaitMetric(t, "wakeproxy_endpoints", 4*6)
		stay("after an endpoint left", here1)

		agent.Signal(syscall.SIGKILL)
		agent.Wait(t)
		store.Put(t, sticky.With(here2+" port=8081", "192.168.10.11 on=node1", there2))
		p.Start(t, node, store)
		stay("after a restart, during which an endpoint left", there1)
	})
}

func TestAffinitySpansBothPools(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, edited(externalLocal.With(here1, here2, there1), func(s *lab.Service) { s.Affinity = 600 })))
		lab.Must(t, lab.Equal("the number of endpoints in use", distinct(bindings(t, n, balancerIP, clusterIP, nodePort)), 2))
		// A client that is bound to another node's endpoint must still keep to the local pool.
		for client := range byte(40) {
			c := n.OutFrom(100 + client).Patient()
			lab.Must(t, c.Try(lab.TCP, lab.At(clusterIP)).Is(lab.Answered))
			if r := c.Try(lab.TCP, lab.At(balancerIP)); r.By(here1) != nil {
				lab.Must(t, r.By(here2))
			}
		}
	})
}

func TestAffinityIsRenewedAndExpires(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const timeout = 4 * time.Second
		p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, edited(web.With(pool(8)...), func(s *lab.Service) { s.Affinity = int32(timeout.Seconds()) })))
		round := func() (all string) {
			for client := range byte(12) {
				all += n.OutFrom(1+client).Patient().Try(lab.TCP, lab.At(clusterIP)).Server.String() + " "
			}
			return all
		}
		var first string
		var bound, renewed time.Time
		lab.Eventually(t, func() error {
			began, endpoints := time.Now(), round()
			// A client that a stall has kept away for about the timeout may move, so the period begins again.
			if time.Since(renewed) > timeout-time.Second/2 {
				first, bound = endpoints, time.Now()
			}
			renewed = began
			lab.Must(t, lab.Equal("the endpoints", endpoints, first))
			return lab.Equal("whether they have been renewed past the timeout", began.Sub(bound) > timeout*3/2, true)
		})
		time.Sleep(timeout + time.Second)
		if round() == first {
			t.Error("every client kept its endpoint past the timeout")
		}
	})
}

// A connection to one Service must not bind its client in another whose NodePort has the same number.
func TestAffinityIgnoresOtherServices(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		lookalike := edited(other.With(here2), func(s *lab.Service) { s.Ports = lab.TCPOn(30080) })
		p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, lookalike, edited(exposed.With(here1), func(s *lab.Service) { s.Affinity = 600 })))
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At("10.96.0.11:30080")).By(here2))
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(nodePort)).By(here1))
	})
}

func TestAffinityToAnAddressThatIsItsOwnEndpoint(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const node, to = "192.168.10.11", "192.168.10.11:8080"
		sticky := edited(itself, func(s *lab.Service) { s.Affinity = 600 })
		store := lab.NewManifests(t, sticky.With(node+" on=node1"))
		agent := p.Start(t, n.Nodes[0].Host, store)
		lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At(to)).By(node))
		store.Put(t, sticky.With(node+" on=node1", here1, here2))
		agent.AwaitRules(t, here2)
		for range 20 {
			lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At(to)).By(node))
		}
	})
}

func TestMasqueradingKeepsOtherMarkBits(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		p.Start(t, node, lab.NewManifests(t, web.With(there1)))
		node.Feed(t, `table ip marks {
			chain before { type filter hook prerouting priority mangle; ip daddr 10.96.0.10 meta mark set 0x10001; }
			chain after { type filter hook postrouting priority 200; ip daddr 10.244.2.10 meta mark != 0x10001 drop; }
		}`, "nft", "-f", "-")
		r := n.Out().Waiting(lab.Prompt).Try(lab.TCP, lab.At(clusterIP))
		lab.Must(t, r.By(there1))
		lab.Must(t, lab.Equal("the source", r.Seen.Addr(), node.IP))
	})
}
