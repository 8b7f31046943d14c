package iptables

import (
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// A counter is one of kube-proxy's two named packet counters. They live outside the tables, so a rewrite of the
// rules does not reset them, and a rule that names one which does not exist is refused. So they are never
// removed, as kube-proxy may be back and count on them.
type counter string

const (
	invalidDropped     counter = "ct_state_invalid_dropped_pkts"
	localhostNodePorts counter = "localhost_nps_accepted_pkts"
)

var counterMetrics = map[counter]*prometheus.Desc{
	invalidDropped: prometheus.NewDesc("kubeproxy_iptables_ct_state_invalid_dropped_packets_total",
		"Forwarded packets that were dropped because conntrack called them invalid.", nil, nil),
	localhostNodePorts: prometheus.NewDesc("kubeproxy_iptables_localhost_nodeports_accepted_packets_total",
		"First packets of connections to a NodePort on localhost.", nil, nil),
}

// The numbers of linux/netfilter/nfnetlink_acct.h.
const (
	counterNew = netfilter.Type(unix.NFNL_SUBSYS_ACCT << 8)
	counterGet = netfilter.Type(unix.NFNL_SUBSYS_ACCT<<8 | 1)

	attrCounterName, attrCounterPackets = 1, 2
)

func (c counter) match() string { return "-m nfacct --nfacct-name " + string(c) + " " }

func (c counter) ask(kind netfilter.Type, flags uint16, reply func(netfilter.Message)) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var request netfilter.Buffer
	start := request.Begin(kind, flags|unix.NLM_F_ACK, unix.AF_UNSPEC, 0)
	request.Text(attrCounterName, string(c))
	request.End(start)
	return conn.Do(request, reply)
}

// makeCounters leaves those that exist as they are.
func makeCounters() error {
	for c := range counterMetrics {
		if err := c.ask(counterNew, unix.NLM_F_CREATE|unix.NLM_F_EXCL, nil); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("making the packet counter %s: %w", c, err)
		}
	}
	return nil
}

// counterCollector reads the counters at each scrape.
type counterCollector struct{}

func (counterCollector) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range counterMetrics {
		to <- desc
	}
}

func (counterCollector) Collect(to chan<- prometheus.Metric) {
	for c, desc := range counterMetrics {
		// A counter that cannot be read is left out of the scrape.
		_ = c.ask(counterGet, 0, func(m netfilter.Message) {
			to <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(m.Attrs().Get(attrCounterPackets).Uint()))
		})
	}
}
