package controller

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

type metrics struct {
	asleep *prometheus.GaugeVec
	saved  *prometheus.CounterVec
	// These have the label mode.
	asleepSeconds, wakes, cpuSaved, memorySaved *prometheus.CounterVec
	wakeSeconds                                 prometheus.Histogram
	wakeTimeouts                                prometheus.Counter
	groups                                      groupMetrics
}

func newMetrics(registry prometheus.Registerer) *metrics {
	f := promauto.With(registry)
	return &metrics{
		groups: newGroupMetrics(f),
		asleep: f.NewGaugeVec(prometheus.GaugeOpts{
			Name: "wakeproxy_service_asleep", Help: "1 while a Service that opted in is asleep, else 0.",
		}, []string{"namespace", "service"}),
		saved: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_replica_seconds_saved_total", Help: "Replicas that did not run because their Service slept, times seconds.",
		}, []string{"namespace"}),
		asleepSeconds: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_service_asleep_seconds_total", Help: "Time that a Service slept, or would have.",
		}, []string{"namespace", "service", "mode"}),
		wakes: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_service_wakes_total", Help: "Sleeps of a Service that have ended, or would have.",
		}, []string{"namespace", "service", "mode"}),
		cpuSaved: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_cpu_core_seconds_saved_total", Help: "Cores that were not requested because a Service slept, or would not have been, times seconds.",
		}, []string{"namespace", "mode"}),
		memorySaved: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_memory_byte_seconds_saved_total", Help: "Bytes that were not requested because a Service slept, or would not have been, times seconds.",
		}, []string{"namespace", "mode"}),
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
	observed, saving bool
	frees            record.Resources
	wakes            int64
	at               time.Time
}

func (m measured) mode() string {
	if m.observed {
		return "observed"
	}
	return "real"
}

func (m *metrics) addSaved(namespace, service string, was measured, until time.Time) {
	if !was.saving {
		return
	}
	seconds := until.Sub(was.at).Seconds()
	m.asleepSeconds.WithLabelValues(namespace, service, was.mode()).Add(seconds)
	m.cpuSaved.WithLabelValues(namespace, was.mode()).Add(float64(max(0, was.frees.MilliCPU)) / 1000 * seconds)
	m.memorySaved.WithLabelValues(namespace, was.mode()).Add(float64(max(0, was.frees.MemoryBytes)) * seconds)
	if !was.observed {
		m.saved.WithLabelValues(namespace).Add(float64(was.frees.Pods) * seconds)
	}
}

func (m *metrics) forget(namespace, service string, was measured) {
	m.asleep.DeleteLabelValues(namespace, service)
	m.asleepSeconds.DeleteLabelValues(namespace, service, was.mode())
	m.wakes.DeleteLabelValues(namespace, service, was.mode())
}

// forgetNamespace is for one that has been deleted.
func (m *metrics) forgetNamespace(namespace string) {
	for _, vector := range []*prometheus.MetricVec{m.asleep.MetricVec, m.saved.MetricVec, m.asleepSeconds.MetricVec, m.wakes.MetricVec, m.cpuSaved.MetricVec, m.memorySaved.MetricVec} {
		vector.DeletePartialMatch(prometheus.Labels{"namespace": namespace})
	}
}

// measureMembers takes the members that have opted in or are observed out of gone.
func (m *metrics) measureMembers(n *namespaceState, outcome *lifecycle.Outcome, gone map[string]measured, now time.Time) {
	savings := outcome.Record.Status.Savings
	for _, described := range outcome.Record.Status.Services {
		s := outcome.Group.Service(described.Name)
		if !outcome.Group.IsMember(s) || !s.Policy.Holds() && !savings.Observed {
			continue
		}
		is := measured{observed: savings.Observed, saving: outcome.Saving && !described.Down, frees: described.Frees, wakes: savings.Wakes, at: now}
		wakes := m.wakes.WithLabelValues(n.name, s.Name, is.mode())
		if was, known := gone[s.Name]; known && was.observed != is.observed {
			m.forget(n.name, s.Name, was)
		} else if known && is.wakes == was.wakes+1 { // a Service that joins a group has had none of its wakes
			wakes.Inc()
		}
		delete(gone, s.Name)
		n.decisions.measured[s.Name] = is
		if asleep := 0.0; s.Policy.Holds() {
			if outcome.Record.Spec.Phase == record.Asleep && !described.Down {
				asleep = 1
			}
			m.asleep.WithLabelValues(n.name, s.Name).Set(asleep)
		}
	}
	for _, took := range outcome.WakeTimes {
		m.wakeSeconds.Observe(took.Seconds())
	}
	m.wakeTimeouts.Add(float64(outcome.WakeTimeouts))
}

// measure takes in a component's decision.
func (m *metrics) measure(n *namespaceState, refs []workload.Ref, in *lifecycle.Input, d lifecycle.Decision) {
	m.groups.measure(n, refs, d.Outcomes)
	if in.Settings == nil {
		if slices.Contains(refs, group.UnitRef) {
			m.forgetNamespace(n.name)
			clear(n.decisions.measured)
		}
		return
	}
	gone := map[string]measured{}
	for _, r := range refs {
		if was, known := n.decisions.measured[r.Name]; known && r.Kind == group.ServiceKind {
			m.addSaved(n.name, r.Name, was, in.Now)
			gone[r.Name] = was
		}
	}
	for _, outcome := range d.Outcomes {
		m.measureMembers(n, outcome, gone, in.Now)
	}
	for name, was := range gone {
		m.forget(n.name, name, was)
		delete(n.decisions.measured, name)
	}
}
