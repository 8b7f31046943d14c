package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func balancedBy(s lab.Service, b rules.Balance) lab.Service {
	return s.Annotated(annotation.Balance, b.String())
}

// answerer returns the IPv4 twin of the endpoint that a connection gets.
func answerer(t *testing.T, c lab.Client, protocol rules.Protocol, to netip.AddrPort) string {
	t.Helper()
	r := c.Patient().Try(protocol, to)
	lab.Must(t, r.Is(lab.Answered))
	return lab.Four(r.Server.Addr()).String()
}

// explanation is the part of what explain prints that says how endpoints are picked.
type explanation struct {
	Balance   string
	Endpoints []struct {
		Endpoint    netip.AddrPort
		Probability float64
	}
}

// explainedShares returns what wakeproxy explain says of each endpoint, by its IPv4 twin.
func explainedShares(t *testing.T, p lab.Proxy, n *lab.Network, store lab.Manifests, from string, to netip.AddrPort) map[string]float64 {
	var answers []explanation
	args := append(wakeproxy("explain", to.String(), "--from", from, "-o", "json", "-f", string(store)), p.RuleFlags(n.Nodes[0].Host)...)
	lab.Must(t, json.Unmarshal([]byte(lab.Self().Run(t, args...)), &answers))
	shares := map[string]float64{}
	for _, e := range answers[0].Endpoints {
		if e.Probability > 0 {
			shares[lab.Four(e.Endpoint.Addr()).String()] = e.Probability
		}
	}
	return shares
}

// takeTurns fails unless each run of connections, wherever it begins, has exactly the endpoints of a round.
func takeTurns(t *testing.T, what string, got []string, round ...string) {
	t.Helper()
	for from := range len(got) - len(round) + 1 {
		if run := slices.Sorted(slices.Values(got[from : from+len(round)])); !slices.Equal(run, round) {
			t.Fatalf("%s: the endpoints were %v; want rounds of %v", what, got, round)
		}
	}
}

func TestRoundRobin(t *testing.T) {
	onEach(t, []lab.Proxy{lab.NFTables, lab.IPTables}, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		// The twin has the same size of pool, and with nftables the same shard.
		twin := lab.Service{Name: "twin0", IP: "10.96.0.12"}.With(here1, here2, there1, there2)
		store := lab.NewManifests(t, externalLocal.With(here1, here2, there1, there2), twin)
		agent := p.Start(t, n.Nodes[0].Host, store, "--balance=round-robin")
		p.Start(t, n.Nodes[1].Host, store, "--balance=round-robin")
		// A datagram from a port that has been used would follow its flow, and take no turn.
		port := uint16(20000)
		next := func(c lab.Client, protocol rules.Protocol, to netip.AddrPort) string {
			port++
			c.Port = port
			return answerer(t, c, protocol, to)
		}
		changes := 0
		for family, to := range lab.Twins(clusterIP) {
			for _, protocol := range rules.Protocols {
				var inside, outside []string
				for i := range 12 {
					inside = append(inside, next(n.Pod(), protocol, to))
					outside = append(outside, next(n.Out(), protocol, lab.Twins(balancerIP)[family]))
					answerer(t, n.Pod(), protocol, lab.Twins("10.96.0.12:80")[family])
					if i == 6 {
						changes++
						store.Put(t, other.With(pool(1+changes)...))
						agent.AwaitMetric(t, "wakeproxy_endpoints", float64(6*(4+4+1+changes)))
					}
				}
				takeTurns(t, fmt.Sprint(to, protocol), inside, here1, here2, there1, there2)
				takeTurns(t, fmt.Sprint("the local pool of ", to, protocol), outside, here1, here2)
				if answerer(t, lab.Client{Host: n.Nodes[1].Pod}, protocol, to) == inside[0] {
					t.Errorf("%s/%s: both nodes begin at %s", to, protocol, inside[0])
				}
			}
		}

		store.Put(t, web.With(here1+" weight=300", here2, there1+" weight=0", there2+" weight=200"))
		agent.AwaitMetric(t, "wakeproxy_endpoints", float64(6*(3+4+1+changes)))
		for _, to := range lab.Twins(clusterIP) {
			var got []string
			for range 18 {
				got = append(got, answerer(t, n.Pod(), lab.TCP, to))
			}
			takeTurns(t, "with weights", got, here1, here1, here1, here2, there2, there2)
		}
	})
}

func TestWeightsAtRandom(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		s := externalLocal.With(here1+" weight=70", here2+" weight=30", there1, there2+" weight=0")
		store := lab.NewManifests(t, s)
		p.Start(t, n.Nodes[0].Host, store)
		for from, want := range map[string]map[string]float64{
			"pod":     {here1: 0.35, here2: 0.15, there1: 0.5},
			"outside": {here1: 0.7, here2: 0.3},
		} {
			for _, to := range lab.Twins(balancerIP) {
				lab.Must(t, lab.Equal("what explain says", fmt.Sprint(explainedShares(t, p, n, store, from, to)), fmt.Sprint(want)))
				const connections = 1000
				counts := map[string]float64{}
				for range connections {
					counts[answerer(t, clientOf(n, from), lab.TCP, to)]++
				}
				lab.Must(t, lab.Equal("the number of endpoints in use", len(counts), len(want)))
				for endpoint, share := range want {
					// That is six standard deviations.
					if math.Abs(counts[endpoint]-connections*share) > 6*math.Sqrt(connections*share*(1-share)) {
						t.Errorf("from %s to %s the counts are %v; want the shares %v", from, to, counts, want)
					}
				}
			}
		}
	})
}

func TestAWeightOfZeroDrains(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		checked := edited(externalLocal, func(s *lab.Service) { s.HealthPort = 32000 })
		store := lab.NewManifests(t, checked.With(here1))
		p.Start(t, n.Nodes[0].Host, store)
		health := func() lab.Page { return n.Out().Get("http://192.168.10.11:32000/") }
		lab.Eventually(t, func() error { return health().Is(200) })
		traffic := lab.NewTraffic(t).Established(t, n.Pod(), clusterIP)
		store.Put(t, checked.With(here1+" weight=0", there1))
		awaitAnswer(t, n.Pod(), clusterIP, there1)
		lab.Eventually(t, func() error { return health().Is(503) })
		store.Put(t, checked.With(here1+" weight=0", there1+" weight=0"))
		awaitOutcome(t, n.Pod(), clusterIP, lab.Refused)
		traffic.Let(t, 400)
		traffic.Finish(t)
	})
}

// tenThere are ten endpoints on the second node.
var tenThere = strings.Fields(strings.ReplaceAll(strings.Join(pool(10), " "), "10.244.1.", "10.244.2."))

func TestHashesAreEvenAndConsistent(t *testing.T) {
	t.Parallel()
	const clients = 20_000
	for _, balance := range []rules.Balance{rules.SourceHash, rules.FlowHash} {
		t.Run(balance.String(), func(t *testing.T) {
			t.Parallel()
			n := lab.NewNetwork(t)
			s := balancedBy(exposed, balance)
			store := lab.NewManifests(t, s.With(tenThere...))
			agent := lab.NFTables.Start(t, n.Nodes[0].Host, store)
			// Nothing here is random: the same clients get the same endpoints in every run.
			survey := func(to netip.AddrPort) (endpoints []string) {
				for i := range clients {
					c := lab.Client{Host: n.Nodes[0].Endpoints, From: netip.MustParseAddr(lab.Bulk(lab.BulkCIDR, 1+i)), Port: 20000}
					if balance == rules.FlowHash {
						c.From = netip.MustParseAddr(lab.Bulk(lab.BulkCIDR, 1+i%2))
						c.Port += uint16(i)
					}
					endpoints = append(endpoints, answerer(t, c, lab.UDP, to))
				}
				return endpoints
			}
			var before [2][]string
			for family, to := range lab.Twins(clusterIP) {
				before[family] = survey(to)
				shares := explainedShares(t, lab.NFTables, n, store, "outside", to)
				for _, endpoint := range tenThere {
					got := float64(strings.Count(strings.Join(before[family], " ")+" ", endpoint+" ")) / clients
					// The second is four standard deviations.
					if math.Abs(got-0.1) > 0.015 || math.Abs(got-shares[endpoint]) > 0.0085 {
						t.Errorf("%s: %s has the share %.3f, and explain says %.3f", to, endpoint, got, shares[endpoint])
					}
				}
			}
			leaves := tenThere[3]
			store.Put(t, s.With(slices.Delete(slices.Clone(tenThere), 3, 4)...))
			agent.AwaitMetric(t, "wakeproxy_endpoints", 9*6)
			// Another address makes the flows new ones.
			for family, to := range lab.Twins(externalIP) {
				var others, moved float64
				for i, now := range survey(to) {
					lab.Must(t, lab.Equal("whether a client has the endpoint that left", now == leaves, false))
					if was := before[family][i]; was != leaves {
						others++
						if now != was {
							moved++
						}
					}
				}
				t.Logf("%s: %.0f of the %.0f other clients moved", to, moved, others)
				lab.Must(t, lab.Equal("whether at most 3% of them did", moved <= 0.03*others, true))
			}
		})
	}
}

func TestASourceHashIsTheSameEverywhere(t *testing.T) {
	t.Parallel()
	n := lab.NewNetwork(t)
	s := balancedBy(exposed, rules.SourceHash).Annotated(unidle, "true")
	s.Ports = append(lab.Service{}.Object().Spec.Ports, lab.TCPOn(81)...)
	s.Ports[3].Name = "second"
	s.Ports[3].TargetPort.IntVal = 8081
	s.Edit = func(o *corev1.Service) { o.Spec.Ports[3].NodePort = 30081 }
	store := lab.NewManifests(t, s)
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, store)
	const clients = 20

	// The relay picks in user space.
	var held [clients][2]<-chan lab.Result
	for i := range held {
		for family, to := range lab.Twins(clusterIP) {
			held[i][family] = n.OutFrom(byte(1+i)).Patient().Start(lab.TCP, to)
		}
	}
	agent.AwaitMetric(t, waitingForWeb, 2*clients)
	store.Put(t, s.With(here1, here2, there1, there2))
	var want [clients][2]string
	used := map[string]bool{}
	for i := range held {
		for family := range held[i] {
			r := <-held[i][family]
			lab.Must(t, r.Is(lab.Answered))
			want[i][family] = lab.Four(r.Server.Addr()).String()
			used[want[i][family]] = true
		}
	}
	lab.Must(t, lab.Equal("the number of endpoints in use", len(used), 4))

	agree := func(addresses ...string) {
		t.Helper()
		for i := range want {
			for _, address := range addresses {
				for family, to := range lab.Twins(address) {
					protocols := rules.Protocols[:]
					if to.Port()%10 == 1 {
						protocols = protocols[:1]
					}
					for _, protocol := range protocols {
						lab.Must(t, lab.Equal(fmt.Sprintf("the endpoint of client %d at %s/%s", i, to, protocol), answerer(t, n.OutFrom(byte(1+i)), protocol, to), want[i][family]))
					}
				}
			}
		}
	}
	agree(clusterIP, nodePort, balancerIP, "10.96.0.10:81")
	for family, to := range lab.Twins(clusterIP) {
		said := explainedShares(t, lab.NFTables, n, store, n.OutFrom(7).Address(to).String(), to)
		lab.Must(t, lab.Equal("what explain says", fmt.Sprint(said), fmt.Sprint(map[string]float64{want[6][family]: 1})))
	}
	agent.Kill()
	lab.NFTables.Start(t, n.Nodes[0].Host, store)
	lab.NFTables.Start(t, n.Nodes[1].Host, store)
	agree(externalIP, "192.168.10.12:30080", "192.168.10.12:30081")
}

func TestHashesUnderALocalPolicy(t *testing.T) {
	t.Parallel()
	for _, balance := range []rules.Balance{rules.SourceHash, rules.FlowHash} {
		n := lab.NewNetwork(t)
		s := balancedBy(externalLocal, balance).Annotated(unidle, "true")
		s.InternalLocal = true
		store := lab.NewManifests(t, s)
		agent := lab.NFTables.Start(t, n.Nodes[0].Host, store)
		client := func(i int) lab.Client {
			c := n.OutFrom(byte(1 + i)).Patient()
			c.Port = uint16(20000 + i)
			return c
		}
		var held []<-chan lab.Result
		for i := range 60 {
			held = append(held, client(i).Start(lab.TCP, lab.Twins(balancerIP)[i%2]))
		}
		agent.AwaitMetric(t, waitingForWeb, 60)
		store.Put(t, s.With(append(pool(3), there1, there2)...))
		used := map[string]bool{}
		for i, result := range held {
			relayed := lab.Four((<-result).Server.Addr()).String()
			used[relayed] = true
			for protocol, address := range map[rules.Protocol]string{lab.UDP: clusterIP, lab.SCTP: nodePort} {
				lab.Must(t, lab.Equal(balance.String()+": the kernel's choice", answerer(t, client(i), protocol, lab.Twins(address)[i%2]), relayed))
			}
		}
		lab.Must(t, lab.Equal("the endpoints in use", fmt.Sprint(slices.Sorted(maps.Keys(used))), fmt.Sprint(pool(3))))
	}
}

func TestIPTablesDoesTheNearestThatItCan(t *testing.T) {
	t.Parallel()
	c := lab.BorrowCluster(t)
	turns := balancedBy(lab.Service{Name: "turns", IP: "10.96.0.12"}, rules.RoundRobin)
	c.Put(t, balancedBy(exposed, rules.SourceHash).With(here1, here2, there1), balancedBy(other, rules.FlowHash).With(here1, here2), turns.With(here1, here2))
	n := lab.NewNetwork(t)
	lab.IPTables.Start(t, n.Nodes[0].Host, c)
	lab.IPTablesLegacy.Start(t, n.Nodes[1].Host, c, "--balance=round-robin")
	lab.Must(t, lab.Equal("the number of endpoints in use", distinct(bindings(t, n, clusterIP, nodePort)), 3))
	for _, client := range []lab.Client{n.Pod(), {Host: n.Nodes[1].Pod}} {
		for _, to := range []string{"10.96.0.11:80", "10.96.0.12:80"} {
			awaitAnswer(t, client, to, here1)
			awaitAnswer(t, client, to, here2)
		}
	}
	c.AwaitEvent(t, "default", "web", "CannotBalance", "Node node1 cannot balance by source-hash", "by affinity")
	c.AwaitEvent(t, "default", "other", "CannotBalance", "Node node1 cannot balance by flow-hash", "picks at random")
	c.AwaitEvent(t, "default", "turns", "CannotBalance", "Node node2 cannot balance by round-robin")
	c.AwaitEvent(t, "", "node2", "CannotBalance", "round-robin, which is its default")
	lab.Must(t, lab.Equal("the number of Events about turns", len(c.Events(t, "default", "turns", "CannotBalance")), 1))
}
