package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/usage"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/test/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

// kubeconfig names a server that does not exist. An agent that has not been started asks it nothing.
const kubeconfig = `{apiVersion: v1, kind: Config, current-context: test, clusters: [{name: test, cluster: {server: "https://127.0.0.1:1"}}],
contexts: [{name: test, context: {cluster: test}}]}`

// modes has the flags of each way to run an agent.
func modes(t *testing.T) map[string][]string {
	path := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(path, []byte(kubeconfig), 0o600); err != nil {
		t.Fatal(err)
	}
	return map[string][]string{
		"replace":   {"--kubeconfig", path},
		"beside":    {"--kubeconfig", path, "--beside-kube-proxy"},
		"named":     {"--kubeconfig", path, "--service-proxy-name=wakeproxy"},
		"manifests": {"--manifests", t.TempDir()},
	}
}

func wired(t *testing.T, args []string) *agent {
	t.Helper()
	flags, fs := config.NewFlags(), pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.AddRuleFlags(fs)
	flags.AddAgentFlags(fs)
	if err := fs.Parse(append(args, "--hostname-override=node1")); err != nil {
		t.Fatal(err)
	}
	c, err := flags.Resolve(fs)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	a, err := newAgent(ctx, c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { a.holder.Close() })
	return a
}

// find returns the agent's part of a type and its place, which is -1 if there is none.
func find[P part](a *agent) (found P, place int) {
	place = slices.IndexFunc(a.parts, func(p part) (is bool) {
		found, is = p.(P)
		return is
	})
	return found, place
}

func TestEachModeHasItsParts(t *testing.T) {
	want := map[string]struct{ reportsUse, opensHealthPorts bool }{
		"replace":   {true, true},
		"beside":    {true, false},
		"named":     {true, true},
		"manifests": {false, true},
	}
	for mode, args := range modes(t) {
		t.Run(mode, func(t *testing.T) {
			a := wired(t, args)
			if _, place := find[*usage.Watcher](a); place >= 0 != want[mode].reportsUse {
				t.Errorf("the part that reports use has the place %d", place)
			}
			if ports, place := find[healthPortsPart](a); place < 0 || ports.listens != want[mode].opensHealthPorts {
				t.Errorf("the health check ports have the place %d, and listens is %v", place, ports.listens)
			}
			_, cleaner := find[cleanerPart](a)
			if _, holder := find[*holder](a); cleaner < 0 || holder < cleaner {
				t.Errorf("the unidler (%d) must hear of a commit after the conntrack cleaner (%d)", holder, cleaner)
			}
			for _, p := range []part{a.events, a.kubeProxy} {
				if !slices.Contains(a.parts, p) {
					t.Errorf("%T would never run", p)
				}
			}
		})
	}
}

func gauge(t *testing.T, a *agent, name string) float64 {
	t.Helper()
	families, err := a.registry.Gather()
	for _, family := range families {
		if family.GetName() == name {
			return family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	t.Fatalf("the agent has no metric %s (%v)", name, err)
	return 0
}

func TestAnotherDataPlaneObstructsEveryMode(t *testing.T) {
	check := func(want float64) {
		t.Helper()
		for mode, args := range modes(t) {
			if got := gauge(t, wired(t, args), "wakeproxy_obstructed"); got != want {
				t.Errorf("%s: wakeproxy_obstructed is %v, want %v", mode, got, want)
			}
		}
	}
	check(0)
	link := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "bpfin.cali"}, PeerName: "bpfout.cali"}
	if err := netlink.LinkAdd(link); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = netlink.LinkDel(link) })
	check(1)
}

func TestTheFirstRulesWaitForTheUnidlersPortUnlessItIsInUse(t *testing.T) {
	const address = "127.0.0.1:10276"
	for _, inUse := range []bool{false, true} {
		t.Run(fmt.Sprint("in use: ", inUse), func(t *testing.T) {
			if inUse {
				other, err := net.Listen("tcp", address)
				if err != nil {
					t.Fatal(err)
				}
				defer other.Close()
			}
			a := wired(t, modes(t)["manifests"])
			b, err := openBackend(t.Context(), a.config)
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = b.Close() })
			a.backend.Store(b)
			var running sync.WaitGroup
			t.Cleanup(running.Wait)
			running.Go(func() {
				time.Sleep(50 * time.Millisecond) // as on a busy node
				_ = a.holder.Run(t.Context())
			})
			a.parts.Committing(plan.Commit{})
			conn, err := net.Dial("tcp", address)
			if err != nil && !errors.Is(err, unix.ECONNRESET) { // it resets what no rule has sent to it
				t.Fatal(err)
			}
			if conn != nil {
				_ = conn.Close()
			}
		})
	}
}

func TestHeldConnectionsStayBelowTheDescriptorLimit(t *testing.T) {
	var original unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &original); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Setrlimit(unix.RLIMIT_NOFILE, &original) })
	for _, c := range []struct {
		limit   uint64
		maxHeld int
		want    string
	}{
		{1024, 0, "384 held, 512 descriptors"},
		{4096, 0, "2304 held, 3072 descriptors"},
		{4096, 100, "100 held, 3072 descriptors"},
		{4096, 2305, "--max-held is 2305; want at most 2304, or a descriptor limit above 4096"},
	} {
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: c.limit, Max: original.Max}); err != nil {
			t.Fatal(err)
		}
		bounds, err := holdBounds(config.Hold{PerNode: c.maxHeld})
		got := fmt.Sprintf("%d held, %d descriptors", bounds.PerNode, bounds.Descriptors)
		if err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("with a limit of %d and --max-held=%d: got %q, want %q", c.limit, c.maxHeld, got, c.want)
		}
	}
}
