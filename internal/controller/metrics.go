package controller

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
)

type metrics struct {
	asleep       *prometheus.GaugeVec
	saved        *prometheus.CounterVec
	wakeSeconds  prometheus.Histogram
	wakeTimeouts prometheus.Counter
}

func newMetrics(registry prometheus.Registerer) *metrics {
	f := promauto.With(registry)
	return &metrics{
		asleep: f.NewGaugeVec(prometheus.GaugeOpts{
			Name: "wakeproxy_service_asleep", Help: "1 while a Service that opted in is asleep, else 0.",
		}, []string{"namespace", "service"}),
		saved: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_replica_seconds_saved_total", Help: "Replicas that did not run because their Service slept, times seconds.",
		}, []string{"namespace"}),
		wakeSeconds: f.NewHistogram(prometheus.HistogramOpts{
			Name: "wakeproxy_wake_duration_seconds", Help: "Time from the call for pods to a ready endpoint.",
			Buckets: []float64{0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300},
		}),
		wakeTimeouts: f.NewCounter(prometheus.CounterOpts{
			Name: "wakeproxy_wake_timeouts_total", Help: "Wakes after which no endpoint was ready within the hold timeout.",
		}),
	}
}

// measured is what the metrics have of one Service.
type measured struct {
	savedReplicas int32
	at            time.Time
}

// measure takes in a group's decision, and keeps last up to date for its namespace.
func (m *metrics) measure(namespace string, last map[string]measured, members []lifecycle.Ref, d lifecycle.Decision, now time.Time) {
	held := map[string]lifecycle.Status{}
	for _, s := range d.Services {
		if s.Held {
			held[s.Name] = s
		}
	}
	for _, r := range members {
		if !r.IsService() {
			continue
		}
		was, known := last[r.Name]
		if was.savedReplicas > 0 {
			m.saved.WithLabelValues(namespace).Add(float64(was.savedReplicas) * now.Sub(was.at).Seconds())
		}
		s, isHeld := held[r.Name]
		switch {
		case isHeld:
			asleep := 0.0
			if s.State == lifecycle.Asleep {
				asleep = 1
			}
			m.asleep.WithLabelValues(namespace, r.Name).Set(asleep)
			last[r.Name] = measured{s.SavedReplicas, now}
		case known:
			m.asleep.DeleteLabelValues(namespace, r.Name)
			delete(last, r.Name)
		}
	}
	for _, took := range d.WakeTimes {
		m.wakeSeconds.Observe(took.Seconds())
	}
	m.wakeTimeouts.Add(float64(d.WakeTimeouts))
}
