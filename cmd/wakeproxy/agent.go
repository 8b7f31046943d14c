package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/proxier/manifest"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/dryrun"
)

// nodeWait is how long the agent waits for its Node before it serves without it.
const nodeWait = 30 * time.Second

func agentCommand() *cobra.Command {
	flags := config.NewFlags()
	var cleanup, initOnly, dryRun bool
	var writeConfigTo, showVersion string
	cmd := &cobra.Command{
		Use:   "wakeproxy",
		Short: "A replacement for kube-proxy that also scales Services to zero",
		Long: `With no command, wakeproxy is the agent that runs on each node. It takes kube-proxy's flags and
configuration file, and keeps the node's nftables or iptables rules in step with the Services.`,
		Example: `  wakeproxy --config /var/lib/kube-proxy/config.conf --hostname-override "$NODE_NAME"
  wakeproxy --kubeconfig ~/.kube/config --cluster-cidr 10.244.0.0/16 --dry-run
  wakeproxy --manifests examples/demo
  wakeproxy --cleanup`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if done, err := printVersion(cmd.OutOrStdout(), showVersion); done {
				return err
			}
			c, err := flags.Resolve(cmd.Flags())
			if err != nil {
				return err
			} else if err := startLogging(c.Logging); err != nil {
				return err
			}
			for _, w := range c.Warnings {
				klog.InfoS("Warning about the configuration", "warning", w)
			}
			switch ctx := cmd.Context(); {
			case dryRun && (cleanup || initOnly):
				return errors.New("--dry-run goes with neither --cleanup nor --init-only")
			case writeConfigTo != "":
				return c.Write(writeConfigTo)
			case cleanup:
				return cleanUp(ctx)
			case initOnly:
				return initialize(c)
			case dryRun:
				return runDry(ctx, c, cmd.OutOrStdout())
			default:
				return runNode(ctx, c)
			}
		},
	}
	fs := cmd.Flags()
	flags.AddRuleFlags(fs)
	flags.AddAgentFlags(fs)
	fs.BoolVar(&cleanup, "cleanup", false, "remove all of wakeproxy's rules, and exit")
	fs.BoolVar(&initOnly, "init-only", false, "set the sysctls, which needs more than CAP_NET_ADMIN, and exit")
	fs.BoolVar(&dryRun, "dry-run", false, "print the rules and then each change to them; touch nothing, and need no privileges")
	fs.StringVar(&writeConfigTo, "write-config-to", "", "write the configuration to this `file`, and exit")
	fs.StringVar(&showVersion, "version", "false", "print the version, or with =raw the whole build, and exit")
	fs.Lookup("version").NoOptDefVal, fs.Lookup("version").DefValue = "true", ""
	completeRuleFlags(cmd)
	return cmd
}

// loopConfig returns the sync loop's configuration, and the API server's if there is one.
func loopConfig(c *config.Config) (loop proxier.Config, api *rest.Config, err error) {
	loop = proxier.Config{Settings: c.Settings, SyncPeriod: c.SyncPeriod, MinSyncPeriod: c.MinSyncPeriod}
	if c.Manifests != "" {
		loop.Source, err = manifest.Open(c.Manifests, c.Settings.NodeName)
		return loop, nil, err
	}
	if api, err = daemonConfig(c.Kubeconfig, c.Master); err != nil {
		return loop, nil, err
	}
	api.QPS, api.Burst, loop.NodeWait = c.QPS, c.Burst, nodeWait
	loop.Source, err = cluster.New(api, c.Settings.NodeName, c.Settings.ProxyName)
	return loop, api, err
}

func runDry(ctx context.Context, c *config.Config, out io.Writer) error {
	loop, _, err := loopConfig(c)
	if err != nil {
		return err
	}
	loop.After = append(loop.After, onProblems(logProblem))
	return proxier.New(loop).Run(ctx, func(_ context.Context, s *plan.Settings) (rules.Backend, error) {
		s.Mode, s.Host = cmp.Or(s.Mode, plan.NFTables), thisHost(host.Families(), true)
		return &dryrun.Backend{Syntax: syntaxes[s.Mode], Out: out}, nil
	})
}

// ignoringShutdown hides the errors that ending a context causes.
func ignoringShutdown(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func completeRuleFlags(cmd *cobra.Command) {
	complete(cmd, "proxy-mode", plan.NFTables, plan.IPTables)
	complete(cmd, "detect-local-mode", plan.ByClusterCIDR, plan.ByNodeCIDR, plan.ByBridge, plan.ByInterfacePrefix)
	complete(cmd, "unidle", plan.UnidleAnnotated, plan.UnidleAll, plan.UnidleOff)
}

func complete[T ~string](cmd *cobra.Command, flag string, values ...T) {
	var choices []string
	for _, v := range values {
		choices = append(choices, string(v))
	}
	if err := cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)); err != nil {
		panic(fmt.Sprint("completing a flag that does not exist: ", err))
	}
}
