package controller

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

type metrics struct {
	asleep *prometheus.GaugeVec
	saved  *prometheus.CounterVec
	// These have the label mode.
	asleepSeconds, wakes, cpuSaved, memorySaved *prometheus.CounterVec
	wakeSeconds                                 prometheus.Histogram
	wakeTimeouts                                prometheus.Counter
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
	frees            lifecycle.Resources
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

func (m *metrics) measureService(namespace string, last map[string]measured, s lifecycle.Status, now time.Time) {
	is := measured{observed: s.Observed, saving: s.Saving, frees: s.Frees, wakes: s.Wakes, at: now}
	wakes := m.wakes.WithLabelValues(namespace, s.Name, is.mode())
	if was, known := last[s.Name]; known && was.observed != is.observed {
		m.forget(namespace, s.Name, was)
	} else if known {
		wakes.Add(float64(max(0, is.wakes-was.wakes)))
	}
	last[s.Name] = is
	if s.Held {
		asleep := 0.0
		if s.State == lifecycle.Asleep {
			asleep = 1
		}
		m.asleep.WithLabelValues(namespace, s.Name).Set(asleep)
	}
}

// measure takes in a group's decision, and keeps last up to date for its namespace.
func (m *metrics) measure(namespace string, last map[string]measured, members []lifecycle.Ref, d lifecycle.Decision, now time.Time) {
	takingPart := map[string]lifecycle.Status{}
	for _, s := range d.Services {
		if s.Held || s.Observed {
			takingPart[s.Name] = s
		}
	}
	for _, r := range members {
		if !r.IsService() {
			continue
		}
		was, known := last[r.Name]
		m.addSaved(namespace, r.Name, was, now)
		if s, takesPart := takingPart[r.Name]; takesPart {
			m.measureService(namespace, last, s, now)
		} else if known {
			m.forget(namespace, r.Name, was)
			delete(last, r.Name)
		}
	}
	for _, took := range d.WakeTimes {
		m.wakeSeconds.Observe(took.Seconds())
	}
	m.wakeTimeouts.Add(float64(d.WakeTimeouts))
}
