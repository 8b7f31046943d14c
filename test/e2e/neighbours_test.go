package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// These tests are of what other programs on a node, and the cluster that starts it, expect of a proxy.

func TestUnderKubeProxysNameTheModeIsIPTables(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, exposed.With(there1))
	node := n.Nodes[0]
	node.AddSecondAddress(t)
	node.Run(t, "iptables-nft", "-P", "FORWARD", "DROP")
	agent := lab.Proxy{Name: "no mode", Variant: "nft", AsKubeProxy: true}.Start(t, node.Host, store)
	lab.Must(t, lab.Equal("the mode", agent.Get("/proxyMode").Body, "iptables"))
	lab.Must(t, n.Node().Patient().Try(lab.TCP, lab.At("127.0.0.1:30080")).By(there1))
	lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At("192.168.10.21:30080")).By(there1))
	lab.Must(t, lab.Has(agent.Get("/flagz").Body, "kube-proxy flagz", "\nhostname-override=node1\n"))
	lab.Must(t, lab.Has(agent.Get("/statusz").Body, "kube-proxy statusz", "Go version: go1.", "/metrics"))
}

func TestLeavingIPTablesModeIsWarnedOf(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	node := n.Nodes[0].Host
	lab.KubeProxyIPTables.Start(t, node, c).Kill()
	agent := lab.Proxy{Name: "no mode"}.Start(t, node, c)
	lab.Must(t, lab.Equal("the mode", agent.Get("/proxyMode").Body, "nftables"))
	c.AwaitEvent(t, "", "node1", "ModeChanged", "not on localhost", "primary address alone", "FORWARD policy")
	lab.Must(t, lab.Equal("whether it made kube-proxy's table", strings.Contains(node.Run(t, "nft", "list", "tables"), "kube-proxy"), false))
}

// Calico restarts into another data plane if it ever finds no chain in the table kube-proxy.
func TestKubeProxysTableKeepsAChain(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	node := n.Nodes[0].Host
	standIn := lab.NFTables
	standIn.AsKubeProxy = true
	hasAChain := func() error {
		return lab.Has(node.Run(t, "nft", "list", "chains"), "table ip kube-proxy {\n\tchain ", "table ip6 kube-proxy {\n\tchain ")
	}
	lab.KubeProxyNFTables.Start(t, node, c).Kill()
	polls := lab.NewTraffic(t).Add(0, hasAChain)
	agent := standIn.Start(t, node, c)
	agent.AwaitLog(t, "Removed kube-proxy's nftables rules")
	agent.Stop(t)
	agent = standIn.Start(t, node, c)
	polls.Let(t, 20)
	polls.Finish(t)
	lab.Must(t, lab.Equal("the rest of the table", node.Run(t, "nft", "list", "table", "ip", "kube-proxy"), "table ip kube-proxy {\n\tchain replaced-by-wakeproxy {\n\t}\n}\n"))

	// This is also how a node that has just started is.
	node.Run(t, "nft", "flush", "ruleset")
	lab.Eventually(t, hasAChain)
	agent.Stop(t)
	node.Run(t, wakeproxy("--cleanup")...)
	lab.Must(t, lab.Equal("the tables", node.Run(t, "nft", "list", "tables"), ""))
}

// hostPort does what a plugin for host ports does, for port 80 of the first node.
func hostPort(t *testing.T, node *lab.Host, variant, to string, masquerade bool) {
	for i, command := range []string{"iptables-", "ip6tables-"} {
		text := "*nat\n:HOSTPORTS - [0:0]\n-A PREROUTING -m addrtype --dst-type LOCAL -j HOSTPORTS\n-A OUTPUT -m addrtype --dst-type LOCAL -j HOSTPORTS\n"
		if masquerade {
			text += "-A HOSTPORTS -p tcp --dport 80 -j KUBE-MARK-MASQ\n"
		}
		text += fmt.Sprintf("-A HOSTPORTS -p tcp --dport 80 -j DNAT --to-destination %s\nCOMMIT\n", lab.Twins(to + ":8080")[i])
		node.Feed(t, text, command+variant+"-restore", "--noflush", "--wait")
	}
}

func TestPluginsCanUseKubeMarkMasq(t *testing.T) {
	onEach(t, iptablesVariants, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t)
		p.Start(t, node, store).Stop(t)
		node.Run(t, wakeproxy("--cleanup")...)
		lab.Must(t, lab.Equal("whether --cleanup left it", strings.Contains(node.Run(t, "iptables-"+p.Variant+"-save"), "KUBE-MARK-MASQ"), false))

		p.Start(t, node, store, "--iptables-masquerade-bit=3")
		hostPort(t, node, p.Variant, there1, true)
		masquerades := func() error {
			for _, to := range lab.Twins("192.168.10.11:80") {
				r := n.Out().Try(lab.TCP, to)
				if r.By(there1) != nil || r.Seen.Addr() != to.Addr() {
					return fmt.Errorf("the connection was %s; want it masqueraded", r)
				}
			}
			return nil
		}
		lab.Eventually(t, masquerades)
		node.Run(t, "iptables-"+p.Variant, "--wait", "-t", "nat", "-F", "KUBE-MARK-MASQ")
		lab.Eventually(t, masquerades)
	})
}

func TestARefusalComesAfterAHostPort(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		onNode := lab.Service{Name: "lb", IP: "10.96.0.12", Balancer: "192.168.10.11", Ports: lab.TCPOnly}
		node, store := n.Nodes[0].Host, lab.NewManifests(t, onNode)
		// Among chains of one priority, the one that was added last comes first.
		hostPort(t, node, "nft", here2, false)
		agent := p.Start(t, node, store)
		for _, c := range []lab.Client{n.Out(), n.Pod(), n.Node()} {
			awaitAnswer(t, c, "192.168.10.11:80", here2)
		}
		store.Put(t, edited(onNode.With(there1), func(s *lab.Service) { s.ExternalLocal = true }))
		agent.AwaitRules(t, there1)
		awaitAnswer(t, n.Out(), "192.168.10.11:80", here2)

		for _, command := range []string{"iptables-nft", "ip6tables-nft"} {
			node.Run(t, command, "-t", "nat", "-F", "HOSTPORTS")
		}
		awaitOutcome(t, n.Out(), "192.168.10.11:80", lab.Dropped)
	})
}

func TestPacketCounters(t *testing.T) {
	onEach(t, iptablesVariants, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const localhost, invalid = "kubeproxy_iptables_localhost_nodeports_accepted_packets_total", "kubeproxy_iptables_ct_state_invalid_dropped_packets_total"
		node, store := n.Nodes[0].Host, lab.NewManifests(t, exposed.With(here1))
		agent := p.Start(t, node, store, strictConntrack)
		for _, to := range []string{"127.0.0.1:30080", nodePort, "127.0.0.1:30080"} {
			lab.Must(t, n.Node().Patient().Try(lab.TCP, lab.At(to)).By(here1))
		}
		lab.Must(t, lab.Equal("the counts", fmt.Sprint(agent.Metric(localhost), agent.Metric(invalid)), "2 0"))

		// The request bypasses node1 and the reply does not, so there it belongs to no connection.
		n.Outside.Run(t, "ip", "route", "add", "198.51.100.9", "via", "192.168.10.1", "dev", "eth0", "onlink")
		lab.Must(t, n.Out().Try(lab.TCP, lab.At("198.51.100.9:80")).Is(lab.Dropped))
		agent.Stop(t)
		agent = p.Start(t, node, store, strictConntrack)
		lab.Must(t, lab.Equal("the counts after a restart", fmt.Sprint(agent.Metric(localhost), agent.Metric(invalid) > 0), "2 true"))
	})
}

func TestLocalhostNodePortsWithNFTables(t *testing.T) {
	t.Parallel()
	n := lab.NewNetwork(t)
	node := n.Nodes[0].Host
	sleeper := lab.Service{Name: "sleeper", IP: "10.96.0.12", NodePort: 30081, Ports: lab.TCPOnly}.Annotated(unidle, "true")
	store := lab.NewManifests(t, externalLocal.With(there1), sleeper)
	squatter := node.Listen(t, "127.0.0.1:30080")
	agent := watchedNFTables.Start(t, node, store, "--nodeport-addresses=localhost")
	agent.AwaitLog(t, "FailedToStartLocalhostNodePort", "address already in use")
	lab.Must(t, squatter.Close())
	awaitAnswer(t, n.Node(), "127.0.0.1:30080", there1)
	awaitOutcome(t, n.Out(), nodePort, lab.Refused)
	agent.AwaitMetric(t, `kubeproxy_nftables_localhost_nodeport_listeners{ip_family="IPv6"}`, 2)
	lab.Must(t, lab.Equal("route_localnet", node.Read(t, "/proc/sys/net/ipv4/conf/all/route_localnet"), "0\n"))

	// A neighbour gains nothing by it.
	n.Outside.Sysctl(t, "ipv4/conf/all/route_localnet", "1")
	n.Outside.Run(t, "ip", "route", "replace", "table", "local", "127.0.0.1", "via", "192.168.10.11", "dev", "eth0", "onlink", "src", "192.168.10.100")
	lab.Must(t, n.Out().Try(lab.TCP, lab.At("127.0.0.1:30080")).Is(lab.Dropped))

	for _, hold := range []string{"relay", "packet"} {
		store.Put(t, sleeper.Annotated("wakeproxy.io/hold", hold))
		lab.Eventually(t, func() error {
			rules := agent.Get("/rules").Body
			return lab.Equal("whether it has the pod, and whether it relays",
				[2]bool{strings.Contains(rules, here1), strings.Contains(rules, ":10276")}, [2]bool{false, hold == "relay"})
		})
		var held []<-chan lab.Result
		for _, to := range lab.Twins("127.0.0.1:30081") {
			held = append(held, n.Node().Patient().Start(lab.TCP, to))
		}
		agent.AwaitMetric(t, `wakeproxy_hold_waiting{namespace="default",service="sleeper"}`, 2)
		store.Put(t, sleeper.With(here1))
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
		}
	}

	stream := dial(t, n.Node(), lab.TCP, lab.At("127.0.0.1:30080"))
	lab.Must(t, lab.Greeting(stream).By(there1))
	store.Put(t, exposed)
	lab.Eventually(t, func() error { return n.Node().Try(lab.TCP, lab.At("127.0.0.1:30080")).Is(lab.Broken) })
	store.Delete(t, exposed)
	awaitOutcome(t, n.Node(), "127.0.0.1:30080", lab.Refused)
	lab.Must(t, lab.Ping(stream))
	lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))
}
