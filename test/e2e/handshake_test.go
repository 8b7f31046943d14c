package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// byDefault is held in the way that needs no annotation of its own.
var byDefault = exposed.Annotated(unidle, "true")

// onEachAsRoot is onEach for the tests of finished handshakes.
func onEachAsRoot(t *testing.T, proxies []lab.Proxy, test func(*testing.T, lab.Proxy, *lab.Network)) {
	lab.NeedRoot(t, "finished handshakes")
	onEach(t, proxies, test)
}

// holdSYNs makes a node one that cannot finish handshakes.
func holdSYNs(t *testing.T, node *lab.Host) {
	node.Sysctl(t, "netfilter/nf_conntrack_tcp_loose", "0")
}

// records counts the node's conntrack entries for waiting connections.
func records(t *testing.T, node *lab.Host) int { return strings.Count(node.Flows(t), "zone=30561") }

// strictFirewall lets out of the node only what belongs to a connection, or comes from the node's own addresses, and
// forwards no invalid packet. Policy enforcers do the same for a pod that denies by default.
const strictFirewall = `table inet strict {
	chain output { type filter hook output priority 0; meta l4proto tcp ct state != established fib saddr type != local drop; }
	chain forward { type filter hook forward priority 0; ct state invalid drop; }
}`

func TestAWaitingClientIsConnectedAtOnceAndJoinedInTheKernel(t *testing.T) { testJoining(t) }

// Conntrack is strict beside kube-proxy, and then calls more of a waiting client's packets invalid.
func TestAWaitingClientIsJoinedWhereConntrackIsStrict(t *testing.T) { testJoining(t, strictConntrack) }

func testJoining(t *testing.T, flags ...string) {
	onEachAsRoot(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, byDefault)
		node.Feed(t, strictFirewall, "nft", "-f", "-")
		agent := p.Start(t, node, store, flags...)
		joined := 0
		// The endpoints are a pod of this node and of another, the node itself, and the client's own pod.
		for _, endpoint := range []string{here1, there1, "192.168.10.11 on=node1", "10.244.1.2"} {
			store.Put(t, byDefault)
			agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
			held := map[probe]net.Conn{}
			for _, client := range []string{"pod", "node", "outside"} {
				for _, address := range everyAddress {
					for _, to := range lab.Twins(address) {
						held[probe{client, lab.TCP, to}] = dial(t, clientOf(n, client), lab.TCP, to)
					}
				}
			}
			agent.AwaitMetric(t, waitingForWeb, float64(len(held)))
			lab.Must(t, lab.Equal("the number of records", records(t, node), len(held)))

			store.Put(t, byDefault.With(endpoint))
			for probe, conn := range held {
				r := lab.Greeting(conn) // the server speaks first
				awake := clientOf(n, probe.client).Patient().Try(lab.TCP, probe.to)
				if err := r.By(strings.Fields(endpoint)[0]); err != nil || r.Seen.Addr() != awake.Seen.Addr() {
					t.Fatalf("%s was %s, and a later connection %s", probe, r, awake)
				}
				lab.Must(t, lab.Ping(conn))
			}
			joined += len(held)
			agent.AwaitMetric(t, outcomes("released"), float64(joined))
			lab.Must(t, lab.Equal("the number of records", records(t, node), 0))
			if endpoint == "10.244.1.2" {
				// With nobody listening, a packet that still went to a queue would be dropped.
				agent.Kill()
				for _, conn := range held {
					lab.Must(t, lab.Ping(conn))
				}
			}
		}
	})
}

func TestAWaitingConnectionIsJoinedThroughABridge(t *testing.T) {
	onEachAsRoot(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, byDefault)
		client, server := bridgedPod(t, node, 2), bridgedPod(t, node, 3)
		go lab.Echo(server.Listen(t, ":8080"))
		agent := p.Start(t, node, store)
		var held []net.Conn
		for _, to := range lab.Twins(clusterIP) {
			held = append(held, dial(t, client, lab.TCP, to))
		}
		agent.AwaitMetric(t, waitingForWeb, 2)
		store.Put(t, byDefault.With("10.244.9.3 on=node1"))
		for _, conn := range held {
			r := lab.Greeting(conn)
			lab.Must(t, r.By("10.244.9.3"))
			lab.Must(t, lab.Equal("the client that the pod sees", r.Seen.String(), conn.LocalAddr().String()))
			lab.Must(t, lab.Ping(conn))
		}
	})
}

func TestADeniedClientNeverReachesThePod(t *testing.T) {
	onEachAsRoot(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, pod, store := n.Nodes[0].Host, n.Nodes[0].Endpoints, lab.NewManifests(t, byDefault)
		// As Calico does, this policy knows a client by its link, and lets established connections by.
		node.Feed(t, `table inet plugin { chain forward { type filter hook forward priority 0;
			ct state established accept; iifname "cali-pod" tcp sport 7777 counter drop; }; }`, "nft", "-f", "-")
		pod.Feed(t, `table inet watch { chain input { type filter hook input priority 0; tcp sport 7777 counter; }; }`, "nft", "-f", "-")
		agent := p.Start(t, node, store)
		admitted, denied := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)), dial(t, lab.Client{Host: n.Nodes[0].Pod, Port: 7777}, lab.TCP, lab.At(clusterIP))
		_, err := io.WriteString(denied, "let me in")
		lab.Must(t, err)
		agent.AwaitMetric(t, waitingForWeb, 2)
		store.Put(t, byDefault.With(here1))
		lab.Must(t, lab.Greeting(admitted).By(here1))
		lab.Eventually(t, func() error {
			dropped := node.Run(t, "nft", "list", "table", "inet", "plugin")
			return lab.Equal("whether the policy has yet to drop three SYNs", regexp.MustCompile(`packets [012] `).MatchString(dropped), false)
		})
		store.Delete(t, byDefault)
		mustBeReset(t, "the denied connection", lab.Greeting(denied).Err)
		lab.Must(t, lab.Has(pod.Run(t, "nft", "list", "table", "inet", "watch"), "packets 0 "))
		lab.Eventually(t, func() error { return lab.Equal("the number of records", records(t, node), 0) })
	})
}

func TestAPodThatRefusesOrIsSilentIsTriedAgain(t *testing.T) {
	onEachAsRoot(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count = 20
		pods, store := n.Nodes[0].Endpoints, lab.NewManifests(t, byDefault)
		pods.Feed(t, `table ip deaf { chain input { type filter hook input priority 0;
			ip daddr `+here2+` counter drop; tcp dport 7000 tcp flags syn counter; }; }`, "nft", "-f", "-")
		agent := p.Start(t, n.Nodes[0].Host, store)
		var held []net.Conn
		for range count {
			held = append(held, dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)), dial(t, n.Out(), lab.TCP, lab.At(nodePort)))
		}
		agent.AwaitMetric(t, waitingForWeb, 2*count)
		store.Put(t, byDefault.With(here1+" port=7000", here2+" port=7000"))
		lab.Eventually(t, func() error {
			return lab.Equal("whether a pod has had no SYN", strings.Contains(pods.Run(t, "nft", "list", "table", "ip", "deaf"), "packets 0 "), false)
		})
		go lab.Echo(pods.Listen(t, ":7000"))
		for _, conn := range held {
			lab.Must(t, lab.Greeting(conn).By(here1))
		}
	})
}

func TestAWaitingConnectionOutlastsItsAgent(t *testing.T) {
	onEachAsRoot(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		brief := other.Annotated(unidle, "true", annotation.HoldTimeout, "15s")
		node, store := n.Nodes[0].Host, lab.NewManifests(t, byDefault, brief)
		agent := p.Start(t, node, store, "--drain-timeout=0s")
		var silent, talking []net.Conn
		for _, to := range lab.Twins(clusterIP) {
			silent = append(silent, dial(t, n.Pod(), lab.TCP, to))
			talking = append(talking, dial(t, n.Out(), lab.TCP, to))
		}
		for _, conn := range talking {
			_, err := io.WriteString(conn, "hello\n")
			lab.Must(t, err)
		}
		inVain := dial(t, n.Pod(), lab.TCP, lab.At("10.96.0.11:80"))
		agent.AwaitMetric(t, waitingForWeb, 4)

		lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))
		agent = p.Start(t, node, store)
		agent.AwaitMetric(t, waitingForWeb, 4)
		agent.AwaitLog(t, `needs pods" service="default/web"`)

		// The next agent never sees the Service held.
		agent.Kill()
		store.Put(t, byDefault.With(here1))
		p.Start(t, node, store)
		for _, conn := range silent {
			lab.Must(t, lab.Greeting(conn).By(here1))
		}
		for _, conn := range talking {
			lab.Must(t, conn.(*net.TCPConn).CloseWrite())
			answer, err := io.ReadAll(conn)
			lab.Must(t, err)
			lab.Must(t, lab.Has(string(answer), "\nhello\n"))
		}
		mustBeReset(t, "the connection whose Service did not wake", lab.Greeting(inVain).Err)
	})
}

func TestARelayedClientWaitsWhileTheAgentRestarts(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, sleepy)
		agent := p.Start(t, node, store, "--drain-timeout=1h")
		// This one keeps the agent draining, and the next comes meanwhile.
		dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		agent.Signal(syscall.SIGTERM)
		agent.AwaitLog(t, "Draining")
		held := []<-chan lab.Result{n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))}
		agent.AwaitMetric(t, waitingForWeb, 2)
		agent.Kill()
		for _, to := range lab.Twins(nodePort) {
			held = append(held, n.Out().Patient().Start(lab.TCP, to))
		}
		lab.Eventually(t, func() error { return lab.Equal("whether SYNs were sent again", n.Outside.LostSYNs(t) >= 2, true) })
		p.Start(t, node, store).AwaitMetric(t, waitingForWeb, 3)
		store.Put(t, sleepy.With(here1))
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
		}
	})
}

// The client is told the pod's window scale before there is a pod.
func TestAJoinedConnectionCarriesEveryByteWhateverThePodsWindowScale(t *testing.T) {
	onEachAsRoot(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		pods, store := n.Nodes[0].Endpoints, lab.NewManifests(t, byDefault)
		agent := p.Start(t, n.Nodes[0].Host, store)
		usual := strings.TrimSpace(pods.Read(t, "/proc/sys/net/ipv4/tcp_rmem"))
		for i, c := range []struct {
			sysctl, value string
			size          int
		}{
			{"tcp_rmem", usual, 8 << 20},
			{"tcp_rmem", "4096 131072 268435456", 8 << 20},
			{"tcp_rmem", "4096 131072 131072", 1 << 20},
			{"tcp_window_scaling", "0", 16 << 10},
		} {
			pods.Sysctl(t, "ipv4/"+c.sysctl, c.value)
			port := 7000 + i
			go lab.Echo(pods.Listen(t, fmt.Sprint(":", port)))
			store.Delete(t, byDefault) // so that the agent forgets the last pod's scale
			agent.AwaitMetric(t, "wakeproxy_services", 0)
			store.Put(t, byDefault)
			agent.AwaitMetric(t, "wakeproxy_services", 1)
			sent := make([]byte, c.size)
			_, _ = rand.Read(sent)
			var echoes sync.WaitGroup
			for _, to := range lab.Twins(clusterIP) {
				conn := dial(t, n.Pod(), lab.TCP, to).(*net.TCPConn)
				go func() {
					_, _ = conn.Write(sent)
					_ = conn.CloseWrite()
				}()
				echoes.Go(func() {
					received, err := io.ReadAll(conn)
					if _, echo, _ := bytes.Cut(received, []byte("\n")); err != nil || !bytes.Equal(echo, sent) {
						t.Errorf("with %s %s, %d bytes came back of %d: %v", c.sysctl, c.value, len(echo), len(sent), err)
					}
				})
			}
			store.Put(t, byDefault.With(fmt.Sprint(here1, " port=", port)))
			echoes.Wait()
		}
	})
}

func TestAWaitingClientIsToldTheWindowScaleThatThePodLastHad(t *testing.T) {
	t.Parallel()
	lab.NeedRoot(t, "finished handshakes")
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	pods, s := n.Nodes[0].Endpoints, web.Annotated(annotation.IdleAfter, "1h")
	c.Put(t, s)
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, c, "--report-interval=1s")
	// No host has a scale of 13 or 14 by default.
	wake := func(shift, port int) {
		pods.Sysctl(t, "ipv4/tcp_rmem", fmt.Sprint("4096 131072 ", 1<<(15+shift)))
		go lab.Echo(pods.Listen(t, fmt.Sprint(":", port)))
		c.Put(t, s.With(fmt.Sprint(here1, " port=", port)))
	}
	isTold := func(shift int) error {
		c.Put(t, s)
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		conn := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)).(*net.TCPConn)
		defer conn.Close()
		lab.Must(t, conn.SetLinger(0))
		return lab.Has(n.Pod().Run(t, "ss", "-Hti", "src", conn.LocalAddr().String()), fmt.Sprintf("wscale:%d,", shift))
	}

	held := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
	wake(13, 7000)
	lab.Must(t, lab.Greeting(held).By(here1))
	lab.Must(t, isTold(13))

	// This time no connection waits, and the agent learns the scale as it looks for use.
	agent.AwaitMetric(t, waitingForWeb, 0)
	wake(14, 7001)
	lab.Eventually(t, func() error {
		c.Put(t, s.With(here1+" port=7001"))
		agent.AwaitRules(t, "7001")
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here1))
		time.Sleep(2 * time.Second)
		return isTold(14)
	})
}

func TestThousandsOfWaitingConnectionsAreJoined(t *testing.T) {
	// Not in parallel: it takes half of this process's descriptors.
	const bound = 4000
	lab.NeedRoot(t, "finished handshakes")
	lab.NeedDescriptors(t, 20_000)
	n, store := lab.NewNetwork(t), lab.NewManifests(t, byDefault)
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, store, fmt.Sprint("--max-held-per-service=", bound))
	var conns []net.Conn
	for range bound {
		conns = append(conns, dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)))
	}
	agent.AwaitMetric(t, waitingForWeb, bound)
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).Is(lab.Refused))
	// A client that resets its connection gives its place back.
	lab.Must(t, conns[0].(*net.TCPConn).SetLinger(0))
	lab.Must(t, conns[0].Close())
	agent.AwaitMetric(t, outcomes("abandoned"), 1)
	conns[0] = dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))

	store.Put(t, byDefault.With(here1, there1))
	for _, conn := range conns {
		lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		lab.Must(t, lab.Greeting(conn).Is(lab.Answered))
	}
}

func TestAPodsRepeatedAnswerDoesNotReachAWaitingClient(t *testing.T) {
	onEachAsRoot(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const remembered = 5 * time.Second
		client, store := n.Nodes[0].Pod, lab.NewManifests(t, byDefault)
		p.Start(t, n.Nodes[0].Host, store)
		// The client goes deaf once the pod has answered, so the agent gives the try up and deletes its conntrack entry.
		client.Feed(t, `table inet deaf { chain input { type filter hook input priority 0; tcp sport 80 tcp window != 0 drop; }; }
			table inet watch { chain input { type filter hook input priority 0; tcp sport 8080 counter; }; }`, "nft", "-f", "-")
		held := []net.Conn{dial(t, n.Pod(), lab.TCP, lab.Twins(clusterIP)[0]), dial(t, n.Pod(), lab.TCP, lab.Twins(clusterIP)[1])}
		began := time.Now()
		store.Put(t, byDefault.With(here1))
		lab.Eventually(t, func() error {
			return lab.Equal("whether the pod has repeated its answers", n.Nodes[0].Endpoints.LostSYNs(t) >= len(held), true)
		})
		if watched := client.Run(t, "nft", "list", "table", "inet", "watch"); time.Since(began) < remembered {
			lab.Must(t, lab.Has(watched, "counter packets 0 "))
		}
		client.Run(t, "nft", "delete", "table", "inet", "deaf")
		for _, conn := range held {
			lab.Must(t, lab.Greeting(conn).By(here1))
		}
	})
}

func TestAConnectionThatConntrackHasForgottenIsNoWaitingOne(t *testing.T) {
	onEachAsRoot(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		p.Start(t, node, lab.NewManifests(t, byDefault.With(here1)))
		conn := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		lab.Must(t, lab.Greeting(conn).By(here1))
		node.Run(t, "conntrack", "-F")
		lab.Must(t, lab.Ping(conn))
	})
}

func TestAnEarlierConnectionsEntryDoesNotLeadAWaitingOneAstray(t *testing.T) {
	onEachAsRoot(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, byDefault.With(here1))
		agent := p.Start(t, n.Nodes[0].Host, store)
		client, to := lab.Client{Host: n.Nodes[0].Pod, Port: 7777}, netip.MustParseAddrPort(clusterIP)
		earlier := dial(t, client, lab.TCP, to).(*net.TCPConn)
		lab.Must(t, lab.Greeting(earlier).By(here1))
		store.Put(t, byDefault)
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		lab.Must(t, earlier.SetLinger(0))
		lab.Must(t, earlier.Close())
		later := dial(t, client, lab.TCP, to)
		store.Put(t, byDefault.With(here2))
		lab.Must(t, lab.Greeting(later).By(here2))
	})
}
