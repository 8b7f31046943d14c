package agent

import (
	"context"
	"net/netip"
	"os"
	"strconv"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Initialize sets the sysctls, for an agent that will run without the privileges to.
func Initialize(c *config.Config) error {
	tuneHost(c)
	// With no address of the node, primary would count as every address. Any will do that is not a loopback one.
	settings := c.Settings
	settings.NodeIP = netip.MustParseAddr("192.0.2.1")
	node := plan.New(settings, Syntaxes[c.PreferredMode()].Abilities).NodeRules()
	if node.Stack(rules.IPv4).LoopbackNodePorts {
		return sysctl.Set(sysctl.RouteLocalnet, 1)
	}
	return nil
}

func thisHost() plan.Host { return plan.Host{IPs: host.IPs(), LiberalConntrack: conntrack.Liberal()} }

// tuneHost does what needs more than CAP_NET_ADMIN. The agent works without any of it.
func tuneHost(c *config.Config) {
	if err := c.Conntrack.Apply(); err != nil {
		klog.InfoS("Warning: some conntrack sysctls stay as they are", "cause", err.Error())
	}
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(c.OOMScoreAdj)), 0); err != nil {
		klog.V(2).InfoS("Could not set the OOM score", "err", err)
	}
}

// CleanUp removes all of wakeproxy's rules from this node.
func CleanUp(ctx context.Context) error {
	lock, err := host.TryLock()
	if err != nil {
		return err // that agent would put its rules back
	}
	defer lock.Close()
	return kubeproxy.RemoveOurRules(ctx)
}
