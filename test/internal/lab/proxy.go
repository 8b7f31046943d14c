package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// A Proxy is a program and a way for it to write rules.
type Proxy struct {
	Name, Mode string
	// Variant is that of iptables.
	Variant string
	// Reference is set for kube-proxy.
	Reference bool
	// DetectRaces runs the build with the race detector.
	DetectRaces bool
	// Release, unless it is "", runs in place of today's code.
	Release Release
	// AsKubeProxy starts wakeproxy under kube-proxy's name.
	AsKubeProxy bool
	// Beside starts wakeproxy beside kube-proxy, and tells it nothing of the cluster's ranges.
	Beside bool
	// Descriptors, unless it is 0, is the limit that it starts with.
	Descriptors int
}

// WithRaceDetector returns the proxy for a test that fails at a data race.
func (p Proxy) WithRaceDetector() Proxy {
	p.DetectRaces = true
	return p
}

// At returns the proxy as a release has it.
func (p Proxy) At(r Release) Proxy {
	p.Release = r
	return p
}

// BesideKubeProxy returns the proxy that leaves what is awake to kube-proxy.
func (p Proxy) BesideKubeProxy() Proxy {
	p.Beside = true
	return p
}

// The proxies.
var (
	NFTables       = Proxy{Name: "nftables", Mode: "nftables"}
	IPTables       = Proxy{Name: "iptables-nft", Mode: "iptables", Variant: "nft"}
	IPTablesLegacy = Proxy{Name: "iptables-legacy", Mode: "iptables", Variant: "legacy"}
	Backends       = []Proxy{NFTables, IPTables, IPTablesLegacy}

	KubeProxyNFTables = Proxy{Name: "kube-proxy-nftables", Mode: "nftables", Reference: true}
	KubeProxyIPTables = Proxy{Name: "kube-proxy-iptables", Mode: "iptables", Variant: "nft", Reference: true}
	KubeProxyLegacy   = Proxy{Name: "kube-proxy-legacy", Mode: "iptables", Variant: "legacy", Reference: true}
	KubeProxyIPVS     = Proxy{Name: "kube-proxy-ipvs", Mode: "ipvs", Variant: "nft", Reference: true}
	KubeProxies       = []Proxy{KubeProxyNFTables, KubeProxyIPTables}
)

// An Agent is a proxy that runs on a node.
type Agent struct {
	*Process
	Proxy
	node *Host
	// MetricsPort and HealthPort are where Get and Health ask.
	MetricsPort, HealthPort int
}

// DaemonSet returns the agent's pod, as deploy/ has it.
var DaemonSet = sync.OnceValue(func() corev1.PodSpec {
	var ds appsv1.DaemonSet
	text, err := os.ReadFile(filepath.Join(Root(), "deploy", "agent", "daemonset.yaml"))
	if err == nil {
		err = yaml.UnmarshalStrict(text, &ds)
	}
	if err != nil {
		panic(err)
	}
	return ds.Spec.Template.Spec
})

// AgentCapabilities returns those that deploy/ grants.
func AgentCapabilities() (all []uintptr) {
	for _, name := range DaemonSet().Containers[0].SecurityContext.Capabilities.Add {
		all = append(all, map[corev1.Capability]uintptr{"NET_ADMIN": unix.CAP_NET_ADMIN, "NET_RAW": unix.CAP_NET_RAW}[name])
	}
	return all
}

// NoClusterCIDR is a flag that takes back the one among RuleFlags.
const NoClusterCIDR = "--cluster-cidr="

// RuleFlags returns the flags that decide a proxy's rules on a node.
func (p Proxy) RuleFlags(node *Host) []string {
	return []string{"--proxy-mode=" + p.Mode, "--hostname-override=" + node.Name, "--cluster-cidr=" + strings.Join(Both(ClusterCIDR), ",")}
}

// Launch starts the proxy, and does not wait for it.
func (p Proxy) Launch(t T, node *Host, store Store, flags ...string) *Agent {
	t.Helper()
	c := Command{Args: []string{Wakeproxy()}, Capabilities: AgentCapabilities()}
	if p.Release != "" {
		c.Args[0] = p.Release.Binary(t)
	}
	if p.DetectRaces {
		c.Args[0] = raceBinary()
	}
	if p.AsKubeProxy {
		link := filepath.Join(t.TempDir(), "kube-proxy")
		Must(t, os.Symlink(c.Args[0], link))
		c.Args[0] = link
	}
	if p.Reference {
		Need(t, "kube-proxy", "nft", "iptables")
		c = Command{Args: []string{"kube-proxy", "--iptables-min-sync-period=0s"}}
	}
	if p.Reference && p.Variant == "legacy" {
		c.Env = []string{"PATH=" + legacyCommands(t) + ":" + os.Getenv("PATH")}
	}
	agent := &Agent{Proxy: p, node: node, MetricsPort: 10249, HealthPort: 10256}
	if p.Beside {
		flags = append(flags, "--beside-kube-proxy", NoClusterCIDR)
		agent.MetricsPort = 10279
		agent.HealthPort = 10278
	}
	if p.Descriptors > 0 {
		c.Args = append([]string{"prlimit", fmt.Sprint("--nofile=", p.Descriptors)}, c.Args...)
	}
	// The size of the conntrack table is the whole machine's.
	c.Args = slices.Concat(c.Args, []string{"--conntrack-max-per-core=0", "--oom-score-adj=0"}, p.RuleFlags(node), store.Flags(t, node), flags)
	if slices.Contains(flags, NoClusterCIDR) { // kube-proxy takes no empty value
		c.Args = slices.DeleteFunc(c.Args, func(arg string) bool { return strings.HasPrefix(arg, NoClusterCIDR) })
	}
	p.Hint(t, node)
	agent.Process = node.Start(t, c)
	return agent
}

// legacyCommands returns a folder in which iptables and its kin are the legacy variant.
func legacyCommands(t T) string {
	program, err := exec.LookPath("xtables-legacy-multi")
	Must(t, err)
	dir := t.TempDir()
	for _, command := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			Must(t, os.Symlink(program, filepath.Join(dir, command+suffix)))
		}
	}
	return dir
}

// Hint does what kubelet does to say which variant of iptables a node uses. That also loads the
// legacy variant's modules, which an agent may not do.
func (p Proxy) Hint(t T, node *Host) {
	if p.Variant == "" {
		return
	}
	Need(t, "iptables-nft", "iptables-legacy")
	for _, command := range []string{"iptables", "ip6tables"} {
		node.Feed(t, "*mangle\n:KUBE-IPTABLES-HINT - [0:0]\nCOMMIT\n", command+"-"+p.Variant+"-restore", "--noflush", "--wait")
		if p.Variant == "legacy" {
			node.Exec(t, Command{Args: []string{command + "-nft", "-t", "mangle", "-X", "KUBE-IPTABLES-HINT"}}) // it may not be there
		}
	}
}

// Start starts the proxy, and waits for its first commit.
func (p Proxy) Start(t T, node *Host, store Store, flags ...string) *Agent {
	t.Helper()
	a := p.Launch(t, node, store, flags...)
	// This only catches a hang. Some tests give it the most that the limits allow, beside other tests.
	Within(t, 2*Patience, func() error {
		if !a.Running() {
			t.Fatalf("%s ended:\n%s", p.Name, tail(a.Log()))
		}
		if p.Reference {
			return Equal("whether it has synced", a.Metric(`kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}`) > 0 &&
				a.Metric(`kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv6"}`) > 0, true)
		}
		return Has(a.Log(), `"Serving"`)
	})
	return a
}

// Get fetches a path from the agent's metrics address.
func (a *Agent) Get(path string) Page {
	return Client{Host: a.node}.Get(fmt.Sprint("http://127.0.0.1:", a.MetricsPort, path))
}

// Health fetches a path from the agent's health address.
func (a *Agent) Health(path string) Page {
	return Client{Host: a.node}.Get(fmt.Sprint("http://127.0.0.1:", a.HealthPort, path))
}

// Metric returns the value of a series, or -1 if it is absent.
func (a *Agent) Metric(series string) float64 { return a.Get("/metrics").Metric(series) }

// Metric returns the value of a series in a scrape, or -1 if it is absent.
func (p Page) Metric(series string) float64 {
	if m := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(series) + ` (\S+)$`).FindStringSubmatch(p.Body); m != nil {
		value, _ := strconv.ParseFloat(m[1], 64)
		return value
	}
	return -1
}

// AwaitMetric waits for a series to have a value.
func (a *Agent) AwaitMetric(t T, series string, want float64) {
	t.Helper()
	Eventually(t, func() error { return Equal(series, a.Metric(series), want) })
}

// AwaitRules waits for the agent's committed rules to have every part.
func (a *Agent) AwaitRules(t T, parts ...string) {
	t.Helper()
	Eventually(t, func() error { return Has(a.Get("/rules").Body, parts...) })
}
