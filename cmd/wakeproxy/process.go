package main

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/unidler"
)

func startLogging(c *logsapi.LoggingConfiguration) error {
	// wakeproxy has no feature gates, so every logging option is open to it.
	gates := featuregate.NewFeatureGate()
	if err := logsapi.AddFeatureGates(gates); err != nil {
		return err
	}
	if err := gates.SetFromMap(map[string]bool{string(logsapi.LoggingAlphaOptions): true}); err != nil {
		return err
	}
	if err := logsapi.ValidateAndApply(c, gates); err != nil {
		return fmt.Errorf("logging: %w", err)
	}
	return nil
}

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
	c := unidler.Config{PerService: h.PerService, PerNode: h.PerNode, Descriptors: all - min(all/2, max(all/10, 1024))}
	most := c.Descriptors * 3 / 4
	if c.PerNode == 0 {
		c.PerNode = min(most, defaultPerNode)
	} else if c.PerNode > most {
		return c, fmt.Errorf("--max-held is %d; want at most %d, or a descriptor limit above %d", c.PerNode, most, all)
	}
	return c, nil
}
