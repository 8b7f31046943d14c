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

	"github.com/wakeproxy/wakeproxy/internal/controller"
	"github.com/wakeproxy/wakeproxy/rules"
)

// session is the flags of the commands that a person runs against a cluster, as with kubectl.
type session struct {
	kubeconfig, context string
	// named is the value of -n, and namespace that or else the context's.
	named, namespace string
	timeout          time.Duration
	limits           limitFlags
}

// withCluster makes a command that connects before it runs.
func withCluster(cmd *cobra.Command, timeout time.Duration, run func(context.Context, *controller.Client, *session, []string) error) {
	s := &session{}
	fs := cmd.Flags()
	fs.StringVar(&s.kubeconfig, "kubeconfig", "", "the kubeconfig `file`; if unset, the one that kubectl uses")
	fs.StringVar(&s.context, "context", "", "the kubeconfig's context to use")
	fs.StringVarP(&s.named, "namespace", "n", "", "the namespace; if unset, the context's")
	fs.DurationVar(&s.timeout, "timeout", timeout, "how long to wait in all")
	s.limits.add(fs)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		api, namespace, err := userConfig(s.kubeconfig, "", s.context)
		if err != nil {
			return err
		}
		client, err := s.limits.client(api)
		if err != nil {
			return err
		}
		s.namespace = cmp.Or(s.named, namespace)
		ctx, cancel := context.WithTimeout(cmd.Context(), s.timeout)
		defer cancel()
		return run(ctx, client, s, args)
	}
}

// service reads SERVICE or NAMESPACE/SERVICE.
func (s *session) service(text string) rules.Name {
	if namespace, name, ok := strings.Cut(text, "/"); ok {
		return rules.Name{Namespace: namespace, Name: name}
	}
	return rules.Name{Namespace: s.namespace, Name: text}
}

func idleCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "idle SERVICE",
		Short: "Put a Service to sleep now",
		Long: `Idle has the controller scale a Service's workloads to zero, used or not, and waits until it has.
The Service must have opted in. The next connection wakes it.`,
		Example: `  wakeproxy idle web
  wakeproxy idle shop/web`,
		Args: cobra.ExactArgs(1),
	}
	withCluster(cmd, 30*time.Second, func(ctx context.Context, client *controller.Client, s *session, args []string) error {
		name := s.service(args[0])
		if err := client.Idle(ctx, name); err != nil {
			return err
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), name, "is asleep")
		return err
	})
	return cmd
}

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
	withCluster(cmd, time.Minute, func(ctx context.Context, client *controller.Client, s *session, _ []string) error {
		if *everywhere {
			s.namespace = metav1.NamespaceAll
		}
		rows, err := client.Status(ctx, s.namespace)
		if err != nil {
			return err
		} else if *output == jsonFormat {
			return printJSON(cmd.OutOrStdout(), rows)
		} else if len(rows) == 0 {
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
		line("NAMESPACE", "NAME", "STATE", "LAST USE", "TARGETS", "WHY AWAKE")
		for _, r := range rows {
			lastUse := "<none>"
			if !r.LastUse.IsZero() {
				lastUse = ago(r.LastUse)
			} else if r.State == controller.Asleep { // nodes do not report these
				lastUse = "over " + ago(r.IdledAt)
			}
			line(r.Namespace, r.Name.Name, string(r.State), lastUse, cmp.Or(strings.Join(r.Targets, ","), "<none>"), r.WhyAwake)
		}
		return w.Flush()
	})
	return cmd
}

func ago(t time.Time) string { return duration.HumanDuration(max(0, time.Since(t))) + " ago" }
