package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var iptablesVariants = []lab.Proxy{lab.IPTables, lab.IPTablesLegacy}

// busyNetwork starts new and established connections from every kind of client.
func busyNetwork(t *testing.T, n *lab.Network) *lab.Traffic {
	const pause = 5 * time.Millisecond
	return lab.NewTraffic(t).
		Connections(n.Pod().Waiting(lab.Prompt), clusterIP, pause).
		Connections(n.Node().Waiting(lab.Prompt), clusterIP, pause).
		Connections(n.Out().Waiting(lab.Prompt), nodePort, pause).
		Established(t, n.Pod(), clusterIP).Established(t, n.Out(), balancerIP)
}

// lostSYNs is how often each of a busy network's clients has had to send a SYN again.
type lostSYNs struct{ pod, node, outside int }

func (l lostSYNs) String() string {
	return fmt.Sprintf("%d from the pod, %d from the node and %d from outside", l.pod, l.node, l.outside)
}

func countLostSYNs(t *testing.T, n *lab.Network) lostSYNs {
	t.Helper()
	return lostSYNs{
		pod:     n.Nodes[0].Pod.LostSYNs(t),
		node:    n.Nodes[0].LostSYNsOfClients(),
		outside: n.Outside.LostSYNs(t),
	}
}

// quiet fails if any client had to send a SYN again, which a timeout would only show on a slow machine.
func quiet(t *testing.T, n *lab.Network) {
	t.Helper()
	lab.Must(t, lab.Equal("the number of lost SYNs", countLostSYNs(t, n), lostSYNs{}))
}

func TestSwitchingBackEndLosesNothing(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, exposed.With(here1, there1))
	node := n.Nodes[0].Host
	agent := lab.NFTables.Start(t, node, store)
	traffic := busyNetwork(t, n)
	for _, next := range []lab.Proxy{lab.IPTables, lab.NFTables, lab.IPTablesLegacy, lab.IPTables, lab.IPTablesLegacy, lab.NFTables} {
		agent.Stop(t)
		agent = next.Start(t, node, store)
		for _, p := range lab.Backends {
			lab.Eventually(t, func() error { return lab.Equal("whether "+p.Name+" has rules", p.Listing(t, node) != "", p == next) })
		}
		traffic.Let(t, 200)
	}
	traffic.Finish(t)
	quiet(t, n)
	lab.Must(t, lab.Equal("route_localnet", node.Read(t, "/proc/sys/net/ipv4/conf/all/route_localnet"), "0\n"))
}

func TestIPTablesGetsThroughAClosedFirewall(t *testing.T) {
	onEach(t, iptablesVariants, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		const theirs = "-A FORWARD -j THEIRS\n-A THEIRS -s 192.0.2.7/32 -m comment --comment \"not WAKE up\" -j DROP\n"
		node.Feed(t, "*filter\n:INPUT DROP [0:0]\n:FORWARD DROP [0:0]\n:THEIRS - [0:0]\n-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT\n"+theirs+"COMMIT\n", "iptables-"+p.Variant+"-restore", "--wait")
		sleeper := other.Annotated(unidle, "true", annotation.Hold, "relay")
		store := lab.NewManifests(t, byDefault, sleeper,
			lab.Service{Name: "lb", IP: "10.96.0.12", Balancer: "198.51.100.3", ExternalLocal: true, HealthPort: 32000}.With(here1))
		agent := p.Start(t, node, store)
		waiting := n.Out().Patient().Start(lab.TCP, lab.At(nodePort))
		agent.AwaitLog(t, calledFor)
		store.Put(t, byDefault.With(there1))
		lab.Must(t, (<-waiting).By(there1))
		lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At(nodePort)).By(there1))
		lab.Eventually(t, func() error { return n.Out().Get("http://192.168.10.11:32000/").Is(200) })
		lab.Must(t, n.Out().Try(lab.TCP, lab.At("192.168.10.11:10276")).Is(lab.Dropped))
		held, err := n.Pod().Patient().Dial(lab.TCP, lab.At("10.96.0.11:80"))
		lab.Must(t, err)
		store.Put(t, sleeper.With(here2))
		lab.Must(t, lab.Greeting(held).By(here2))
		lab.Must(t, held.Close())

		agent.Stop(t)
		node.Run(t, wakeproxy("--cleanup")...)
		lab.Must(t, lab.Has(node.Run(t, "iptables-"+p.Variant+"-save"), ":INPUT DROP", ":FORWARD DROP", theirs))
	})
}

// CVE-2020-8558: route_localnet would let a neighbour reach what listens on the node's loopback.
func TestLocalhostNodePortsDoNotOpenLoopback(t *testing.T) {
	onEach(t, iptablesVariants, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node := n.Nodes[0].Host
		agent := p.Start(t, node, lab.NewManifests(t, exposed.With(here1)))
		n.Outside.Sysctl(t, "ipv4/conf/all/route_localnet", "1")
		n.Outside.Run(t, "ip", "route", "add", "table", "local", "127.0.0.7", "via", "192.168.10.11", "dev", "eth0", "onlink", "src", "192.168.10.100")
		lab.Must(t, n.Out().Try(lab.TCP, lab.At("127.0.0.7:8080")).Is(lab.Dropped))
		// Without the guard it gets through, so the test can fail.
		agent.Kill()
		node.Run(t, "iptables-"+p.Variant, "--wait", "-D", "WAKE-INPUT", "1")
		lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At("127.0.0.7:8080")).Is(lab.Answered))
	})
}

const strictConntrack = "--conntrack-tcp-be-liberal=false"

func TestInvalidPacketsAreDroppedUnlessConntrackIsLiberal(t *testing.T) {
	onEach(t, iptablesVariants, func(t *testing.T, p lab.Proxy, n *lab.Network) {
		node, store := n.Nodes[0].Host, lab.NewManifests(t, web.With(here1))
		// The request bypasses node1 and the reply does not, so there it belongs to no connection.
		n.Outside.Run(t, "ip", "route", "add", "198.51.100.9", "via", "192.168.10.1", "dev", "eth0", "onlink")
		agent := p.Start(t, node, store, strictConntrack)
		lab.Must(t, n.Out().Try(lab.TCP, lab.At("198.51.100.9:80")).Is(lab.Dropped))
		agent.Kill()
		p.Start(t, node, store)
		lab.Must(t, n.Out().Patient().Try(lab.TCP, lab.At("198.51.100.9:80")).Is(lab.Untouched))
	})
}

func TestIPTablesFailuresAreExplainedAndRetried(t *testing.T) {
	t.Parallel()
	lab.Need(t, "iptables-legacy")
	n, store, bin := lab.NewNetwork(t), lab.NewManifests(t, web.With(here1)), t.TempDir()
	node, lockFile, breakFile := n.Nodes[0].Host, filepath.Join(bin, "lock"), filepath.Join(bin, "break")
	lab.IPTablesLegacy.Hint(t, node)
	agent := node.Start(t, lab.Command{
		Args: wakeproxy("--proxy-mode=iptables", "--manifests", string(store), "--conntrack-max-per-core=0"),
		Env:  []string{"PATH=" + bin, "XTABLES_LOCKFILE=" + lockFile},
	})
	agent.AwaitLog(t, "is not installed", "retryIn")

	// The restore of IPv4 is the real one behind a filter, which spoils a rule when asked to.
	path := func(name string) string {
		found, err := exec.LookPath(name)
		lab.Must(t, err)
		return found
	}
	script := "#!/bin/sh\nif [ -e " + breakFile + " ]; then " + path("sed") + " 's/:8080$/:nonsense/'; else " + path("cat") + "; fi | " + path("iptables-legacy-restore") + ` "$@"` + "\n"
	lab.Must(t, os.WriteFile(filepath.Join(bin, "script"), []byte(script), 0o755))
	for _, name := range strings.Fields("ip6tables-legacy ip6tables-legacy-save ip6tables-legacy-restore iptables-legacy iptables-legacy-save") {
		lab.Must(t, os.Symlink(path(name), filepath.Join(bin, name)))
	}
	lab.Must(t, os.Symlink("script", filepath.Join(bin, "iptables-legacy-restore")))
	awaitAnswer(t, n.Pod(), clusterIP, here1)
	agent.AwaitLog(t, `"Serving"`)

	lab.Must(t, os.WriteFile(breakFile, nil, 0o644))
	store.Put(t, web.With(here2))
	agent.AwaitLog(t, "iptables-legacy-restore rejected", "--to-destination 10.244.1.11:8080")
	lab.Must(t, lab.Has(n.Node().Get("http://127.0.0.1:10249/syncError").Body, "rejected", `"current":true`))
	lab.Must(t, n.Pod().Patient().Try(lab.TCP, lab.At(clusterIP)).By(here1))
	lab.Must(t, os.Remove(breakFile))
	awaitAnswer(t, n.Pod(), clusterIP, here2)

	lock, err := os.Open(lockFile)
	lab.Must(t, err)
	lab.Must(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	store.Put(t, web.With(there1))
	agent.AwaitLog(t, "held the xtables lock")
	lab.Must(t, lock.Close())
	awaitAnswer(t, n.Pod(), clusterIP, there1)
}

// One rule that only nft can print makes iptables-save print none of the table.
func TestTablesThatIPTablesCannotList(t *testing.T) {
	t.Parallel()
	n, store := lab.NewNetwork(t), lab.NewManifests(t, web.With(here1))
	node := n.Nodes[0].Host
	node.Feed(t, `table ip filter { chain FORWARD { type filter hook forward priority 0; ct state established accept; }; }
		table ip nat { chain theirs { ct state established accept; }; }
	`, "nft", "-f", "-")
	ruleset := func() string { return node.Run(t, "nft", "list", "ruleset") }
	lab.IPTables.Start(t, node, store).Kill()
	agent := lab.IPTables.Start(t, node, store)
	lab.Must(t, lab.Has(node.Run(t, "iptables-nft-save"), "incompatible"))
	node.Run(t, "nft", "flush", "chain", "ip", "nat", "WAKE-IP")
	agent.AwaitMetric(t, "wakeproxy_repairs_total", 1)
	awaitAnswer(t, n.Pod(), clusterIP, here1)
	lab.Throughout(t, 5*time.Second, func() error { return lab.Equal("repairs", agent.Metric("wakeproxy_repairs_total"), 1) })
	lab.Must(t, lab.Equal("the jumps in both families", strings.Count(ruleset(), "jump WAKE-FORWARD"), 2))

	agent.Stop(t)
	fails(t, node, lab.Command{Args: wakeproxy("--cleanup"), Env: []string{"PATH=/nowhere"}}, "cannot remove chain WAKE-", "not installed")
	node.Run(t, wakeproxy("--cleanup")...)
	lab.Must(t, lab.Equal("our rules and theirs", fmt.Sprint(strings.Count(ruleset(), "WAKE-"), strings.Count(ruleset(), "ct state established")), "0 2"))
	lab.Must(t, lab.Equal("route_localnet", node.Read(t, "/proc/sys/net/ipv4/conf/all/route_localnet"), "0\n"))
}
