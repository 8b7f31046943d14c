// Command soak runs churn, faults and sleep cycles together for a bounded time, with nftables on one
// node and iptables on the other, and reports what was lost and what grew.
package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

var (
	duration = flag.Duration("for", 20*time.Minute, "how long to run, up to 2h")
	seed     = flag.Uint64("seed", 1, "the seed of the churn and the faults")
)

const churned = 300

type soak struct {
	t *lab.Script
	*lab.Cluster
	*lab.Network
	agents [2]*lab.Agent
	// turn keeps an agent's end apart from a sleep: a relayed connection cannot outlive its agent.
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

func churnedService(i int, r *rand.Rand) lab.Service {
	s := lab.Service{Name: fmt.Sprint("c", i), IP: lab.Bulk(lab.ServiceCIDR, 512+i), Affinity: int32(600 * (i % 10 / 9)), InternalLocal: r.IntN(5) == 0}
	for range r.IntN(8) {
		s.Endpoints = append(s.Endpoints, fmt.Sprintf("10.244.%d.%d", 1+r.IntN(2), 10+r.IntN(20)))
	}
	return s
}

func (s *soak) setUp() {
	s.Deploy(s.t)
	s.RunWorkloads(s.t, s.Network)
	s.Put(s.t, lab.Service{Name: "steady", IP: "10.96.0.10", NodePort: 30080}.With("10.244.1.10", "10.244.2.10"),
		lab.Service{Name: "sticky", IP: "10.96.0.11", Affinity: 10800}.With("10.244.1.10", "10.244.1.11", "10.244.2.10"))
	for i, way := range []string{"relay", "packet"} {
		_, err := s.AppsV1().Deployments("default").Create(context.Background(), lab.Deployment(way, 2, nil), lab.Create)
		lab.Must(s.t, err)
		s.PutService(s.t, lab.Service{Name: way, IP: fmt.Sprint("10.96.0.", 20+i)}.Selecting(way).Annotated(annotation.IdleAfter, "1h", annotation.Hold, way).Object())
	}
	r := rand.New(rand.NewPCG(*seed, 0))
	for i := range churned {
		s.Put(s.t, churnedService(i, r))
	}
	for i := range s.agents {
		s.startAgent(i)
	}
	s.startController()
}

func (s *soak) startAgent(i int) { s.agents[i] = proxies[i].Start(s.t, s.Nodes[i].Host, s.Cluster) }

func (s *soak) startController() {
	s.controller, _ = s.StartController(s.t, s.Config.Host, "--leader-elect=false")
	s.controller.AwaitLog(s.t, "Watching for idle")
}

func (s *soak) clients() map[string]*lab.Traffic {
	all := map[string]*lab.Traffic{}
	for _, kind := range []string{"new connections", "established TCP and UDP", "sticky clients", "connections to sleeping Services"} {
		all[kind] = lab.NewTraffic(s.t)
	}
	for _, node := range s.Nodes {
		c := lab.Client{Host: node.Pod}.Patient()
		all["new connections"].Connections(c, "10.96.0.10:80", 10*time.Millisecond).Connections(s.Out().Patient(), node.IP.String()+":30080", 10*time.Millisecond)
		all["established TCP and UDP"].Established(s.t, c, "10.96.0.10:80")
		bound := c.Try(lab.TCP, lab.At("10.96.0.11:80")).Server.Addr().String()
		all["sticky clients"].Add(20*time.Millisecond, func() error { return c.Try(lab.TCP, lab.At("10.96.0.11:80")).By(bound) })
		all["connections to sleeping Services"].Connections(c, "10.96.0.20:80", 50*time.Millisecond).Connections(c, "10.96.0.21:80", 50*time.Millisecond)
	}
	return all
}

func (s *soak) sleep(name string) error {
	s.turn.Lock()
	defer s.turn.Unlock()
	lab.Self().Run(s.t, lab.Wakeproxy(), "idle", name, "--kubeconfig", s.Admin)
	lab.Eventually(s.t, func() error {
		service, err := s.CoreV1().Services("default").Get(context.Background(), name, lab.Get)
		lab.Must(s.t, err)
		return lab.Equal("whether "+name+" has state", annotation.Parse(service.Annotations).State.Idled(), false)
	})
	time.Sleep(2 * time.Second) // for the nodes to see that too
	s.sleeps.Add(1)
	return nil
}

// fault does something that must lose nothing. Agents are ended only in the first half, so that the
// second shows whether they grow.
func (s *soak) fault(r *rand.Rand, mayEndAgents bool) {
	s.turn.Lock()
	defer s.turn.Unlock()
	i, kinds := r.IntN(2), []string{"damaged rules", "controller killed", "agent killed", "agent stopped"}
	if !mayEndAgents {
		kinds = kinds[:2]
	}
	kind := kinds[r.IntN(len(kinds))]
	switch s.faults[kind]++; kind {
	case "damaged rules": // harmless in itself, but the repair writes everything
		s.Nodes[i].Run(s.t, strings.Fields([]string{"nft flush set ip wakeproxy hairpins ; add chain ip wakeproxy junk", "iptables-nft -t nat -A WAKE-IP -j RETURN"}[i])...)
	case "controller killed":
		s.controller.Kill()
		s.startController()
	case "agent killed":
		s.agents[i].Kill()
		s.startAgent(i)
	default:
		s.agents[i].Stop(s.t)
		s.startAgent(i)
	}
}

func (s *soak) sample(when string) (rows string) {
	for i, a := range s.agents {
		m := a.Get("/metrics")
		rows += fmt.Sprintf("| %s | %s | %.0f MiB | %.0f | %.0f |\n", proxies[i].Mode, when, m.Metric("process_resident_memory_bytes")/(1<<20), m.Metric("process_open_fds"), m.Metric("go_goroutines"))
	}
	return rows
}

func (s *soak) run(period time.Duration) {
	clients, start := s.clients(), time.Now()
	churnRand, faultRand := rand.New(rand.NewPCG(*seed, 1)), rand.New(rand.NewPCG(*seed, 2))
	churn := lab.NewTraffic(s.t).Add(200*time.Millisecond, func() error {
		service := churnedService(churnRand.IntN(churned), churnRand)
		if churnRand.IntN(10) == 0 {
			s.Delete(s.t, service)
		}
		s.Put(s.t, service)
		return nil
	})
	events := lab.NewTraffic(s.t).Add(5*time.Second, func() error { return s.sleep([]string{"relay", "packet"}[s.sleeps.Load()%2]) }).
		Add(10*time.Second, func() error { s.fault(faultRand, time.Since(start) < period/2); return nil })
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
	for kind, traffic := range clients {
		traffic.Finish(s.t)
		attempts, lost := traffic.Counts()
		fmt.Printf("| %s | %d | %d |\n", kind, attempts, lost)
	}
	fmt.Print("\n| agent | after | memory | descriptors | goroutines |\n|---|---|---|---|---|\n", growth)
}
