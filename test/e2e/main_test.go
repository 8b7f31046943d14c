// Package e2e runs the real binary in the lab, and judges it by packets.
package e2e

import (
	"flag"
	"testing"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var (
	parity       = flag.Bool("parity", false, "run the scenarios against the real kube-proxy too")
	inVM         = flag.Bool("vm", false, "run the tests that need Debian's kernel too; make test-kernel sets it")
	scenarioName = flag.String("scenario", "", "play only the scenarios whose name has this text")
	seeds        = flag.Uint64("seeds", 12, "with -parity, how many sets of Services to generate, up to 12")
)

func TestMain(m *testing.M) {
	if flag.Parse(); testing.Short() {
		lab.Main(m) // TestQuick needs no other build
		return
	}
	lab.Main(m, lab.BuildWithRaceDetector, lab.BuildReleases)
}

// These are watched by the race detector. They are for the tests that hold connections, where most of
// the agent's goroutines meet. Both variants of iptables run the same goroutines, so one is enough.
var (
	watchedNFTables = lab.NFTables.WithRaceDetector()
	watchedBackends = []lab.Proxy{watchedNFTables, lab.IPTables.WithRaceDetector(), lab.IPTablesLegacy}
)

// onEach runs a test for each proxy, in a network of its own.
func onEach(t *testing.T, proxies []lab.Proxy, test func(*testing.T, lab.Proxy, *lab.Network)) {
	t.Parallel()
	for _, p := range proxies {
		t.Run(p.Name, func(t *testing.T) {
			t.Parallel()
			test(t, p, lab.NewNetwork(t))
		})
	}
}

// web is the Service of most tests.
var web = lab.Service{Name: "web", IP: "10.96.0.10"}

// exposed is web with every kind of address.
var exposed = lab.Service{Name: "web", IP: "10.96.0.10", NodePort: 30080, ExternalIP: "198.51.100.1", Balancer: "198.51.100.2"}

const (
	clusterIP  = "10.96.0.10:80"
	nodePort   = "192.168.10.11:30080"
	externalIP = "198.51.100.1:80"
	balancerIP = "198.51.100.2:80"

	// here1 and here2 are endpoints on the first node; there1 and there2 on the second.
	here1, here2   = "10.244.1.10", "10.244.1.11"
	there1, there2 = "10.244.2.10", "10.244.2.11"
)

// awaitAnswer waits until an address and its twin lead to an endpoint.
func awaitAnswer(t lab.T, c lab.Client, to, endpoint string) {
	t.Helper()
	for _, at := range lab.Twins(to) {
		lab.Eventually(t, func() error { return c.Try(lab.TCP, at).By(endpoint) })
	}
}

func awaitOutcome(t lab.T, c lab.Client, to string, want lab.Outcome) {
	t.Helper()
	for _, at := range lab.Twins(to) {
		lab.Eventually(t, func() error { return c.Try(lab.TCP, at).Is(want) })
	}
}
