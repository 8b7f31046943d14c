package iptables

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

var (
	ownedRules = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubeproxy_sync_proxy_rules_iptables_total", Help: "Rules of ours in each table.",
	}, []string{"ip_family", "table"})
	writtenRules = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubeproxy_sync_proxy_rules_iptables_last", Help: "Rules in the last write to each table.",
	}, []string{"ip_family", "table"})
)

func countRules(chains map[string][]string) (n int) {
	for _, body := range chains {
		n += len(body)
	}
	return n
}

func (s *stack) measure(id tableID, e edit) {
	family := s.stack.Family.String()
	ownedRules.WithLabelValues(family, id.String()).Set(float64(countRules(s.tables[id].chains)))
	writtenRules.WithLabelValues(family, id.String()).Set(float64(countRules(e.write)))
}
