package main

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

const (
	churned = 300
	// unit is a namespace that sleeps together.
	unit = "unit"
	// drained is in each pool that is resized, with the weight 0.
	drained = "10.244.1.250"
)

var (
	steady = lab.Service{Name: "steady", IP: "10.96.0.10", NodePort: 30080}.Annotated(annotation.ResetConnections, "true").With("10.244.1.10", "10.244.2.10")
	// sticky Services keep each client to one pod.
	sticky = []lab.Service{
		{Name: "affinity", IP: "10.96.0.11", Affinity: 10800},
		lab.Service{Name: "hash", IP: "10.96.0.12"}.Annotated(annotation.Balance, "source-hash"),
	}
	resized = []lab.Service{
		{Name: "random", IP: "10.96.0.13", Ports: lab.TCPOnly},
		lab.Service{Name: "turns", IP: "10.96.0.14", Ports: lab.TCPOnly}.Annotated(annotation.Balance, "round-robin"),
		lab.Service{Name: "flows", IP: "10.96.0.15", Ports: lab.TCPOnly}.Annotated(annotation.Balance, "flow-hash"),
	}
	sleepers = []lab.Service{
		lab.Service{Namespace: "default", Name: "relay", IP: "10.96.0.20"}.Annotated(annotation.Hold, "relay"),
		joined,
		lab.Service{Namespace: "default", Name: "early", IP: "10.96.0.22"}.Annotated(annotation.Release, "probe"),
		{Namespace: unit, Name: "member", IP: "10.96.0.23"},
		probed,
	}
	// joined is held by default, with finished handshakes.
	joined = lab.Service{Namespace: "default", Name: "joined", IP: "10.96.0.21"}
	probed = lab.Service{Namespace: "default", Name: "probed", IP: "10.96.0.24"}.Annotated(annotation.ProbePaths, "/healthz")
)

// sizes lie on both sides of those at which the nftables layout of a pool changes.
var sizes = []int{1, 2, 3, 7, 8, 9, 16, 17, 32, 33, 64, 65, 95, 96, 130}

func pool(size int) []string {
	endpoints := []string{drained + " weight=0"}
	for i := range size {
		endpoints = append(endpoints, fmt.Sprintf("10.244.%d.%d", 1+i%2, 10+i/2))
	}
	return endpoints
}

func churnedService(i int, r *rand.Rand) lab.Service {
	s := lab.Service{Name: fmt.Sprint("c", i), IP: lab.Bulk(lab.ServiceCIDR, 512+i), InternalLocal: r.IntN(5) == 0}
	switch r.IntN(20) {
	case 0, 1:
		s.Affinity = 600
	case 2, 3:
		s = s.Annotated(annotation.Balance, "round-robin")
	case 4:
		s = s.Annotated(annotation.Balance, "source-hash")
	case 5, 6:
		s = s.Annotated(annotation.ResetConnections, "true")
	}
	for range r.IntN(8) {
		endpoint := fmt.Sprintf("10.244.%d.%d", 1+r.IntN(2), 10+r.IntN(20))
		if r.IntN(20) == 0 {
			endpoint += " weight=50"
		}
		s.Endpoints = append(s.Endpoints, endpoint)
	}
	return s
}

func (s *soak) putServices() {
	s.Put(s.t, steady)
	for _, service := range sticky {
		s.Put(s.t, service.With(pool(3)...))
	}
	for _, service := range resized {
		s.Put(s.t, service.With(pool(10)...))
	}
	s.Kubectl(s.t, "", "create", "namespace", unit)
	s.Kubectl(s.t, "", "annotate", "namespace", unit, annotation.IdleAfter+"=1h", annotation.Together+"=true")
	s.putWorkload(unit, "worker")
	for _, service := range sleepers {
		s.putWorkload(service.Namespace, service.Name)
		if service.Namespace != unit {
			service = service.Annotated(annotation.IdleAfter, "1h")
		}
		s.PutService(s.t, service.Selecting(service.Name).Object())
	}
	r := rand.New(rand.NewPCG(*seed, 0))
	for i := range churned {
		s.Put(s.t, churnedService(i, r))
	}
}

func (s *soak) putWorkload(namespace, name string) {
	_, err := s.AppsV1().Deployments(namespace).Create(context.Background(), lab.Deployment(name, 2, nil), lab.Create)
	lab.Must(s.t, err)
}

// churn changes one Service.
func (s *soak) churn(r *rand.Rand) {
	switch kind := r.IntN(20); kind {
	case 0: // An endpoint leaves, which must reset no other's connections.
		s.PutSlices(s.t, steady.With(append(steady.Endpoints, fmt.Sprintf("10.244.1.%d unready", 100+r.IntN(100)))...))
	case 1, 2, 3, 4:
		s.PutSlices(s.t, resized[r.IntN(len(resized))].With(pool(sizes[r.IntN(len(sizes))])...))
	default:
		service := churnedService(r.IntN(churned), r)
		if kind == 5 {
			s.Delete(s.t, service)
		}
		s.Put(s.t, service)
	}
}
