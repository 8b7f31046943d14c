package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
)

const noController = "Warning: no controller is running, so nothing sleeps and no connection wakes anything. " +
	"None holds the Lease kube-system/wakeproxy-controller; one with --leader-elect=false cannot be seen."

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show which Services sleep, and why the others do not",
		Example: `  wakeproxy status
  wakeproxy status -A -o json`,
		Args: cobra.NoArgs,
	}
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "show every namespace")
	output := addFormatFlag(cmd)
	withCluster(cmd, time.Minute, func(ctx context.Context, s *session, _ []string) error {
		if *everywhere {
			s.namespace = metav1.NamespaceAll
		}
		// One who may not read the controller's Lease is told nothing of it.
		if leader, err := s.Leader(ctx); err == nil && leader == "" {
			defer fmt.Fprintln(cmd.ErrOrStderr(), noController)
		}
		rows, err := s.Status(ctx, s.namespace)
		if err != nil {
			return err
		}
		if *output == jsonFormat {
			return printJSON(cmd.OutOrStdout(), rows)
		}
		if len(rows) == 0 {
			fmt.Fprintln(cmd.ErrOrStderr(), "No Service here has a wakeproxy.io annotation.")
			return nil
		}
		w := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 3, ' ', 0)
		line := func(cells ...string) {
			if !*everywhere {
				cells = cells[1:]
			}
			fmt.Fprintln(w, strings.Join(cells, "\t"))
		}
		line("NAMESPACE", "NAME", "STATE", "LAST USE", "TARGETS", "CLIENT", "REASON")
		for _, r := range rows {
			lastUse := "<none>"
			if !r.LastUse.IsZero() {
				lastUse = ago(r.LastUse)
			} else if r.State == lifecycle.Asleep { // nodes do not report these
				lastUse = "over " + ago(r.IdledAt)
			}
			client := "<none>"
			if r.LastClient != nil {
				client = r.LastClient.String()
			}
			line(r.Namespace, r.Name.Name, string(r.State), lastUse, cmp.Or(strings.Join(r.Targets, ","), "<none>"), client, r.Reason)
		}
		return w.Flush()
	})
	return cmd
}

func ago(t time.Time) string { return duration.HumanDuration(max(0, time.Since(t))) + " ago" }
