package e2e

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const unidle = annotation.Unidle

// releaseDelay is how long a node holds connections for a controller to say that the ready endpoints will stay.
const releaseDelay = 5 * time.Second

var (
	sleepy        = exposed.Annotated(unidle, "true", annotation.Hold, "relay")
	everyAddress  = []string{clusterIP, nodePort, externalIP, balancerIP}
	waitingForWeb = `wakeproxy_hold_waiting{namespace="default",service="web"}`
)

func outcomes(of string) string {
	return `wakeproxy_hold_outcomes_total{namespace="default",outcome="` + of + `",service="web"}`
}

func TestRelayHoldsEveryAddress(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, sleepy, other)
		agent := p.Start(t, n.Nodes[0].Host, store)
		agent.AwaitMetric(t, waitingForWeb, 0)
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At("10.96.0.11:80")).Is(lab.Refused))
		var held []<-chan lab.Result
		for _, c := range []lab.Client{n.Pod(), n.Node(), n.Out()} {
			for _, address := range everyAddress {
				for _, to := range lab.Twins(address) {
					held = append(held, c.Patient().Start(lab.TCP, to))
				}
			}
			// The port is no open relay.
			for _, to := range lab.Twins("192.168.10.11:10276") {
				lab.Must(t, c.Patient().Try(lab.TCP, to).Is(lab.Broken))
			}
		}
		agent.AwaitMetric(t, waitingForWeb, 24)
		agent.AwaitLog(t, `needs pods" service="default/web"`)

		store.Put(t, sleepy.With(here1, there1))
		shares := map[netip.Addr]int{}
		for _, result := range held {
			r := <-result // the server speaks first
			lab.Must(t, r.Is(lab.Answered))
			shares[lab.Six(r.Server.Addr())]++
		}
		lab.Must(t, lab.Equal("one endpoint's share", shares[lab.Six(netip.MustParseAddr(here1))], 12))
		agent.AwaitMetric(t, outcomes("released"), 24)
		agent.AwaitMetric(t, `wakeproxy_hold_duration_seconds_count{namespace="default",service="web"}`, 24)
		// From now on the kernel does it all.
		lab.Must(t, lab.Equal("the client's address", n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).Seen.Addr(), n.Pod().IP))
	})
}

func TestRelayEdges(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, sleepy)
		agent := p.Start(t, n.Nodes[0].Host, store)

		// One client uploads and half-closes while it is held, and another gives up.
		upload, quitter := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)), dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		short := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		sent := make([]byte, 16<<20)
		_, _ = rand.Read(sent)
		go func() {
			_, _ = upload.Write(sent)
			_ = upload.(*net.TCPConn).CloseWrite()
		}()
		_, _ = short.Write([]byte("hello"))
		lab.Must(t, short.(*net.TCPConn).CloseWrite())
		agent.AwaitMetric(t, waitingForWeb, 3)
		lab.Must(t, quitter.(*net.TCPConn).SetLinger(0))
		lab.Must(t, quitter.Close())
		agent.AwaitMetric(t, outcomes("abandoned"), 1)

		// The pod is ready two seconds before it listens.
		store.Put(t, sleepy.With(here1+" port=7000"))
		time.Sleep(2 * time.Second)
		lab.Must(t, lab.Equal("the number that wait", agent.Metric(waitingForWeb), 2))
		go lab.Echo(n.Nodes[0].Endpoints.Listen(t, ":7000"))
		for conn, want := range map[net.Conn][]byte{upload: sent, short: []byte("hello")} {
			received, err := io.ReadAll(conn)
			lab.Must(t, err)
			if _, echo, _ := bytes.Cut(received, []byte("\n")); !bytes.Equal(echo, want) {
				t.Errorf("%d bytes came back, of %d", len(echo), len(want))
			}
		}

		// A client that is reset in the middle of an upload leaves no socket to the pod behind.
		store.Put(t, sleepy)
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		cut, slowPod := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)), n.Nodes[0].Endpoints.Listen(t, ":7001")
		store.Put(t, sleepy.With(here1+" port=7001"))
		server, err := slowPod.Accept()
		lab.Must(t, err)
		_ = cut.SetDeadline(time.Now().Add(500 * time.Millisecond))
		_, _ = cut.Write(append(sent, sent...)) // until every buffer is full
		lab.Must(t, cut.(*net.TCPConn).SetLinger(0))
		lab.Must(t, cut.Close())
		_ = server.SetDeadline(time.Now().Add(lab.Patience))
		if _, err := io.Copy(io.Discard, server); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the pod's connection ended with %v", err)
		}
		lab.Must(t, server.Close())

		// A Service that is deleted takes its connections with it.
		store.Put(t, sleepy)
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		orphan := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		store.Delete(t, sleepy)
		lab.Must(t, (<-orphan).Is(lab.Broken))
		agent.AwaitMetric(t, waitingForWeb, -1)
	})
}

func TestNoConnectionFailsAsEndpointsComeAndGo(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		queued := other.Annotated(unidle, "true", annotation.Hold, "packet")
		store := lab.NewManifests(t, sleepy.With(here1), queued.With(here1))
		agent := p.Start(t, n.Nodes[0].Host, store)
		traffic := lab.NewTraffic(t).Connections(n.Pod().Patient(), clusterIP, 0).Connections(n.Out().Patient(), nodePort, time.Millisecond).
			Connections(n.Pod().Patient(), "10.96.0.11:80", time.Millisecond)
		for i := range 10 {
			store.Put(t, sleepy, queued)
			agent.AwaitMetric(t, waitingForWeb, 4)
			store.Put(t, sleepy.With(pool(10)[i]), queued.With(pool(10)[i]))
			agent.AwaitMetric(t, "wakeproxy_endpoints", 12)
			traffic.Let(t, 100)
		}
		traffic.Finish(t)
	})
}

func TestThousandsOfHeldConnections(t *testing.T) {
	// Not in parallel: it takes half of this process's descriptors.
	const bound = 8000
	lab.NeedDescriptors(t, 20_000)
	n, store := lab.NewNetwork(t), lab.NewManifests(t, sleepy, other.Annotated(unidle, "true"))
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, store, fmt.Sprint("--max-held-per-service=", bound))
	var conns []net.Conn
	for range bound {
		conns = append(conns, dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)))
	}
	agent.AwaitMetric(t, waitingForWeb, bound)
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).Is(lab.Broken))
	lab.Must(t, lab.Equal("the number refused", agent.Metric(outcomes("refused")), 1))
	neighbour := n.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))
	agent.AwaitMetric(t, `wakeproxy_hold_waiting{namespace="default",service="other"}`, 1)

	var wg sync.WaitGroup
	for _, conn := range conns {
		wg.Go(func() {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(2 * lab.Patience))
			if err := lab.Greeting(conn).Is(lab.Answered); err != nil {
				t.Error(err)
			}
		})
	}
	store.Put(t, sleepy.With(here1, there1), other.Annotated(unidle, "true").With(here2))
	wg.Wait()
	lab.Must(t, (<-neighbour).By(here2))
}

func TestRunningOutOfDescriptors(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, sleepy)
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, store)
	restore := agent.LimitDescriptors(t, 60)
	var held []<-chan lab.Result
	for range 200 {
		held = append(held, n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP)))
	}
	agent.AwaitLog(t, "too many open files")
	before := agent.CPU()
	time.Sleep(2 * time.Second)
	if used := agent.CPU() - before; used > 200*time.Millisecond {
		t.Errorf("it spins: %v of CPU", used)
	}
	restore()
	store.Put(t, sleepy.With(here1))
	for _, result := range held {
		lab.Must(t, (<-result).By(here1))
	}
}

func TestOnlyWelcomeSourcesWake(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		s := guarded(sleepy, "203.0.113.0/28").Annotated(annotation.IgnoreSources, "203.0.113.8/29, fd00::cb00:7108/125")
		agent := p.Start(t, n.Nodes[0].Host, lab.NewManifests(t, s))
		compare(t, p, n, parseExpectations(p, n, `
			203.0.113.20 198.51.100.2:80 -> dropped
			203.0.113.9 198.51.100.2:80,10.96.0.10:80,192.168.10.11:30080 -> refused`))
		lab.Must(t, lab.Equal("the number that wait", agent.Metric(waitingForWeb), 0))
		if lab.Has(agent.Log(), "needs pods") == nil {
			t.Error("it asked for pods")
		}
		n.OutFrom(1).Try(lab.UDP, lab.At(balancerIP))
		agent.AwaitLog(t, "needs pods")
	})
}

func TestUnidleModes(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, sleepy, other)
	for mode, want := range map[string]lab.Outcome{"all": lab.Dropped, "off": lab.Refused} { // one that is held hears nothing
		agent := watchedNFTables.Start(t, n.Nodes[0].Host, store, "--unidle="+mode, "--drain-timeout=0s")
		client := n.Pod()
		if want != lab.Dropped {
			client = client.Patient()
		}
		for _, to := range []string{clusterIP, "10.96.0.11:80"} {
			lab.Must(t, client.Try(lab.TCP, lab.At(to)).Is(want))
		}
		lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))
	}
}

func TestHeldClientsStick(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		sticky := edited(sleepy, func(s *lab.Service) { s.Affinity = 600 })
		store := lab.NewManifests(t, sticky)
		agent := p.Start(t, n.Nodes[0].Host, store)
		type key struct {
			client byte
			to     netip.AddrPort
		}
		held := map[key][]<-chan lab.Result{}
		for client := range byte(6) {
			for _, to := range lab.Twins(clusterIP) {
				for range 3 {
					held[key{client, to}] = append(held[key{client, to}], n.OutFrom(1+client).Patient().Start(lab.TCP, to))
				}
			}
		}
		agent.AwaitMetric(t, waitingForWeb, 36)
		store.Put(t, sticky.With(pool(7)...))
		for k, results := range held {
			first := <-results[0]
			lab.Must(t, first.Is(lab.Answered))
			for _, later := range append(results[1:], n.OutFrom(1+k.client).Patient().Start(lab.TCP, k.to)) {
				lab.Must(t, (<-later).By(first.Server.Addr().String()))
			}
		}
	})
}

func TestStateHoldsEvenWithEndpoints(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const at = "2026-01-01T00:00:00Z"
		store := lab.NewManifests(t, sleepy.Annotated(annotation.IdledAt, at).With(here1))
		agent := p.Start(t, n.Nodes[0].Host, store)
		// With no controller to clear the state, they go after a short wait.
		before := time.Now()
		held := []<-chan lab.Result{n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP)), n.Pod().Patient().Start(lab.UDP, lab.At(clusterIP))}
		agent.AwaitLog(t, "needs pods")
		for _, result := range held {
			lab.Must(t, (<-result).By(here1))
			lab.Must(t, lab.NoSooner("the answer", before, releaseDelay))
		}
		agent.AwaitMetric(t, outcomes("released"), 2)

		// OpenShift's annotation alone opts in, and its controller clears it before a pod is ready.
		store.Put(t, exposed.Annotated(annotation.OpenShiftIdledAt, at).With(here1+" terminating"))
		agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		held = []<-chan lab.Result{n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP)), n.Pod().Patient().Start(lab.UDP, lab.At(clusterIP))}
		agent.AwaitMetric(t, waitingForWeb, 2)
		store.Put(t, exposed, other)
		agent.AwaitMetric(t, "wakeproxy_services", 2)
		held = append(held, n.Out().Patient().Start(lab.TCP, lab.At(nodePort)))
		agent.AwaitMetric(t, waitingForWeb, 3)
		store.Put(t, exposed.With(there1))
		for _, result := range held {
			lab.Must(t, (<-result).By(there1))
		}
	})
}

func TestLoadBalancerWakesAServiceOnAnotherNode(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		for _, way := range []string{"relay", "packet"} {
			s := balanced.Annotated(unidle, "true", annotation.Hold, way)
			store := lab.NewManifests(t, s)
			agents := []*lab.Agent{p.Start(t, n.Nodes[0].Host, store), p.Start(t, n.Nodes[1].Host, store)}
			// The load balancer uses the first node that was healthy when it last looked.
			healthy := func() (string, error) {
				for _, node := range n.Nodes {
					if n.Out().Get(fmt.Sprintf("http://%s:32000/", node.IP)).Code == 200 {
						return node.IP.String(), nil
					}
				}
				return "", fmt.Errorf("no node is healthy")
			}
			node, err := healthy()
			lab.Must(t, err)
			lab.Must(t, lab.Equal("the node in use", node, "192.168.10.11"))
			traffic := lab.NewTraffic(t).Connections(n.Out().Patient(), node+":30080", 5*time.Millisecond)
			agents[0].AwaitMetric(t, waitingForWeb, 2)
			store.Put(t, s.With(there1))
			lab.Eventually(t, func() error { node, _ = healthy(); return lab.Equal("the node in use", node, "192.168.10.12") })
			traffic.Let(t, 200) // it is slow to act on that
			traffic.Finish(t)
			lab.Must(t, lab.Equal("the client's address", n.Out().Patient().Try(lab.TCP, lab.At(node+":30080")).Seen.Addr(), n.Outside.IP))
			agents[0].Kill()
			agents[1].Kill()
		}
	})
}

func TestShutdownDrains(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, sleepy)
	agent := watchedNFTables.Start(t, n.Nodes[0].Host, store, "--drain-timeout=1h")
	conn := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
	agent.AwaitMetric(t, waitingForWeb, 1)
	agent.Signal(syscall.SIGTERM)
	agent.AwaitLog(t, "Draining")
	store.Put(t, sleepy.With(here1))
	lab.Must(t, lab.Greeting(conn).By(here1))
	lab.Must(t, lab.Ping(conn))
	lab.Must(t, conn.Close())
	lab.Must(t, lab.Equal("the exit code", agent.Wait(t), 0))

	// This time the client stays.
	const drainTimeout = 3 * time.Second
	store.Put(t, sleepy)
	agent = watchedNFTables.Start(t, n.Nodes[0].Host, store, fmt.Sprint("--drain-timeout=", drainTimeout))
	conn = dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
	agent.AwaitMetric(t, waitingForWeb, 1)
	store.Put(t, sleepy.With(here1))
	lab.Must(t, lab.Greeting(conn).By(here1))
	before := time.Now()
	lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))
	lab.Must(t, lab.NoSooner("the exit", before, drainTimeout))
	if lab.Ping(conn) == nil {
		t.Error("a relay outlived its process")
	}
}
