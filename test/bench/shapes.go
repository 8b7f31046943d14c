package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func (s shape) with(name string, edit func(*lab.Service, int)) shape {
	s.name, s.edit = s.name+", "+name, edit
	return s
}

func shapes(t *lab.Script) {
	spread := plain(2500, 0)
	spread.name, spread.endpoints = "2500 × 1 to 250", func(i int) int { return 1 + i%250 }
	sleepy := plain(5000, 10)
	sleepy.name, sleepy.asleep = sleepy.name+", and 5000 asleep", 5000
	header("Other shapes, with nftables", "Services × endpoints", "bare list", "start", "peak memory", "longest transaction", "change", "change of count", "connect, over the floor")
	for _, s := range []shape{
		plain(3000, 10), plain(30_000, 10), plain(44_000, 1), plain(5000, 50), plain(1, 5000), spread, sleepy,
		plain(5000, 10).with("affinity", func(s *lab.Service, _ int) { s.Affinity = 10800 }),
		plain(5000, 10).with("load balancers, Local", func(s *lab.Service, i int) {
			s.Balancer, s.ExternalLocal, s.NodePort, s.HealthPort = lab.Bulk("198.18.0.0/15", 1+i), true, int32(20000+2*i), int32(20001+2*i)
		}),
	} {
		if !strings.Contains(s.name, *named) {
			continue
		}
		t.Scope(func(t *lab.Script) {
			c := s.cluster(t)
			tr := begin(t, s, c, lab.NFTables)
			change, _ := tr.changes(40, 50*time.Millisecond)
			recount := timed(20, func(i int) time.Duration {
				time.Sleep(50 * time.Millisecond)
				return tr.change((1+i*41)%s.services, 1+i%2)
			})
			longest := time.Duration(tr.agent.Metric("wakeproxy_transaction_longest_seconds") * float64(time.Second))
			connects := connectTimes(t, noRules(t), tr.anyService)
			row(s.name, show(bareList(t, c)), show(tr.start), mebibytes(int(tr.peak.Load())), show(longest), show(change), show(recount), show(connects[1]-connects[0]))
		})
	}
}

func churn(t *lab.Script) {
	const rate, period = 200, 30 * time.Second
	s := plain(10_000, 10)
	c := s.cluster(t)
	tr := begin(t, s, c, lab.NFTables, "--profiling")
	quiet, _ := tr.changes(100, 20*time.Millisecond)

	progress(t, "idling")
	before := tr.agent.CPU()
	time.Sleep(30 * time.Second)
	idle := (tr.agent.CPU() - before).Seconds() / 30

	progress(t, "churning")
	const writers = 8
	load, start := lab.NewTraffic(t), time.Now()
	tick := time.NewTicker(time.Second / rate)
	defer tick.Stop()
	for w := range writers {
		writer := &trial{shape: s, t: t, cluster: c}
		load.Add(0, func() error {
			<-tick.C
			writer.move(1000+w*1000+writer.moves%1000, 0)
			return nil
		})
	}
	profiled := make(chan string, 1)
	if *profile != "" {
		go func() {
			profiled <- tr.network.Node().Patient().Get(fmt.Sprint("http://127.0.0.1:10249/debug/pprof/profile?seconds=", period.Seconds())).Body
		}()
	}
	sample := func(change func(service int) time.Duration) (samples []time.Duration) {
		for i, start := 0, time.Now(); time.Since(start) < period; i++ {
			samples = append(samples, change(i%1000))
			time.Sleep(20 * time.Millisecond)
		}
		return samples
	}
	samples := sample(func(service int) time.Duration { return tr.change(service, 0) })
	floor := sample(tr.bareWatcher())
	load.Finish(t)
	took := time.Since(start)
	if *profile != "" {
		lab.Must(t, os.WriteFile(*profile, []byte(<-profiled), 0o644))
	}
	writes, _ := load.Counts()
	header(s.name+" under churn, with nftables", "quiet median", "changes a second", "median", "99th percentile", "against the quiet median", "a bare watcher's", "CPU when idle")
	row(show(quiet), fmt.Sprintf("%.0f", float64(writes+len(samples)+len(floor))/took.Seconds()), show(median(samples)), show(percentile(samples, 99)),
		times(percentile(samples, 99), quiet), show(percentile(floor, 99)), fmt.Sprintf("%.3f%% of a core", 100*idle))
}

func repair(t *lab.Script) {
	const period = 30 * time.Second
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	header("Repair, at "+s.name, "back end", "longest of 5, from a flush to an answer", "CPU while another program writes a rule of its own every 50 ms")
	for _, p := range lab.Backends {
		tr := begin(t, s, c, p)
		node := tr.network.Nodes[0]
		flush, foreign := "nft flush ruleset", "nft add table ip theirs ; delete table ip theirs"
		if p.Mode == "iptables" {
			flush, foreign = "iptables-"+p.Variant+" --wait -t nat -F WAKE-IP", "iptables-"+p.Variant+" --wait -t nat -A THEIRS"
			node.Run(t, "iptables-"+p.Variant, "--wait", "-t", "nat", "-N", "THEIRS")
		}
		var longest time.Duration
		for range 5 {
			node.Run(t, strings.Fields(flush)...)
			longest = max(longest, await(t, tr.network.Pod(), s.address(0), answered))
			settle(tr.agent.CPU)
			time.Sleep(time.Second)
		}
		time.Sleep(4 * time.Second)
		ctx, stop := context.WithTimeout(context.Background(), period)
		before := tr.agent.CPU()
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			node.Run(t, strings.Fields(foreign)...)
		}
		stop()
		row(p.Name, show(longest), fmt.Sprintf("%.2f%% of a core", (tr.agent.CPU()-before).Seconds()/period.Seconds()*100))
		tr.agent.Kill()
	}
}
