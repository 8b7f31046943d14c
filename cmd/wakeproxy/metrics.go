package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/pprof"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/restclient" // rest_client_*
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
)

// scrapeHandler serves a registry beside Kubernetes' own, which has rest_client_*, go_* and process_*.
func scrapeHandler(registerer prometheus.Registerer, gatherer prometheus.Gatherer) http.Handler {
	registerer.Unregister(collectors.NewGoCollector())
	registerer.Unregister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registerer.MustRegister(buildInfo())
	return promhttp.HandlerFor(prometheus.Gatherers{gatherer, legacyregistry.DefaultGatherer}, promhttp.HandlerOpts{MaxRequestsInFlight: 8})
}

func writeText(w http.ResponseWriter) io.Writer {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	return w
}

func writeJSON[T any](w http.ResponseWriter, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_ = json.NewEncoder(w).Encode(value) // it fails only if the client has gone
}

func answerOK(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(writeText(w), "ok") }

func (n *node) metricsHandler() http.Handler {
	mux := http.NewServeMux()
	withBackend := func(path string, handle func(http.ResponseWriter, *opened)) {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			if b := n.opened.Load(); b != nil {
				handle(w, b)
			} else {
				http.Error(w, "the back end is not open yet", http.StatusServiceUnavailable)
			}
		})
	}
	mux.Handle("/metrics", scrapeHandler(prometheus.DefaultRegisterer, prometheus.DefaultGatherer))
	mux.HandleFunc("/healthz", answerOK)
	mux.HandleFunc("/syncError", func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, n.loop.Status().LastFailure()) })
	withBackend("/proxyMode", func(w http.ResponseWriter, b *opened) { _, _ = io.WriteString(writeText(w), string(b.mode)) })
	withBackend("/configz", func(w http.ResponseWriter, b *opened) {
		effective := *n.Effective
		effective.Mode = kubeproxy.ProxyMode(b.mode)
		writeJSON(w, map[string]kubeproxy.KubeProxyConfiguration{kubeproxy.GroupName: effective})
	})
	var rendering sync.Mutex // a large rule set takes tens of megabytes
	withBackend("/rules", func(w http.ResponseWriter, b *opened) {
		rendering.Lock()
		defer rendering.Unlock()
		_ = syntaxes[b.mode].Set(writeText(w), n.loop.Status().Rules())
	})
	if n.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}
