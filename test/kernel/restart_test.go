package kernel

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// ofEveryKind has elements in each kind of set, and chains of each kind.
func ofEveryKind(t *testing.T) plan.Update {
	local := numbered(1).With("10.244.1.10", "10.244.2.10")
	local.Balancer, local.Ranges, local.NodePort, local.ExternalLocal = "198.51.100.2", []string{"203.0.113.0/28"}, 30080, true
	sticky := numbered(2).With("10.244.1.10", "10.244.1.11", "10.244.1.12", "10.244.1.13")
	sticky.Affinity = 600
	return objectsOf(t, lab.Service{Name: "web", IP: "10.96.0.10"}.With("10.244.1.10", "10.244.1.11"), local, sticky,
		numbered(3).With("10.244.1.10", "10.244.1.11").Annotated(annotation.Balance, "round-robin"),
		numbered(4).With("10.244.1.10", "10.244.1.11").Annotated(annotation.Balance, "source-hash"),
		numbered(5).Annotated(annotation.Unidle, "true", annotation.IgnoreSources, "service/default/web"), numbered(6), large(2, 3, 300, 0))
}

// startOn does what an agent with nftables does at its start, and returns how many transactions that took.
func startOn(t *testing.T, s plan.Settings, objects plan.Update) int {
	backend := open(t, lab.NFTables)
	defer backend.Close()
	planner := plan.New(s, backend.Abilities())
	planner.Apply(objects)
	planner.Plan(time.Now())
	conn, err := netfilter.Dial()
	must(t, err)
	defer conn.Close()
	before, err := conn.Generation()
	must(t, err)
	must(t, backend.Replace(context.Background(), planner.Rules()))
	after, err := conn.Generation()
	must(t, err)
	return int(after - before)
}

func TestSerialARestartWritesNothingAndStillRepairs(t *testing.T) {
	network()
	defer removeRules(t)
	node, objects, s := lab.Self(), ofEveryKind(t), settings()
	s.CountConnections = true
	startOn(t, s, objects)
	want := lab.NFTables.Listing(t, node)
	bindings := func() (all string) {
		for _, c := range []lab.Client{network().Pod(), network().Node(), network().Out()} {
			all += c.Patient().Try(lab.TCP, lab.At(numbered(2).IP+":80")).Server.String() + "\n"
		}
		return all
	}
	bound := bindings()
	lab.Must(t, lab.Equal("the number of transactions", startOn(t, s, objects), 0))

	const web, slot = "10.96.0.10 . tcp . 80", "pools-10 { 10.96.0.10 . tcp . 80 . 1"
	pods := "pods-" + naming.Digest("default", "web")
	repair := func(drift string) {
		t.Helper()
		node.Feed(t, drift, "nft", "-f", "-")
		lab.Must(t, lab.Equal("whether it wrote after "+drift, startOn(t, s, objects) > 0, true))
		lab.Must(t, lab.Same("the rules after "+drift, want, lab.NFTables.Listing(t, node)))
		lab.Must(t, lab.Equal("the number of transactions of the next start", startOn(t, s, objects), 0))
	}
	for _, drift := range []string{
		"flush table ip wakeproxy",
		"add element ip wakeproxy cluster-ips { * }; add element ip wakeproxy exceptions { * : drop }",
		"flush chain ip wakeproxy random-10-of-16",
		"flush set ip6 wakeproxy " + pods + "; add element ip wakeproxy " + pods + " { 10.244.1.99 }",
		"flush chain ip6 wakeproxy prerouting; add rule ip6 wakeproxy prerouting jump nodeport-dispatch",
		"flush chain ip wakeproxy output; delete chain ip wakeproxy output",
		"add rule ip wakeproxy dispatch drop",
		"add chain ip wakeproxy prerouting { policy drop; }",
		"add table ip wakeproxy { flags dormant; }",
		"add chain ip wakeproxy theirs { type filter hook forward priority 0; }; add rule ip wakeproxy theirs drop",
		"add chain ip wakeproxy theirs; add map ip wakeproxy theirs { type ipv4_addr : verdict; elements = { 10.0.0.1 : jump theirs }; }",
		"flush set ip wakeproxy frontends; flush map ip wakeproxy exceptions; flush set ip wakeproxy hairpins",
		"flush map ip6 wakeproxy shards; flush map ip wakeproxy nodeport-shards",
		"delete element ip wakeproxy shards { 0.0.0.10 }; add element ip wakeproxy shards { 0.0.0.10 : drop }",
		"add element ip wakeproxy exceptions { " + web + " : drop }",
		"add element ip wakeproxy new-connections { 10.96.9.9 . tcp . 80 }",
		"delete element ip wakeproxy frontends { " + web + " }; add element ip wakeproxy frontends { " + web + ` comment "theirs" }`,
		"delete element ip wakeproxy " + slot + " }",
		"delete element ip wakeproxy " + slot + " }; add element ip wakeproxy " + slot + " : 10.244.1.99 . 8080 }",
		"add element ip wakeproxy " + slot + "5 : 10.244.1.99 . 8080 }",
	} {
		repair(drift)
		lab.Must(t, lab.Same("the clients' endpoints after "+drift, bound, bindings()))
	}
	// If the rules came back before the source ranges, anyone would be let in between.
	node.Run(t, "nft", "flush chain ip wakeproxy dispatch; flush map ip wakeproxy sources")
	lab.Must(t, lab.Equal("the number of transactions", startOn(t, s, objects), 1))

	// These have the tables made anew.
	repair("flush table ip wakeproxy; delete set ip wakeproxy hairpins; add set ip wakeproxy hairpins { type ipv4_addr . ipv4_addr; size 1; }")
	repair("flush chain ip wakeproxy output; delete chain ip wakeproxy output; add chain ip wakeproxy output { type nat hook output priority 5; }")
}

func TestSerialAFamilyThatIsNoLongerServedLosesItsTable(t *testing.T) {
	network()
	defer removeRules(t)
	startOn(t, settings(), ofEveryKind(t))
	backend, err := nftables.New([]rules.Family{rules.IPv4})
	must(t, err)
	defer backend.Close()
	must(t, backend.Replace(context.Background(), plan.New(settings(), backend.Abilities()).Rules()))
	tables := lab.Self().Run(t, "nft", "list", "tables")
	if !strings.Contains(tables, "table ip wakeproxy\n") || strings.Contains(tables, "table ip6 wakeproxy\n") {
		t.Errorf("the tables are:\n%s", tables)
	}
}

func TestSerialAStartIsManyTransactions(t *testing.T) {
	network()
	defer removeRules(t)
	// That is 40,000 slots of 48 bytes.
	if count := startOn(t, settings(), objectsOf(t, large(10, 3, 1000, 0))); count < 10 {
		t.Errorf("it took %d", count)
	}
}

// Every Service has changed at each restart, and at some the settings have too.
func TestSerialNoPacketEscapesOrIsRefusedDuringRestarts(t *testing.T) {
	n, node := network(), lab.Self()
	defer removeRules(t)
	r := rand.New(rand.NewPCG(1, 1))
	restart := func() {
		s := lab.Service{
			Name: "web", IP: "10.96.0.10", ExternalIP: "198.51.100.1", Ports: []corev1.ServicePort{{Name: "udp", Protocol: "UDP", Port: 80}},
			ExternalLocal: r.IntN(2) == 0, Affinity: int32(60 * r.IntN(2)),
		}
		for i := range []int{1, 2, 16, 17, 70}[r.IntN(5)] {
			s.Endpoints = append(s.Endpoints, fmt.Sprintf("10.244.1.%d port=9", 10+i+100*r.IntN(2)))
		}
		changed := settings()
		changed.MasqueradeBit += uint8(r.IntN(2))
		startOn(t, changed, objectsOf(t, s.Annotated(annotation.Balance, []string{"random", "round-robin", "source-hash"}[r.IntN(3)])))
	}
	restart()
	node.Feed(t, `table inet watch {
		chain refusals { type filter hook output priority 0; icmp type destination-unreachable counter; icmpv6 type destination-unreachable counter; }
		chain after { type filter hook forward priority 10; udp dport 80 counter drop; udp dport 9 counter drop; }
	}`, "nft", "-f", "-")
	defer node.Run(t, "nft", "delete", "table", "inet", "watch")
	flood := startFlood(t, n.Pod(), n.Out())
	for range 40 {
		restart()
	}
	flood.Finish(t)
	counts := counters.FindAllStringSubmatch(node.Run(t, "nft", "list", "table", "inet", "watch"), -1)
	if counts[0][1] != "0" || counts[1][1] != "0" || counts[2][1] != "0" || counts[3][1] == "0" {
		t.Errorf("refused over IPv4 and IPv6, escaped, and translated: %v", counts)
	}
}

func TestSerialRulesThatHaveExpiredLeaveConnectionsAlone(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		awake, asleep := numbered(0).With("10.244.1.10"), numbered(1).Annotated(annotation.Unidle, "true")
		for left, want := range map[time.Duration][2]lab.Outcome{time.Hour: {lab.Answered, lab.Dropped}, -time.Second: {lab.Untouched, lab.Untouched}} {
			d := newDriver(t, p)
			beside := settings()
			beside.BesideKubeProxy = true
			beside.RulesExpire = time.Now().Add(left)
			d.planner.SetSettings(beside)
			// Both are held at first, or they would be left to kube-proxy.
			d.sync(t, time.Now(), awake.With().Annotated(annotation.Unidle, "true", annotation.Hold, "relay"), asleep)
			d.sync(t, time.Now(), awake, asleep)
			for i, s := range []lab.Service{awake, asleep} {
				for _, to := range lab.Twins(s.IP + ":80") {
					lab.Eventually(t, func() error { return network().Pod().Try(lab.TCP, to).Is(want[i]) })
				}
			}
			lab.Must(t, d.backend.Close())
		}
	})
}
