package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// pairings have the agent's back end, and then the kube-proxy that it runs beside.
var pairings = [][2]lab.Proxy{
	{watchedNFTables, lab.KubeProxyNFTables},
	{lab.NFTables, lab.KubeProxyIPTables},
	{lab.NFTables, lab.KubeProxyLegacy},
	{lab.IPTables, lab.KubeProxyIPTables},
	{lab.IPTablesLegacy, lab.KubeProxyLegacy},
}

// A pair is a network whose first node has both proxies.
type pair struct {
	*lab.Network
	name             string
	startAgent       func(*testing.T)
	node             *lab.Host
	agent, kubeProxy *lab.Agent
}

type pairs []*pair

func startPairs(t *testing.T, c *lab.Cluster) (all pairs) {
	for _, proxies := range pairings {
		p := &pair{Network: lab.NewNetwork(t), name: proxies[0].Name + " beside " + proxies[1].Name}
		p.node = p.Nodes[0].Host
		p.kubeProxy = proxies[1].Start(t, p.node, c)
		// An agent must outlast the step that starts it.
		p.startAgent = func(step *testing.T) {
			p.agent = proxies[0].BesideKubeProxy().Launch(t, p.node, c, "--drain-timeout=0s")
			p.agent.AwaitLog(step, `"Serving"`)
		}
		p.startAgent(t)
		all = append(all, p)
	}
	return all
}

// step runs one step of a story on every pair at once, as they share a cluster.
func (all pairs) step(t *testing.T, name string, do func(*testing.T, *pair)) {
	t.Helper()
	var wg sync.WaitGroup
	for _, p := range all {
		wg.Go(func() { t.Run(name+"/"+p.name, func(t *testing.T) { do(t, p) }) })
	}
	wg.Wait()
	if t.Failed() {
		t.FailNow()
	}
}

var ourNames = regexp.MustCompile(`table \S+ wakeproxy|WAKE-\S+`)

// hasNoRules returns an error if a node has any of ours.
func hasNoRules(t *testing.T, node *lab.Host) error {
	listing := node.Run(t, "nft", "list", "tables")
	for _, command := range []string{"iptables-nft-save", "ip6tables-nft-save", "iptables-legacy-save", "ip6tables-legacy-save"} {
		listing += node.Run(t, command)
	}
	return lab.Equal("the first rule of ours", ourNames.FindString(listing), "")
}

func TestSleepAndWakeBesideKubeProxy(t *testing.T) {
	t.Parallel()
	const allowed, denied = 1, 2
	queued := other.Annotated(unidle, "true", annotation.Hold, "packet")
	fenced := lab.Service{Name: "fenced", IP: "10.96.0.12", Balancer: "198.51.100.12", Ranges: []string{"203.0.113.1/32"}}.Annotated(unidle, "true")
	local := lab.Service{Name: "local", IP: "10.96.0.13", Balancer: "198.51.100.13", ExternalLocal: true, HealthPort: 32000}.Annotated(unidle, "true")
	sticky := lab.Service{Name: "sticky", IP: "10.96.0.14", Affinity: 3600}.Annotated(unidle, "true")
	plain := lab.Service{Name: "plain", IP: "10.96.0.15"}
	const health = "http://192.168.10.11:32000/healthz"
	c := lab.BorrowCluster(t)
	wake := func() {
		c.Put(t, sleepy.With(there1), queued.With(there1), fenced.With(there1), local.With(there1), sticky.With(pool(8)...))
	}
	wake()
	c.Put(t, plain.With(there2))
	all := startPairs(t, c)
	all.step(t, "nothing sleeps", func(t *testing.T, p *pair) {
		awaitAnswer(t, p.Pod(), clusterIP, there1)
		lab.Must(t, hasNoRules(t, p.node))
		lab.Must(t, p.agent.Health("/readyz").Is(200))
		lab.Must(t, lab.Equal("whether it is obstructed", p.agent.Metric("wakeproxy_obstructed"), 0))
		lab.Must(t, p.Out().Get(health).Is(503))
		lab.Must(t, lab.Equal("whether it found a port in use", strings.Contains(p.agent.Log(), "in use"), false))
	})

	c.Put(t, sleepy, queued, fenced, local, sticky, plain)
	var mu sync.Mutex
	held := map[*pair][]<-chan lab.Result{}
	all.step(t, "connections are held", func(t *testing.T, p *pair) {
		lab.Eventually(t, func() error { return p.Pod().Try(lab.TCP, lab.At("10.96.0.15:80")).Is(lab.Refused) })
		p.agent.AwaitMetric(t, "wakeproxy_services", 5)
		p.agent.AwaitMetric(t, "wakeproxy_endpoints", 0)
		// kube-proxy will not hear of the wake.
		p.kubeProxy.Signal(syscall.SIGSTOP)
		started := []<-chan lab.Result{p.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.14:80"))}
		start := func(c lab.Client, protocol rules.Protocol, address string) {
			for _, to := range lab.Twins(address) {
				started = append(started, c.Patient().Start(protocol, to))
			}
		}
		for _, c := range []lab.Client{p.Pod(), p.Node(), p.Out()} {
			for _, address := range everyAddress {
				start(c, lab.TCP, address)
			}
			start(c, lab.TCP, "10.96.0.11:80")
			start(c, lab.UDP, "10.96.0.11:80")
		}
		start(p.OutFrom(allowed), lab.TCP, "198.51.100.12:80")
		start(p.Out(), lab.TCP, "198.51.100.13:80")
		lab.Must(t, p.OutFrom(denied).Try(lab.TCP, lab.At("198.51.100.12:80")).Is(lab.Dropped))
		for name, count := range map[string]float64{"web": 24, "other": 12, "fenced": 2, "local": 2, "sticky": 1} {
			p.agent.AwaitMetric(t, fmt.Sprintf(`wakeproxy_hold_waiting{namespace="default",service=%q}`, name), count)
		}
		for _, url := range []string{health, "http://[fd00::c0a8:a0b]:32000/"} {
			page := p.Out().Get(url)
			lab.Must(t, page.Is(200))
			lab.Must(t, lab.Has(page.Body, `"name": "local"`, `"localEndpoints": 1`))
		}
		mu.Lock()
		defer mu.Unlock()
		held[p] = started
	})

	wake()
	all.step(t, "they are released, and handed back", func(t *testing.T, p *pair) {
		first := <-held[p][0]
		lab.Must(t, first.Is(lab.Answered))
		for _, result := range held[p][1:] {
			lab.Must(t, (<-result).Is(lab.Answered))
		}
		// These go by kube-proxy's cluster CIDR, which the agent was not given.
		lab.Must(t, lab.Equal("a pod's address", p.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).Seen.Addr(), p.Pod().IP))
		lab.Must(t, lab.Equal("an outside address", p.Out().Patient().Try(lab.TCP, lab.At(clusterIP)).Seen.Addr(), p.node.IP))
		lab.Must(t, p.Out().Patient().Try(lab.TCP, lab.At("198.51.100.13:80")).By(there1))
		lab.Must(t, p.Out().Get(health).Is(503))

		p.kubeProxy.Signal(syscall.SIGCONT)
		const pause = 100 * time.Millisecond
		traffic := lab.NewTraffic(t).Established(t, p.Pod(), clusterIP)
		traffic.Connections(p.Pod().Patient(), clusterIP, pause).Connections(p.Out().Patient(), nodePort, pause)
		traffic.Add(pause, func() error {
			return p.Pod().Patient().Try(lab.TCP, lab.At("10.96.0.14:80")).By(first.Server.Addr().String())
		})
		lab.Within(t, time.Minute+lab.Patience, func() error {
			time.Sleep(time.Second)
			return lab.Equal("the Services with rules, of which sticky stays", p.agent.Metric("wakeproxy_services"), 1)
		})
		traffic.Let(t, 300)
		traffic.Finish(t)
		lab.Must(t, p.Out().Try(lab.TCP, lab.At("198.51.100.13:80")).Is(lab.Dropped))
		lab.Must(t, lab.Equal("the repairs", p.agent.Metric("wakeproxy_repairs_total"), 0))
	})

	c.Delete(t, sticky)
	all.step(t, "the last rules go", func(t *testing.T, p *pair) {
		p.agent.AwaitMetric(t, "wakeproxy_services", 0)
		lab.Must(t, hasNoRules(t, p.node))
	})

	c.Put(t, sleepy, queued)
	all.step(t, "they come again", func(t *testing.T, p *pair) { p.agent.AwaitMetric(t, "wakeproxy_services", 2) })
	all.step(t, "connections wait while the agent restarts", func(t *testing.T, p *pair) {
		started := []<-chan lab.Result{p.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))}
		p.agent.AwaitMetric(t, strings.Replace(waitingForWeb, "web", "other", 1), 1)
		lab.Must(t, lab.Equal("the exit code", p.agent.Stop(t), 0))
		lab.Must(t, lab.Has(p.agent.Log(), "Leaving the rules for the next agent"))
		lost := p.Outside.LostSYNs(t)
		for _, address := range []string{clusterIP, "10.96.0.11:80"} {
			started = append(started, p.Out().Patient().Start(lab.TCP, lab.At(address)))
		}
		lab.Eventually(t, func() error { return lab.Equal("whether SYNs were sent again", p.Outside.LostSYNs(t) >= lost+2, true) })
		p.startAgent(t)
		p.agent.AwaitMetric(t, strings.Replace(waitingForWeb, "web", "other", 1), 2)
		p.agent.AwaitMetric(t, waitingForWeb, 1)
		p.kubeProxy.Signal(syscall.SIGSTOP)
		mu.Lock()
		defer mu.Unlock()
		held[p] = started
	})

	c.Put(t, sleepy.With(there2), queued.With(there2))
	all.step(t, "a restart does not cut kube-proxy's minute short", func(t *testing.T, p *pair) {
		for _, result := range held[p] {
			lab.Must(t, (<-result).By(there2))
		}
		traffic := lab.NewTraffic(t).Connections(p.Pod().Patient(), clusterIP, 50*time.Millisecond)
		lab.Must(t, lab.Equal("the exit code", p.agent.Stop(t), 0))
		traffic.Let(t, 10)
		p.startAgent(t)
		traffic.Let(t, 10)
		traffic.Finish(t)
		p.kubeProxy.Signal(syscall.SIGCONT)
	})

	all.step(t, "an agent that ends while nothing sleeps leaves nothing", func(t *testing.T, p *pair) {
		awaitAnswer(t, p.Pod(), clusterIP, there2)
		traffic := lab.NewTraffic(t).Established(t, p.Pod(), clusterIP).Connections(p.Pod().Patient(), clusterIP, 20*time.Millisecond)
		lab.Must(t, lab.Equal("the exit code", p.agent.Stop(t), 0))
		traffic.Let(t, 100)
		traffic.Finish(t)
		lab.Must(t, hasNoRules(t, p.node))
	})
}

func TestTheJumpInIPTablesStaysAheadOfKubeProxys(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	node := n.Nodes[0].Host
	c.Put(t, sleepy)
	agent := lab.IPTables.BesideKubeProxy().Start(t, node, c)
	lab.KubeProxyIPTables.Start(t, node, c)
	agent.AwaitLog(t, "An obstacle to holding connections has gone", "fromConfigz=true")
	ahead := func() error {
		jumps := regexp.MustCompile(`\w+-SERVICES`).FindAllString(node.Run(t, "iptables-nft", "-t", "nat", "-S", "OUTPUT"), -1)
		return lab.Equal("the jumps", fmt.Sprint(jumps), "[WAKE-SERVICES KUBE-SERVICES]")
	}
	lab.Eventually(t, ahead)

	// Following kube-proxy's settings rewrites the rules once, which can put the jump ahead without a repair.
	// So kube-proxy's jump is moved to the front twice more.
	const jump = `-m comment --comment "kubernetes service portals" -j KUBE-SERVICES`
	for range 2 {
		node.Feed(t, "*nat\n-D OUTPUT "+jump+"\n-I OUTPUT "+jump+"\nCOMMIT\n", "iptables-nft-restore", "--noflush")
		lab.Eventually(t, ahead)
	}
	agent.AwaitLog(t, "Repairing the rules")
}

func TestRulesStayWhileKubeProxyLacksAFamily(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	node := n.Nodes[0].Host
	c.Put(t, web.With(here1))
	agent := lab.NFTables.Start(t, node, c, "--metrics-bind-address=127.0.0.1:10279")
	lab.KubeProxyNFTables.Start(t, node, c, "--iptables-sync-period=1h")
	node.Run(t, "nft", "delete", "table", "ip6", "kube-proxy")
	agent.Stop(t)
	agent = lab.NFTables.BesideKubeProxy().Launch(t, node, c)
	agent.AwaitLog(t, "Following kube-proxy")
	lab.Throughout(t, 5*time.Second, func() error { return n.Pod().Patient().Try(lab.TCP, lab.Twins(clusterIP)[1]).By(here1) })
	lab.Must(t, agent.Get("/readyz").Is(503))
}

func TestNothingSleepsBesideAProxyThatCannotBeGoneAheadOf(t *testing.T) {
	t.Parallel()
	w := newWorldWithoutAgents(t)
	for i, p := range []lab.Proxy{lab.NFTables, lab.IPTables} {
		// A node tracks no connection until some rule needs that. If that came in the middle of one, its last
		// packet could pass for an open connection, and keep the Service awake for five minutes.
		w.Nodes[i].Run(t, "nft", "add table inet tracking; add chain inet tracking flows; add rule inet tracking flows ct state new")
		p.BesideKubeProxy().Start(t, w.Nodes[i].Host, w.Cluster, fmt.Sprint("--report-interval=", reportInterval))
	}
	w.StartController(t, w.Config.Host, "--leader-elect=false")
	n := w.tenant(t)
	n.deploy(lab.Deployment("web", 1, nil))
	n.awaitPods("web", 1)
	address := n.service("web", "web", sleepsAlone...) // no proxy serves it yet
	n.awaitStatus("node node1 cannot hold connections: kube-proxy's rules were not found")
	fails(t, lab.Self(), lab.Command{Args: n.command("idle", "web")}, "cannot sleep", "kube-proxy's rules were not found")
	n.AwaitEvent(t, n.namespace, "web", "SleepRefused", "kube-proxy's rules were not found")
	n.awaitAwake("web")

	w.Nodes[0].Run(t, "ip", "link", "add", "cilium_host", "type", "veth", "peer", "cilium_net")
	lab.KubeProxyNFTables.Start(t, w.Nodes[0].Host, w.Cluster)
	wrongMode := lab.KubeProxyNFTables.Start(t, w.Nodes[1].Host, w.Cluster)
	n.awaitStatus("node node1 cannot hold connections: Cilium")
	w.Nodes[0].Run(t, "ip", "link", "delete", "cilium_host")
	// kube-proxy 1.33 has the first of these chains, and leaves it behind when it is upgraded.
	w.Nodes[0].Run(t, "nft", "add chain ip kube-proxy filter-output-post-dnat; rename chain ip kube-proxy filter-output-pre-dnat hidden")
	n.awaitStatus("node node1 cannot hold connections", "before 1.34")
	w.Nodes[0].Run(t, "nft", "rename chain ip kube-proxy hidden filter-output-pre-dnat")
	n.awaitStatus("node node2 cannot hold connections", "--proxy-mode=nftables")
	lab.Must(t, lab.Equal("the number of sleeps", len(n.Events(t, n.namespace, "web", "Asleep")), 0))

	// Use is seen in connections that only kube-proxy has translated.
	awaitOutcome(t, n.Pod(), address, lab.Answered)
	traffic := lab.NewTraffic(t).Connections(n.Pod().Patient(), address, 500*time.Millisecond)
	wrongMode.Kill()
	lab.KubeProxyIPTables.Start(t, w.Nodes[1].Host, w.Cluster)
	// The pod's node sees them too, and status names whichever node saw one last. So the client's node is asked itself.
	lab.Eventually(t, func() error {
		r, err := reportOf(w.Cluster, "node1")
		if err != nil {
			return err
		}
		key := n.namespace + "/web"
		return lab.Equal("whether node1 reports the use", r.Services[key].Used || r.AlsoUsed[key].Used, true)
	})
	n.awaitStatus("used on node node", n.Pod().IP.String())
	n.staysUp("web")
	traffic.Finish(t)
	n.awaitAsleep("web", "web")
	lab.Must(t, lab.Has(n.kubectl("get", "endpointslices", "-o", "name"), "web-wakeproxy-ipv4"))
	// It would lose the connections that it sent to the placeholder.
	ip, _, _ := strings.Cut(address, ":")
	theirs := func() string { return w.Nodes[1].Run(t, "iptables-nft-save") }
	lab.Eventually(t, func() error { return lab.Has(theirs(), "web:echo has no endpoints") })
	lab.Must(t, lab.Equal("whether kube-proxy has the placeholder", strings.Contains(theirs(), "--to-destination "+ip), false))
	n.connect(address)
}

func TestMovingBetweenBesideAndInPlaceLosesNothing(t *testing.T) {
	t.Parallel()
	c := lab.BorrowCluster(t)
	c.Put(t, exposed.With(here1, there1), other.Annotated(unidle, "true"))
	for _, proxies := range slices.Concat(pairings[:2], pairings[3:4]) {
		ours, theirs := proxies[0], proxies[1]
		t.Run(ours.Name+" and "+theirs.Name, func(t *testing.T) {
			n := lab.NewNetwork(t)
			node := n.Nodes[0].Host
			kubeProxyHasRules := func(want bool) error {
				listing := node.Run(t, "nft", "list", "chains")
				return lab.Equal("whether kube-proxy has rules", strings.Contains(listing, "KUBE-NODEPORTS") || strings.Contains(listing, "chain nat-output"), want)
			}
			startInPlace := func() *lab.Agent { return ours.Start(t, node, c, "--metrics-bind-address=127.0.0.1:10279") }
			kubeProxy := theirs.Start(t, node, c)
			agent := ours.BesideKubeProxy().Start(t, node, c)
			traffic := busyNetwork(t, n)

			agent.Stop(t)
			agent = startInPlace()
			// Its rules stay for as long as it runs, and go each time that it ends.
			lab.Throughout(t, 3*time.Second, func() error { return kubeProxyHasRules(true) })
			kubeProxy.Kill()
			lab.Eventually(t, func() error { return kubeProxyHasRules(false) })
			lab.Eventually(t, func() error { return agent.Health("/readyz").Is(200) })
			kubeProxy = theirs.Start(t, node, c)
			lab.Throughout(t, 5*time.Second, func() error { return kubeProxyHasRules(true) })
			kubeProxy.Kill()
			lab.Eventually(t, func() error { return kubeProxyHasRules(false) })

			// An agent that comes too early leaves the rules that serve.
			agent.Stop(t)
			agent = ours.BesideKubeProxy().Launch(t, node, c)
			agent.AwaitLog(t, "Leaving an earlier agent's rules in place", "were not found")
			traffic.Let(t, 300)
			lab.Must(t, agent.Get("/readyz").Is(503))
			agent.Stop(t)
			traffic.Let(t, 100)
			agent = ours.BesideKubeProxy().Launch(t, node, c)
			kubeProxy = theirs.Start(t, node, c)
			agent.AwaitMetric(t, "wakeproxy_services", 1)
			lab.Must(t, lab.Equal("whether ours have web", strings.Contains(ours.Listing(t, node), "10.96.0.10"), false))

			// One in kube-proxy's place leaves nothing either, if that is back when it ends.
			agent.Stop(t)
			kubeProxy.Kill()
			agent = startInPlace()
			lab.Eventually(t, func() error { return kubeProxyHasRules(false) })
			theirs.Start(t, node, c)
			agent.Stop(t)
			lab.Must(t, hasNoRules(t, node))
			traffic.Let(t, 100)
			traffic.Finish(t)
			quiet(t, n)
		})
	}
}
