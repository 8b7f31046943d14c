package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/internal/controller"
	"github.com/wakeproxy/wakeproxy/internal/process"
)

// settingFlags are for the controller, and the commands that judge as it does.
type settingFlags struct {
	withoutAgent string
	kinds        []string
	maxReplicas  int32
}

func (f *settingFlags) add(fs *pflag.FlagSet) {
	fs.StringVar(&f.withoutAgent, "nodes-without-agent", "", "a label `selector` for nodes that cannot run the agent and need not report, such as type=virtual-kubelet")
	fs.StringSliceVar(&f.kinds, "scalable-kinds", nil, "`kinds` with a scale subresource that may be scaled besides Deployments, StatefulSets and ReplicaSets, such as Rollout.argoproj.io")
	fs.Int32Var(&f.maxReplicas, "max-wake-replicas", 100, "the most replicas that a wake starts; a workload with more does not sleep")
}

func (f *settingFlags) parse() (settings controller.Settings, err error) {
	settings.MaxWakeReplicas = f.maxReplicas
	if f.maxReplicas < 1 {
		return settings, fmt.Errorf("--max-wake-replicas is %d; want 1 or more", f.maxReplicas)
	}
	for _, text := range f.kinds {
		if text == "" || text[0] < 'A' || text[0] > 'Z' || strings.Contains(text, "/") {
			return settings, fmt.Errorf("--scalable-kinds has %q; want Kind.group, such as Rollout.argoproj.io", text)
		}
		settings.Kinds = append(settings.Kinds, schema.ParseGroupKind(text))
	}
	selector, err := labels.Parse(f.withoutAgent)
	if err != nil {
		return settings, fmt.Errorf("--nodes-without-agent is %q; want a label selector such as type=virtual-kubelet: %w", f.withoutAgent, err)
	}
	if !selector.Empty() { // an empty one would select every node
		settings.NodesWithoutAgent = selector
	}
	return settings, nil
}

func controllerCommand() *cobra.Command {
	var kubeconfig, master, address string
	var elect bool
	var settings settingFlags
	logging := logsapi.NewLoggingConfiguration()
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Put idle workloads to sleep, and wake them",
		Long: `The controller scales the workloads of Services that opted in: to zero when no node has seen them
used, and back when a node holds a connection. Run one or more in a cluster; they elect a leader.`,
		Example: `  wakeproxy controller
  wakeproxy controller --kubeconfig ~/.kube/config --scalable-kinds Rollout.argoproj.io`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := process.StartLogging(logging); err != nil {
				return err
			}
			api, err := process.DaemonConfig(kubeconfig, master)
			if err != nil {
				return err
			}
			parsed, err := settings.parse()
			if err != nil {
				return err
			}
			return controller.Serve(cmd.Context(), controller.Options{API: process.Unthrottled(api), Settings: parsed, Address: address, Elect: elect})
		},
	}
	fs := cmd.Flags()
	fs.StringVar(&kubeconfig, "kubeconfig", "", "the kubeconfig `file`; if unset, the pod's service account")
	fs.StringVar(&master, "master", "", "the API server's `URL`, in place of the one in the kubeconfig or the cluster's own")
	fs.StringVar(&address, "metrics-bind-address", ":10277", "the `address` for /metrics, /healthz, /livez and /readyz")
	fs.BoolVar(&elect, "leader-elect", true, "work only while holding the Lease wakeproxy-controller")
	settings.add(fs)
	config.AddLoggingFlags(logging, fs)
	return cmd
}
