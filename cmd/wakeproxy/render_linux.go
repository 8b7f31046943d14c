package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/wakeproxy/wakeproxy/internal/node/agent"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

func renderCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "render",
		Short: "Print a node's complete rule set",
		Long: `Render prints the rules that the agent would install, from files or from a cluster. It needs no
privileges and changes nothing. The text loads with nft -f, or with iptables-restore --noflush.`,
		Example: `  wakeproxy render -f examples/demo
  wakeproxy render -f examples/demo --proxy-mode iptables --family ipv6
  kubectl get svc,endpointslices,nodes -A -o yaml | wakeproxy render -f - --node worker-1 -o json`,
		Args: cobra.NoArgs,
	}
	in := addInputFlags(cmd)
	output := addFormatFlag(cmd)
	family := cmd.Flags().String("family", "", "ipv4 or ipv6; if unset both, but ipv4 for iptables, which loads one at a time")
	complete(cmd, "family", "ipv4", "ipv6")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		families := slices.DeleteFunc(slices.Clone(rules.Families[:]), func(f rules.Family) bool {
			return *family != "" && !strings.EqualFold(*family, f.String())
		})
		if len(families) == 0 {
			return fmt.Errorf("--family is %q; want ipv4 or ipv6", *family)
		}
		planner, mode, err := in.plan(cmd, families)
		if err != nil {
			return err
		}
		plans := planner.Plans()
		slices.SortFunc(plans, func(a, b *plan.Plan) int { return a.Compare(b.Name) })
		hasIPv6 := false
		for _, p := range plans {
			hasIPv6 = hasIPv6 || p.Health[rules.IPv6].Served
			for _, problem := range p.Problems {
				notice(cmd, fmt.Sprintf("Service %s: %s", p.Name, problem.Message))
			}
		}
		set := planner.Rules()
		if *output == jsonFormat {
			return printJSON(cmd.OutOrStdout(), struct {
				Node     rules.Node      `json:"node"`
				Services []*plan.Plan    `json:"services"`
				PodSets  []*rules.PodSet `json:"podSets,omitempty"`
			}{set.Node, plans, set.SortedPodSets()})
		}
		if mode == config.IPTables && *family == "" {
			set.Node.Stacks = set.Node.Stacks[:1]
			if hasIPv6 {
				notice(cmd, "these are the IPv4 rules; --family ipv6 prints the others")
			}
		}
		return agent.Syntaxes[mode].Set(cmd.OutOrStdout(), set)
	}
	return cmd
}
