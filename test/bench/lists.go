package main

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	source "github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// lists compares the agent's way to get the initial state with client-go's streaming list, which needs no decoder
// of our own. Both convert each object as it arrives.
func lists(t *lab.Script) {
	c := plain(30_000, 10).cluster(t)
	header("Listing "+c.name, "", "time", "the client's CPU", "the API server's CPU")
	for _, way := range []struct {
		name string
		list func()
	}{{"a list, decoded as it arrives", c.listAsTheAgentDoes}, {"a streaming list", c.listByStreaming}} {
		var client, server []time.Duration
		took := timed(3, func(int) time.Duration {
			settle(c.APIServer().CPU)
			clientBefore := ownCPU(t)
			serverBefore := c.APIServer().CPU()
			start := time.Now()
			way.list()
			client = append(client, ownCPU(t)-clientBefore)
			server = append(server, c.APIServer().CPU()-serverBefore)
			return time.Since(start)
		})
		row(way.name, show(took), show(median(client)), show(median(server)))
	}
}

func ownCPU(t lab.T) time.Duration {
	var usage unix.Rusage
	lab.Must(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (c *cluster) listAsTheAgentDoes() {
	ctx, stop := context.WithTimeout(context.Background(), lab.Patience)
	defer stop()
	s, err := source.New(c.Config, "node1", "")
	lab.Must(c.t, err)
	listed := 0
	lab.Must(c.t, s.Run(ctx, func(u plan.Update) {
		listed += len(u.Services) + len(u.Slices)
		stop()
	}))
	lab.Must(c.t, lab.Equal("whether all was listed", listed >= 2*c.services, true))
}

// listByStreaming asks for the events of a streaming list, without the bookmark that ends one: that needs a later etcd.
func (c *cluster) listByStreaming() {
	ctx, stop := context.WithTimeout(context.Background(), lab.Patience)
	defer stop()
	config := rest.CopyConfig(c.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	client := kubernetes.NewForConfigOrDie(config)
	var services []*plan.Service
	var slices []*plan.Slice
	var wg sync.WaitGroup
	for _, open := range []func(context.Context, metav1.ListOptions) (watch.Interface, error){client.CoreV1().Services("").Watch, client.DiscoveryV1().EndpointSlices("").Watch} {
		events, err := open(ctx, metav1.ListOptions{ResourceVersion: "0"})
		lab.Must(c.t, err)
		wg.Go(func() {
			for range c.services {
				switch object := (<-events.ResultChan()).Object.(type) {
				case *corev1.Service:
					services = append(services, plan.ServiceOf(object))
				case *discoveryv1.EndpointSlice:
					slices = append(slices, plan.SliceOf(object))
				}
			}
		})
	}
	wg.Wait()
	lab.Must(c.t, lab.Equal("the number of objects", len(services)+len(slices), 2*c.services))
}
