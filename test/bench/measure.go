package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A trial is one proxy on one cluster.
type trial struct {
	shape
	t       lab.T
	cluster *lab.Cluster
	network *lab.Network
	agent   *lab.Agent
	start   time.Duration
	peak    atomic.Int64
	moves   int
}

func (s shape) address(i int) netip.AddrPort { return lab.At(lab.Bulk(lab.ServiceCIDR, 256+i) + ":80") }

// await connects until a result is accepted. It tries without a pause only at first, to leave a slow
// proxy its CPU.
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
		if waited := time.Since(start); waited > 5*time.Minute {
			t.Fatalf("%s never answered", to)
		} else if waited > 2*time.Millisecond && try%burst == 0 {
			time.Sleep(waited / 50)
		}
	}
}

func answered(r lab.Result) bool { return r.Outcome == lab.Answered }

// begin starts a proxy on a new node, and times how long it takes until every Service answers.
func begin(t lab.T, s shape, c *lab.Cluster, p lab.Proxy, flags ...string) *trial {
	if p.Reference && s.services > maxForKubeProxy {
		t.Fatalf("kube-proxy must not be given %d Services", s.services)
	}
	progress(t, "%s: starting %s", s.name, p.Name)
	tr := &trial{shape: s, t: t, cluster: c, network: lab.NewNetwork(t)}
	lab.Wire(t, tr.network.Nodes[0].Host)
	settle(c.APIServer().CPU)
	tr.agent = p.Launch(t, tr.network.Nodes[0].Host, c, flags...)
	began := time.Now()
	go tr.watchMemory()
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
func (tr *trial) watchMemory() {
	for pid := tr.agent.PID(); tr.agent.Running(); time.Sleep(20 * time.Millisecond) {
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

// move gives the first slice of a Service new addresses, and drops so many of its endpoints. It
// returns once the API server has answered, with a test for the new addresses.
func (tr *trial) move(service, drop int) func(lab.Result) bool {
	tr.moves++
	slice, fresh := tr.service(service).Slices()[0], map[string]bool{}
	slice.Endpoints = slice.Endpoints[:max(1, len(slice.Endpoints)-drop)]
	for j := range slice.Endpoints {
		ip := lab.Bulk(lab.BulkCIDR, spare+tr.moves%4000*stride+j)
		slice.Endpoints[j].Addresses, fresh[ip] = []string{ip}, true
	}
	_, err := tr.cluster.DiscoveryV1().EndpointSlices(slice.Namespace).Update(context.Background(), slice, lab.Update)
	lab.Must(tr.t, err)
	return func(r lab.Result) bool { return answered(r) && fresh[r.Server.Addr().String()] }
}

// change times one change, from the API server's answer to the first connection at a new endpoint.
func (tr *trial) change(service, drop int) time.Duration {
	return awaitInBursts(tr.t, tr.network.Pod(), tr.address(service), 1+tr.endpoints(service)/100, tr.move(service, drop))
}

// changes returns the median time and the mean CPU of changes, each made when the last has ended.
func (tr *trial) changes(count int, pause time.Duration) (latency, cpu time.Duration) {
	before := tr.agent.CPU()
	latency = timed(count, func(i int) time.Duration {
		defer time.Sleep(pause)
		return tr.change(i*37%tr.services, 0)
	})
	cpu = tr.agent.CPU() - before
	return latency, cpu / time.Duration(count)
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
