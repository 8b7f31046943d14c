package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
)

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
	withCluster(cmd, 30*time.Second, func(ctx context.Context, s *session, args []string) error {
		name := s.service(args[0])
		if err := s.Idle(ctx, name); err != nil {
			return err
		}
		_, err := fmt.Fprintln(cmd.OutOrStdout(), name, "is asleep")
		return err
	})
	return cmd
}
