package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// removeAHook does what some policy enforcers do at each change, and so has the kernel drop every queued packet.
func removeAHook(t *testing.T, node *lab.Host) {
	node.Feed(t, `table inet passing { chain forward { type filter hook forward priority 0; }; }`, "nft", "-f", "-")
	node.Run(t, "nft", "delete", "table", "inet", "passing")
}

func TestPacketsThatTheKernelDropsAreSentAgain(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, inKernel)
		holdSYNs(t, node)
		// As Calico does, this policy knows a pod by its link. The lab's SCTP and UDP clients send only once.
		node.Feed(t, `table inet plugin { chain forward { type filter hook forward priority 0; iifname "cali-pod" udp sport 7777 counter drop; }; }`, "nft", "-f", "-")
		agent := p.Start(t, node, store)
		held := map[probe]<-chan lab.Result{}
		for client, address := range map[string]string{"pod": clusterIP, "outside": nodePort} {
			for _, to := range lab.Twins(address) {
				for _, protocol := range rules.Protocols {
					held[probe{client, protocol, to}] = clientOf(n, client).Patient().Start(protocol, to)
				}
			}
		}
		denied := dial(t, lab.Client{Host: n.Nodes[0].Pod, Port: 7777}, lab.UDP, lab.At(clusterIP))
		for conn, size := range map[net.Conn]int{denied: 1, dial(t, n.Node(), lab.UDP, lab.At(clusterIP)): 1, dial(t, n.Pod(), lab.UDP, lab.At(clusterIP)): 4000} {
			_, err := conn.Write(make([]byte, size))
			lab.Must(t, err)
		}
		agent.AwaitMetric(t, waitingForWeb, float64(len(held)+3))
		// No SYN comes again, so only the agent can deliver them.
		for _, client := range []*lab.Host{n.Nodes[0].Pod, n.Outside} {
			client.Feed(t, `table inet once { chain output { type filter hook output priority 0; tcp flags == syn tcp dport { 80, 30080 } drop; }; }`, "nft", "-f", "-")
		}
		removeAHook(t, node)

		store.Put(t, inKernel.With(here1))
		for probe, result := range held {
			r := <-result
			if err := r.By(here1); err != nil || r.Seen.Addr() != clientOf(n, probe.client).Address(probe.to) {
				t.Errorf("%s: %s", probe, r)
			}
		}
		agent.AwaitMetric(t, outcomes("resent"), float64(len(held)+1))
		agent.AwaitMetric(t, outcomes("lost"), 2) // the node's own, and the one in fragments
		lab.Must(t, lab.Equal("the number released", agent.Metric(outcomes("released")), 0))
		lab.Eventually(t, func() error { return lab.Has(node.Run(t, "nft", "list", "table", "inet", "plugin"), "packets 1 ") })
		lab.Eventually(t, func() error {
			return lab.Equal("whether its link is left", strings.Contains(node.Run(t, "ip", "link"), "wakeproxy"), false)
		})
	})
}

// bridgedPod adds a pod that is a port of a bridge whose frames netfilter sees, as the CNI plugin bridge makes it.
// Its address is 10.244.9.number.
func bridgedPod(t *testing.T, node *lab.Host, number int) lab.Client {
	pod := lab.NewHost(t, fmt.Sprint("bridged", number))
	if !strings.Contains(node.Run(t, "ip", "link"), "cni0") {
		node.Run(t, "ip", "link", "add", "cni0", "up", "type", "bridge")
	}
	node.Sysctl(t, "bridge/bridge-nf-call-iptables", "1")
	node.Sysctl(t, "bridge/bridge-nf-call-ip6tables", "1")
	node.Plug(t, pod, "cni0")
	for family, gateway := range lab.Both("10.244.9.1") {
		node.Run(t, "ip", "address", "replace", lab.Both("10.244.9.1/24")[family], "dev", "cni0")
		pod.Run(t, "ip", "address", "add", lab.Both(fmt.Sprintf("10.244.9.%d/24", number))[family], "dev", "eth0")
		pod.Run(t, "ip", "route", "add", "default", "via", gateway)
	}
	return lab.Client{Host: pod}
}

func TestPacketsAreSentAgainThroughABridge(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, inKernel)
		pod := bridgedPod(t, node, 2)
		agent := p.Start(t, node, store)
		var held []<-chan lab.Result
		for _, to := range lab.Twins(clusterIP) {
			held = append(held, pod.Patient().Start(lab.UDP, to))
		}
		agent.AwaitMetric(t, waitingForWeb, 2)
		removeAHook(t, node)
		store.Put(t, inKernel.With(here1))
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
		}
		agent.AwaitMetric(t, outcomes("resent"), 2)
	})
}

func TestARetryTakesThePlaceOfADroppedPacket(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, inKernel)
		holdSYNs(t, node)
		agent := p.Start(t, node, store)
		// The node's own packets are never sent again.
		held := n.Node().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		// The node sends no SYN again while its last one is in the queue, so there is only one retry to see.
		retries := node.LostSYNs(t)
		removeAHook(t, node)
		lab.Eventually(t, func() error { return lab.Equal("whether the SYN came again", node.LostSYNs(t) > retries, true) })
		node.Feed(t, `table inet once { chain output { type filter hook output priority -350; tcp flags == syn tcp dport 80 drop; }; }`, "nft", "-f", "-")
		store.Put(t, inKernel.With(here1))
		lab.Must(t, (<-held).By(here1))
		agent.AwaitMetric(t, outcomes("released"), 1)
	})
}

func TestOneFamilysHooksOutlastTheOthersPackets(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		four := edited(sleepy, func(s *lab.Service) { s.Only = "IPv4"; s.NodePort = 0; s.ExternalIP = ""; s.Balancer = "" })
		six := edited(other.Annotated(unidle, "true"), func(s *lab.Service) { s.Only = "IPv6" })
		store := lab.NewManifests(t, four, six)
		agent := p.Start(t, n.Nodes[0].Host, store)
		held := n.Node().Patient().Start(lab.UDP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		store.Delete(t, six)
		agent.AwaitMetric(t, "wakeproxy_services", 1)
		store.Put(t, four.With(here1))
		lab.Must(t, (<-held).By(here1))
	})
}

func TestASleepingNodePortLetsRepliesBy(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		agent := p.Start(t, node, lab.NewManifests(t, sleepy))
		node.Feed(t, `table inet plugin { chain out { type nat hook postrouting priority 100; udp dport 8081 masquerade to :30080; }; }`, "nft", "-f", "-")
		for _, to := range lab.Twins("192.168.10.12:8081") {
			r := n.Pod().Patient().Try(lab.UDP, to)
			lab.Must(t, r.Is(lab.Answered))
			lab.Must(t, lab.Equal("the port that masquerading chose", r.Seen.Port(), 30080))
		}
		if lab.Has(agent.Log(), "needs pods") == nil {
			t.Error("a reply woke it")
		}
		n.Out().Try(lab.UDP, lab.At(nodePort))
		agent.AwaitMetric(t, waitingForWeb, 1)
	})
}

// sendMany sends datagrams from one socket that is not connected, and so hears of no refusal. It never waits.
func sendMany(t *testing.T, from lab.Client, to netip.AddrPort, count, size int) (conn *net.UDPConn, sent int) {
	var err error
	from.Do(func() { conn, err = net.ListenUDP("udp4", nil) })
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	raw, err := conn.SyscallConn()
	lab.Must(t, err)
	datagram := make([]byte, size)
	lab.Must(t, raw.Control(func(fd uintptr) {
		for range count {
			if unix.Sendto(int(fd), datagram, 0, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}) == nil {
				sent++
			}
		}
	}))
	return conn, sent
}

func TestAFloodCostsAnotherServiceNothing(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count = 300
		flooded := other.Annotated(unidle, "true")
		agent := p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, sleepy, flooded))
		// An agent that does not read at all is the worst of one that reads too slowly.
		agent.Signal(unix.SIGSTOP)
		sendMany(t, n.Pod(), lab.At("10.96.0.11:80"), 100_000, 1)
		sendMany(t, n.Pod(), lab.At(clusterIP), count, 1)
		agent.Signal(unix.SIGCONT)
		agent.AwaitMetric(t, waitingForWeb, count)
		lab.Must(t, lab.Equal("the overflows", agent.Metric("wakeproxy_hold_overflows_total"), 0))
	})
}

func TestWhatOverflowsIsCounted(t *testing.T) {
	t.Parallel()
	const services, count = 8, 10_000
	var all []lab.Service
	for i := range services {
		all = append(all, lab.Service{Name: fmt.Sprint("s", i), Namespace: fmt.Sprint("n", i), IP: fmt.Sprint("10.96.1.", 1+i)}.Annotated(unidle, "true"))
	}
	n := lab.NewNetwork(t)
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, lab.NewManifests(t, all...), "--max-held-per-service=1")
	agent.Signal(unix.SIGSTOP)
	for _, s := range all {
		sendMany(t, n.Pod(), lab.At(s.IP+":80"), count, 1400)
	}
	agent.Signal(unix.SIGCONT)
	judged := func() (sum float64) {
		page := agent.Get("/metrics")
		for _, s := range all {
			its := strings.NewReplacer("default", s.Namespace, "web", s.Name)
			sum += page.Metric(its.Replace(outcomes("refused"))) + page.Metric(its.Replace(waitingForWeb))
		}
		return sum
	}
	// The gap shows with the next packet.
	later := 0
	lab.Eventually(t, func() error {
		sendMany(t, n.Pod(), lab.At(all[0].IP+":80"), 1, 1)
		later++
		time.Sleep(100 * time.Millisecond)
		return lab.Equal("those judged and those dropped", judged()+agent.Metric("wakeproxy_hold_overflows_total"), float64(services*count+later))
	})
	lab.Must(t, lab.Equal("whether any overflowed", agent.Metric("wakeproxy_hold_overflows_total") > 0, true))
}

func TestOneNamespaceCannotTakeTheReserve(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		all := []lab.Service{sleepy}
		for i := range 60 {
			all = append(all, lab.Service{Name: fmt.Sprint("s", i), Namespace: "greedy", IP: fmt.Sprint("10.96.1.", 1+i), Only: "IPv4"}.Annotated(unidle, "true"))
		}
		store := lab.NewManifests(t, all...)
		agent := p.Start(t, n.Nodes[0].Host, store, "--max-held=1000")
		sendMany(t, n.Pod(), lab.At(all[1].IP+":80"), 1000, 1)
		for _, s := range all[2:] {
			sendMany(t, n.Pod(), lab.At(s.IP+":80"), 3, 1)
		}
		agent.AwaitMetric(t, `wakeproxy_hold_outcomes_total{namespace="greedy",outcome="refused",service="s59"}`, 3)
		first := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		store.Put(t, sleepy.With(here1))
		lab.Must(t, (<-first).By(here1))
	})
}

func TestHeldBytesAreBounded(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count, size = 2000, 60_000
		agent := p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, sleepy))
		_, sent := sendMany(t, n.Pod(), lab.At(clusterIP), count, size)
		lab.Eventually(t, func() error {
			return lab.Equal("the number judged", agent.Metric(waitingForWeb)+agent.Metric(outcomes("refused")), float64(sent))
		})
		if held := agent.Metric(waitingForWeb) * size; held < 32<<20 || held > 64<<20 {
			t.Errorf("%v bytes are held", held)
		}
	})
}

func TestHeldSocketsTakeLittleAndAreBounded(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count, bound = 300, 1 << 20
		node := n.Nodes[0].Host
		agent := p.Start(t, node, lab.NewManifests(t, sleepy, other.Annotated(unidle, "true", annotation.Hold, "relay")), "--max-held-bytes-per-service=1Mi")
		for range count {
			conn := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
			go func() { _, _ = conn.Write(make([]byte, 256<<10)) }()
		}
		lab.Eventually(t, func() error {
			sockets, taken := 0, 0
			for _, memory := range strings.Split(node.Run(t, "ss", "-Htm", "state", "established", "sport", "10276"), "skmem:(r")[1:] {
				var received int
				_, _ = fmt.Sscanf(memory, "%d", &received)
				sockets++
				taken += received
			}
			// With the kernel's usual buffer, eight would fit.
			if sockets < 50 || taken > bound || taken < bound/2 {
				return fmt.Errorf("%d sockets take %d bytes", sockets, taken)
			}
			return lab.Equal("the number refused", agent.Metric(outcomes("refused")), float64(count-sockets))
		})
	})
}

func TestHeldDatagramsLeaveTheirSocketRoom(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, sleepy, other.With(here2))
		agent := p.Start(t, n.Nodes[0].Host, store)
		conn, _ := sendMany(t, n.Node(), lab.At(clusterIP), 1, 1)
		lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		for range 1000 {
			_, err := conn.WriteToUDPAddrPort([]byte("?"), lab.At(clusterIP))
			lab.Must(t, err)
		}
		_, err := conn.WriteToUDPAddrPort([]byte("?"), lab.At("10.96.0.11:80"))
		lab.Must(t, err)
		r, _ := lab.Hear(conn)
		lab.Must(t, r.By(here2))

		lab.Must(t, lab.Equal("whether the first are held", agent.Metric(waitingForWeb) > 50, true))
		store.Put(t, sleepy.With(here1))
		r, _ = lab.Hear(conn)
		lab.Must(t, r.By(here1))
	})
}
