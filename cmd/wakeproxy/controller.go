package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/internal/controller"
	"github.com/wakeproxy/wakeproxy/internal/election"
	"github.com/wakeproxy/wakeproxy/internal/httpserver"
)

// limitFlags are the bounds on what may be scaled, for the controller and the commands that judge
// as it does.
type limitFlags struct {
	kinds       []string
	maxReplicas int32
}

func (f *limitFlags) add(fs *pflag.FlagSet) {
	fs.StringSliceVar(&f.kinds, "scalable-kinds", nil, "`kinds` with a scale subresource that may be scaled besides Deployments, StatefulSets and ReplicaSets, such as Rollout.argoproj.io")
	fs.Int32Var(&f.maxReplicas, "max-wake-replicas", 100, "the most replicas that a wake starts; a workload with more does not sleep")
}

func (f *limitFlags) client(api *rest.Config) (*controller.Client, error) {
	limits := controller.Limits{MaxWakeReplicas: f.maxReplicas}
	if f.maxReplicas < 1 {
		return nil, fmt.Errorf("--max-wake-replicas is %d; want 1 or more", f.maxReplicas)
	}
	for _, text := range f.kinds {
		if text == "" || text[0] < 'A' || text[0] > 'Z' || strings.Contains(text, "/") {
			return nil, fmt.Errorf("--scalable-kinds has %q; want Kind.group, such as Rollout.argoproj.io", text)
		}
		limits.Kinds = append(limits.Kinds, schema.ParseGroupKind(text))
	}
	return controller.NewClient(hurried(api), limits)
}

func controllerCommand() *cobra.Command {
	var kubeconfig, master, address string
	var elect bool
	var limits limitFlags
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
			if err := startLogging(logging); err != nil {
				return err
			}
			api, err := daemonConfig(kubeconfig, master)
			if err != nil {
				return err
			}
			client, err := limits.client(api)
			if err != nil {
				return err
			}
			return runController(cmd.Context(), api, client, address, elect)
		},
	}
	fs := cmd.Flags()
	fs.StringVar(&kubeconfig, "kubeconfig", "", "the kubeconfig `file`; if unset, the pod's service account")
	fs.StringVar(&master, "master", "", "the API server's `URL`, in place of the one in the kubeconfig or the cluster's own")
	fs.StringVar(&address, "metrics-bind-address", ":10277", "the `address` for /metrics, /healthz, /livez and /readyz")
	fs.BoolVar(&elect, "leader-elect", true, "work only while holding the Lease wakeproxy-controller")
	limits.add(fs)
	config.AddLoggingFlags(logging, fs)
	return cmd
}

func runController(ctx context.Context, api *rest.Config, client *controller.Client, address string, elect bool) error {
	candidate, err := election.NewCandidate(api)
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	leader := promauto.With(registry).NewGauge(prometheus.GaugeOpts{Name: "wakeproxy_controller_leader", Help: "1 while this controller is the one at work."})
	var syncing atomic.Bool
	work := func(ctx context.Context) error {
		syncing.Store(true)
		return controller.New(client, registry).Run(ctx, func() {
			syncing.Store(false)
			leader.Set(1)
			klog.InfoS("Watching for idle Services and calls for pods")
		})
	}
	mux := http.NewServeMux()
	mux.Handle("/metrics", scrapeHandler(registry, registry))
	mux.HandleFunc("/healthz", answerOK)
	mux.HandleFunc("/livez", answerOK)
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, r *http.Request) {
		switch problem := candidate.Problem(); {
		case elect && problem != nil:
			http.Error(w, problem.Error(), http.StatusServiceUnavailable)
		case syncing.Load():
			http.Error(w, "the cluster has not been listed yet", http.StatusServiceUnavailable)
		default:
			answerOK(w, r)
		}
	})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return httpserver.Run(ctx, address, mux, func(err error) error { return err }) })
	group.Go(func() error {
		if elect {
			return candidate.WhileLeading(ctx, work)
		}
		return work(ctx)
	})
	return group.Wait()
}
