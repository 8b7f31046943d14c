package agent

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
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

// holdBounds keeps the unidler below the descriptor limit, which Go has raised as far as it may.
func holdBounds(h config.Hold) (unidler.Config, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return unidler.Config{}, err
	}
	const defaultPerNode = 100_000
	all := int(min(limit.Cur, 1<<30))
	c := unidler.Config{
		PerService: h.PerService, PerNode: h.PerNode, Descriptors: all - min(all/2, max(all/10, 1024)),
		BytesPerService: int(h.BytesPerService.Value()), BytesPerNode: int(h.BytesPerNode.Value()),
	}
	most := c.Descriptors * 3 / 4
	if c.PerNode == 0 {
		c.PerNode = min(most, defaultPerNode)
	} else if c.PerNode > most {
		return c, fmt.Errorf("--max-held is %d; want at most %d, or a descriptor limit above %d", c.PerNode, most, all)
	}
	return c, nil
}
