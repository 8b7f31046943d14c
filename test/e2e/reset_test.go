package e2e

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// connections are open ones, to one endpoint.
type connections []net.Conn

func connect(t *testing.T, c lab.Client, to, endpoint string) (all connections) {
	t.Helper()
	awaitAnswer(t, c, to, endpoint)
	for _, at := range lab.Twins(to) {
		conn := dial(t, c, lab.TCP, at)
		lab.Must(t, lab.Greeting(conn).By(endpoint))
		all = append(all, conn)
	}
	return all
}

func (all connections) echo() (err error) {
	for _, conn := range all {
		err = errors.Join(err, lab.Ping(conn))
	}
	return err
}

// awaitReset sends nothing until the node has forgotten a connection, and then wants a reset for the very next packet. The
// endpoint would still answer, so only the node can be the cause.
func (all connections) awaitReset(t *testing.T, n *lab.Network) {
	t.Helper()
	for _, conn := range all {
		from := lab.At(conn.LocalAddr().String())
		entry := regexp.MustCompile(fmt.Sprintf(`ESTABLISHED src=%s dst=\S+ sport=%d `, regexp.QuoteMeta(from.Addr().String()), from.Port()))
		lab.Eventually(t, func() error { return lab.Equal("the connection's entry", entry.FindString(n.Nodes[0].Flows(t)), "") })
		if err := lab.Ping(conn); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s to %s: got %v, want a reset", from, conn.RemoteAddr(), err)
		}
	}
}

// pastTheGrace is longer than an endpoint may be missing, and than the wait for the sweep after that.
const pastTheGrace = 3 * time.Second

func TestResetConnections(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		s := externalLocal.Annotated(annotation.ResetConnections, "true")
		store := lab.NewManifests(t, s.With(here1), other.With(here1))
		agent := p.Start(t, n.Nodes[0].Host, store)
		inside := append(connect(t, n.Pod(), clusterIP, here1), connect(t, n.Node(), nodePort, here1)...)
		outside := connect(t, n.Out(), balancerIP, here1)
		notAsked := connect(t, n.Pod(), "10.96.0.11:80", here1)

		// Whatever state it is in, and whichever slice has it, an endpoint keeps its connections.
		store.Put(t, s.With(here1+" gone slice=b", there1), other.With(there1))
		staying := connect(t, n.Pod(), clusterIP, there1)
		lab.Throughout(t, pastTheGrace, append(inside, outside...).echo)

		// Another endpoint resets those from inside. From outside, the policy leaves none to do so.
		store.Put(t, s.With(there1))
		inside.awaitReset(t, n)
		outside.awaitReset(t, n)
		lab.Must(t, n.Out().Try(lab.TCP, lab.At(balancerIP)).Is(lab.Dropped))
		lab.Must(t, append(staying, notAsked...).echo())

		// The last endpoint goes while no agent runs.
		agent.Stop(t)
		store.Put(t, s)
		p.Start(t, n.Nodes[0].Host, store)
		staying.awaitReset(t, n)
		lab.Must(t, notAsked.echo())
	})
}

func TestResetsAroundASleep(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		s := sleepy.Annotated(annotation.ResetConnections, "true")
		store := lab.NewManifests(t, s)
		agent := p.Start(t, n.Nodes[0].Host, store)
		relayed := connections{dial(t, n.Pod(), lab.TCP, lab.At(clusterIP))}
		store.Put(t, s.With(here1))
		lab.Must(t, lab.Greeting(relayed[0]).By(here1))
		store.Put(t, s.With(here1+" terminating", there1))
		direct := connect(t, n.Pod(), clusterIP, there1)
		lab.Throughout(t, pastTheGrace, relayed.echo)
		store.Put(t, s.With(there1))
		relayed.awaitReset(t, n)

		// A packet of a connection that has been cut off is no reason to wake.
		calls := strings.Count(agent.Log(), "needs pods")
		store.Put(t, s)
		direct.awaitReset(t, n)
		lab.Throughout(t, time.Second, func() error {
			return lab.Equal("the calls for pods, and the connections that wait", fmt.Sprint(strings.Count(agent.Log(), "needs pods"), agent.Metric(waitingForWeb)), fmt.Sprint(calls, 0))
		})
	})
}
