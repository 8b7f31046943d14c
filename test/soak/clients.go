package main

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// clients are one kind of traffic, from each node.
type clients struct {
	kind string
	*lab.Traffic
}

func (s *soak) clients() (all []clients) {
	start := func(kind string, add func(to *lab.Traffic, node int, pod lab.Client)) {
		traffic := lab.NewTraffic(s.t)
		for i, node := range s.Nodes {
			add(traffic, i, lab.Client{Host: node.Pod}.Patient())
		}
		all = append(all, clients{kind, traffic})
	}
	start("new connections", func(to *lab.Traffic, node int, pod lab.Client) {
		to.Connections(pod, steady.IP+":80", 10*time.Millisecond)
		to.Connections(s.Out().Patient(), fmt.Sprint(s.Nodes[node].IP, ":", steady.NodePort), 10*time.Millisecond)
	})
	start("established TCP and UDP", func(to *lab.Traffic, _ int, pod lab.Client) { to.Established(s.t, pod, steady.IP+":80") })
	start("sticky clients", addStickyClients)
	start("connections to pools that change their size", addClientsOfResized)
	start("connections to sleeping Services", func(to *lab.Traffic, _ int, pod lab.Client) {
		for _, service := range sleepers {
			if service.Name != probed.Name {
				to.Connections(pod, service.IP+":80", 50*time.Millisecond)
			}
		}
	})
	start("requests to a sleeping Service, through the restart of an agent", func(to *lab.Traffic, _ int, pod lab.Client) {
		for _, at := range lab.Twins(joined.IP + ":81") {
			to.Add(50*time.Millisecond, func() error { return pod.Get("http://" + at.String() + "/").Is(http.StatusOK) })
		}
	})
	start("requests and probes to a sleeping Service", func(to *lab.Traffic, _ int, pod lab.Client) {
		for _, path := range []string{"/", "/healthz"} {
			to.Add(50*time.Millisecond, func() error { return pod.Get("http://" + probed.IP + ":81" + path).Is(http.StatusOK) })
		}
	})
	start("scrapes, whose counts must rise", func(to *lab.Traffic, node int, _ lab.Client) { s.addScrapes(to, node) })
	return all
}

func addStickyClients(to *lab.Traffic, _ int, pod lab.Client) {
	for _, service := range sticky {
		at := lab.At(service.IP + ":80")
		bound := pod.Try(lab.TCP, at).Server.Addr().String()
		to.Add(20*time.Millisecond, func() error { return pod.Try(lab.TCP, at).By(bound) })
	}
}

func addClientsOfResized(to *lab.Traffic, _ int, pod lab.Client) {
	for _, service := range resized {
		for _, at := range lab.Twins(service.IP + ":80") {
			to.Add(20*time.Millisecond, func() error {
				result := pod.Try(lab.TCP, at)
				if result.By(drained) == nil {
					return errors.New("a drained endpoint has answered")
				}
				return result.Is(lab.Answered)
			})
		}
	}
}

func (s *soak) addScrapes(to *lab.Traffic, node int) {
	var agent *lab.Agent
	var last float64
	to.Add(5*time.Second, func() error {
		s.turn.Lock()
		defer s.turn.Unlock()
		count := s.agents[node].Metric(`wakeproxy_service_connections_total{namespace="default",port="tcp",service="steady"}`)
		stalled := agent == s.agents[node] && count <= last
		before := last
		agent = s.agents[node]
		last = count
		if stalled {
			return fmt.Errorf("under traffic, the count on node %d went from %v to %v", 1+node, before, count)
		}
		return nil
	})
}
