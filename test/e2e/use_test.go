package e2e

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A watch is one Service of a cluster with no controller, judged by the nodes' reports. The first node has nftables
// and the second iptables.
type watch struct {
	*lab.Network
	t       *testing.T
	cluster *lab.Cluster
	agents  []*lab.Agent
	// number makes the Service's name, addresses and ports its own.
	number  int
	service lab.Service
}

func TestWhatTheNodesTakeForUse(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.NewCluster(t)
	c.Deploy(t)
	var agents []*lab.Agent
	for i, p := range lab.Backends[:2] {
		n.Nodes[i].Feed(t, strictFirewall, "nft", "-f", "-")
		agents = append(agents, p.Start(t, n.Nodes[i].Host, c, fmt.Sprint("--report-interval=", reportInterval)))
	}
	// They only wait, so they take none of the places of parallel tests.
	var tests sync.WaitGroup
	var count atomic.Int32
	for name, test := range useTests {
		tests.Go(func() {
			t.Run(name, func(t *testing.T) {
				test(&watch{Network: n, t: t, cluster: c, agents: agents, number: int(count.Add(1))})
			})
		})
	}
	tests.Wait()
}

func (w *watch) podPort() int        { return 7100 + w.number }
func (w *watch) clusterIP() string   { return w.service.IP + ":80" }
func (w *watch) nodePort() string    { return fmt.Sprint("192.168.10.11:", w.service.NodePort) }
func (w *watch) at(ip string) string { return fmt.Sprint(ip, ":", w.podPort()) }

func (w *watch) farPod() lab.Client { return lab.Client{Host: w.Nodes[1].Pod} }

// lead gives the Service these endpoints, and one on each node that is not ready, so that both report on it.
func (w *watch) lead(endpoints ...string) {
	w.service.Name, w.service.IP = fmt.Sprint("web", w.number), fmt.Sprint("10.96.7.", w.number)
	w.service.NodePort, w.service.Ports = int32(30100+w.number), lab.TCPOnly
	w.service.Endpoints = nil
	for _, e := range append(endpoints, "10.244.1.99 unready", "10.244.2.99 unready") {
		w.service.Endpoints = append(w.service.Endpoints, fmt.Sprint(e, " port=", w.podPort()))
	}
	w.cluster.Put(w.t, w.service)
}

// awaitRules waits until both nodes lead to a pod in both families, or in neither.
func (w *watch) awaitRules(pod string, want bool) {
	for _, at := range lab.Twins(w.at(pod)) {
		for i, text := range []string{fmt.Sprint(at.Addr(), " . ", at.Port()), at.String()} {
			lab.Eventually(w.t, func() error {
				return lab.Equal("whether the rules have "+text, strings.Contains(w.agents[i].Get("/rules").Body, text), want)
			})
		}
	}
}

// serve makes the Service, with a pod that echoes.
func (w *watch) serve(host *lab.Host, pod string, keepAlive net.KeepAliveConfig) {
	w.echo(host, w.podPort(), keepAlive)
	w.lead(pod)
	w.awaitRules(strings.Fields(pod)[0], true)
}

var noKeepAlives net.KeepAliveConfig

func (w *watch) echo(host *lab.Host, port int, keepAlive net.KeepAliveConfig) {
	l := host.Listen(w.t, fmt.Sprint(":", port))
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_ = conn.(*net.TCPConn).SetKeepAliveConfig(keepAlive)
			go func() {
				defer conn.Close()
				_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			}()
		}
	}()
}

// connect makes a connection in each family.
func (w *watch) connect(c lab.Client, address string) (conns []net.Conn) {
	for _, to := range lab.Twins(address) {
		conns = append(conns, dial(w.t, c, lab.TCP, to))
	}
	w.ping(conns)
	return conns
}

func (w *watch) ping(conns []net.Conn) {
	w.t.Helper()
	for _, conn := range conns {
		lab.Must(w.t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		_, err := io.WriteString(conn, "ping")
		lab.Must(w.t, err)
		echo, err := io.ReadAll(io.LimitReader(conn, 4))
		lab.Must(w.t, err)
		lab.Must(w.t, lab.Equal("the echo", string(echo), "ping"))
	}
}

// begin has the nodes watch the Service. It comes after the traffic has begun, so that no quiet is from before that.
func (w *watch) begin(annotations ...string) {
	w.service = w.service.Annotated(annotations...).Annotated(sleepsAlone...)
	w.cluster.PutService(w.t, w.service.Object())
}

func (w *watch) awaitReport(node int, want string, matches func(report.Report, report.Service) bool) {
	w.t.Helper()
	lab.Eventually(w.t, func() error {
		time.Sleep(reportInterval / 2)
		r, err := reportOf(w.cluster, fmt.Sprint("node", node))
		if s, listed := r.Services["default/"+w.service.Name]; err == nil && (!listed || !matches(r, s)) {
			return fmt.Errorf("node%d reports %+v (listed: %v); want it %s", node, s, listed, want)
		}
		return err
	})
}

// awaitInUse waits for two reports whose scans have found use, since every flow counts when it is first seen.
func (w *watch) awaitInUse(nodes ...int) {
	w.t.Helper()
	for _, node := range nodes {
		scans := map[report.Millis]bool{}
		w.awaitReport(node, "in use", func(r report.Report, s report.Service) bool {
			if s.Used && s.Quiet == 0 {
				scans[r.Watched] = true
			}
			return len(scans) == 2
		})
	}
}

func (w *watch) awaitQuiet(nodes ...int) {
	w.t.Helper()
	for _, node := range nodes {
		w.awaitReport(node, "quiet", func(_ report.Report, s report.Service) bool { return s.Quiet.Duration() >= 4*reportInterval })
	}
}

// drop has a host drop some packets at a hook, until the result is called.
func (w *watch) drop(host *lab.Host, hook, match string) (undo func()) {
	table := fmt.Sprint("table inet drop", w.number)
	host.Feed(w.t, fmt.Sprintf("%s { chain c { type filter hook %s; %s drop; }; }", table, hook, match), "nft", "-f", "-")
	return func() { host.Run(w.t, "nft", "delete "+table) }
}

// vanish has a client hear nothing more on its connections, until the result is called.
func (w *watch) vanish(c lab.Client, conns []net.Conn) (comeBack func()) {
	var matches []string
	for i, conn := range conns {
		server := lab.At(conn.RemoteAddr().String())
		matches = append(matches, fmt.Sprintf("%s saddr %s tcp sport %d", []string{"ip", "ip6"}[i], server.Addr(), server.Port()))
	}
	return w.drop(c.Host, "input priority 0", strings.Join(matches, " drop; "))
}

// awaitKeepAlives waits until each of some quiet connections has answered two.
func (w *watch) awaitKeepAlives(conns []net.Conn) {
	w.t.Helper()
	sent := func(conn net.Conn) (segments uint32) {
		raw, err := conn.(*net.TCPConn).SyscallConn()
		lab.Must(w.t, err)
		lab.Must(w.t, raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
			lab.Must(w.t, err)
			segments = info.Segs_out
		}))
		return segments
	}
	before := map[net.Conn]uint32{}
	for _, conn := range conns {
		before[conn] = sent(conn)
	}
	for _, conn := range conns {
		lab.Eventually(w.t, func() error { return lab.Equal("whether it has answered twice", sent(conn) >= before[conn]+2, true) })
	}
}

// repeat calls do at once, and then five times a second until the test ends.
func (w *watch) repeat(do func()) {
	do()
	var running sync.WaitGroup
	w.t.Cleanup(running.Wait)
	running.Go(func() {
		for ; w.t.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
			do()
		}
	})
}

var checkPorts atomic.Uint32

// checkTCP sends a SYN from a port with no socket, so that the client's kernel answers the SYN-ACK with a reset.
// HAProxy's check is the same three packets, but on a busy machine its kernel would send a delayed ACK first.
func checkTCP(t *testing.T, c lab.Client, address string) {
	var sender tcp.Sender
	defer sender.Close()
	for _, to := range lab.Twins(address) {
		from := netip.AddrPortFrom(c.Address(to), uint16(12000+checkPorts.Add(1)%16000))
		c.Do(func() {
			if err := sender.Send(&tcp.Segment{From: from, To: to, Flags: tcp.SYN, Seq: 1000, Window: 64240}, to.Addr()); err != nil {
				t.Error(err)
			}
		})
	}
}

func vanishes(podNode int, pod string, client func(*watch) (lab.Client, string), nodes ...int) func(*watch) {
	return func(w *watch) {
		w.serve(w.Nodes[podNode-1].Endpoints, pod, noKeepAlives)
		c, address := client(w)
		conns := w.connect(c, address)
		comeBack := w.vanish(c, conns)
		w.begin()
		w.awaitQuiet(nodes...)
		comeBack()
		w.awaitInUse(nodes...)
		w.ping(conns)
	}
}

func fromNode2(w *watch) (lab.Client, string)   { return w.farPod(), w.clusterIP() }
func fromOutside(w *watch) (lab.Client, string) { return w.Out(), w.nodePort() }

var useTests = map[string]func(*watch){
	"a quiet connection to a pod that is not ready, until the pod leaves the slices": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.connect(fromNode2(w))
		w.lead(here1 + " unready")
		w.awaitRules(here1, false)
		w.begin()
		w.awaitInUse(1, 2)
		w.lead()
		w.awaitQuiet(1, 2)
	},
	"an ingress that dials a terminating pod": func(w *watch) {
		w.echo(w.Nodes[1].Endpoints, w.podPort(), noKeepAlives)
		w.lead(there1 + " gone")
		w.repeat(func() {
			if conn, err := w.Pod().Dial(lab.TCP, lab.Twins(w.at(there1))[1]); err == nil {
				_ = conn.Close()
			}
		})
		w.begin()
		w.awaitInUse(1, 2)
	},

	"no probe whose reset conntrack has not believed": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.drop(w.Nodes[0].Host, "output priority raw", fmt.Sprint("tcp dport ", w.podPort(), " tcp flags rst"))
		for _, conn := range w.connect(w.Node(), w.at(here1)) {
			lab.Must(w.t, conn.(*net.TCPConn).SetLinger(0))
			lab.Must(w.t, conn.Close())
		}
		w.begin()
		w.awaitQuiet(1)
	},
	"no slow probe, but a connection of another user on the node": func(w *watch) {
		lab.NeedRoot(w.t, "sockets of other users")
		node := lab.Client{Host: w.Nodes[1].Host}
		node.Listen(w.t, ":10250") // so this process is kubelet
		w.serve(w.Nodes[1].Endpoints, there1, noKeepAlives)
		w.repeat(func() {
			for _, to := range lab.Twins(w.at(there1)) {
				if conn, err := node.Dial(lab.TCP, to); err == nil {
					time.AfterFunc(3*reportInterval, func() { _ = conn.Close() })
				}
			}
		})
		w.begin()
		w.awaitQuiet(2)
		raw, err := dial(w.t, node, lab.TCP, lab.Twins(w.at(there1))[1]).(*net.TCPConn).SyscallConn()
		lab.Must(w.t, err)
		lab.Must(w.t, raw.Control(func(fd uintptr) { lab.Must(w.t, unix.Fchown(int(fd), 101, 101)) }))
		w.awaitInUse(2)
	},

	"no TCP check": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.repeat(func() {
			checkTCP(w.t, w.farPod(), w.clusterIP())
			checkTCP(w.t, w.farPod(), w.at(here1))
		})
		w.begin()
		w.awaitQuiet(1, 2)
	},
	"a SYN that the pod ignores": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.drop(w.Nodes[0].Endpoints, "input priority 0", fmt.Sprint("tcp dport ", w.podPort()))
		w.repeat(func() { checkTCP(w.t, w.farPod(), w.clusterIP()) })
		w.begin()
		w.awaitInUse(1, 2)
	},

	"no pod that has vanished, until it is back":              vanishes(1, here1, fromNode2, 1, 2),
	"no client outside that has, masqueraded by another node": vanishes(2, there1, fromOutside, 1, 2),
	"nor one that is masqueraded by the pod's":                vanishes(1, here1, fromOutside, 1),
	"nor one on the pod's bridge": func(w *watch) {
		client, server := bridgedPod(w.t, w.Nodes[0].Host, 2), bridgedPod(w.t, w.Nodes[0].Host, 3)
		w.serve(server.Host, "10.244.9.3 on=node1", noKeepAlives)
		conns := w.connect(client, w.clusterIP())
		comeBack := w.vanish(client, conns)
		w.begin()
		w.awaitQuiet(1)
		comeBack()
		w.awaitInUse(1)
		w.ping(conns)
	},
	"nor the pod's unanswered keep-alives, under ignore-silent": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: 2 * time.Second, Count: 127})
		w.vanish(w.farPod(), w.connect(fromNode2(w)))
		w.begin(annotation.IgnoreSilent, "10s")
		w.awaitQuiet(1, 2)
	},
	"no silent client that is there, under ignore-silent": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.connect(fromNode2(w))
		w.begin(annotation.IgnoreSilent, "15s")
		w.awaitQuiet(1, 2)
	},
	"a vanished client to which the node may send nothing": func(w *watch) {
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.vanish(w.farPod(), w.connect(fromNode2(w)))
		w.drop(w.Nodes[0].Host, "output priority 0", fmt.Sprint("tcp sport ", w.podPort(), " counter"))
		w.begin()
		lab.Eventually(w.t, func() error {
			time.Sleep(reportInterval)
			dropped := w.Nodes[0].Run(w.t, "nft", fmt.Sprint("list table inet drop", w.number))
			return lab.Equal("whether the node has yet to try", strings.Contains(dropped, "packets 0 "), false)
		})
		w.awaitInUse(1, 2)
	},
	"a quiet client of a pod whose sidecar redirects its port": func(w *watch) {
		pods, sidecar := w.Nodes[1].Endpoints, w.podPort()+100
		pods.Feed(w.t, fmt.Sprintf("table inet sidecar { chain c { type nat hook prerouting priority dstnat; tcp dport %d redirect to %d; }; }", w.podPort(), sidecar), "nft", "-f", "-")
		w.echo(pods, sidecar, noKeepAlives)
		w.serve(pods, there1, noKeepAlives)
		conns := w.connect(w.Pod(), w.clusterIP())
		w.begin()
		w.awaitKeepAlives(conns)
		w.awaitInUse(1, 2)
		w.ping(conns)
	},
	"a quiet client whose connection was joined": func(w *watch) {
		lab.NeedRoot(w.t, "finished handshakes")
		w.lead()
		w.begin()
		var conns []net.Conn
		for _, to := range lab.Twins(w.clusterIP()) {
			w.agents[0].AwaitRules(w.t, fmt.Sprintf(`%s . tcp . 80 comment "default/%s:tcp" : jump hold-`, to.Addr(), w.service.Name))
			conns = append(conns, dial(w.t, w.Pod(), lab.TCP, to))
		}
		w.serve(w.Nodes[0].Endpoints, here1, noKeepAlives)
		w.ping(conns)
		w.awaitKeepAlives(conns)
		w.awaitInUse(1)
		w.ping(conns)
	},
}

func TestATCPCheckWakesNothing(t *testing.T) {
	onEachAsRoot(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, relayed := n.Nodes[0].Host, other.Annotated(unidle, "true", annotation.Hold, "relay")
		agent := p.Start(t, node, lab.NewManifests(t, byDefault, relayed))
		for _, address := range []string{clusterIP, nodePort, relayed.IP + ":80"} {
			checkTCP(t, n.Pod(), address)
			checkTCP(t, n.Out(), address)
		}
		agent.AwaitMetric(t, outcomes("probe"), 8)
		agent.AwaitMetric(t, waitingForWeb, 0)
		lab.Eventually(t, func() error { return lab.Equal("the number of records", records(t, node), 0) })
		lab.Throughout(t, time.Second, func() error {
			return lab.Equal("whether it has called for pods", strings.Contains(agent.Log(), "needs pods"), false)
		})

		// A real client's ACK is lost.
		n.Nodes[0].Pod.Feed(t, `table inet lossy { chain output { type filter hook output priority 0;
			tcp flags == ack numgen inc mod 1000 0 drop; }; }`, "nft", "-f", "-")
		dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		agent.AwaitLog(t, calledFor)
	})
}
