package e2e

import (
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// TestQuick is the part of this package that make test runs. It has no test that waits for a timer.
func TestQuick(t *testing.T) {
	if !testing.Short() {
		t.Skip("without -short, each of these runs by its own name")
	}
	for name, test := range map[string]func(*testing.T){
		"scenarios":         func(t *testing.T) { playAll(t, scenarios[:1]) },
		"affinity":          TestAffinity,
		"conntrack":         TestFlowsFollowTheirService,
		"restart":           TestARestartWithNothingChangedWritesNothing,
		"relay":             TestRelayHoldsEveryAddress,
		"packets":           TestHeldPacketsKeepTheirIdentity,
		"handshakes":        TestAWaitingClientIsConnectedAtOnceAndJoinedInTheKernel,
		"abandoned request": TestARequestWhoseClientHasGoneIsNotDelivered,
		"sleep and wake":    TestEachBackEndWakesAServiceUnlessItsNodeHasAnotherDataPlane,
	} {
		t.Run(name, test)
	}
}

func TestEachBackEndWakesAServiceUnlessItsNodeHasAnotherDataPlane(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.StartController(t, w.Config.Host, "--leader-elect=false")
	n := w.tenant(t)
	address := n.app("web", 2, unidle, "true")
	for _, client := range n.podsOfBothNodes() {
		n.run("idle", "web")
		n.awaitAsleep("web", "web")
		n.awaitNoEndpoints("web")
		lab.Must(t, client.Patient().Try(lab.TCP, lab.At(address)).Is(lab.Answered))
		n.awaitPods("web", 2)
		n.awaitAwake("web")
	}

	// Calico's eBPF data plane has this chain, even with the setting that leaves it no link.
	w.Nodes[0].Run(t, "iptables-nft", "-t", "raw", "-N", "cali-untracked-policy")
	n.annotate("web", annotation.IdleAfter+"=1h")
	n.awaitStatus("node node1 cannot hold connections: Calico's eBPF data plane", "cali-untracked-policy")
	fails(t, lab.Self(), lab.Command{Args: n.command("idle", "web")}, "cannot sleep", "Calico's eBPF data plane")
	lab.Must(t, lab.Equal("replicas", n.replicas("web"), 2))
}
