package iptables

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/rules/internal/transaction"
)

type metrics struct {
	timer                    *transaction.Timer
	ownedRules, writtenRules *prometheus.GaugeVec
}

func newMetrics() *metrics {
	byTable := []string{"ip_family", "table"}
	return &metrics{
		timer: transaction.NewTimer(),
		ownedRules: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "kubeproxy_sync_proxy_rules_iptables_total", Help: "Rules of ours in each table.",
		}, byTable),
		writtenRules: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "kubeproxy_sync_proxy_rules_iptables_last", Help: "Rules in the last write to each table.",
		}, byTable),
	}
}

func countRules(chains map[string][]string) (n int) {
	for _, body := range chains {
		n += len(body)
	}
	return n
}

func (s *stack) measure(id tableID, e edit) {
	family := s.stack.Family.String()
	s.metrics.ownedRules.WithLabelValues(family, id.String()).Set(float64(countRules(s.tables[id].chains)))
	s.metrics.writtenRules.WithLabelValues(family, id.String()).Set(float64(countRules(e.write)))
}
