// Package transaction measures the back ends' writes to the kernel.
package transaction

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// A Timer has the metrics of one back end. A nil one measures nothing.
type Timer struct {
	seconds      prometheus.Histogram
	longestGauge prometheus.Gauge

	mu      sync.Mutex
	longest time.Duration
}

// NewTimer returns a Timer whose metrics are not registered yet.
func NewTimer() *Timer {
	return &Timer{
		seconds: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "wakeproxy_transaction_duration_seconds",
			Help:    "Duration of each write to the kernel's rules, during which other writers on the host wait.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 2, 18),
		}),
		longestGauge: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "wakeproxy_transaction_longest_seconds",
			Help: "Duration of the longest write to the kernel's rules since the agent started.",
		}),
	}
}

// Collectors returns the metrics.
func (t *Timer) Collectors() []prometheus.Collector {
	return []prometheus.Collector{t.seconds, t.longestGauge}
}

// Done notes a write that began at a time.
func (t *Timer) Done(began time.Time) {
	if t == nil {
		return
	}
	took := time.Since(began)
	t.seconds.Observe(took.Seconds())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.longest = max(t.longest, took)
	t.longestGauge.Set(t.longest.Seconds())
}
