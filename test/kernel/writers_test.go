package kernel

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// churn is another program, which adds and deletes chains in a table of its own until the test ends.
func churn(t *testing.T) {
	lab.Self().Run(t, "nft", "add", "table", "ip", "theirs")
	conn, err := netfilter.Dial()
	lab.Must(t, err)
	commit := func(kind int) error {
		var b netfilter.Buffer
		var last int
		b.BeginBatch()
		for i := range 300 {
			last = b.Begin(netfilter.Nftables(kind), 0, unix.NFPROTO_IPV4, 0)
			b.Text(unix.NFTA_CHAIN_TABLE, "theirs")
			b.Text(unix.NFTA_CHAIN_NAME, fmt.Sprint("c", i))
			b.End(last)
		}
		b.EndBatch(last)
		return conn.Do(b, nil)
	}
	var commits int
	writer := lab.NewTraffic(t).Add(0, func() error {
		commits++
		return commit([]int{unix.NFT_MSG_DELCHAIN, unix.NFT_MSG_NEWCHAIN}[commits%2])
	})
	t.Cleanup(func() {
		writer.Finish(t)
		lab.Must(t, conn.Close())
		lab.Self().Run(t, "nft", "delete", "table", "ip", "theirs")
	})
}

func stickyServices(n int) (services []lab.Service) {
	for i := range n {
		services = append(services, lab.Service{
			Name: fmt.Sprint("s", i), IP: lab.Bulk(lab.ServiceCIDR, 256+i), Only: "IPv4", Ports: lab.TCPOnly, Affinity: 600,
		}.With("10.244.1.10", "10.244.1.11", "10.244.1.12", "10.244.1.13"))
	}
	return services
}

func TestRestartsBesideAnotherWriterChangeNothing(t *testing.T) {
	network()
	defer removeRules(t)
	services := stickyServices(400)
	objects := objectsOf(t, services...)
	start := func() {
		d := newDriver(t, lab.NFTables)
		defer d.backend.Close()
		d.planner.Apply(objects)
		d.commit(t, time.Now())
	}
	bindings := func() (all string) {
		for _, s := range services[:20] {
			all += network().Pod().Patient().Try(lab.TCP, lab.At(s.IP+":80")).Server.String() + "\n"
		}
		return all
	}
	var bound string
	t.Run("restarts", func(t *testing.T) {
		// Its table is the older one, so its chains come before ours in a listing.
		churn(t)
		start()
		bound = bindings()
		for range 15 {
			start()
		}
	})
	got := lab.NFTables.Listing(t, lab.Self())
	lab.Must(t, lab.Same("the clients' endpoints", bound, bindings()))
	lab.Must(t, lab.Same("the rules, against a fresh start's", freshListing(t, lab.NFTables, objects), got))
}

func TestALargeWriteBesideAnotherWriterIsAudited(t *testing.T) {
	network()
	defer removeRules(t)
	lab.NeedLargeTransactions(t)
	churn(t)
	d := newDriver(t, lab.NFTables)
	defer d.backend.Close()
	var drift atomic.Value
	drift.Store("")
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_ = d.backend.Watch(ctx, func(reason string) {
			if strings.Contains(reason, "during a large write") {
				drift.Store(reason)
			}
		})
	}()
	d.sync(t, time.Now(), large(10, 4, 1000, 0))
	lab.Throughout(t, 3*time.Second, func() error { return lab.Equal("the drift", drift.Load().(string), "") })

	// The back end is told of these too, but only an audit gives such reasons.
	offset := 0
	expect := func(command string, reason ...string) {
		lab.Self().Run(t, "nft", command)
		lab.Eventually(t, func() error {
			offset++
			other := large(1, 0, 2000, 2000*offset)
			other.Name, other.IP = "other", "10.96.1.2"
			d.sync(t, time.Now(), large(10, 4, 1000, 0), other)
			time.Sleep(time.Second)
			return lab.Has(drift.Load().(string), reason...)
		})
	}
	expect("delete element ip wakeproxy masqueraded { 198.18.0.1 . tcp . 80 }", "the elements of masqueraded", "there are 39, not 40")
	expect("add chain ip6 wakeproxy prerouting { policy drop; }", "disabled table ip6 wakeproxy")
	expect("add table ip wakeproxy { flags dormant; }", "disabled table ip wakeproxy")
}

// iptables-nft-save begins again whenever anyone commits, so beside this writer it never ends.
func TestIPTablesCountsAndChecksBesideAnotherWriter(t *testing.T) {
	network()
	lab.IPTables.Hint(t, lab.Self())
	t.Cleanup(func() { removeRules(t) })
	backend, err := iptables.New(context.Background(), rules.Families[:], true)
	lab.Must(t, err)
	defer backend.Close()
	counting := settings()
	counting.CountConnections = true
	d := &driver{planner: plan.New(counting, backend.Abilities()), backend: backend}
	services := stickyServices(100)
	d.sync(t, time.Now(), services...)
	for range 3 {
		lab.Must(t, network().Pod().Patient().Try(lab.TCP, lab.At(services[0].IP+":80")).Is(lab.Answered))
	}
	lab.Self().Run(t, "nft", "flush", "chain", "ip", "nat", "WAKE-POSTROUTING")
	churn(t)

	t.Run("a scrape", func(t *testing.T) {
		registry := prometheus.NewRegistry()
		registry.MustRegister(backend.Collectors()...)
		families, err := registry.Gather()
		lab.Must(t, err)
		var count float64
		for _, family := range families {
			if family.GetName() == "wakeproxy_service_connections_total" {
				count = family.GetMetric()[0].GetCounter().GetValue()
			}
		}
		lab.Must(t, lab.Equal("the number of connections", count, 3))
	})
	t.Run("a check", func(t *testing.T) {
		ctx, stop := context.WithTimeout(context.Background(), time.Minute)
		defer stop()
		var drift string
		_ = backend.Watch(ctx, func(reason string) {
			drift = reason
			stop()
		})
		lab.Must(t, lab.Has(drift, "WAKE-POSTROUTING"))
	})
}
