package controller

import (
	"context"
	"net/http"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
	"github.com/wakeproxy/wakeproxy/internal/sleep/election"
)

// Options are those of wakeproxy controller.
type Options struct {
	API *rest.Config
	Settings
	// Address is for the metrics and the health checks.
	Address string
	// Elect has it work only while it leads.
	Elect bool
}

// Serve is the whole of wakeproxy controller, until ctx ends.
func Serve(ctx context.Context, o Options) error {
	candidate, err := election.NewCandidate(o.API)
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	leader := promauto.With(registry).NewGauge(prometheus.GaugeOpts{Name: "wakeproxy_controller_leader", Help: "1 while this controller is the one at work."})
	var syncing atomic.Bool
	work := func(ctx context.Context) error {
		syncing.Store(true)
		c, err := New(o.API, o.Settings, registry)
		if err != nil {
			return err
		}
		if o.Elect {
			c.Leads = candidate.Leads
		}
		return c.Run(ctx, func() {
			syncing.Store(false)
			leader.Set(1)
			klog.InfoS("Watching for idle Services and calls for pods")
		})
	}
	mux := http.NewServeMux()
	mux.Handle("/metrics", process.MetricsHandler(registry))
	mux.HandleFunc("/healthz", httpserver.AnswerOK)
	mux.HandleFunc("/livez", httpserver.AnswerOK)
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, r *http.Request) {
		switch problem := candidate.Problem(); {
		case o.Elect && problem != nil:
			http.Error(w, problem.Error(), http.StatusServiceUnavailable)
		case syncing.Load():
			http.Error(w, "the cluster has not been listed yet", http.StatusServiceUnavailable)
		default:
			httpserver.AnswerOK(w, r)
		}
	})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return httpserver.Run(ctx, o.Address, mux, func(err error) error { return err }) })
	group.Go(func() error {
		if o.Elect {
			return candidate.WhileLeading(ctx, work)
		}
		return work(ctx)
	})
	return group.Wait()
}
