package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var inKernel = externalLocal.Annotated(unidle, "true", annotation.Hold, "packet")

func TestHeldPacketsKeepTheirIdentity(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, inKernel)
		holdSYNs(t, n.Nodes[0].Host)
		agent := p.Start(t, n.Nodes[0].Host, store)
		held := map[probe]<-chan lab.Result{}
		for client, addresses := range map[string][]string{"pod": everyAddress, "node": everyAddress, "outside": everyAddress[1:]} {
			for _, address := range addresses {
				for _, to := range lab.Twins(address) {
					for _, protocol := range rules.Protocols {
						held[probe{client, protocol, to}] = clientOf(n, client).Patient().Start(protocol, to)
					}
				}
			}
		}
		survivor := make(chan error)
		go func() {
			conn, err := n.Pod().Patient().Dial(lab.TCP, lab.At(clusterIP))
			if err == nil {
				defer conn.Close()
				survivor <- lab.Greeting(conn).By(here1)
				<-survivor
				err = lab.Ping(conn)
			}
			survivor <- err
		}()
		count := float64(len(held) + 1)
		agent.AwaitMetric(t, waitingForWeb, count)
		lab.Eventually(t, func() error { return lab.Equal("whether SYNs were sent again", n.Outside.LostSYNs(t) > 0, true) })
		lab.Must(t, lab.Equal("the number that wait after retransmissions", agent.Metric(waitingForWeb), count))

		store.Put(t, inKernel.With(here1))
		for probe, result := range held {
			r := <-result
			if err := r.By(here1); err != nil || r.Seen.Addr() != clientOf(n, probe.client).Address(probe.to) {
				t.Errorf("%s: %s", probe, r)
			}
		}
		lab.Must(t, <-survivor)
		agent.AwaitMetric(t, outcomes("released"), count)
		lab.Must(t, lab.Equal("the number of warnings", strings.Count(agent.Log(), "CannotFinishHandshakes"), 1))
		agent.Kill()
		survivor <- nil
		lab.Must(t, <-survivor)
	})
}

func TestHeldPacketsMeetNetworkPolicy(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, inKernel)
		node.Feed(t, `table ip plugin { chain forward { type filter hook forward priority 0; ip daddr 10.244.1.10 ip saddr != 203.0.113.1 counter drop; }; }`, "nft", "-f", "-")
		holdSYNs(t, node)
		agent := p.Start(t, node, store)
		admitted, denied := n.OutFrom(1).Patient().Start(lab.TCP, lab.At(balancerIP)), n.OutFrom(2).Patient().Start(lab.TCP, lab.At(balancerIP))
		agent.AwaitMetric(t, waitingForWeb, 2)
		store.Put(t, inKernel.With(here1))
		lab.Must(t, (<-admitted).By(here1))
		lab.Eventually(t, func() error {
			dropped := node.Run(t, "nft", "list", "table", "ip", "plugin")
			return lab.Equal("whether the policy has yet to drop three SYNs", regexp.MustCompile(`packets [012] `).MatchString(dropped), false)
		})
		select {
		case r := <-denied:
			lab.Must(t, r.Is(lab.Dropped))
		default:
		}
	})
}

func TestDatagramsArriveInOrderThroughSleep(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		store := lab.NewManifests(t, sleepy.With(here1))
		agent := p.Start(t, n.Nodes[0].Host, store)
		for _, to := range lab.Twins(clusterIP) {
			conn := dial(t, n.Pod(), lab.UDP, to)
			sent, heard := 0, 0
			send := func(count int) {
				for range count {
					sent++
					_, err := fmt.Fprint(conn, sent, strings.Repeat(" ", sent%7*500)) // some need fragments
					lab.Must(t, err)
				}
			}
			// catchUp returns the one endpoint that answers all that was sent.
			catchUp := func() (last lab.Result) {
				for heard < sent {
					heard++
					r, echo := lab.Hear(conn)
					lab.Must(t, r.Is(lab.Answered))
					lab.Must(t, lab.Equal("the next echo", strings.TrimSpace(echo), fmt.Sprint(heard)))
					if last.Server.IsValid() {
						lab.Must(t, lab.Equal("the endpoint", r.Server, last.Server))
					}
					last = r
				}
				return last
			}
			send(5)
			catchUp()
			store.Put(t, sleepy)
			agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
			send(10)
			agent.AwaitMetric(t, waitingForWeb, 10)
			awake := pool(20)[5+map[bool]int{true: 10}[to.Addr().Is6()]:][:5]
			store.Put(t, sleepy.With(awake...))
			for range 15 { // on through the release
				send(1)
				time.Sleep(5 * time.Millisecond)
			}
			r := catchUp()
			if !strings.Contains(strings.Join(awake, " "), lab.Four(r.Server.Addr()).String()) {
				t.Errorf("%s is not among %v", r.Server, awake)
			}
			lab.Eventually(t, func() error {
				return lab.Equal("whether it is still queued", strings.Contains(agent.Get("/rules").Body, "num 10276"), false)
			})
			send(5)
			lab.Must(t, catchUp().By(r.Server.Addr().String()))
		}
	})
}

func TestPacketsHaveTheRelaysBoundsAndDeadline(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		holdSYNs(t, n.Nodes[0].Host)
		const holdTimeout = 4 * time.Second
		// The other Service's packets wait for as long as it takes to fill its places.
		full := other.Annotated(unidle, "true", annotation.Hold, "packet")
		ofFull := strings.NewReplacer("web", full.Name)
		store := lab.NewManifests(t, inKernel.Annotated(annotation.HoldTimeout, holdTimeout.String()), full)
		agent := p.Start(t, n.Nodes[0].Host, store, "--max-held-per-service=3")
		before := time.Now()
		var held []<-chan lab.Result
		for _, protocol := range rules.Protocols {
			held = append(held, n.Pod().Patient().Start(protocol, lab.At(clusterIP)))
			n.Pod().Patient().Start(protocol, lab.At(full.IP+":80"))
		}
		agent.AwaitMetric(t, ofFull.Replace(waitingForWeb), 3)
		lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(full.IP+":80")).Is(lab.Refused))
		lab.Must(t, lab.Equal("the number refused", agent.Metric(ofFull.Replace(outcomes("refused"))), 1))
		for _, result := range held {
			lab.Must(t, (<-result).Is(lab.Refused))
			lab.Must(t, lab.NoSooner("the refusal", before, holdTimeout))
		}
		agent.AwaitMetric(t, outcomes("timed_out"), 3)
	})
}

func TestPacketsAreDroppedWhileTheAgentIsDown(t *testing.T) {
	onEach(t, watchedBackends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, inKernel, other.With(here2))
		holdSYNs(t, node)
		agent := p.Start(t, node, store)
		early := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		agent.AwaitMetric(t, waitingForWeb, 1)
		agent.Kill()
		late := n.Pod().Patient().Start(lab.TCP, lab.At(clusterIP))
		lab.Must(t, n.Pod().Try(lab.UDP, lab.At(clusterIP)).Is(lab.Dropped))
		for _, protocol := range rules.Protocols { // only the held Service's packets are queued
			lab.Must(t, n.Pod().Patient().Try(protocol, lab.At("10.96.0.11:80")).By(here2))
		}
		p.Start(t, node, store).AwaitMetric(t, waitingForWeb, 2)
		store.Put(t, inKernel.With(here1))
		lab.Must(t, (<-early).By(here1))
		lab.Must(t, (<-late).By(here1))
	})
}
