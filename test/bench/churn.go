package main

import (
	"fmt"
	"os"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func churn(t *lab.Script) {
	const rate, period, writers, forEach = 200, 30 * time.Second, 8, 250
	s := plain(30_000, 10)
	// The Services that are timed have one pod, so that every other connection shows a second.
	s.endpoints = func(i int) int {
		if i < forEach {
			return 1
		}
		return 10
	}
	c := s.cluster(t)
	tr := begin(t, c, lab.NFTables, "--profiling")
	progress(t, "idling")
	idle := tr.load(func() { time.Sleep(period) })

	progress(t, "churning")
	tick := time.NewTicker(time.Second / rate)
	defer tick.Stop()
	background := lab.NewTraffic(t)
	start := time.Now()
	for w := range writers {
		made := 0
		background.Add(0, func() error {
			<-tick.C
			made++
			c.rollout((1+w)*forEach + made/int(steps)%forEach).advance()
			return nil
		})
	}
	busy := tr.load(func() {
		if *profile == "" {
			time.Sleep(period)
			return
		}
		page := tr.network.Node().Patient().Get(fmt.Sprint("http://127.0.0.1:10249/debug/pprof/profile?seconds=", period.Seconds()))
		lab.Must(t, os.WriteFile(*profile, []byte(page.Body), 0o644))
	})
	// The two take turns, so that both meet the same noise.
	var samples, floor []time.Duration
	for i, end := 0, time.Now().Add(2*period); time.Now().Before(end); i++ {
		samples = append(samples, tr.addition(i%(forEach/2)))
		time.Sleep(10 * time.Millisecond)
		answered, seen := c.rollout(forEach/2 + i%(forEach/2)).advanceWatched()
		floor = append(floor, seen.Sub(answered))
		time.Sleep(10 * time.Millisecond)
	}
	background.Finish(t)
	writes, _ := background.Counts()
	header(s.name+" under churn, with nftables", "changes a second", "CPU", "CPU when idle", "median", "99th percentile", "a bare watcher's", "against that")
	row(fmt.Sprintf("%.0f", float64(writes)/time.Since(start).Seconds()), busy, idle,
		show(median(samples)), show(percentile(samples, 99)), show(percentile(floor, 99)), times(percentile(samples, 99), percentile(floor, 99)))
}

// load returns the proxy's share of a core while something runs.
func (tr *trial) load(run func()) string {
	start := time.Now()
	before := tr.agent.CPU()
	run()
	return fmt.Sprintf("%.2f%% of a core", 100*(tr.agent.CPU()-before).Seconds()/time.Since(start).Seconds())
}
