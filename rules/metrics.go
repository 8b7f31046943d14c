package rules

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

var transactionSeconds = promauto.NewHistogram(prometheus.HistogramOpts{
	Name:    "wakeproxy_transaction_duration_seconds",
	Help:    "Duration of each write to the kernel's rules, during which other writers on the host wait.",
	Buckets: prometheus.ExponentialBuckets(0.0001, 2, 18),
})

var longestTransaction = promauto.NewGauge(prometheus.GaugeOpts{
	Name: "wakeproxy_transaction_longest_seconds",
	Help: "Duration of the longest write to the kernel's rules since the agent started.",
})

var longest struct {
	sync.Mutex
	seconds float64
}

// TimeTransaction measures one write to the kernel, until the result is called.
func TimeTransaction() (done func()) {
	timer := prometheus.NewTimer(transactionSeconds)
	return func() {
		seconds := timer.ObserveDuration().Seconds()
		longest.Lock()
		defer longest.Unlock()
		longest.seconds = max(longest.seconds, seconds)
		longestTransaction.Set(longest.seconds)
	}
}
