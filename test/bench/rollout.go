package main

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A cluster is a control plane with a shape's objects, each of whose Services can be in a rolling update.
type cluster struct {
	*lab.Cluster
	shape
	t       lab.T
	newPods atomic.Int32
	watcher func() *watcher

	mu       sync.Mutex
	rollouts map[int]*rollout
}

func (s shape) cluster(t lab.T) *cluster {
	progress(t, "%s: starting the control plane", s.name)
	c := &cluster{shape: s, t: t, rollouts: map[int]*rollout{}, Cluster: lab.NewSeededCluster(t, func(etcd string) {
		seed(t, etcd, func(into *seeder) {
			for i := range s.services + s.asleep {
				into.storeService(s.service(i))
			}
		})
	})}
	c.watcher = sync.OnceValue(c.startWatcher)
	return c
}

// A step is what a rolling update does to one endpoint.
type step int

// The steps, in their order. The last changes no rule, as a terminating endpoint has already left the pool.
const (
	add step = iota
	terminate
	remove
	steps
)

// A rollout replaces the pods of a Service's first slice, one by one. Only one goroutine at a time may use it.
type rollout struct {
	*cluster
	slice *discoveryv1.EndpointSlice
	next  step
	// shown is set once a connection has reached one of its new pods.
	shown bool
}

func (c *cluster) rollout(service int) *rollout {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.rollouts[service] == nil {
		c.rollouts[service] = &rollout{cluster: c, slice: c.service(service).Slices()[0]}
	}
	return c.rollouts[service]
}

// advance makes the next step, and returns once the API server has answered.
func (r *rollout) advance() {
	slice := r.slice
	switch r.next {
	case add:
		number := podAddresses/2 + int(r.newPods.Add(1))
		slice.Endpoints = append(slice.Endpoints, pod(slice.Labels[discoveryv1.LabelServiceName], number))
	case terminate:
		slice.Endpoints[0].Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	default:
		slice.Endpoints = slice.Endpoints[1:]
	}
	r.next = (r.next + 1) % steps
	markTriggered(slice)
	_, err := r.DiscoveryV1().EndpointSlices(slice.Namespace).Update(context.Background(), slice, metav1.UpdateOptions{FieldManager: sliceManager})
	lab.Must(r.t, err)
}

// byNewest reports whether the last pod to be added has answered.
func (r *rollout) byNewest(result lab.Result) bool {
	newest := r.slice.Endpoints[len(r.slice.Endpoints)-1]
	return answered(result) && result.Server.Addr() == netip.MustParseAddr(newest.Addresses[0])
}
