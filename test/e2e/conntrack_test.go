package e2e

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func dial(t *testing.T, c lab.Client, protocol rules.Protocol, to netip.AddrPort) net.Conn {
	t.Helper()
	conn, err := c.Patient().Dial(protocol, to)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// A flow is a UDP socket, and an SCTP client that keeps its port. Both go by that client's timeout.
type flow struct {
	udp  net.Conn
	sctp lab.Client
	to   netip.AddrPort
}

// patient returns the flow for a check that is made only once.
func (f flow) patient() flow {
	f.sctp = f.sctp.Patient()
	return f
}

func (f flow) ask() lab.Result {
	_ = f.udp.SetDeadline(time.Now().Add(cmp.Or(f.sctp.Timeout, time.Second)))
	r, _ := lab.Ask(f.udp, "")
	return r
}

func (f flow) check(judge func(lab.Result) error) error {
	return errors.Join(judge(f.ask()), judge(f.sctp.Try(lab.SCTP, f.to)))
}

func TestFlowsFollowTheirService(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t)
		agent := p.Start(t, n.Nodes[0].Host, store)
		var flows, nodePorts []flow
		open := func(c lab.Client, address string) (all []flow) {
			for _, to := range lab.Twins(address) {
				c.Port = uint16(500 + len(flows) + len(all))
				all = append(all, flow{dial(t, lab.Client{Host: c.Host}, lab.UDP, to), c, to})
			}
			return all
		}
		expect := func(flows []flow, judge func(lab.Result) error) {
			t.Helper()
			for _, f := range flows {
				lab.Eventually(t, func() error { return f.check(judge) })
			}
		}
		by := func(ip string) func(lab.Result) error { return func(r lab.Result) error { return r.By(ip) } }
		is := func(o lab.Outcome) func(lab.Result) error { return func(r lab.Result) error { return r.Is(o) } }

		flows = append(flows, open(n.Pod(), clusterIP)...)
		flows = append(flows, open(n.Out(), externalIP)...)
		expect(flows, is(lab.Untouched))
		store.Put(t, exposed.With(here1))
		nodePorts = open(n.Out(), nodePort)
		all := append(nodePorts, flows...)
		expect(all, by(here1))

		// An endpoint that still serves keeps its flows, and TCP is never touched.
		stream := dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))
		lab.Must(t, lab.Greeting(stream).By(here1))
		store.Put(t, exposed.With(here1+" terminating", there1))
		awaitAnswer(t, n.Pod(), clusterIP, there1)
		for _, f := range all {
			lab.Must(t, f.patient().check(by(here1)))
		}
		store.Put(t, exposed.With(here1+" gone", there1))
		expect(all, by(there1))
		store.Put(t, exposed)
		expect(all, is(lab.Refused))
		store.Put(t, exposed.With(here2))
		expect(all, by(here2))
		store.Delete(t, exposed)
		expect(flows, is(lab.Untouched))
		for _, f := range nodePorts {
			lab.Eventually(t, func() error { return f.ask().Is(lab.Refused) })
		}
		lab.Must(t, lab.Ping(stream))
		if agent.Metric(`kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family="IPv6"}`) < 1 {
			t.Error("no deletion was counted")
		}
	})
}

func TestSYNThatCameTooEarlyIsServedOnRetry(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t)
		p.Start(t, node, store)
		var early []<-chan lab.Result
		for _, to := range lab.Twins("198.18.0.1:80") { // the router has no such address
			early = append(early, n.Pod().Patient().Start(lab.TCP, to))
		}
		lab.Eventually(t, func() error { return lab.Has(node.Flows(t), "dst=198.18.0.1 ", "dst=fd00::c612:1 ") })
		store.Put(t, edited(web.With(here1), func(s *lab.Service) { s.ExternalIP = "198.18.0.1" }))
		for _, result := range early {
			lab.Must(t, (<-result).By(here1))
		}
	})
}

func TestOtherFlowsAreLeftAlone(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, exposed.With(here1), edited(other, func(s *lab.Service) {
		s.ExternalIP, s.Ports = "192.168.10.11", []corev1.ServicePort{{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53}}
	}))
	node := n.Nodes[0].Host
	agent := lab.NFTables.Start(t, node, store)
	agent.AwaitMetric(t, `kubeproxy_conntrack_reconciler_sync_duration_seconds_count{ip_family="IPv4"}`, 1)
	node.Run(t, "nft", "table ip theirs { chain ports { type nat hook prerouting priority -100; udp dport 53 dnat to 10.244.1.11:8080; }; }")
	// They go straight to the endpoint, to the NodePort's number on another machine, and to a host port beside an empty Service.
	for _, to := range []string{here1 + ":8080", "192.168.10.11:53", "198.18.0.1:30080", nodePort} {
		_, err := dial(t, n.Pod(), lab.UDP, lab.At(to)).Write([]byte("?"))
		lab.Must(t, err)
	}
	// Until the answer has come, the entry has a mark between its two halves.
	lab.Eventually(t, func() error { return lab.Has(node.Flows(t), "dport=30080 src=10.244.1.10 ") })
	store.Put(t, exposed.With(here2))
	lab.Eventually(t, func() error {
		return lab.Equal("whether the stale flow is there", lab.Has(node.Flows(t), "dport=30080 src=10.244.1.10 ") == nil, false)
	})
	lab.Must(t, lab.Has(node.Flows(t), "src=10.244.1.2 dst=10.244.1.10 ", "src=10.244.1.2 dst=198.18.0.1 ", "dport=53 "))
}

func TestASYNToAnEndpointThatHasGoneIsServedOnRetry(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const silent, draining = "198.18.0.1", "198.18.0.2" // the router has no such addresses
		node, store := n.Nodes[0].Host, lab.NewManifests(t, web.With(silent), other.With(draining))
		p.Start(t, node, store)
		n.Pod().Waiting(time.Second).Try(lab.TCP, lab.At("10.96.0.11:80"))
		var waiting []<-chan lab.Result
		for _, to := range lab.Twins(clusterIP) {
			waiting = append(waiting, n.Pod().Patient().Start(lab.TCP, to))
		}
		lab.Eventually(t, func() error { return lab.Has(node.Flows(t), "src=198.18.0.1 ", "src=fd00::c612:1 ") })
		store.Put(t, other.With(draining+" terminating", here2), web.With(here1))
		for _, result := range waiting {
			lab.Must(t, (<-result).By(here1))
		}
		lab.Must(t, lab.Equal("the connections that were retried", n.Pod().LostSYNsOfClients(), 2))
		// An endpoint that still serves may yet answer.
		lab.Must(t, lab.Has(node.Flows(t), "src=198.18.0.2 "))
	})
}

func TestOnlyAnEndpointThatTheNodeHasPickedHasConntrackWalked(t *testing.T) {
	t.Parallel()
	const walks = `kubeproxy_conntrack_reconciler_sync_duration_seconds_count{ip_family="IPv4"}`
	s := edited(web, func(s *lab.Service) { s.Ports = lab.TCPOnly })
	n, store := lab.NewNetwork(t), lab.NewManifests(t, s.With(here1))
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, store)
	agent.AwaitMetric(t, walks, 1)

	store.Put(t, s.With(here2, there1))
	agent.AwaitMetric(t, "wakeproxy_endpoints", 4)
	store.Put(t, s.With(here2))
	agent.AwaitMetric(t, "wakeproxy_endpoints", 2)
	lab.Throughout(t, 2*time.Second, func() error { return lab.Equal("the number of walks", agent.Metric(walks), 1) })

	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here2))
	store.Put(t, s.With(here1))
	agent.AwaitMetric(t, walks, 2)
}

// Not every kernel has SCTP sockets, so the entries are made directly.
func TestEstablishedSCTPIsLeftAlone(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, web.With(here1))
	node := n.Nodes[0].Host
	lab.NFTables.Start(t, node, store)
	for port, state := range map[string]string{"501": "ESTABLISHED", "502": "SHUTDOWN_SENT", "503": "COOKIE_WAIT"} {
		node.Run(t, "conntrack", "-I", "-p", "sctp", "-s", "10.244.1.2", "-d", "10.96.0.10", "--sport", port, "--dport", "80",
			"--dst-nat", here1+":8080", "--state", state, "--orig-vtag", "1", "--reply-vtag", "2", "--timeout", "600")
	}
	store.Put(t, web.With(here2))
	lab.Eventually(t, func() error {
		return lab.Equal("whether the handshake is there", lab.Has(node.Flows(t), "sport=503 ") == nil, false)
	})
	lab.Throughout(t, time.Second, func() error { return lab.Has(node.Flows(t), "sport=501 ", "sport=502 ") })
}
