// Command soak runs churn, faults and sleep cycles together for a bounded time, with nftables on one
// node and iptables on the other, and reports what was lost and what grew.
package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var (
	duration = flag.Duration("for", 20*time.Minute, "how long to run, up to 2h")
	seed     = flag.Uint64("seed", 1, "the seed of the churn and the faults")
)

type soak struct {
	t *lab.Script
	*lab.Cluster
	*lab.Network
	agents [2]*lab.Agent
	// turn keeps the other faults apart from a sleep: a relayed connection cannot outlive its agent.
	turn       sync.Mutex
	controller *lab.Process
	faults     map[string]int
	sleeps     atomic.Int32
}

var proxies = [...]lab.Proxy{lab.NFTables, lab.IPTables}

func main() {
	flag.Parse()
	lab.Run(func(t *lab.Script) {
		s := &soak{t: t, Cluster: lab.NewCluster(t), Network: lab.NewNetwork(t), faults: map[string]int{}}
		s.setUp()
		s.run(min(*duration, 2*time.Hour))
	})
}

func (s *soak) setUp() {
	s.Deploy(s.t)
	s.RunWorkloads(s.t, s.Network)
	s.putServices()
	for i := range s.agents {
		s.startAgent(i)
	}
	s.startController()
}

func (s *soak) startAgent(i int) {
	s.agents[i] = proxies[i].Start(s.t, s.Nodes[i].Host, s.Cluster, "--service-metrics")
}

func (s *soak) startController() {
	s.controller, _ = s.StartController(s.t, s.Config.Host, "--leader-elect=false")
	s.controller.AwaitLog(s.t, "Watching for idle")
}

func (s *soak) sample(when string) (rows string) {
	for i, a := range s.agents {
		m := a.Get("/metrics")
		resident := m.Metric("process_resident_memory_bytes") / (1 << 20)
		// This follows what the last collection left, whereas resident memory also has pages of the binary.
		heapGoal := m.Metric("go_memstats_next_gc_bytes") / (1 << 20)
		rows += fmt.Sprintf("| %s | %s | %.0f MiB | %.1f MiB | %.0f | %.0f |\n",
			proxies[i].Mode, when, resident, heapGoal, m.Metric("process_open_fds"), m.Metric("go_goroutines"))
	}
	return rows
}

func (s *soak) run(period time.Duration) {
	clients := s.clients()
	start := time.Now()
	churnRand := rand.New(rand.NewPCG(*seed, 1))
	churn := lab.NewTraffic(s.t).Add(200*time.Millisecond, func() error {
		s.churn(churnRand)
		return nil
	})
	faultRand := rand.New(rand.NewPCG(*seed, 2))
	sleepRand := rand.New(rand.NewPCG(*seed, 3))
	events := lab.NewTraffic(s.t).Add(5*time.Second, func() error { return s.sleep(sleepRand, time.Since(start) < period/2) })
	events.Add(10*time.Second, func() error {
		s.fault(faultRand, time.Since(start) < period/2)
		return nil
	})
	var growth string
	for tenth := 1; tenth <= 10; tenth++ {
		time.Sleep(time.Until(start.Add(period * time.Duration(tenth) / 10)))
		s.t.Logf("%d%%", 10*tenth)
		if tenth == 6 || tenth == 8 || tenth == 10 {
			s.turn.Lock()
			growth += s.sample(fmt.Sprint(time.Since(start).Round(time.Second)))
			s.turn.Unlock()
		}
	}
	events.Finish(s.t)
	churn.Finish(s.t)
	changes, _ := churn.Counts()
	fmt.Printf("%v: %d changes of Services, %d sleeps, faults %v\n\n| traffic | attempts | lost |\n|---|---|---|\n", period, changes, s.sleeps.Load(), s.faults)
	for _, c := range clients {
		c.Finish(s.t)
		attempts, lost := c.Counts()
		fmt.Printf("| %s | %d | %d |\n", c.kind, attempts, lost)
	}
	fmt.Print("\n| agent | after | memory | heap goal | descriptors | goroutines |\n|---|---|---|---|---|---|\n", growth)
}
