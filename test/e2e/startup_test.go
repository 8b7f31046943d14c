package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func wakeproxy(args ...string) []string { return append([]string{lab.Wakeproxy()}, args...) }

// fails runs a command that must fail, and say why.
func fails(t *testing.T, h *lab.Host, c lab.Command, why ...string) string {
	t.Helper()
	p := h.Exec(t, c)
	if p.Wait(t) == 0 {
		t.Fatalf("%v succeeded:\n%s", c.Args, p.Log())
	}
	lab.Must(t, lab.Has(p.Log(), why...))
	return p.Log()
}

func TestMissingCapabilityIsOneClearLine(t *testing.T) {
	t.Parallel()
	store := lab.NewManifests(t, web)
	for _, flag := range []string{"--proxy-mode=", "--proxy-mode=nftables", "--proxy-mode=iptables", "--cleanup"} {
		log := fails(t, lab.NewHost(t, "node1"), lab.Command{Args: wakeproxy(flag, "--manifests", string(store), "--conntrack-max-per-core=0"), Capabilities: []uintptr{}})
		lines := strings.Split(strings.TrimSpace(log), "\n")
		if last := lines[len(lines)-1]; len(lines) > 2 || !strings.HasPrefix(last, "wakeproxy: ") || !strings.Contains(last, "CAP_NET_ADMIN") {
			t.Errorf("%s:\n%s", flag, log)
		}
	}
}

// One call of reflect's Method, as in text/template, has the linker keep every exported method. That would add half to
// the program, and 12 MiB to the agent's resident memory. go build -ldflags=-dumpdep marks the caller with ReflectMethod.
func TestTheLinkerDropsUnusedMethods(t *testing.T) {
	t.Parallel()
	program, err := os.ReadFile(lab.Wakeproxy())
	lab.Must(t, err)
	const used, unused = "k8s.io/api/core/v1.(*Service).Unmarshal", "k8s.io/client-go/applyconfigurations/core/v1.(*PodSpecApplyConfiguration).WithHostname"
	for name, want := range map[string]bool{used: true, unused: false} {
		lab.Must(t, lab.Equal("whether it has "+name, bytes.Contains(program, []byte(name)), want))
	}
}

func TestManifestsAreFollowed(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, web.With(here1))
	node := n.Nodes[0].Host
	// With no mode it chooses nftables, and needs no program of the host's for that.
	agent := node.Start(t, lab.Command{Args: wakeproxy("--manifests", string(store), "--conntrack-max-per-core=0"), Env: []string{"PATH=/nowhere"}})
	agent.AwaitLog(t, `"Serving" mode="nftables"`)
	awaitAnswer(t, n.Pod(), clusterIP, here1)

	store.Write(t, "web.json", "kind: Service\n  bad: [")
	agent.AwaitLog(t, "web.json", "line 2")
	store.Put(t, other.With(here2))
	awaitAnswer(t, n.Pod(), "10.96.0.11:80", here2)
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here1))

	// An agent that starts has no last good objects, and must not take the file for empty.
	agent.Kill()
	fails(t, node, lab.Command{Args: wakeproxy("--manifests", string(store))}, "web.json", "line 2")
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here1))

	store.Put(t, web.With(there1))
	lab.NFTables.Start(t, node, store)
	lab.Must(t, os.WriteFile(filepath.Join(string(store), "web.json"), []byte(web.With(there2).Manifest()), 0o644))
	awaitAnswer(t, n.Pod(), clusterIP, there2)
	store.Delete(t, web)
	awaitOutcome(t, n.Pod(), clusterIP, lab.Untouched)
}

func TestTenThousandServices(t *testing.T) {
	t.Parallel()
	const count = 10_000
	numbered := func(i, shift int) lab.Service {
		s := lab.Service{Name: fmt.Sprint("s", i), IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: "IPv4", Ports: lab.TCPOnly}
		for j := range 10 {
			s.Endpoints = append(s.Endpoints, lab.Bulk(lab.BulkCIDR, 16*i+j+j/9*shift)+" on=elsewhere")
		}
		return s
	}
	var text strings.Builder
	for i := 1; i < count; i++ {
		text.WriteString(numbered(i, 0).Manifest())
	}
	n, store := lab.NewNetwork(t), lab.NewManifests(t, numbered(0, 0))
	store.Write(t, "all.json", text.String())
	node := n.Nodes[0].Host
	lab.NeedLargeTransactions(t)
	lab.NFTables.Start(t, node, store)
	for i := range count {
		r := n.Pod().Patient().Try(lab.TCP, lab.At(numbered(i, 0).IP+":80"))
		if !slices.Contains(numbered(i, 0).Endpoints, r.Server.Addr().String()+" on=elsewhere") {
			t.Fatalf("Service %d: %s", i, r)
		}
	}

	edits := lab.WatchNFTables(t, node)
	store.Put(t, numbered(0, 1))
	lab.Eventually(t, func() error { return n.Pod().Try(lab.TCP, lab.At("10.96.1.0:80")).By("10.128.0.10") })
	lab.Eventually(t, func() error { return lab.Equal("the number of objects written", edits(), 2) }) // one element out, one in
}

// The DaemonSet's own command line, service account and capabilities, in a stand-in for its pod.
func TestDeployedAgent(t *testing.T) {
	t.Parallel()
	n, c := lab.NewNetwork(t), lab.NewCluster(t)
	c.Deploy(t)
	c.Put(t, web.With(here1))
	node := n.Nodes[0].Host
	lab.Wire(t, node)
	daemonSet, err := c.AppsV1().DaemonSets("kube-system").Get(context.Background(), "wakeproxy", lab.Get)
	lab.Must(t, err)
	pod := daemonSet.Spec.Template.Spec
	settings, err := c.CoreV1().ConfigMaps("kube-system").Get(context.Background(), pod.Containers[0].EnvFrom[0].ConfigMapRef.Name, lab.Get)
	lab.Must(t, err)
	expand := strings.NewReplacer("$(API_SERVER)", c.Config.Host, "$(CLUSTER_CIDR)", settings.Data["CLUSTER_CIDR"], "$(NODE_NAME)", "node1")
	args := wakeproxy(append(strings.Fields(expand.Replace(strings.Join(pod.Containers[0].Args, " "))), "--conntrack-max-per-core=0")...)

	lab.Must(t, lab.Equal("the flags of the init container", fmt.Sprint(pod.InitContainers[0].Args), fmt.Sprint(pod.Containers[0].Args)))
	node.Run(t, slices.Concat(args, pod.InitContainers[0].Command[1:], []string{"--proxy-mode=iptables"})...)
	lab.Must(t, lab.Equal("route_localnet", node.Read(t, "/proc/sys/net/ipv4/conf/all/route_localnet"), "1\n"))
	lab.Must(t, lab.Equal("the established timeout", node.Read(t, "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established"), "86400\n"))
	lab.Must(t, lab.Equal("be_liberal", node.Read(t, "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"), "1\n"))
	secrets := map[string]string{"token": c.Token, "ca.crt": c.CA(t), "namespace": "kube-system"}
	agent := node.Start(t, lab.Command{Args: args, Secrets: secrets, Capabilities: lab.AgentCapabilities(), Env: []string{"KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443"}})
	awaitAnswer(t, n.Pod(), clusterIP, here1)
	for _, probe := range []string{pod.Containers[0].ReadinessProbe.HTTPGet.Path, pod.Containers[0].LivenessProbe.HTTPGet.Path} {
		// The rules serve a moment before the agent has heard that they do.
		lab.Eventually(t, func() error { return n.Node().Get("http://192.168.10.11:10256" + probe).Is(200) })
	}
	lab.Must(t, lab.Equal("the exit code", agent.Stop(t), 0))

	// With no flag at all, it finds the API server as any pod does.
	server, err := url.Parse(c.Config.Host)
	lab.Must(t, err)
	c.Put(t, web.With(here2))
	node.Start(t, lab.Command{
		Args: wakeproxy("--hostname_override", " Node1 ", "--conntrack-max-per-core=0"), Secrets: secrets,
		Env: []string{"KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port()},
	}).AwaitLog(t, `node="node1"`)
	awaitAnswer(t, n.Pod(), clusterIP, here2)
}

func TestDryRunTouchesNothing(t *testing.T) {
	onEach(t, []lab.Proxy{lab.NFTables, lab.IPTables}, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, web.With(here1))
		agent := p.Start(t, node, store)
		flags := append(p.RuleFlags(node), "-f", string(store))
		rendered := node.Run(t, wakeproxy(append([]string{"render"}, flags...)...)...)
		lab.Must(t, lab.Has(agent.Get("/rules").Body, rendered))
		agent.Kill()

		before, sockets := p.Listing(t, node), node.Run(t, "ss", "-Hltnx")
		dry := node.Start(t, lab.Command{Args: wakeproxy(slices.Concat([]string{"--dry-run"}, p.RuleFlags(node), store.Flags(t, node))...), Capabilities: []uintptr{}})
		lab.Eventually(t, func() error { return lab.Has(dry.Output(), rendered) })
		store.Put(t, web.With(there1))
		lab.Eventually(t, func() error {
			_, change, _ := strings.Cut(dry.Output(), "# default/web changed\n")
			for line := range strings.Lines(change) {
				if line[0] == '-' && strings.Contains(line, there1) || line[0] == '+' && strings.Contains(line, here1) {
					t.Fatalf("wrong way round: %s", line)
				}
			}
			return lab.Has(change, here1, there1)
		})
		lab.Must(t, lab.Same("the rules", before, p.Listing(t, node)))
		lab.Must(t, lab.Same("the listening sockets", sockets, node.Run(t, "ss", "-Hltnx")))
		lab.Must(t, lab.Equal("the exit code", dry.Stop(t), 0))
	})
}

func TestMinimumSyncPeriodSpacesCommitsButNotWakes(t *testing.T) {
	t.Parallel()
	sleeper := other.Annotated(unidle, "true")
	n, store := lab.NewNetwork(t), lab.NewManifests(t, web.With(here1), sleeper)
	agent := lab.NFTables.Start(t, n.Nodes[0].Host, store, "--iptables-min-sync-period=1h", "--iptables-sync-period=1h")
	store.Put(t, web.With(here2))
	agent.AwaitMetric(t, "kubeproxy_sync_proxy_rules_endpoint_changes_pending", 2)
	lab.Throughout(t, time.Second, func() error { return n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here1) })
	held := n.Pod().Patient().Start(lab.TCP, lab.At("10.96.0.11:80"))
	store.Put(t, sleeper.With(there1))
	lab.Must(t, (<-held).By(there1))
}
