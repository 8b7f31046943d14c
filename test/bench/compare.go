package main

import (
	"context"
	"io"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// figures are what is compared.
type figures struct {
	start, change, cpu, connect time.Duration
	memory                      int
}

// over returns, for each figure by itself, a percentile of some runs.
func over(runs []figures, p int) figures {
	of := func(get func(figures) time.Duration) time.Duration {
		var samples []time.Duration
		for _, run := range runs {
			samples = append(samples, get(run))
		}
		return percentile(samples, p)
	}
	return figures{
		start:  of(func(f figures) time.Duration { return f.start }),
		change: of(func(f figures) time.Duration { return f.change }),
		cpu:    of(func(f figures) time.Duration { return f.cpu }),
		memory: int(of(func(f figures) time.Duration { return time.Duration(f.memory) })),
	}
}

func compare(t *lab.Script) {
	s := plain(maxForKubeProxy, 10).withOnePort()
	c := s.cluster(t)
	proxies := []lab.Proxy{lab.NFTables, lab.IPTables, lab.KubeProxyNFTables, lab.KubeProxyIPTables}
	results := make([]figures, len(proxies))
	best := make([]figures, len(proxies))
	ways := []way{noRules(t)}
	var last *trial
	for i, p := range proxies {
		runs := make([]figures, 5)
		pods := 20
		if p.Reference {
			runs = runs[:3]
			pods = 3
		}
		for j := range runs {
			if last != nil {
				last.agent.Kill()
			}
			last = begin(t, c, p)
			runs[j].start = last.start
			runs[j].change, _ = last.changes(pods)
			runs[j].cpu = last.loneChanges(3, unused)
			runs[j].memory = int(last.peak.Load())
		}
		results[i] = over(runs, 50)
		best[i] = over(runs, 0)
		ways = append(ways, last.anyService)
	}
	last.agent.Kill() // the rules stay
	progress(t, "connecting")
	connects := connectTimes(t, ways...)
	floor := figures{start: bareList(t, c), connect: connects[0]}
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
	againstBest := func(name string, of func(figures) time.Duration) {
		row(name+", in kube-proxy's best run", "", "", "", show(of(best[2])), show(of(best[3])), times(min(of(best[2]), of(best[3])), of(nft)), times(of(best[3]), of(ipt)))
	}
	line("start", func(f figures) time.Duration { return f.start })
	againstBest("start", func(f figures) time.Duration { return f.start })
	line("change", func(f figures) time.Duration { return f.change })
	againstBest("change", func(f figures) time.Duration { return f.change })
	line("CPU for a change that comes alone", func(f figures) time.Duration { return f.cpu })
	row("peak memory", "", mebibytes(nft.memory), mebibytes(ipt.memory), mebibytes(theirNFT.memory), mebibytes(theirIPT.memory),
		times(min(theirNFT.memory, theirIPT.memory), nft.memory), times(theirIPT.memory, ipt.memory))
	line("connect", func(f figures) time.Duration { return f.connect })
	line("connect, over the floor", func(f figures) time.Duration { return f.connect - floor.connect })
	if *chart != "" {
		lab.Must(t, writeChart(*chart, s.name, results))
	}
}

// bareList times fetching the Services and the slices, with no decoding.
func bareList(t lab.T, c *cluster) time.Duration {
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
