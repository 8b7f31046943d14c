package main

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// balancing measures what it costs to give every Service a way to balance, or counters.
func balancing(t *lab.Script) {
	type setting struct {
		proxy lab.Proxy
		flag  string
	}
	const none, turns, hash, counts = "--balance=random", "--balance=round-robin", "--balance=source-hash", "--service-metrics"
	header("Balancing and counting", "Services × endpoints", "back end", "flag", "start", "restart", "peak memory", "the kernel's memory",
		"longest transaction", "change", "connect, over the floor", "scrape")
	for _, cluster := range []struct {
		shape
		settings []setting
	}{
		{plain(2000, 10), []setting{
			{lab.NFTables, none}, {lab.NFTables, turns}, {lab.NFTables, hash}, {lab.NFTables, counts},
			{lab.IPTables, none}, {lab.IPTables, turns}, {lab.IPTables, counts},
		}},
		{plain(30_000, 10), []setting{{lab.NFTables, none}, {lab.NFTables, turns}, {lab.NFTables, counts}}},
	} {
		if !strings.Contains(cluster.name, *named) {
			continue
		}
		t.Scope(func(t *lab.Script) {
			c := cluster.cluster(t)
			ways := []way{noRules(t)}
			var rows [][]string
			var scrapes []time.Duration
			for _, s := range cluster.settings {
				before := kernelMemory(t)
				tr := begin(t, c, s.proxy, s.flag)
				inKernel := kernelMemory(t) - before
				change, _ := tr.changes(15)
				scrapes = append(scrapes, tr.scrape())
				longest := tr.longestTransaction()
				restart, _ := tr.restart(s.flag)
				longest = max(longest, tr.longestTransaction())
				tr.agent.Kill()
				rows = append(rows, []string{
					cluster.name, s.proxy.Name, s.flag, show(tr.start), show(restart), mebibytes(int(tr.peak.Load())), mebibytes(inKernel), show(longest), show(change),
				})
				ways = append(ways, tr.anyService)
			}
			connects := connectTimes(t, ways...)
			for i, cells := range rows {
				row(append(cells, show(connects[1+i]-connects[0]), show(scrapes[i]))...)
			}
		})
	}
}

// scrape returns the median time that the agent takes to answer with its metrics.
func (tr *trial) scrape() time.Duration {
	return timed(5, func(int) time.Duration {
		began := time.Now()
		lab.Must(tr.t, tr.agent.Get("/metrics").Is(http.StatusOK))
		return time.Since(began)
	})
}

// kernelMemory returns how much the whole machine's kernel holds in objects that it cannot give back.
func kernelMemory(t lab.T) int {
	_, rest, _ := strings.Cut(lab.Self().Read(t, "/proc/meminfo"), "SUnreclaim:")
	var kib int
	_, err := fmt.Sscan(rest, &kib)
	lab.Must(t, err)
	return kib << 10
}
