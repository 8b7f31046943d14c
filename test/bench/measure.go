package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A trial is one proxy on one cluster.
type trial struct {
	*cluster
	network *lab.Network
	agent   *lab.Agent
	// kernel is a socket on its node.
	kernel *netfilter.Conn
	start  time.Duration
	peak   atomic.Int64
	// sticky is set if a client always gets the same pod.
	sticky bool
}

func (s shape) address(i int) netip.AddrPort { return lab.At(lab.Bulk(lab.ServiceCIDR, 256+i) + ":80") }

// await connects until a result is accepted.
func await(t lab.T, c lab.Client, to netip.AddrPort, accept func(lab.Result) bool) time.Duration {
	return awaitInBursts(t, c, to, 1, accept)
}

// awaitInBursts is for a result that only one connection in so many will have.
func awaitInBursts(t lab.T, c lab.Client, to netip.AddrPort, burst int, accept func(lab.Result) bool) time.Duration {
	start := time.Now()
	for try := 1; ; try++ {
		if accept(c.Waiting(20*time.Millisecond).Try(lab.TCP, to)) {
			return time.Since(start)
		}
		if try%burst == 0 {
			backOff(t, start)
		}
	}
}

// backOff pauses between two tries, except at first. It leaves a slow proxy its CPU, at the cost of 2% of the time.
func backOff(t lab.T, start time.Time) {
	waited := time.Since(start)
	if waited > 5*time.Minute {
		t.Fatalf("the rules have not changed")
	}
	if waited > 3*time.Millisecond {
		time.Sleep(waited / 50)
	}
}

func answered(r lab.Result) bool { return r.Outcome == lab.Answered }

// begin starts a proxy on a new node, and times how long it takes until every Service answers.
func begin(t lab.T, c *cluster, p lab.Proxy, flags ...string) *trial {
	s := c.shape
	if ports := s.services * len(s.ports); p.Reference && ports > maxForKubeProxy {
		t.Fatalf("kube-proxy must not be given %d Service ports", ports)
	}
	progress(t, "%s: starting %s", s.name, p.Name)
	tr := &trial{cluster: c, network: lab.NewNetwork(t)}
	tr.sticky = s.service(0).Affinity > 0 || slices.Contains(flags, "--balance=source-hash")
	tr.network.Nodes[0].Do(func() {
		var err error
		tr.kernel, err = netfilter.Dial()
		lab.Must(t, err)
	})
	t.Cleanup(func() { _ = tr.kernel.Close() })
	lab.Wire(t, tr.network.Nodes[0].Host)
	settle(c.APIServer().CPU)
	tr.agent = p.Launch(t, tr.network.Nodes[0].Host, c, flags...)
	began := time.Now()
	go tr.watchMemory(tr.agent)
	// Each proxy commits all Services at once, which the second loop confirms.
	await(t, tr.network.Pod(), s.address(s.services-1), answered)
	tr.start = time.Since(began)
	for i := range s.services {
		if !answered(tr.network.Pod().Patient().Try(lab.TCP, s.address(i))) {
			await(t, tr.network.Pod(), s.address(i), answered)
			tr.start = time.Since(began)
		}
	}
	settle(tr.agent.CPU)
	return tr
}

// restart kills the agent and starts another. It returns how long that takes to serve, and how many commits it makes.
func (tr *trial) restart(flags ...string) (took time.Duration, commits uint64) {
	tr.agent.Kill()
	before := tr.commits()
	began := time.Now()
	tr.agent = tr.agent.Start(tr.t, tr.network.Nodes[0].Host, tr.cluster, flags...)
	took = time.Since(began)
	tr.peak.Store(max(tr.peak.Load(), int64(lab.Memory(tr.agent.PID(), "VmHWM"))))
	return took, tr.commits() - before
}

func (tr *trial) longestTransaction() time.Duration {
	return time.Duration(tr.agent.Metric("wakeproxy_transaction_longest_seconds") * float64(time.Second))
}

// settle waits until a process has gone nearly idle.
func settle(cpu func() time.Duration) {
	for calm, end := 0, time.Now().Add(time.Minute); calm < 3 && time.Now().Before(end); calm++ {
		before := cpu()
		if time.Sleep(150 * time.Millisecond); cpu()-before > 15*time.Millisecond {
			calm = -1
		}
	}
}

// watchMemory keeps the peak of the resident memory of the process and its children together.
func (tr *trial) watchMemory(agent *lab.Agent) {
	for pid := agent.PID(); agent.Running(); time.Sleep(20 * time.Millisecond) {
		total := lab.Memory(pid, "VmRSS")
		lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
		for _, list := range lists {
			children, _ := os.ReadFile(list)
			for child := range strings.FieldsSeq(string(children)) {
				// Until it has called exec, a child shows its parent's memory as its own.
				id, _ := strconv.Atoi(child)
				if exe := program(id); exe != program(pid) {
					total += lab.Memory(id, "VmRSS")
				}
			}
		}
		tr.peak.Store(max(tr.peak.Load(), int64(total), int64(lab.Memory(pid, "VmHWM"))))
	}
}

func program(pid int) string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return path
}

// A way gives a client, and the next address for it to connect to.
type way = func() (*lab.Host, netip.AddrPort)

// connectTimes returns the median time of the connect system call for several ways to connect. They
// take turns, so that all meet the same noise.
func connectTimes(t lab.T, ways ...way) []time.Duration {
	const rounds, perRound = 100, 50
	samples := make([][]time.Duration, len(ways))
	for range rounds {
		for i, way := range ways {
			host, _ := way()
			host.Do(func() {
				for range perRound {
					_, to := way()
					fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
					lab.Must(t, err)
					start := time.Now()
					if unix.Connect(fd, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}) == nil { // a signal can interrupt it
						samples[i] = append(samples[i], time.Since(start))
					}
					_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
					_ = unix.Close(fd)
				}
			})
		}
	}
	medians := make([]time.Duration, len(ways))
	for i := range ways {
		medians[i] = median(samples[i])
	}
	return medians
}

func (tr *trial) anyService() (*lab.Host, netip.AddrPort) {
	return tr.network.Nodes[0].Pod, tr.address(rand.IntN(tr.services))
}

// noRules connects straight to an endpoint, through a node with no rules.
func noRules(t lab.T) way {
	pod := lab.NewNetwork(t).Nodes[0].Pod
	return func() (*lab.Host, netip.AddrPort) {
		return pod, lab.At(lab.Bulk(lab.BulkCIDR, 1+rand.IntN(20000)) + ":8080")
	}
}
