package unidler

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// An outcome is how a hold ended.
type outcome uint8

const (
	released outcome = iota
	timedOut
	refused
	abandoned
)

var outcomeNames = [...]string{"released", "timed_out", "refused", "abandoned"}

var (
	waitingGauge = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "wakeproxy_hold_waiting", Help: "Connections and datagrams that wait for a Service's pods.",
	}, []string{"namespace", "service"})
	heldSeconds = promauto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "wakeproxy_hold_duration_seconds", Help: "How long connections and datagrams waited.",
		Buckets: []float64{0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120},
	}, []string{"namespace", "service"})
	outcomeCounter = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "wakeproxy_hold_outcomes_total", Help: "Holds that ended: released, timed_out, refused or abandoned.",
	}, []string{"namespace", "service", "outcome"})
)

type serviceMetrics struct {
	waiting  prometheus.Gauge
	held     prometheus.Observer
	outcomes [len(outcomeNames)]prometheus.Counter
}

// measure makes a Service's series, at zero, so that an autoscaler finds them before any demand.
func (s *service) measure() {
	if s.metrics != nil {
		return
	}
	n := s.plan.Name
	s.metrics = &serviceMetrics{waiting: waitingGauge.WithLabelValues(n.Namespace, n.Name), held: heldSeconds.WithLabelValues(n.Namespace, n.Name)}
	for o, name := range outcomeNames {
		s.metrics.outcomes[o] = outcomeCounter.WithLabelValues(n.Namespace, n.Name, name)
	}
}

func (s *service) forget() {
	n := s.plan.Name
	waitingGauge.DeleteLabelValues(n.Namespace, n.Name)
	heldSeconds.DeleteLabelValues(n.Namespace, n.Name)
	for _, name := range outcomeNames {
		outcomeCounter.DeleteLabelValues(n.Namespace, n.Name, name)
	}
}
