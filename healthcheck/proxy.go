// Package healthcheck answers load balancers and kubelet with kube-proxy's answers: about the proxy,
// and about each Service with a health check port. It reports what has been committed, and must not
// work anything out from objects.
package healthcheck

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/wakeproxy/wakeproxy/rules"
)

// Proxy is the state of the sync loop.
type Proxy struct {
	// Updated is when the rules were last known to be right, or zero before the first commit.
	Updated time.Time
	// Live is false once a change has waited too long.
	Live bool
	// NodeEligible is set if load balancers should use this node.
	NodeEligible bool
	Families     []rules.Family
}

type familyBody struct {
	LastUpdated time.Time `json:"lastUpdated"`
	Healthy     bool      `json:"healthy"`
}

type proxyBody struct {
	LastUpdated  time.Time                   `json:"lastUpdated"`
	CurrentTime  time.Time                   `json:"currentTime"`
	NodeEligible *bool                       `json:"nodeEligible,omitempty"`
	Healthy      bool                        `json:"healthy"`
	Status       map[rules.Family]familyBody `json:"status"`
}

// Handler serves /healthz, /livez and /readyz. The registerer, which may be nil, gets the counts of its answers.
func Handler(state func() Proxy, registerer prometheus.Registerer) http.Handler {
	answers := func(name, help string) *prometheus.CounterVec {
		return promauto.With(registerer).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"code"})
	}
	healthzAnswers := answers("kubeproxy_proxy_healthz_total", "Answers of /healthz, by status code.")
	livezAnswers := answers("kubeproxy_proxy_livez_total", "Answers of /livez, by status code.")
	mux := http.NewServeMux()
	handle := func(path string, count *prometheus.CounterVec, judge func(Proxy, *proxyBody) bool) {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			p := state()
			body := proxyBody{LastUpdated: p.Updated, CurrentTime: time.Now(), Healthy: p.Live, Status: map[rules.Family]familyBody{}}
			for _, f := range p.Families {
				body.Status[f] = familyBody{p.Updated, p.Live}
			}
			code := writeHeader(w, judge(p, &body))
			if count != nil {
				count.WithLabelValues(strconv.Itoa(code)).Inc()
			}
			text, _ := json.Marshal(body)
			_, _ = w.Write(text)
		})
	}
	handle("/healthz", healthzAnswers, func(p Proxy, body *proxyBody) bool {
		body.NodeEligible = &p.NodeEligible
		return p.Live && p.NodeEligible
	})
	handle("/livez", livezAnswers, func(p Proxy, _ *proxyBody) bool { return p.Live })
	handle("/readyz", nil, func(p Proxy, _ *proxyBody) bool { return !p.Updated.IsZero() })
	return mux
}

func writeHeader(w http.ResponseWriter, healthy bool) (code int) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	code = http.StatusOK
	if !healthy {
		code = http.StatusServiceUnavailable
	}
	w.WriteHeader(code)
	return code
}
