package main

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// figures are what is compared.
type figures struct {
	start, change, cpu, connect time.Duration
	memory                      int
}

func compare(t *lab.Script) {
	s := plain(maxForKubeProxy, 10)
	c := s.cluster(t)
	proxies := []lab.Proxy{lab.NFTables, lab.IPTables, lab.KubeProxyNFTables, lab.KubeProxyIPTables}
	results := make([]figures, len(proxies))
	ways := []way{noRules(t)}
	var last *trial
	for i, p := range proxies {
		starts, count, pause := 5, 100, 20*time.Millisecond
		if p.Reference {
			starts, count, pause = 3, 15, time.Second
		}
		f := &results[i]
		f.start = timed(starts, func(int) time.Duration {
			moves := 0
			if last != nil {
				last.agent.Kill()
				moves = last.moves
			}
			last = begin(t, s, c, p)
			last.moves = moves
			return last.start
		})
		f.change, f.cpu = last.changes(count, pause)
		f.memory = int(last.peak.Load())
		ways = append(ways, last.anyService)
	}
	last.agent.Kill() // the rules stay
	progress(t, "connecting")
	connects := connectTimes(t, ways...)
	floor, watcher := figures{start: bareList(t, c), connect: connects[0]}, last.bareWatcher()
	floor.change = timed(100, func(i int) time.Duration {
		time.Sleep(20 * time.Millisecond)
		return watcher(i)
	})
	for i := range results {
		results[i].connect = connects[1+i]
	}
	nft, ipt, theirNFT, theirIPT := results[0], results[1], results[2], results[3]

	header(s.name+" beside kube-proxy", "", "floor", "wakeproxy nftables", "wakeproxy iptables", "kube-proxy nftables", "kube-proxy iptables",
		"nftables against its better mode", "iptables against its iptables")
	line := func(name string, of func(figures) time.Duration) {
		bare := ""
		if of(floor) != 0 {
			bare = show(of(floor))
		}
		row(name, bare, show(of(nft)), show(of(ipt)), show(of(theirNFT)), show(of(theirIPT)), times(min(of(theirNFT), of(theirIPT)), of(nft)), times(of(theirIPT), of(ipt)))
	}
	line("start", func(f figures) time.Duration { return f.start })
	line("change", func(f figures) time.Duration { return f.change })
	line("CPU for a change", func(f figures) time.Duration { return f.cpu })
	row("peak memory", "", mebibytes(nft.memory), mebibytes(ipt.memory), mebibytes(theirNFT.memory), mebibytes(theirIPT.memory),
		times(min(theirNFT.memory, theirIPT.memory), nft.memory), times(theirIPT.memory, ipt.memory))
	line("connect", func(f figures) time.Duration { return f.connect })
	line("connect, over the floor", func(f figures) time.Duration { return f.connect - floor.connect })
	if *chart != "" {
		lab.Must(t, writeChart(*chart, s.name, results))
	}
}

// bareList times fetching the Services and the slices, with no decoding.
func bareList(t lab.T, c *lab.Cluster) time.Duration {
	return timed(5, func(int) time.Duration {
		start := time.Now()
		var wg sync.WaitGroup
		for resource, client := range map[string]rest.Interface{"services": c.CoreV1().RESTClient(), "endpointslices": c.DiscoveryV1().RESTClient()} {
			wg.Go(func() {
				body, err := client.Get().Resource(resource).Param("resourceVersion", "0").SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(context.Background())
				lab.Must(t, err)
				defer body.Close()
				_, err = io.Copy(io.Discard, body)
				lab.Must(t, err)
			})
		}
		wg.Wait()
		return time.Since(start)
	})
}

// bareWatcher returns a way to time a watcher that does nothing, from the API server's answer to a
// change of a Service until its event.
func (tr *trial) bareWatcher() func(service int) time.Duration {
	api := tr.cluster.DiscoveryV1().EndpointSlices("default")
	list, err := api.List(context.Background(), metav1.ListOptions{Limit: 1})
	lab.Must(tr.t, err)
	watch, err := api.Watch(context.Background(), metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	lab.Must(tr.t, err)
	tr.t.Cleanup(watch.Stop)
	var awaited atomic.Value
	seen := make(chan struct{}, 1)
	go func() {
		for e := range watch.ResultChan() {
			if slice, ok := e.Object.(metav1.Object); ok && awaited.CompareAndSwap(slice.GetLabels()[discoveryv1.LabelServiceName], "") {
				seen <- struct{}{}
			}
		}
	}()
	return func(service int) time.Duration {
		awaited.Store(tr.service(service).Name)
		tr.move(service, 0)
		start := time.Now()
		select {
		case <-seen:
		case <-time.After(lab.Patience):
			tr.t.Fatalf("the watch has ended")
		}
		return time.Since(start)
	}
}
