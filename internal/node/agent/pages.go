package agent

import (
	"io"
	"net/http"
	"net/http/pprof"
	"sync"
	"time"

	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
)

// pages are those of the metrics address.
func (a *agent) pages(health http.Handler) http.Handler {
	mux := http.NewServeMux()
	withBackend := func(path string, handle func(http.ResponseWriter, *backend)) {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			if b := a.backend.Load(); b != nil {
				handle(w, b)
			} else {
				http.Error(w, "the back end is not open yet", http.StatusServiceUnavailable)
			}
		})
	}
	mux.Handle("/metrics", process.MetricsHandler(a.registry))
	mux.HandleFunc("/healthz", httpserver.AnswerOK)
	// While kube-proxy runs too, it has the health address, and would answer kubelet in the agent's place.
	mux.Handle("/livez", health)
	mux.Handle("/readyz", health)
	mux.HandleFunc("/syncError", func(w http.ResponseWriter, _ *http.Request) { httpserver.JSON(w, a.loop.Status().LastFailure()) })
	withBackend("/proxyMode", func(w http.ResponseWriter, b *backend) { _, _ = io.WriteString(httpserver.Text(w), string(b.mode)) })
	withBackend("/configz", func(w http.ResponseWriter, b *backend) {
		httpserver.JSON(w, map[string]*kubeproxy.KubeProxyConfiguration{kubeproxy.GroupName: a.config.EffectiveWith(b.mode)})
	})
	var rendering sync.Mutex // a large rule set takes tens of megabytes
	withBackend("/rules", func(w http.ResponseWriter, b *backend) {
		rendering.Lock()
		defer rendering.Unlock()
		_ = Syntaxes[b.mode].Set(httpserver.Text(w), a.loop.Status().Rules())
	})
	mux.Handle("/flagz", flagz(a.config.FlagValues))
	mux.Handle("/statusz", statusz(time.Now(), []string{"/configz", "/flagz", "/healthz", "/livez", "/metrics", "/proxyMode", "/readyz", "/rules", "/syncError"}))
	if a.config.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}
