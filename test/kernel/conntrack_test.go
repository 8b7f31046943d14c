package kernel

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/agent"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func dialUDP(t *testing.T, to string) net.Conn {
	conn, err := network().Pod().Patient().Dial(lab.UDP, lab.At(to))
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

// A census counts the flows to the Services at 10.96.0.x by their kind, and those that go elsewhere.
type census struct{ udp, unansweredTCP, answeredTCP, others int }

func takeCensus(t *testing.T) (c census) {
	lab.Must(t, conntrack.Walk(func(f conntrack.Flow) {
		switch {
		case !netip.MustParsePrefix("10.96.0.0/24").Contains(lab.Four(f.Address.IP)):
			c.others++
		case f.Address.Protocol == lab.UDP:
			c.udp++
		case f.Answered:
			c.answeredTCP++
		default:
			c.unansweredTCP++
		}
	}))
	return c
}

// A small table is read once and whole, and a large one through a filter for each family and protocol.
func TestASweepDeletesTheSameFlowsFromASmallAndALargeTable(t *testing.T) {
	for _, others := range []int{0, 6000} {
		t.Run(fmt.Sprint(others, " other flows"), func(t *testing.T) {
			defer removeRules(t)
			pod, node := network().Pod(), lab.Self()
			d, cleaner := newDriver(t, lab.NFTables), conntrack.NewCleaner(nil)
			defer d.backend.Close()
			commit := func(services ...lab.Service) {
				d.planner.Apply(d.become(t, services...))
				cleaner.Committed(agent.ForCleaner(plan.Commit{Changes: d.commit(t, time.Now())}))
			}
			await := func(want census) {
				t.Helper()
				lab.Eventually(t, func() error { return lab.Equal("the census", takeCensus(t), want) })
			}
			answering, silent := numbered(0), numbered(1)
			commit(answering.With("10.244.1.10"), silent.With("198.18.0.2")) // the router has no such address

			// No flow may expire while the test waits for a sweep.
			node.Sysctl(t, "netfilter/nf_conntrack_udp_timeout", "600")
			defer node.Sysctl(t, "netfilter/nf_conntrack_udp_timeout", "30")
			node.Run(t, "conntrack", "--flush")
			defer node.Run(t, "conntrack", "--flush")
			for port := range others {
				conn, err := pod.Patient().Dial(lab.UDP, netip.AddrPortFrom(netip.MustParseAddr("198.18.0.1"), uint16(1+port)))
				lab.Must(t, err)
				_, err = conn.Write(nil)
				lab.Must(t, errors.Join(err, conn.Close()))
			}
			for family, to := range lab.Twins(answering.IP + ":80") {
				lab.Must(t, pod.Patient().Try(lab.UDP, to).Is(lab.Answered))
				conn, err := pod.Patient().Dial(lab.TCP, to)
				lab.Must(t, err)
				defer conn.Close()
				lab.Must(t, pod.Try(lab.TCP, lab.Twins(silent.IP + ":80")[family]).Is(lab.Dropped))
			}
			await(census{udp: 2, unansweredTCP: 2, answeredTCP: 2, others: others})

			var tcp, rest int
			lab.Must(t, conntrack.WalkTCP(rules.Families[:], func(f conntrack.Flow) {
				if f.Address.Protocol == lab.TCP {
					tcp++
				} else {
					rest++
				}
			}))
			lab.Must(t, lab.Equal("the TCP flows of a walk for those", tcp, 4))
			lab.Must(t, lab.Equal("whether it had thousands of others", rest > 1000, false))

			answering, silent = answering.With("10.244.1.11"), silent.With("10.244.1.11")
			commit(answering, silent)
			go func() { _ = cleaner.Run(t.Context()) }()
			await(census{answeredTCP: 2, others: others})
			commit(answering.Annotated(annotation.ResetConnections, "true"), silent)
			await(census{others: others})
		})
	}
}
