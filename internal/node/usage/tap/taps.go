// Package tap tells which connections to a node's pods have carried nothing but health checks. It reads copies of their
// packets from a socket on each pod's own link, and so delays none. It must not keep or log what it reads, nor
// decide whether a Service is in use. Whatever it has not seen in full, it does not vouch for.
package tap

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

const (
	// maxPorts keeps the filter's jumps within their range.
	maxPorts = 64
	// maxOnLink bounds the filters that each packet of a link has to pass. A slice can name any address.
	maxOnLink = 32
	maxTaps   = 1024
)

// A Pod is one address to tap.
type Pod struct {
	// HealthChecks has, for each port, those of each Service that leads there.
	HealthChecks map[uint16][]plainhttp.HealthChecks
	// Rest is how long to leave it alone once it has turned out to be busy.
	Rest time.Duration
	// Node has the addresses from which kubelet may probe it.
	Node []netip.Addr
	// Urgent is set while it is about to be put to sleep.
	Urgent bool
}

// A Connection is one as the pod sees it.
type Connection struct{ Client, Server netip.AddrPort }

// A State is what conntrack says of a Connection.
type State int

// The states. A connection that its client has closed in one direction is Closed.
const (
	Closed State = iota
	Open
)

// A Classification is about the time since the last one.
type Classification struct {
	// Harmless has the connections that have carried nothing but health checks that have not failed, and wait for no other answer.
	Harmless map[Connection]bool
	// Requested has those that have surely carried a real request.
	Requested map[Connection]bool
	// AlsoUsed has some that were not asked about, and have carried more.
	AlsoUsed []Connection
}

// Taps is all those of a node. It is not safe for concurrent use.
type Taps struct {
	sawUse  func()
	taps    map[netip.Addr]*tap
	readers sync.WaitGroup
	// failed has the addresses whose failure has been logged.
	failed map[netip.Addr]bool
}

// New returns Taps that call sawUse, which must not block, when a pod that is urgent is used.
func New(sawUse func()) *Taps { return &Taps{sawUse: sawUse, taps: map[netip.Addr]*tap{}} }

// Set opens and closes taps. It is to be called now and then, as it also opens those that have rested or failed.
func (ts *Taps) Set(pods map[netip.Addr]Pod) {
	onLink := map[int]int{}
	for ip, t := range ts.taps {
		if t.keep(pods[ip]) {
			onLink[t.link]++
		} else {
			delete(ts.taps, ip)
		}
	}
	failed := map[netip.Addr]bool{}
	for ip, pod := range pods {
		if ts.taps[ip] != nil {
			continue
		}
		err := ts.add(ip, pod, onLink)
		failed[ip] = err != nil && !errors.Is(err, host.ErrNotYet)
		if failed[ip] && !ts.failed[ip] {
			klog.ErrorS(err, "Cannot look at a pod's requests, so its probes count as use", "pod", ip)
		}
	}
	ts.failed = failed
}

// keep takes the zero Pod for one that has gone. It stops a tap that is not to be kept.
func (t *tap) keep(pod Pod) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pod = pod
	resting := t.busy && (t.exchanges != nil || time.Since(t.stopped) < pod.Rest)
	if slices.Equal(t.ports, portsOf(pod)) && (t.stopped.IsZero() || resting) {
		return true
	}
	t.stop()
	return false
}

func (ts *Taps) add(ip netip.Addr, pod Pod, onLink map[int]int) error {
	if len(pod.HealthChecks) > maxPorts || len(ts.taps) >= maxTaps {
		return fmt.Errorf("a node looks at %d addresses, and %d ports of each", maxTaps, maxPorts)
	}
	link, err := host.LinkTo(ip)
	if err != nil {
		return err
	}
	if onLink[link] >= maxOnLink {
		return fmt.Errorf("a node looks at %d addresses behind one link", maxOnLink)
	}
	t, err := open(ip, link, pod, ts.sawUse)
	if err != nil {
		return err
	}
	onLink[link]++
	ts.taps[ip] = t
	ts.readers.Go(t.run)
	return nil
}

// Judge takes the connections that are open, or have had a packet since the last call.
func (ts *Taps) Judge(asked map[Connection]State) Classification {
	v := Classification{Harmless: map[Connection]bool{}, Requested: map[Connection]bool{}}
	for _, t := range ts.taps {
		t.judge(asked, &v)
	}
	return v
}

// Close closes them all.
func (ts *Taps) Close() {
	ts.Set(nil)
	ts.readers.Wait()
}
