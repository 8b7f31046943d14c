package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/client"
)

const noController = "Warning: no controller is running, so nothing sleeps, no connection wakes anything, and this may be out of date. " +
	"None holds the Lease kube-system/wakeproxy-controller; one with --leader-elect=false cannot be seen."

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show which Services sleep, and why the others do not",
		Example: `  wakeproxy status
  wakeproxy status -o wide
  wakeproxy status -A -o json`,
		Args: cobra.NoArgs,
	}
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "show every namespace")
	output := addFormatFlag(cmd, wideFormat)
	withCluster(cmd, time.Minute, func(ctx context.Context, s *session, _ []string) error {
		if *everywhere {
			s.namespace = metav1.NamespaceAll
		}
		// One who may not read the controller's Lease is told nothing of it.
		if leader, err := s.Leader(ctx); err == nil && leader == "" {
			defer fmt.Fprintln(cmd.ErrOrStderr(), noController)
		}
		listing, err := s.Status(ctx, s.namespace)
		if err != nil {
			return err
		}
		if *output == jsonFormat {
			return printJSON(cmd.OutOrStdout(), listing.Services)
		}
		if len(listing.Folded) == 0 {
			fmt.Fprintln(cmd.ErrOrStderr(), "No Service here has a wakeproxy.io annotation.")
			return nil
		}
		return printStatus(cmd.OutOrStdout(), listing.Folded, *everywhere, *output == wideFormat)
	})
	return cmd
}

// A column is one of the table that status prints.
type column struct {
	heading string
	shown   bool
	cell    func(client.Status) string
}

func printStatus(out io.Writer, rows []client.Status, everywhere, wide bool) error {
	scheduled := slices.ContainsFunc(rows, func(r client.Status) bool { return !r.Window.Opens.IsZero() })
	columns := slices.DeleteFunc([]column{
		{"NAMESPACE", everywhere, func(r client.Status) string { return r.Namespace }},
		{"NAME", true, func(r client.Status) string { return r.Name.Name }},
		{"STATE", true, func(r client.Status) string { return string(r.State) }},
		{"LAST USE", true, lastUseCell},
		{"WINDOW", scheduled, windowCell},
		{"ASLEEP", wide, asleepCell},
		{"WAKES", wide, func(r client.Status) string { return fmt.Sprint(r.Wakes) }},
		{"CPU", wide, func(r client.Status) string {
			return resource.NewMilliQuantity(r.MilliCPU, resource.DecimalSI).String()
		}},
		{"MEMORY", wide, func(r client.Status) string { return fmt.Sprint(r.MemoryBytes>>20, "Mi") }},
		{"TARGETS", true, func(r client.Status) string { return targetsCell(r, wide) }},
		{"CLIENT", true, clientCell},
		{"REASON", true, func(r client.Status) string { return r.Reason }},
	}, func(c column) bool { return !c.shown })

	w := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	line := func(text func(column) string) {
		var cells []string
		for _, c := range columns {
			cells = append(cells, text(c))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	line(func(c column) string { return c.heading })
	for _, r := range rows {
		line(func(c column) string { return c.cell(r) })
	}
	return w.Flush()
}

const none = "<none>"

func lastUseCell(r client.Status) string {
	switch {
	case !r.LastUse.IsZero():
		return ago(r.LastUse)
	case r.State == client.StateOf(record.Asleep): // nodes do not report these
		return "over " + ago(r.IdledAt)
	}
	return none
}

func windowCell(r client.Status) string {
	if r.Window.Opens.IsZero() {
		return none
	}
	opens, closes, layout := r.Window.Opens, r.Window.Closes, r.Window.Layout(time.Now())
	if closes.Sub(opens) > 24*time.Hour {
		return opens.Format(layout) + " to " + closes.Format(layout+" MST")
	}
	return opens.Format(layout) + "-" + closes.Format("15:04 MST")
}

func asleepCell(r client.Status) string {
	text := duration.HumanDuration(time.Duration(r.AsleepSeconds) * time.Second)
	if r.Observed {
		return text + " (observed)"
	}
	return text
}

func targetsCell(r client.Status, wide bool) string {
	if r.Together && !wide && len(r.Targets) > 1 {
		return fmt.Sprint(len(r.Targets), " workloads")
	}
	return cmp.Or(strings.Join(r.Targets, ","), none)
}

func clientCell(r client.Status) string {
	if r.LastClient == nil {
		return none
	}
	return r.LastClient.String()
}

func ago(t time.Time) string { return duration.HumanDuration(max(0, time.Since(t))) + " ago" }
