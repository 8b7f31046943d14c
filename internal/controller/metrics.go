package controller

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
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

// count adds what has been saved since the last pass, and publishes who sleeps.
func (p *pass) count() {
	saved, shown := map[ref]int32{}, map[string]bool{}
	for _, s := range p.services {
		if !s.policy.Holds() {
			continue
		}
		asleep := 0.0
		if s.asleep() {
			asleep = 1
			goals, _ := p.goals(s)
			for _, g := range goals {
				// Time counts only from when the sleep was first seen.
				if p.memory(s).wasAtZero {
					saved[g.ref] = g.replicas // a shared workload counts once
				}
			}
		}
		p.metrics.asleep.WithLabelValues(p.name, s.Name).Set(asleep)
		shown[s.Name] = true
	}
	for name := range p.shown {
		if !shown[name] {
			p.metrics.asleep.DeleteLabelValues(p.name, name)
		}
	}
	for _, replicas := range saved {
		p.metrics.saved.WithLabelValues(p.name).Add(float64(replicas) * p.now.Sub(p.counted).Seconds())
	}
	p.shown, p.counted = shown, p.now
}
