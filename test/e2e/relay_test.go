package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestAnAttemptThatCannotReachTheUnidlerWakes(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		neighbour := other.Annotated(unidle, "true", annotation.Hold, "relay")
		node, store := n.Nodes[0].Host, lab.NewManifests(t, sleepy, neighbour)
		agent := p.Start(t, node, store)
		unhindered := dial(t, n.Pod(), lab.TCP, lab.At("10.96.0.11:80"))
		node.Feed(t, `table inet firewall { chain input { type filter hook input priority -1; tcp dport 10276 tcp flags syn drop; }; }`, "nft", "-f", "-")

		// The node's own attempts leave an entry in conntrack, and the others' do not.
		var attempts []<-chan lab.Result
		for c, address := range map[lab.Client]string{n.Pod(): clusterIP, n.Node(): clusterIP, n.Out(): nodePort} {
			for _, to := range lab.Twins(address) {
				attempts = append(attempts, c.Waiting(2*lab.Patience).Start(lab.TCP, to))
			}
		}
		agent.AwaitMetric(t, waitingForWeb, 6)
		agent.AwaitLog(t, `needs pods" service="default/web"`, "UnidlerPortBlocked")
		lab.Eventually(t, func() error { return lab.Equal("whether SYNs came thrice", n.Outside.LostSYNs(t) >= 4, true) })
		lab.Must(t, lab.Equal("the number that wait", agent.Metric(waitingForWeb), 6))

		store.Put(t, sleepy.With(here1), neighbour.With(here2))
		for _, result := range attempts {
			lab.Must(t, (<-result).By(here1))
		}
		lab.Must(t, lab.Greeting(unhindered).By(here2))
		lab.Must(t, lab.Equal("the number of warnings", strings.Count(agent.Log(), "UnidlerPortBlocked"), 1))
		lab.Must(t, lab.Equal("the number released", agent.Metric(outcomes("released")), 0))
		lab.Must(t, lab.Equal("whether all were counted as blocked", agent.Metric(outcomes("blocked")) >= 6, true))
		lab.Must(t, lab.Equal("the other Service's blocked", agent.Metric(strings.Replace(outcomes("blocked"), "web", "other", 1)), 0))
	})
}

func TestAnAttemptThatGetsThroughLaterCountsOnce(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, sleepy)
		agent := p.Start(t, node, store)
		node.Feed(t, `table inet firewall { chain input { type filter hook input priority -1; tcp dport 10276 drop; }; }`, "nft", "-f", "-")
		attempt := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		node.Run(t, "nft", "delete", "table", "inet", "firewall")
		lab.Eventually(t, func() error {
			return lab.Has(node.Run(t, "ss", "-Htn", "state", "established", "sport", "10276"), n.Pod().IP.String())
		})
		store.Put(t, sleepy.With(here1))
		lab.Must(t, (<-attempt).By(here1))
		agent.AwaitMetric(t, outcomes("released"), 1)
		agent.AwaitMetric(t, waitingForWeb, 0)
		lab.Must(t, lab.Equal("the number counted as blocked", agent.Metric(outcomes("blocked")), 0))
	})
}

// dialMultipath does without Go's dialer, which would try plain TCP after a reset.
func dialMultipath(t *testing.T, from *lab.Host, to netip.AddrPort) net.Conn {
	family := unix.AF_INET6
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		family = unix.AF_INET
		address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	var fd int
	var err error
	from.Do(func() {
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_MPTCP)
	})
	if err != nil {
		t.Skip("this kernel has no Multipath TCP: ", err)
	}
	file := os.NewFile(uintptr(fd), "mptcp")
	defer file.Close()
	lab.Must(t, lab.Equal("the start of the connection", unix.Connect(fd, address), error(unix.EINPROGRESS)))
	conn, err := net.FileConn(file)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestAMultipathClientIsHeld(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, sleepy, other.Annotated(unidle, "true"))
		agent := p.Start(t, n.Nodes[0].Host, store)
		var conns []net.Conn
		for _, to := range append(lab.Twins(clusterIP), lab.At("10.96.0.11:80")) {
			conns = append(conns, dialMultipath(t, n.Nodes[0].Pod, to))
		}
		agent.AwaitMetric(t, waitingForWeb, 2)
		agent.AwaitMetric(t, strings.Replace(waitingForWeb, "web", "other", 1), 1)
		store.Put(t, sleepy.With(here1), other.Annotated(unidle, "true").With(here1))
		for _, conn := range conns {
			lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
			lab.Must(t, lab.Greeting(conn).By(here1))
		}
	})
}

func TestAnEndpointThatDropsSYNsStarvesNoOther(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count = 1500
		store := lab.NewManifests(t, sleepy)
		agent := p.Start(t, n.Nodes[0].Host, store)
		n.Nodes[0].Endpoints.Feed(t, `table ip deaf { chain input { type filter hook input priority 0; ip daddr `+here2+` counter drop; }; }`, "nft", "-f", "-")
		var conns []net.Conn
		for range count {
			conns = append(conns, dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)))
		}
		agent.AwaitMetric(t, waitingForWeb, count)
		store.Put(t, sleepy.With(here1, here2))
		for _, conn := range conns {
			lab.Must(t, conn.SetDeadline(time.Now().Add(2*lab.Patience)))
			lab.Must(t, lab.Greeting(conn).By(here1))
		}
		// Each dial sends it three SYNs. Were they made to wait their turn, half of the connections would have dialled.
		var dropped int
		_, counter, _ := strings.Cut(n.Nodes[0].Endpoints.Run(t, "nft", "list", "table", "ip", "deaf"), "packets")
		_, err := fmt.Sscan(counter, &dropped)
		lab.Must(t, err)
		if dropped == 0 || dropped > count {
			t.Errorf("the deaf endpoint got %d SYNs", dropped)
		}
	})
}

func TestAllThatAreAdmittedCanBeRelayedAtOnce(t *testing.T) {
	onEach(t, lab.Backends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const count = 400
		p.Descriptors = 1000 // half are for the unidler, and a tenth of those for other Services
		store := lab.NewManifests(t, sleepy)
		agent := p.Start(t, n.Nodes[0].Host, store)
		var conns []net.Conn
		for range count {
			// One that finds no room may be reset before its dial has returned.
			if conn, err := n.Pod().Patient().Dial(lab.TCP, lab.At(clusterIP)); err == nil {
				defer conn.Close()
				conns = append(conns, conn)
			}
		}
		lab.Eventually(t, func() error {
			return lab.Equal("the number judged", agent.Metric(waitingForWeb)+agent.Metric(outcomes("refused")), count)
		})
		admitted := int(agent.Metric(waitingForWeb))
		store.Put(t, sleepy.With(here1))
		served := 0
		for _, conn := range conns {
			if lab.Greeting(conn).By(here1) == nil {
				served++
			}
		}
		lab.Must(t, lab.Equal("the number served, with none closed", served, admitted))
		lab.Must(t, lab.Equal("the number admitted", admitted, 225))
	})
}

// relayed returns both ends of a connection that was held.
func relayed(t *testing.T, p lab.Proxy, n *lab.Network) (client, server *net.TCPConn, agent *lab.Agent) {
	neighbour := other.Annotated(unidle, "true", annotation.Hold, "relay")
	store := lab.NewManifests(t, sleepy, neighbour)
	agent = p.Start(t, n.Nodes[0].Host, store)
	client = dial(t, n.Pod(), lab.TCP, lab.At(clusterIP)).(*net.TCPConn)
	pod := n.Nodes[0].Endpoints.Listen(t, ":7000").(*net.TCPListener)
	store.Put(t, sleepy.With(here1+" port=7000"), neighbour)
	server, err := pod.AcceptTCP()
	lab.Must(t, err)
	t.Cleanup(func() { _ = server.Close() })
	agent.AwaitMetric(t, outcomes("released"), 1)
	return client, server, agent
}

// fill writes until every buffer on the way is full.
func fill(conn net.Conn) {
	for chunk := make([]byte, 1<<20); ; {
		_ = conn.SetWriteDeadline(time.Now().Add(400 * time.Millisecond))
		if n, _ := conn.Write(chunk); n == 0 {
			return
		}
	}
}

func mustBeReset(t *testing.T, what string, err error) {
	t.Helper()
	if !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("%s ended with %v, want a reset", what, err)
	}
}

func TestAResetReachesAClientThatIsBlockedInAnUpload(t *testing.T) {
	onEach(t, watchedBackends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		client, server, _ := relayed(t, p, n)
		fill(server) // the client reads only once it has sent all
		fill(client)
		lab.Must(t, server.SetLinger(0))
		lab.Must(t, server.Close())
		lab.Must(t, client.SetDeadline(time.Now().Add(lab.Patience)))
		_, err := client.Write(make([]byte, 64<<20))
		mustBeReset(t, "the upload", err)
	})
}

func TestAKilledAgentResetsItsConnections(t *testing.T) {
	onEach(t, watchedBackends[:2], func(t *testing.T, p lab.Proxy, n *lab.Network) {
		client, server, agent := relayed(t, p, n)
		held := dial(t, n.Pod(), lab.TCP, lab.At("10.96.0.11:80"))
		agent.AwaitLog(t, `needs pods" service="default/other"`)
		agent.Kill()
		for what, conn := range map[string]net.Conn{"the relayed client": client, "its server": server, "the held client": held} {
			lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
			_, err := io.ReadAll(conn)
			mustBeReset(t, what, err)
		}
	})
}
