package kernel

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/agent"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func dialUDP(t *testing.T, to string) net.Conn {
	conn, err := network().Pod().Dial(lab.UDP, lab.At(to))
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// No cleaner runs here, so the time between a commit and its sweep lasts.
func TestAFlowFromBeforeItsServiceIsNotRefused(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		d := newDriver(t, p)
		defer d.backend.Close()
		d.sync(t, time.Now())
		early := dialUDP(t, "198.18.0.1:80") // the router has no such address
		_, err := early.Write(nil)
		lab.Must(t, err)
		s := numbered(0).With("10.244.1.10")
		s.ExternalIP = "198.18.0.1"
		d.sync(t, time.Now(), s)
		lab.Must(t, early.SetDeadline(time.Now().Add(300*time.Millisecond)))
		r, _ := lab.Ask(early, "?")
		lab.Must(t, r.Is(lab.Dropped))
	})
}

// A released datagram replaces its flow's stale entry while the sweep is on its way to that entry.
func TestASweepSparesFlowsThatWereRefreshed(t *testing.T) {
	const flows, rounds = 100, 10
	defer removeRules(t)
	d, cleaner := newDriver(t, lab.NFTables), conntrack.NewCleaner(nil)
	defer d.backend.Close()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = cleaner.Run(ctx) }()
	to := rules.AddressOf(lab.UDP, lab.At("10.96.0.10:80"))
	var conns []net.Conn
	for range flows {
		conns = append(conns, dialUDP(t, "10.96.0.10:80"))
	}
	for round := range rounds {
		endpoint := fmt.Sprint("10.244.1.", 10+round)
		d.planner.Apply(d.become(t, numbered(0).With(endpoint)))
		cleaner.Committed(agent.ForCleaner(plan.Commit{Changes: d.commit(t, time.Now())}))
		for _, conn := range conns {
			cleaner.Refresh(lab.At(conn.LocalAddr().String()), to)
			lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
			r, _ := lab.Ask(conn, "?")
			lab.Must(t, r.By(endpoint))
		}
		lab.Throughout(t, 200*time.Millisecond, func() error {
			count := 0
			lab.Must(t, conntrack.Walk(func(f conntrack.Flow) {
				if f.Address == to && f.Server.Addr().String() == endpoint {
					count++
				}
			}))
			return lab.Equal("whether every flow is left", count >= flows, true)
		})
	}
}
