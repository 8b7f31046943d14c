package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func cleanStart(t *testing.T, p lab.Proxy, store lab.Store, flags ...string) string {
	h := lab.NewHost(t, "node1")
	defer p.Start(t, h, store, flags...).Kill()
	return p.Listing(t, h)
}

func awaitListing(t *testing.T, p lab.Proxy, h *lab.Host, want string) {
	t.Helper()
	lab.Eventually(t, func() error { return lab.Same("the rules", want, p.Listing(t, h)) })
}

func TestRestartsLoseNothing(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		sticky := edited(other.With(pool(8)...), func(s *lab.Service) { s.Affinity = 600 })
		changing := lab.Service{Name: "changing", IP: "10.96.0.12", NodePort: 30081}.Annotated(unidle, "true")
		node, store := n.Nodes[0].Host, lab.NewManifests(t, exposed.With(here1, there1), sticky)
		agent := p.Start(t, node, store)
		traffic := busyNetwork(t, n)
		bound := n.Out().Patient().Try(lab.TCP, lab.At("10.96.0.11:80")).Server.Addr().String()
		traffic.Add(5*time.Millisecond, func() error { return n.Out().Patient().Try(lab.TCP, lab.At("10.96.0.11:80")).By(bound) })

		r := rand.New(rand.NewPCG(1, 2))
		var flags []string
		for range 30 {
			agent.Signal([]syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}[r.IntN(2)])
			store.Put(t, changing.With(pool(r.IntN(4))...))
			agent.Wait(t)
			flags = [][]string{nil, {"--masquerade-all"}, {"--nodeport-addresses=primary"}, {"--unidle=off"}, {"--detect-local-mode=NodeCIDR"}}[r.IntN(5)]
			agent = p.Launch(t, node, store, flags...)
			time.Sleep(time.Duration(r.IntN(400)) * time.Millisecond) // before, in or after its first sync
		}

		// In a surge update the newcomer waits, and takes over when the other has gone.
		agent.AwaitLog(t, `"Serving"`)
		before := p.Listing(t, node)
		next := p.Launch(t, node, store, "--iptables-localhost-nodeports=false", "--masquerade-all")
		next.AwaitLog(t, "Waiting for the other")
		fails(t, node, lab.Command{Args: wakeproxy("--cleanup")}, "another wakeproxy agent")
		lab.Must(t, lab.Same("the rules while it waits", before, p.Listing(t, node)))
		agent.Stop(t)
		next.AwaitLog(t, `"Serving"`)
		traffic.Let(t, 100)
		traffic.Finish(t)
		quiet(t, n)
		lab.Must(t, lab.Same("the rules, against a clean start's", cleanStart(t, p, store, "--iptables-localhost-nodeports=false", "--masquerade-all"), p.Listing(t, node)))
	})
}

// The tests of the packages have more on this. Here it also runs in the virtual machine, whose older kernel lists objects differently.
func TestARestartWithNothingChangedWritesNothing(t *testing.T) {
	onEach(t, []lab.Proxy{lab.NFTables}, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		const transactions = "wakeproxy_transaction_duration_seconds_count"
		sticky := edited(other.With(pool(20)...), func(s *lab.Service) { s.Affinity = 600 })
		held := lab.Service{Name: "held", IP: "10.96.0.12"}.Annotated(unidle, "true", annotation.Hold, "packet")
		node, store := n.Nodes[0].Host, lab.NewManifests(t, exposed.With(here1, there1), sticky, held)
		agent := p.Start(t, node, store, "--service-metrics")
		lab.Must(t, lab.Equal("whether the first start wrote", agent.Metric(transactions) > 0, true))
		awaitOutcome(t, n.Pod().Patient(), "10.96.0.11:80", lab.Answered)
		agent.Kill()
		lab.Must(t, lab.Equal("the number of transactions", p.Start(t, node, store, "--service-metrics").Metric(transactions), 0))
	})
}

func TestDriftIsRepaired(t *testing.T) {
	onEach(t, lab.Backends, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		agent := p.Start(t, node, lab.NewManifests(t, exposed.With(here1), edited(other.With(here2), func(s *lab.Service) {
			// iptables prints this address in another spelling, which must not pass for drift.
			s.Affinity, s.Edit = 60, func(o *corev1.Service) { o.Spec.ExternalIPs = []string{"::102:304"} }
		})))
		want := p.Listing(t, node)
		drift := []string{
			"flush ruleset", "delete table ip6 wakeproxy", "flush chain ip wakeproxy dispatch", "flush set ip wakeproxy frontends",
			"delete element ip wakeproxy masqueraded { 198.51.100.1 . tcp . 80 }", "add chain ip wakeproxy prerouting { policy drop; }",
			"add table ip wakeproxy { flags dormant; }", "add chain ip wakeproxy extra; insert rule ip wakeproxy dispatch ip saddr { 10.0.0.1, 10.0.0.2 } jump extra",
			"delete table ip wakeproxy; add table ip wakeproxy; add set ip wakeproxy frontends { type ipv4_addr; }",
		}
		command := func(text string) []string { return []string{"nft", text} }
		foreign := func(i int) string { return fmt.Sprintf("add table ip theirs; add chain ip theirs c%d", i) }
		if p.Mode == "iptables" {
			drift = []string{"-t nat -F", "-t nat -F WAKE-IP", "-D FORWARD -j WAKE-FORWARD", "-t nat -I WAKE-SERVICES -j RETURN"}
			command = func(text string) []string { return strings.Fields("iptables-" + p.Variant + " --wait " + text) }
			foreign = func(i int) string { return fmt.Sprint("-t nat -N THEIRS-", i) }
		}
		for _, text := range drift {
			repairs := agent.Metric("wakeproxy_repairs_total")
			node.Run(t, command(text)...)
			lab.Eventually(t, func() error {
				return lab.Equal("whether it noticed "+text, agent.Metric("wakeproxy_repairs_total") > repairs, true)
			})
			awaitListing(t, p, node, want)
			awaitAnswer(t, n.Out(), nodePort, here1)
		}

		time.Sleep(time.Second) // notices of the last drift may still be coming
		const syncs = `kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}`
		before, i := agent.Metric(syncs), 0
		lab.Throughout(t, 7*time.Second, func() error {
			i++
			node.Run(t, command(foreign(i))...)
			return lab.Equal("the number of syncs", agent.Metric(syncs), before)
		})
	})
}

func TestAPIServerOutage(t *testing.T) {
	t.Parallel()
	c := lab.NewCluster(t)
	hinted := lab.Service{Name: "hinted", IP: "10.96.0.12"}.With(here1+" zone=a", here2+" zone=b")
	c.Put(t, exposed.With(here1), other.With(here2), hinted)
	// While the agents are cut off, and once more afterwards, every watch has expired.
	var cutOff atomic.Bool
	var expired sync.Map
	server := c.Intercept(t, func(w http.ResponseWriter, r *http.Request, pass func()) {
		if cutOff.Load() {
			http.Error(w, "injected", http.StatusServiceUnavailable)
		} else if _, done := expired.LoadOrStore(r.RemoteAddr+r.URL.Path, true); !done && r.URL.Query().Has("watch") {
			http.Error(w, "injected", http.StatusGone)
		} else {
			pass()
		}
	})
	networks, agents, traffic := map[lab.Proxy]*lab.Network{}, map[lab.Proxy]*lab.Agent{}, map[lab.Proxy]*lab.Traffic{}
	flags := []string{"--master=" + server, "--nodeport-addresses=primary", "--iptables-sync-period=1s"}
	for _, p := range []lab.Proxy{lab.NFTables, lab.IPTables} {
		n := lab.NewNetwork(t)
		networks[p], agents[p] = n, p.Start(t, n.Nodes[0].Host, c, flags...)
		n.Nodes[0].AddSecondAddress(t)
		traffic[p] = lab.NewTraffic(t).Connections(n.Pod().Waiting(lab.Prompt), clusterIP, 20*time.Millisecond).Established(t, n.Out(), balancerIP)
	}
	cutOff.Store(true)
	c.KillAPIServer()

	// One that starts now must leave the rules alone, and say that it is not serving.
	agents[lab.NFTables].Kill()
	late := lab.NFTables.Launch(t, networks[lab.NFTables].Nodes[0].Host, c, flags...)
	late.AwaitLog(t, "Failed to watch")
	lab.Eventually(t, func() error { return late.Health("/livez").Is(503) })
	lab.Must(t, late.Health("/readyz").Is(503))
	lab.Must(t, agents[lab.IPTables].Health("/livez").Is(200))

	c.StartAPIServer(t)
	c.Delete(t, other)
	expired.Clear()
	cutOff.Store(false)
	for _, n := range networks {
		lab.Eventually(t, func() error {
			return lab.Equal("whether other is served", n.Pod().Try(lab.TCP, lab.At("10.96.0.11:80")).Outcome == lab.Answered, false)
		})
	}
	lab.Eventually(t, func() error { return late.Health("/livez").Is(200) })

	moved := lab.NodeObject(1)
	moved.Labels[corev1.LabelTopologyZone] = "b"
	for i, ip := range lab.Both("192.168.10.21") {
		moved.Status.Addresses[i].Address = ip
	}
	c.PutNode(t, moved)
	for p, n := range networks {
		awaitAnswer(t, n.Out(), "192.168.10.21:30080", here1)
		compare(t, p, n, parseExpectations(p, n, "pod 10.96.0.12:80 -> 10.244.1.11\noutside 192.168.10.11:30080 -> refused [tcp]"))
		traffic[p].Finish(t)
	}
}

func TestHostileObjectsStopNothing(t *testing.T) {
	t.Parallel()
	c := lab.NewCluster(t)
	c.Deploy(t)
	long := strings.Repeat("n", 63)
	c.Kubectl(t, "", "create", "namespace", long)
	ports := func(count int) (all []corev1.ServicePort) {
		for i := range count {
			all = append(all, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: int32(1 + i), Protocol: corev1.ProtocolTCP})
		}
		return all
	}
	many := func(count int) (all []string) {
		for i := range count {
			all = append(all, lab.Bulk(lab.BulkCIDR, 1+i))
		}
		return all
	}
	const hostile = "\"; flush ruleset; #\n-A INPUT -j DROP\n${x} %n <script> \x1b[2J"
	var annotations []string
	for _, key := range []string{
		annotation.IdleAfter, annotation.Unidle, annotation.HoldTimeout, annotation.Hold, annotation.IgnoreSources, annotation.Targets, annotation.DependsOn,
		annotation.Placeholder, annotation.IdledAt, annotation.UnidleTargets, annotation.PhaseKey, annotation.HoldChosen, annotation.OpenShiftIdledAt, "wakeproxy.io/unheard",
	} {
		annotations = append(annotations, key, hostile+strings.Repeat(",[", 5000))
	}
	c.Put(t,
		lab.Service{Name: long, Namespace: long, IP: "10.96.1.1", Affinity: 86400, Ports: []corev1.ServicePort{{Name: long, Port: 65535, Protocol: "TCP"}}}.With(here1),
		lab.Service{Name: "annotated", IP: "10.96.1.2"}.Annotated(annotations...),
		lab.Service{Name: "wide", IP: "10.96.1.3", Ports: ports(1000), Edit: func(s *corev1.Service) { s.Spec.ExternalIPs = many(1000) }},
		lab.Service{Name: "deep", IP: "10.96.1.4", Ports: ports(1000)}.With(many(1000)...),
		lab.Service{Name: "odd", IP: "10.96.1.5", NodePort: 30085, Balancer: "198.51.100.5", Ranges: []string{"10.1.2.3/8", "10.0.0.0/8", "010.0.0.0/8"},
			Edit: func(s *corev1.Service) {
				s.Spec.ExternalIPs = []string{"198.51.100.5", "198.51.100.5", "10.96.1.5", "::ffff:198.51.100.6", "198.051.100.007"}
				s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, []corev1.LoadBalancerIngress{{IP: "0.0.0.0"}, {IP: "::"}, {IP: "198.51.100.5"}, {IP: "255.255.255.255"}, {Hostname: "lb.example.com"}}...)
			},
			EditSlice: func(s *discoveryv1.EndpointSlice) {
				s.Endpoints = append(s.Endpoints, s.Endpoints...)
				s.Ports[1].Port, s.Ports[2].Port = nil, new(int32(1<<20))
			}}.With(here1),
		lab.Service{Name: "sticky", IP: "10.96.1.6", Ports: ports(100), Affinity: 60}.With(many(101)...),
		lab.Service{Name: "just-fits", IP: "10.96.1.7", Ports: ports(100), Only: corev1.IPv4Protocol, Edit: func(s *corev1.Service) { s.Spec.ExternalIPs = many(1650)[1000:] }}.With(here1),
		web.With(here1))
	controller, _ := c.StartController(t, c.Config.Host, "--leader-elect=false")
	for _, p := range lab.Backends {
		n := lab.NewNetwork(t)
		agent := p.Start(t, n.Nodes[0].Host, c)
		for _, to := range []string{clusterIP, "10.96.1.1:65535", "10.96.1.5:80", many(1650)[1649] + ":100", "198.51.100.6:80", "198.51.100.7:80"} {
			lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(to)).By(here1))
		}
		agent.AwaitMetric(t, "wakeproxy_services_refused", 3)
		if strings.Contains(agent.Log(), "\x1b") || strings.Contains(agent.Log(), "\n-A INPUT") || strings.Contains(agent.Log(), "Sync failed") {
			t.Errorf("%s: the log:\n%s", p.Name, agent.Log())
		}
		if p == lab.NFTables {
			lab.NewHost(t, "scratch").Feed(t, regexp.MustCompile(`queue num \d+`).ReplaceAllString(agent.Get("/rules").Body, "drop"), "nft", "-f", "-")
		}
		lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))
	}
	c.AwaitEvent(t, "default", "wide", "ServiceTooLarge", "65536")
	c.AwaitEvent(t, "default", "deep", "ServiceTooLarge", "500000")
	c.AwaitEvent(t, "default", "annotated", "SleepRefused", "has the value")
	lab.Must(t, lab.Equal("whether the controller runs", controller.Running(), true))
	lab.Self().Run(t, wakeproxy("status", "-A", "--kubeconfig", c.Admin)...)
}
