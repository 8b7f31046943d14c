package e2e

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// These tests need IPVS, SCTP sockets or nftables' own queue.
func needVM(t *testing.T) {
	if !*inVM {
		t.Skip("make test-kernel runs this")
	}
}

// signalling is a Service of real SCTP sockets. The lab's stand-ins for them answer on other ports.
var signalling = lab.Service{Name: "signalling", IP: "10.96.0.20", NodePort: 30090, Ports: []corev1.ServicePort{
	{Name: "sctp", Protocol: corev1.ProtocolSCTP, Port: 90, TargetPort: intstr.FromInt32(9000)},
}}

const signallingIP = "10.96.0.20:90"

func serveSCTP(t *testing.T, n *lab.Network) {
	for i, endpoint := range []string{here1, there1} {
		for _, at := range lab.Twins(endpoint + ":9000") {
			go lab.Echo(n.Nodes[i].Endpoints.ListenSCTP(t, at))
		}
	}
}

func associate(t *testing.T, c lab.Client, to, endpoint string) (all connections) {
	t.Helper()
	for _, at := range lab.Twins(to) {
		conn, err := c.DialSCTP(t, at)
		lab.Must(t, err)
		lab.Must(t, lab.Greeting(conn).By(endpoint))
		all = append(all, conn)
	}
	return all
}

func TestVMSCTPSockets(t *testing.T) {
	needVM(t)
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		serveSCTP(t, n)
		s := signalling.Annotated(unidle, "true")
		store := lab.NewManifests(t, s)
		node := n.Nodes[0].Host
		agent := p.Start(t, node, store)
		if p.Mode == "nftables" {
			listing := node.Run(t, "nft", "list", "ruleset")
			lab.Must(t, lab.Has(listing, "queue to 10276"))
			lab.Must(t, lab.Equal("whether a rule uses xtables", strings.Contains(node.Run(t, "nft", "--debug=netlink", "list", "ruleset"), "[ target "), false))
			lab.NewHost(t, "scratch").Feed(t, listing, "nft", "-f", "-")
		}
		type outcome struct {
			conn net.Conn
			err  error
		}
		held := make(chan outcome)
		for _, to := range lab.Twins(signallingIP) {
			go func() {
				conn, err := n.Pod().DialSCTP(t, to)
				held <- outcome{conn, err}
			}()
		}
		agent.AwaitMetric(t, `wakeproxy_hold_waiting{namespace="default",service="signalling"}`, 2)
		store.Put(t, s.With(here1))
		var open connections
		for range 2 {
			released := <-held
			lab.Must(t, released.err)
			lab.Must(t, lab.Greeting(released.conn).By(here1))
			open = append(open, released.conn)
		}
		open = append(open, associate(t, n.Out(), "192.168.10.11:30090", here1)...)

		// An association outlasts its endpoint's place in the pool.
		store.Put(t, signalling.With(there1))
		agent.AwaitRules(t, there1)
		open = append(open, associate(t, n.Pod(), signallingIP, there1)...)
		lab.Throughout(t, pastTheGrace, open.echo)
	})
}

// An ipvsNode is one that kube-proxy serves in IPVS mode, beside another program's virtual servers and ipset.
type ipvsNode struct {
	*lab.Network
	host      *lab.Host
	kubeProxy *lab.Agent
	// theirs is what that program has.
	theirs string
}

var ipvsFlags = []string{"--ipvs-exclude-cidrs=192.168.10.11/32,172.31.0.0/16"}

func newIPVSNode(t *testing.T, c *lab.Cluster, kubeProxy lab.Proxy, flags ...string) *ipvsNode {
	n := &ipvsNode{Network: lab.NewNetwork(t)}
	n.host = n.Nodes[0].Host
	n.Nodes[0].AddSecondAddress(t)
	serveSCTP(t, n.Network)
	n.host.Feed(t, `-A -t 192.168.10.11:6443 -s rr
		-a -t 192.168.10.11:6443 -r 10.244.1.11:8080 -m
		-A -t 172.31.0.1:30080 -s lc
		-A -f 7 -s rr`, "ipvsadm", "--restore")
	n.host.Run(t, "ipset", "create", "KUBE-SRC-OF-A-PLUGIN", "hash:ip")
	n.theirs = n.contents(t)
	n.kubeProxy = kubeProxy.Start(t, n.host, c, append(flags, ipvsFlags...)...)
	// kube-proxy takes a server that goes by a mark for its own, and stale.
	n.host.Exec(t, lab.Command{Args: strings.Fields("ipvsadm -A -f 7 -s rr")})
	return n
}

// contents returns all that either proxy could leave behind, apart from our rules.
func (n *ipvsNode) contents(t *testing.T) string {
	chains := n.host.Run(t, "sh", "-c", "for v in nft legacy; do iptables-$v-save; ip6tables-$v-save; done; nft list tables")
	chains = strings.NewReplacer("KUBE-IPTABLES-HINT", "", "KUBE-MARK-MASQ", "", "KUBE-FIREWALL", "").Replace(chains)
	return n.host.Run(t, "sh", "-c", `ipvsadm --save -n | sort; ipset list -n; ip -brief link | grep kube; ip route show table all proto 119; ip -6 route show table all proto 119`) +
		strings.Join(regexp.MustCompile(`KUBE-\S+|kube-proxy`).FindAllString(chains, -1), " ")
}

func (n *ipvsNode) awaitClean(t *testing.T) {
	t.Helper()
	lab.Eventually(t, func() error { return lab.Same("what the node has", n.theirs, n.contents(t)) })
}

// newConnections keeps clear of the one loss that the manual admits, which "a port that IPVS remembers" shows.
func newConnections(t *testing.T) *lab.Traffic { return lab.NewTraffic(t).FromNewPorts() }

const connectionsInIPVS = "wakeproxy_ipvs_connections"

func TestVMTakingOverFromIPVS(t *testing.T) {
	needVM(t)
	c := lab.NewCluster(t)
	doomed := lab.Service{Name: "doomed", IP: "10.96.0.12", ExternalIP: "198.51.100.3"}.With(there1)
	asIPVS := lab.Proxy{Name: "ipvs", Mode: "ipvs", AsKubeProxy: true}
	legacy := lab.KubeProxyIPVS
	legacy.Variant = "legacy"
	for _, test := range []struct {
		name          string
		before, after lab.Proxy
		flags         []string
	}{
		{name: "the same flags", before: lab.KubeProxyIPVS, after: asIPVS, flags: ipvsFlags},
		{name: "with no detector", before: lab.KubeProxyIPVS, after: asIPVS, flags: []string{lab.NoClusterCIDR}},
		{name: "to legacy iptables", before: legacy, after: lab.IPTablesLegacy, flags: []string{lab.NoClusterCIDR}},
	} {
		t.Run(test.name, func(t *testing.T) {
			c.Put(t, exposed.With(here1, there1), other.With(there2), doomed, signalling.With(there1))
			var theirFlags []string
			if test.flags[0] == lab.NoClusterCIDR {
				theirFlags = test.flags
			}
			n := newIPVSNode(t, c, test.before, theirFlags...)
			const pause = 50 * time.Millisecond
			fresh := newConnections(t).
				Connections(n.Pod().Patient(), clusterIP, pause).
				Connections(n.Node().Patient(), clusterIP, pause).
				Connections(n.Out().Patient(), "192.168.10.21:30080", pause)
			flows := lab.NewTraffic(t).Established(t, n.Pod(), clusterIP).Established(t, n.Out(), balancerIP).Established(t, n.Out(), nodePort)
			old := connect(t, n.Node(), "10.96.0.11:80", there2)
			old = append(old, connect(t, n.Out(), "198.51.100.3:80", there1)...)
			old = append(old, associate(t, n.Pod(), signallingIP, there1)...)
			fresh.Let(t, 50)
			n.kubeProxy.Kill()

			agent := test.after.Start(t, n.host, c, test.flags...)
			draining := func() error {
				return lab.Equal("whether IPVS has the old connections", agent.Metric(connectionsInIPVS) >= 18, true)
			}
			lab.Eventually(t, draining)
			c.AwaitEvent(t, "", "node1", "ModeChanged", "IPVS mode")
			// The node must not connect from an address that is going to go.
			during := connect(t, n.Node(), "10.96.0.11:80", there2)
			for _, conn := range during {
				lab.Must(t, lab.Equal("the node's address", lab.Four(lab.At(conn.LocalAddr().String()).Addr()), n.host.IP))
			}
			// A load balancer's address is not the node's, and a Service that is deleted takes nothing new.
			stranger := lab.Client{Host: n.Nodes[0].Endpoints, Timeout: pastOneRetry}
			awaitOutcome(t, stranger, "198.51.100.2:30080", lab.Refused)
			awaitOutcome(t, stranger, "198.51.100.2:8080", lab.Refused)
			c.Delete(t, doomed)
			awaitOutcome(t, stranger, "198.51.100.3:80", lab.Refused)

			agent.Kill()
			agent = test.after.Start(t, n.host, c, test.flags...)
			lab.Eventually(t, draining)
			lab.Throughout(t, 5*time.Second, old.echo)
			flows.Finish(t)
			for _, conn := range old {
				lab.Must(t, conn.Close())
			}
			flows.Close()
			// The flows of UDP end when conntrack forgets them, which would take two minutes.
			for _, family := range []string{"ipv4", "ipv6"} {
				n.host.Run(t, "conntrack", "--delete", "--family", family, "--proto", "udp")
			}
			n.awaitClean(t)
			agent.AwaitMetric(t, connectionsInIPVS, 0)
			fresh.Let(t, 200)
			fresh.Finish(t)
			quiet(t, n.Network)
			lab.Must(t, during.echo())
			lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At("192.168.10.11:6443")).By(here2))
			attempts, _ := fresh.Counts()
			t.Logf("%d new connections, and none failed", attempts)
		})
	}

	t.Run("a port that IPVS remembers", func(t *testing.T) {
		c.Put(t, other.With(there2))
		n := newIPVSNode(t, c, lab.KubeProxyIPVS)
		lasting := connect(t, n.Pod(), "10.96.0.11:80", there2)
		from := func(port uint16, endpoint string) net.Conn {
			client := n.Pod().Patient()
			client.Port = port
			conn := dial(t, client, lab.TCP, lab.At("10.96.0.11:80"))
			lab.Must(t, lab.Greeting(conn).By(endpoint))
			return conn
		}
		ended := from(20001, there2).(*net.TCPConn)
		n.kubeProxy.Kill()
		agent := asIPVS.Start(t, n.host, c)
		agent.AwaitMetric(t, connectionsInIPVS, 3)
		// After a reset, IPVS remembers a connection for only ten seconds, unless the same endpoint answers again.
		c.Put(t, other.With(there1))
		agent.AwaitRules(t, there1)
		lab.Must(t, ended.SetLinger(0))
		lab.Must(t, ended.Close())
		from(20001, there1)
		unrelated := from(20002, there1)
		lab.Must(t, lab.Has(n.Nodes[0].Flows(t), "sport=20001 ", "sport=20002 "))
		lab.Eventually(t, func() error {
			return lab.Equal("whether conntrack has the port", strings.Contains(n.Nodes[0].Flows(t), "sport=20001 "), false)
		})
		lab.Must(t, lab.Has(n.Nodes[0].Flows(t), "sport=20002 "))
		lab.Must(t, append(lasting, unrelated).echo())
	})

	t.Run("a deadline", func(t *testing.T) {
		c.Put(t, other.With(there2))
		n := newIPVSNode(t, c, lab.KubeProxyIPVS)
		old := append(connect(t, n.Out(), "10.96.0.11:80", there2), connect(t, n.Node(), "10.96.0.11:80", there2)...)
		n.kubeProxy.Kill()
		agent := lab.NFTables.Start(t, n.host, c, "--ipvs-drain-timeout=5s")
		agent.AwaitLog(t, "breaking the connections that IPVS still has", "connections=4")
		old.awaitReset(t, n.Network)
		n.awaitClean(t)
	})

	t.Run("the way back", func(t *testing.T) {
		n := newIPVSNode(t, c, lab.KubeProxyIPVS)
		old := connect(t, n.Pod(), "10.96.0.11:80", there2)
		fresh := newConnections(t).Connections(n.Pod().Patient(), "10.96.0.11:80", 50*time.Millisecond).Connections(n.Node().Patient(), clusterIP, 50*time.Millisecond)
		n.kubeProxy.Kill()
		agent := asIPVS.Start(t, n.host, c)
		agent.AwaitMetric(t, connectionsInIPVS, 2)
		ours := connect(t, n.Pod(), "10.96.0.11:80", there2)
		agent.Stop(t)
		lab.KubeProxyIPVS.Start(t, n.host, c, ipvsFlags...)
		n.host.Run(t, wakeproxy("--cleanup")...)
		fresh.Let(t, 100)
		fresh.Finish(t)
		lab.Must(t, errors.Join(old.echo(), ours.echo()))
		lab.Must(t, lab.Equal("whether a route of ours is left", strings.Contains(n.contents(t), "dev lo"), false))
	})

	t.Run("the way back, once it has ended", func(t *testing.T) {
		n := newIPVSNode(t, c, lab.KubeProxyIPVS, lab.NoClusterCIDR)
		n.kubeProxy.Kill()
		agent := asIPVS.Start(t, n.host, c, lab.NoClusterCIDR)
		n.awaitClean(t)
		fresh := newConnections(t).Connections(n.Node().Patient(), "10.96.0.11:80", 50*time.Millisecond)
		agent.AwaitMetric(t, `kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}`, 2)
		agent.Stop(t)
		lab.KubeProxyIPVS.Start(t, n.host, c, lab.NoClusterCIDR)
		fresh.Let(t, 50)
		n.host.Run(t, wakeproxy("--cleanup")...)
		fresh.Let(t, 50)
		fresh.Finish(t)
	})

	t.Run("beside it", func(t *testing.T) {
		n := newIPVSNode(t, c, lab.KubeProxyIPVS)
		agent := lab.NFTables.BesideKubeProxy().Start(t, n.host, c)
		agent.AwaitMetric(t, "wakeproxy_obstructed", 1)
		agent.AwaitLog(t, "kube-proxy is in IPVS mode")
		awaitAnswer(t, n.Pod().Patient(), "10.96.0.11:80", there2)
		agent.Stop(t)

		// In its place, but while it still runs.
		fresh := newConnections(t).Connections(n.Node().Patient(), "10.96.0.11:80", 50*time.Millisecond)
		for _, port := range []string{"10279", "10249"} {
			agent.Kill()
			agent = lab.NFTables.Start(t, n.host, c, lab.NoClusterCIDR, "--metrics-bind-address=127.0.0.1:"+port)
			fresh.Let(t, 200)
			lab.Must(t, lab.Equal("whether the drain has begun", strings.Contains(agent.Log(), "Taking over from IPVS"), false))
			lab.Must(t, lab.Has(n.contents(t), "kube-ipvs0", "KUBE-CLUSTER-IP", fmt.Sprintf("-a -t 10.96.0.11:80 -r %s:8080 -m -w 1", there2)))
		}
		n.kubeProxy.Kill()
		n.awaitClean(t)
		fresh.Let(t, 100)
		fresh.Finish(t)
		lab.Must(t, lab.Equal("whether the agent runs", agent.Running(), true))
	})
}
