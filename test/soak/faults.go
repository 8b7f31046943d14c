package main

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// sleep forces the next sleeper to sleep, and waits until its clients have woken it.
func (s *soak) sleep(r *rand.Rand, mayEndAgents bool) error {
	s.turn.Lock()
	defer s.turn.Unlock()
	next := sleepers[int(s.sleeps.Load())%len(sleepers)]
	lab.Self().Run(s.t, lab.Wakeproxy(), "idle", next.Name, "--namespace", next.Namespace, "--kubeconfig", s.Admin)
	if mayEndAgents && next.Name == joined.Name {
		s.faults["agent killed while connections wait"]++
		i := r.IntN(2)
		s.agents[i].Kill()
		s.startAgent(i)
	}
	lab.Eventually(s.t, func() error {
		service, err := s.CoreV1().Services(next.Namespace).Get(context.Background(), next.Name, lab.Get)
		lab.Must(s.t, err)
		return lab.Equal("whether "+next.Name+" has state", annotation.Parse(service.Annotations).State.Idled(), false)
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
	i := r.IntN(2)
	kinds := []string{"damaged rules", "controller killed", "agent killed", "agent stopped"}
	if !mayEndAgents {
		kinds = kinds[:2]
	}
	kind := kinds[r.IntN(len(kinds))]
	s.faults[kind]++
	switch kind {
	case "damaged rules": // harmless in itself, but the repair goes through everything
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
