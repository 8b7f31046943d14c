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
	// blocked is a connection that never reached the unidler, and whose next SYN goes to a pod.
	blocked
	// resent is a packet that the kernel no longer had, and was given a copy of. lost is one with no copy.
	resent
	lost
	// healthCheck and page are requests that the node has answered itself. A TCP check is a health check too.
	healthCheck
	page
	// superseded is a waiter that another has taken the place of, for the same connection. It is not counted.
	superseded
)

var outcomeNames = [...]string{"released", "timed_out", "refused", "abandoned", "blocked", "resent", "lost", "probe", "page"}

type metrics struct {
	waiting  *prometheus.GaugeVec
	held     *prometheus.HistogramVec
	outcomes *prometheus.CounterVec
	// overflows cannot name a Service: nothing is known of those packets but their number.
	overflows prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	return metrics{
		waiting: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "wakeproxy_hold_waiting", Help: "Connections and datagrams that wait for a Service's pods.",
		}, []string{"namespace", "service"}),
		held: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "wakeproxy_hold_duration_seconds", Help: "How long connections and datagrams waited.",
			Buckets: []float64{0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300},
		}, []string{"namespace", "service"}),
		outcomes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_hold_outcomes_total", Help: "Holds that ended: released, timed_out, refused, abandoned, blocked, resent, lost, or answered as a probe or with the page.",
		}, []string{"namespace", "service", "outcome"}),
		overflows: factory.NewCounter(prometheus.CounterOpts{
			Name: "wakeproxy_hold_overflows_total", Help: "Packets that the kernel dropped because the agent did not read them in time.",
		}),
	}
}

type serviceMetrics struct {
	waiting  prometheus.Gauge
	held     prometheus.Observer
	outcomes [len(outcomeNames)]prometheus.Counter
}

// count does nothing if m is nil.
func (m *serviceMetrics) count(o outcome) {
	if m != nil && o != superseded {
		m.outcomes[o].Inc()
	}
}

// measure makes a Service's series, at zero, so that an autoscaler finds them before any connection.
func (m metrics) measure(s *service) {
	if s.metrics != nil {
		return
	}
	n := s.name
	s.metrics = &serviceMetrics{waiting: m.waiting.WithLabelValues(n.Namespace, n.Name), held: m.held.WithLabelValues(n.Namespace, n.Name)}
	for o, name := range outcomeNames {
		s.metrics.outcomes[o] = m.outcomes.WithLabelValues(n.Namespace, n.Name, name)
	}
}

func (m metrics) forget(s *service) {
	n := s.name
	m.waiting.DeleteLabelValues(n.Namespace, n.Name)
	m.held.DeleteLabelValues(n.Namespace, n.Name)
	for _, name := range outcomeNames {
		m.outcomes.DeleteLabelValues(n.Namespace, n.Name, name)
	}
}
