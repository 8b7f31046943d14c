package kernel

import (
	"fmt"
	"math/rand/v2"
	"net"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// startFlood sends datagrams that each open a flow, and so are a chance to meet a commit half way. The clients
// take turns on one core, which leaves another for the commits.
func startFlood(t *testing.T, clients ...lab.Client) *lab.Traffic {
	targets := append(lab.Twins("10.96.0.10:80"), lab.Twins("198.51.100.1:80")...)
	var sockets []net.Conn
	for i := range 200 {
		for _, c := range clients {
			conn, err := c.Waiting(time.Hour).Dial(lab.UDP, targets[i%len(targets)])
			lab.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			sockets = append(sockets, conn)
		}
	}
	// A packet that is dropped leaves no conntrack entry, so the same sockets serve again.
	return lab.NewTraffic(t).Add(0, func() error {
		for _, conn := range sockets {
			_, _ = conn.Write(nil) // a refusal comes back as an error
		}
		return nil
	})
}

var counters = regexp.MustCompile(`packets (\d+)`)

func TestSerialNoPacketEscapesUntranslated(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		n, node := network(), lab.Self()
		// The first counts what was translated. The second comes after iptables' filter table.
		node.Feed(t, `table inet watch {
			chain before { type filter hook forward priority -10; udp dport 9 counter; }
			chain after { type filter hook forward priority 10; udp dport 9 drop; udp dport 80 counter drop; }
		}`, "nft", "-f", "-")
		defer node.Run(t, "nft", "delete", "table", "inet", "watch")

		r := rand.New(rand.NewPCG(1, 1))
		balances := append(slices.Repeat([]rules.Balance{rules.Random, rules.RoundRobin}, 4), rules.SourceHash, rules.FlowHash)
		var versions []plan.Update
		var w world
		for range map[string]int{"nftables": 3000, "iptables": 150}[p.Mode] {
			s := lab.Service{
				Name: "web", IP: "10.96.0.10", ExternalIP: "198.51.100.1", Ports: []corev1.ServicePort{{Name: "udp", Protocol: "UDP", Port: 80}},
				InternalLocal: r.IntN(4) == 0, ExternalLocal: r.IntN(2) == 0, Affinity: int32(60 * (r.IntN(8) / 7)),
			}
			// Now and then a pool outgrows its shard's chain, or is scattered.
			for i := range r.IntN(7) + append(make([]int, 18), 18, 75)[r.IntN(20)] {
				s.Endpoints = append(s.Endpoints, fmt.Sprintf("10.244.%d.%d port=9 weight=%d", 1+r.IntN(2), 10+i, []int{100, 100, 100, 100, 0, 50}[r.IntN(6)]))
			}
			// Each way to balance has runs of changes. Those of the hashes, which take longest to write, are fewer.
			s = s.Annotated(annotation.Balance, balances[len(versions)/15%len(balances)].String())
			versions = append(versions, w.become(t, s))
		}
		d := newDriver(t, p)
		defer d.backend.Close()
		d.planner.Apply(versions[0])
		d.commit(t, time.Now())

		flood := startFlood(t, n.Pod(), n.Out())
		for _, version := range versions[1:] {
			d.planner.Apply(version)
			d.commit(t, time.Now())
		}
		flood.Finish(t)

		counts := counters.FindAllStringSubmatch(node.Run(t, "nft", "list", "table", "inet", "watch"), -1)
		translated, _ := strconv.Atoi(counts[0][1])
		t.Logf("%d commits, %d packets translated", len(versions), translated)
		if escaped := counts[1][1]; escaped != "0" || translated < len(versions) {
			t.Errorf("%s packets escaped, and %d were translated", escaped, translated)
		}
	})
}

// Another proxy has taken over by the time that our tables go, and must get every packet.
func TestSerialRewritingAndRemovingTheTablesRefusesNothing(t *testing.T) {
	n, node := network(), lab.Self()
	node.Feed(t, `table inet watch {
		chain refusals { type filter hook output priority 0; icmp type destination-unreachable counter; icmpv6 type destination-unreachable counter; }
		chain after { type filter hook forward priority 10; udp dport { 9, 80 } counter drop; }
	}`, "nft", "-f", "-")
	defer node.Run(t, "nft", "delete", "table", "inet", "watch")
	s := lab.Service{Name: "web", IP: "10.96.0.10", Ports: []corev1.ServicePort{{Name: "udp", Protocol: "UDP", Port: 80}}}.With("10.244.1.10 port=9")
	flood := startFlood(t, n.Pod())
	for range 30 {
		for range 3 { // a start, and restarts
			d := newDriver(t, lab.NFTables)
			d.sync(t, time.Now(), s)
			must(t, d.backend.Close())
		}
		_, err := nftables.Remove()
		must(t, err)
	}
	flood.Finish(t)
	if counts := counters.FindAllStringSubmatch(node.Run(t, "nft", "list", "table", "inet", "watch"), -1); counts[0][1] != "0" || counts[1][1] != "0" || counts[2][1] == "0" {
		t.Errorf("refused over IPv4 and IPv6, and forwarded: %v", counts)
	}
}
