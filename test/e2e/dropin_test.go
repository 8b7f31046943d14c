package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var balanced = edited(externalLocal, func(s *lab.Service) { s.HealthPort = 32000 })

// ourMarkMasq matches the chain that iptables mode has too, and not the jumps to it.
var ourMarkMasq = regexp.MustCompile(`(:|-A )KUBE-MARK-MASQ`)

func TestTakingOverFromKubeProxyLosesNothing(t *testing.T) {
	t.Parallel()
	c := lab.BorrowCluster(t)
	c.Put(t, exposed.With(here1, there1), other)
	for _, before := range lab.KubeProxies {
		for _, after := range []lab.Proxy{lab.NFTables, lab.IPTables} {
			t.Run(before.Name+" to "+after.Name, func(t *testing.T) {
				n := lab.NewNetwork(t)
				node := n.Nodes[0].Host
				everything := func() string {
					return node.Run(t, "nft", "list", "tables") + node.Run(t, "iptables-nft-save") + node.Run(t, "ip6tables-nft-save")
				}
				// kubelet's chains, and a plugin that uses one of kube-proxy's.
				node.Feed(t, "*filter\n:KUBE-FIREWALL - [0:0]\n:KUBE-KUBELET-CANARY - [0:0]\n-A INPUT -j KUBE-FIREWALL\nCOMMIT\n", "iptables-nft-restore")
				after.Hint(t, node)
				old := before.Start(t, node, c)
				kept := []string{"KUBE-FIREWALL", "KUBE-KUBELET-CANARY", "KUBE-IPTABLES-HINT"}
				// Other programs expect these of a proxy in that mode.
				if after.Mode == "iptables" {
					kept = append(kept, "KUBE-MARK-MASQ")
				} else if before.Mode == "nftables" {
					kept = append(kept, "kube-proxy")
				}
				if before.Mode == "iptables" {
					node.Feed(t, "*nat\n:PLUGIN - [0:0]\n-A PLUGIN -j KUBE-MARK-MASQ\nCOMMIT\n", "iptables-nft-restore", "--noflush")
					kept = append(kept, "KUBE-MARK-MASQ")
				}
				traffic := busyNetwork(t, n)
				traffic.Let(t, 100)
				old.Kill()

				// Beside kube-proxy, or without a cluster, its rules are not ours to remove.
				theirs := regexp.MustCompile(`kube-proxy|KUBE-[A-Z-]+`)
				countTheirs := func() int {
					return len(theirs.FindAllString(ourMarkMasq.ReplaceAllString(everything(), ""), -1))
				}
				left := countTheirs()
				for _, store := range []lab.Store{c, lab.NewManifests(t)} {
					guest := after.Start(t, node, store, map[bool][]string{true: {"--service-proxy-name=wakeproxy"}}[store == c]...)
					traffic.Let(t, 300)
					guest.Stop(t)
					lab.Must(t, lab.Equal("the number of kube-proxy's chains and jumps", countTheirs(), left))
				}

				agent := after.Start(t, node, c)
				lab.Eventually(t, func() error {
					for _, name := range theirs.FindAllString(everything(), -1) {
						if !slices.Contains(kept, name) {
							return fmt.Errorf("%s is left", name)
						}
					}
					chains := regexp.MustCompile(`(?s)table ip6? kube-proxy \{.*?\n\}`).FindAllString(node.Run(t, "nft", "list", "chains"), -1)
					return lab.Equal("the chains in kube-proxy's tables", strings.Count(strings.Join(chains, ""), "chain "), len(chains))
				})
				lab.Must(t, lab.Has(everything(), ":KUBE-FIREWALL", "-j KUBE-FIREWALL", ":KUBE-KUBELET-CANARY"))
				traffic.Let(t, 100)

				// The way back.
				agent.Stop(t)
				back := before.Start(t, node, c)
				for range 2 {
					node.Run(t, wakeproxy("--cleanup")...)
				}
				traffic.Let(t, 100)
				traffic.Finish(t)
				quiet(t, n)
				back.Kill()
				if text := everything() + node.Run(t, "nft", "list", "chains"); strings.Contains(text, "wakeproxy") || strings.Contains(text, "WAKE-") {
					t.Errorf("--cleanup left:\n%s", text)
				}
			})
		}
	}
}

var (
	timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT[^"]+`)
	series    = regexp.MustCompile(`(?m)^(kubeproxy_\S+|kubernetes_build_info|rest_client_requests_total|rest_client_request_duration_seconds_count|process_cpu_seconds_total|go_goroutines)[ {]`)
)

func answerOf(p lab.Page) string {
	p.Header.Del("Date")
	p.Header.Del("Content-Length")
	return fmt.Sprintf("%d %v\n%s", p.Code, p.Header, timestamp.ReplaceAllString(p.Body, "TIME"))
}

func TestHTTPAnswersAreKubeProxys(t *testing.T) {
	t.Parallel()
	c := lab.BorrowCluster(t)
	c.Put(t, balanced.With(here1, here1+" port=8081", here2, "10.244.1.12 terminating", there1),
		lab.Service{Name: "empty", IP: "10.96.0.12", Balancer: "198.51.100.3", ExternalLocal: true, HealthPort: 32001}.With(there1))
	agents, networks := map[lab.Proxy]*lab.Agent{}, map[lab.Proxy]*lab.Network{}
	pairs := map[lab.Proxy]lab.Proxy{lab.NFTables: lab.KubeProxyNFTables, lab.IPTables: lab.KubeProxyIPTables}
	for ours, theirs := range pairs {
		for _, p := range []lab.Proxy{ours, theirs} {
			networks[p] = lab.NewNetwork(t)
			agents[p] = p.Start(t, networks[p].Nodes[0].Host, c)
		}
	}
	agree := func(code int, urls ...string) {
		t.Helper()
		for ours, theirs := range pairs {
			for _, url := range urls {
				lab.Eventually(t, func() error {
					want := networks[theirs].Node().Get(url)
					if err := want.Is(code); err != nil {
						return fmt.Errorf("%s of %s: %w", url, theirs.Name, err)
					}
					return lab.Equal(url+" of "+ours.Name, answerOf(networks[ours].Node().Get(url)), answerOf(want))
				})
			}
		}
	}
	agree(200, "http://192.168.10.11:32000/any/path", "http://192.168.10.11:10256/healthz", "http://[fd00::c0a8:a0b]:10256/livez",
		"http://127.0.0.1:10249/proxyMode", "http://127.0.0.1:10249/healthz")
	agree(503, "http://192.168.10.11:32001/")
	agree(404, "http://127.0.0.1:10249/debug/pprof/")

	tainted := lab.NodeObject(1)
	tainted.Spec.Taints = []corev1.Taint{{Key: "ToBeDeletedByClusterAutoscaler", Effect: corev1.TaintEffectNoSchedule}}
	c.PutNode(t, tainted)
	agree(503, "http://192.168.10.11:10256/healthz")
	agree(200, "http://192.168.10.11:10256/livez")

	triggered := balanced.With(here1)
	triggered.EditSlice = func(s *discoveryv1.EndpointSlice) {
		s.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)}
	}
	c.Put(t, triggered)
	agree(200, "http://192.168.10.11:32000/")
	for ours, theirs := range pairs {
		agents[ours].AwaitMetric(t, `kubeproxy_network_programming_duration_seconds_count{ip_family="IPv6"}`, 1)
		lab.Must(t, lab.Has(agents[ours].Get("/configz").Body, `{"kubeproxy.config.k8s.io":{`, `"mode":"`+ours.Mode))
		const noLocal = `kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="external"}`
		lab.Must(t, lab.Equal(noLocal, agents[ours].Metric(noLocal), agents[theirs].Metric(noLocal)))
		have := agents[ours].Get("/metrics").Body
		for _, m := range series.FindAllStringSubmatch(agents[theirs].Get("/metrics").Body, -1) {
			if !strings.Contains(have, "\n"+m[0]) {
				t.Errorf("%s lacks %s", ours.Name, m[1])
			}
		}
	}

	lab.Must(t, c.CoreV1().Nodes().Delete(context.Background(), "node1", lab.Delete))
	lab.Eventually(t, func() error { return agents[lab.NFTables].Health("/healthz").Is(503) })
}

func TestHealthPortsComeAndGo(t *testing.T) {
	onEach(t, []lab.Proxy{lab.NFTables, lab.IPTables}, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		onlyV4 := edited(balanced.With(here1, here2), func(s *lab.Service) {
			s.EditSlice = func(o *discoveryv1.EndpointSlice) {
				if o.AddressType == discoveryv1.AddressTypeIPv6 {
					o.Endpoints = nil
				}
			}
		})
		node, store := n.Nodes[0], lab.NewManifests(t, onlyV4)
		squatter, busyMetrics := node.Listen(t, "192.168.10.11:32000"), node.Listen(t, "127.0.0.1:10249")
		agent := p.Start(t, node.Host, store, "--nodeport-addresses=192.168.10.0/24,fd00::c0a8:a00/120")
		agent.AwaitLog(t, "FailedToStartServiceHealthcheck", "FailedToStartMetricsServer", "address already in use")
		lab.Must(t, squatter.Close())
		lab.Must(t, busyMetrics.Close())
		agent.AwaitMetric(t, "wakeproxy_services", 1)
		weight := func(host string, code int, want string) {
			t.Helper()
			lab.Eventually(t, func() error { return n.Out().Get("http://" + host + "/").Is(code) })
			lab.Must(t, lab.Equal("the weight", n.Out().Get("http://"+host+"/").Header.Get("X-Load-Balancing-Endpoint-Weight"), want))
		}
		weight("192.168.10.11:32000", 200, "2")
		weight("[fd00::c0a8:a0b]:32000", 503, "0")
		node.AddSecondAddress(t)
		weight("192.168.10.21:32000", 200, "2")

		// Idle clients must not shut out a probe.
		var idle []net.Conn
		for range 600 {
			idle = append(idle, dial(t, n.Pod(), lab.TCP, lab.At("192.168.10.11:32000")))
		}
		lab.Must(t, n.Out().Get("http://192.168.10.11:32000/").Is(200))
		if open := agent.Metric("process_open_fds"); open > 400 {
			t.Errorf("the agent has %v descriptors open", open)
		}
		lab.Must(t, lab.Greeting(idle[len(idle)-1]).Is(lab.Broken)) // the server hangs up on the rest in time

		store.Put(t, edited(balanced.With(here1), func(s *lab.Service) { s.HealthPort = 32001 }))
		weight("[fd00::c0a8:a0b]:32001", 200, "1")
		lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At("192.168.10.11:32000")).Is(lab.Refused))
		store.Delete(t, balanced)
		awaitOutcome(t, n.Out(), "192.168.10.11:32001", lab.Refused)

		agent.Stop(t)
		node.Listen(t, ":10256")
		fails(t, node.Host, lab.Command{Args: wakeproxy("--manifests", string(store), "--conntrack-max-per-core=0", "--bind-address-hard-fail")}, "10256", "address already in use")
	})
}

func TestProblemsBecomeEvents(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.BorrowCluster(t)
	c.Put(t, balanced.With(here1), edited(other, func(s *lab.Service) { s.ExternalIP = "10.96.0.10" }).Annotated("wakeproxy.io/hold-timeout", "soon"))
	n.Nodes[0].Listen(t, ":32000")
	n.Nodes[0].Listen(t, ":10256")
	lab.NFTables.Start(t, n.Nodes[0].Host, c)
	c.AwaitEvent(t, "default", "web", "FailedToStartServiceHealthcheck", "32000")
	c.AwaitEvent(t, "", "node1", "FailedToStartProxierHealthcheck", "10256")
	c.AwaitEvent(t, "default", "other", "AddressConflict", "10.96.0.10:80", "default/web")
	c.AwaitEvent(t, "default", "other", "InvalidAnnotation", "hold-timeout", `"soon"`)
}

func TestEveryFlagOfKubeProxyIsAccepted(t *testing.T) {
	t.Parallel()
	lab.Need(t, "kube-proxy")
	samples := map[string]string{
		"": "true", "ip": "10.0.0.1", "duration": "20s", "int32": "1", "float32": "1", "Level": "1", "quantity": "0", "ipport": "127.0.0.1:1",
		"strings": "10.0.0.0/8", "mapStringBool": "Unheard=true", "LocalMode": "NodeCIDR", "ProxyMode": "nftables", "pattern=N,...": "loop=2",
		"--cluster-cidr": "10.0.0.0/8", "--logging-format": "json", "version[=true]": "false", "--config": "", "--cleanup": "false", "--init-only": "false", "--help": "false",
	}
	flags := regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[a-z-]+) ?(\S*)`).FindAllStringSubmatch(lab.Self().Run(t, "kube-proxy", "--help"), -1)
	if len(flags) < 50 {
		t.Fatalf("found only %d flags", len(flags))
	}
	for _, m := range append(flags, []string{"", "--healthz-port", "int32"}, []string{"", "--metrics-port", "int32"}) {
		value, ok := samples[m[1]]
		if !ok {
			if value, ok = samples[m[2]]; !ok {
				value = "text"
			}
		}
		file := filepath.Join(t.TempDir(), "config")
		lab.Self().Run(t, wakeproxy(m[1]+"="+value, "--write-config-to", file)...)
		lab.Self().Run(t, wakeproxy("--config", file, "--write-config-to", file)...)
	}
}

func TestCommandLinesOfDistributions(t *testing.T) {
	t.Parallel()
	lab.Need(t, "kubeadm")
	c, dir := lab.NewCluster(t), t.TempDir()
	c.Put(t, web.With(here1))
	kubeconfig := c.Kubeconfig(t, c.Config.Host, lab.ProxyToken)
	write := func(name, text string) string {
		lab.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
		return filepath.Join(dir, name)
	}
	lab.Self().Run(t, "kubeadm", "init", "phase", "addon", "kube-proxy", "--kubeconfig", c.Admin, "--config", write("kubeadm.yaml", `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {criSocket: "unix:///none"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking: {podSubnet: 10.244.0.0/16}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}`))
	configMap, err := c.CoreV1().ConfigMaps("kube-system").Get(context.Background(), "kube-proxy", lab.Get)
	lab.Must(t, err)
	daemonSet, err := c.AppsV1().DaemonSets("kube-system").Get(context.Background(), "kube-proxy", lab.Get)
	lab.Must(t, err)
	kubeadm := strings.Replace(configMap.Data["config.conf"], "/var/lib/kube-proxy/kubeconfig.conf", c.Kubeconfig(t, c.Config.Host, c.AccountToken(t, "kube-proxy")), 1)
	kind := strings.NewReplacer(`mode: ""`, "mode: iptables\nfeatureGates: {Unheard: true}\nnewField: 1", "minSyncPeriod: 0s", "minSyncPeriod: 1s",
		"tcpEstablishedTimeout: null", "tcpEstablishedTimeout: 0s", "tcpCloseWaitTimeout: null", "tcpCloseWaitTimeout: 0s").Replace(kubeadm)
	inPod := func(name, text string) string {
		return strings.NewReplacer("/var/lib/kube-proxy/config.conf", write(name, text), "$(NODE_NAME)", "node1").Replace(strings.Join(daemonSet.Spec.Template.Spec.Containers[0].Command[1:], " "))
	}
	for name, line := range map[string]struct{ args, mode, established, log string }{
		"kubeadm": {inPod("kubeadm.conf", kubeadm), "iptables", "86400", "mode: nftables is much faster"},
		"kind":    {inPod("kind.conf", kind), "iptables", "432000", `unknown field \"newField\"`},
		"k3s": {"--cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=0 --conntrack-tcp-timeout-close-wait=0s --conntrack-tcp-timeout-established=0s " +
			"--healthz-bind-address=127.0.0.1 --hostname-override=node1 --proxy-mode=iptables --kubeconfig=" + kubeconfig, "iptables", "432000", "Serving"},
		"Talos": {"--cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=0 --hostname-override=node1 --proxy-mode=nftables --feature-gates=Unheard=true --kubeconfig=" + kubeconfig,
			"nftables", "86400", `gate \"Unheard\" means nothing`},
	} {
		t.Run(name, func(t *testing.T) {
			n := lab.NewNetwork(t)
			node := n.Nodes[0].Host
			lab.Wire(t, node)
			agent := node.Start(t, lab.Command{Args: wakeproxy(strings.Fields(line.args)...)})
			agent.AwaitLog(t, `"Serving"`, line.log)
			awaitAnswer(t, n.Pod(), clusterIP, here1)
			lab.Must(t, lab.Equal("the mode", n.Node().Get("http://127.0.0.1:10249/proxyMode").Body, line.mode))
			lab.Eventually(t, func() error { return n.Node().Get("http://127.0.0.1:10256/healthz").Is(200) })
			lab.Must(t, lab.Equal("whether others reach /healthz", n.Out().Get("http://192.168.10.11:10256/healthz").Code == 200, name != "k3s"))
			lab.Must(t, lab.Equal("the established timeout", node.Read(t, "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established"), line.established+"\n"))
			switch name {
			case "kubeadm":
				lab.Must(t, os.Rename(write("next", kubeadm), filepath.Join(dir, "kubeadm.conf")))
				agent.AwaitLog(t, "restart the agent")
				lab.Must(t, lab.Equal("whether it runs", agent.Running(), true))
			case "kind":
				write("kind.conf", kind)
				lab.Must(t, lab.Equal("the exit code", agent.Wait(t), 1))
				agent.AwaitLog(t, "kind.conf has changed")
			}
		})
	}
}
