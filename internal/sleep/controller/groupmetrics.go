package controller

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// The ways in which a wake can fail.
const timedOut, notScaled = "timed_out", "not_scaled"

// groupMetrics count a unit once, however many Services it has.
type groupMetrics struct {
	awake           *prometheus.GaugeVec
	wakes, failures *prometheus.CounterVec
}

// A measuredGroup is what the metrics have of one.
type measuredGroup struct {
	// blocker is "" unless it is awake.
	blocker record.Reason
	wakes   int64
}

func newGroupMetrics(f promauto.Factory) groupMetrics {
	return groupMetrics{
		awake: f.NewGaugeVec(prometheus.GaugeOpts{
			Name: "wakeproxy_group_awake", Help: "1 while a group is awake, with the first of its blockers as the reason.",
		}, []string{"namespace", "group", "reason"}),
		wakes: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_group_wakes_total", Help: "Sleeps of a group that have ended.",
		}, []string{"namespace", "group"}),
		failures: f.NewCounterVec(prometheus.CounterOpts{
			Name: "wakeproxy_group_wake_failures_total", Help: "Times that a wake could not scale a workload up, or that a Service got no ready endpoint in time.",
		}, []string{"namespace", "group", "cause"}),
	}
}

// measure takes in a component's decision, and drops the series of its groups that have gone.
func (m groupMetrics) measure(n *namespaceState, refs []workload.Ref, outcomes []*lifecycle.Outcome) {
	known := n.decisions.measuredGroups
	for _, outcome := range outcomes {
		name, r := outcome.Group.Name, outcome.Record
		was, wasKnown := known[name]
		is := measuredGroup{wakes: r.Status.Savings.Wakes}
		if r.Spec.Phase == record.Awake && len(r.Status.Blockers) > 0 {
			is.blocker = r.Status.Blockers[0].Reason
			m.awake.WithLabelValues(n.name, name, string(is.blocker)).Set(1)
		}
		if is.blocker != was.blocker {
			m.awake.DeleteLabelValues(n.name, name, string(was.blocker))
		}
		known[name] = is
		// Each counter starts at zero, or Prometheus would miss its first step.
		if wakes := m.wakes.WithLabelValues(n.name, name); wasKnown && is.wakes == was.wakes+1 && !r.Status.Savings.Observed {
			wakes.Inc()
		}
		m.failures.WithLabelValues(n.name, name, timedOut).Add(float64(outcome.WakeTimeouts))
		if unscaled := m.failures.WithLabelValues(n.name, name, notScaled); slices.ContainsFunc(outcome.Events, isAboutFailedScaling) {
			unscaled.Inc()
		}
	}
	for _, r := range refs {
		was, wasKnown := known[r.Name]
		if wasKnown && r.Kind == group.ServiceKind && n.decisions.machines[r.Name] == nil {
			delete(known, r.Name)
			m.awake.DeleteLabelValues(n.name, r.Name, string(was.blocker))
			m.wakes.DeleteLabelValues(n.name, r.Name)
			m.failures.DeleteLabelValues(n.name, r.Name, timedOut)
			m.failures.DeleteLabelValues(n.name, r.Name, notScaled)
		}
	}
}

func isAboutFailedScaling(e lifecycle.Event) bool {
	return e.Reason == lifecycle.WakeFailed || e.Reason == lifecycle.WakeRefused
}
