package conntrack

import (
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Service is what the Cleaner needs of one. The zero Service has no addresses.
type Service struct {
	Ports []rules.Port
	// Serving has, for each port, the endpoints to which a flow may go on.
	Serving [][]netip.AddrPort
	// Present has, for the ports that reset connections, the IPs of the endpoints that keep theirs, sorted.
	Present []netip.Addr
}

// A Change replaces a Service.
type Change struct{ Old, New Service }

// A Commit is what has just been put into the kernel.
type Commit struct {
	Node    rules.Node
	Changes []Change
	// Full is set if all rules were written anew.
	Full bool
}

// A Cleaner deletes the flows that commits have made stale. It works beside the sync loop, so a
// large table delays no sync.
type Cleaner struct {
	// PickedSince, if it is set before Run, reports whether the node may have translated a TCP connection to an IP since
	// a time. It spares most walks of the table.
	PickedSince func(ip netip.Addr, since time.Time) bool

	notify       chan struct{}
	sweepSeconds *prometheus.HistogramVec
	deletedFlows *prometheus.CounterVec

	// deleting guards refreshed, which has the flows that Refresh has deleted since the last sweep
	// began. That sweep may have read one already, and its successor tends to get the same ID.
	deleting  sync.Mutex
	refreshed map[flowKey]bool

	mu   sync.Mutex
	node rules.Node
	// known has every address that is served, and those that have gone and await a sweep.
	known map[rules.Address]address
	// due has the addresses that await a sweep, and the commit that last asked for it.
	due     map[rules.Address]int
	commits int
	// lastFull is the latest commit that wrote everything. allDue is set until the sweep that follows it.
	lastFull int
	allDue   bool
	causes   causes
	// lastWalks has, by family, what the last walk for TCP has found.
	lastWalks [len(rules.Families)]*tcpWalk
	// tcpSweepTook is how long the last sweep of TCP did. sweepScheduled is set while a timer is about to request one.
	tcpSweepTook   time.Duration
	sweepScheduled bool
}

type flowKey struct {
	client netip.AddrPort
	to     rules.Address
}

type address struct {
	serving []netip.AddrPort
	gone    bool
	// resets is nil unless the port has its connections reset.
	resets *resets
}

type resets struct {
	present []netip.Addr
	// coming has the endpoints of a commit that is under way, to which the rules may lead already.
	coming []netip.AddrPort
}

// resetsSome reports whether some answered connection that was right for a is not for next.
func (a address) resetsSome(next address) bool {
	return next.resets != nil && (a.resets == nil || len(departed(a.resets.present, next.resets.present)) > 0)
}

// departed returns the endpoints of before that now lacks. Both are sorted, and have nothing twice.
func departed[T interface {
	comparable
	Compare(T) int
}](before, now []T) (gone []T) {
	for _, each := range before {
		for len(now) > 0 && now[0] != each && now[0].Compare(each) < 0 {
			now = now[1:]
		}
		if len(now) > 0 && now[0] == each {
			now = now[1:]
		} else {
			gone = append(gone, each)
		}
	}
	return gone
}

// NewCleaner returns a Cleaner with nothing to do.
func NewCleaner(registerer prometheus.Registerer) *Cleaner {
	factory := promauto.With(registerer)
	return &Cleaner{
		notify: make(chan struct{}, 1),
		sweepSeconds: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubeproxy_conntrack_reconciler_sync_duration_seconds", Help: "Duration of searches for stale conntrack entries.",
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}, []string{"ip_family"}),
		deletedFlows: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kubeproxy_conntrack_reconciler_deleted_entries_total", Help: "Stale conntrack entries that were deleted.",
		}, []string{"ip_family"}),
		refreshed: map[flowKey]bool{},
		known:     map[rules.Address]address{},
		due:       map[rules.Address]int{},
	}
}

func eachAddress(s Service, do func(rules.Address, address)) {
	for i, port := range s.Ports {
		for _, f := range port.Frontends {
			a := address{serving: s.Serving[i]}
			if port.Resets {
				a.resets = &resets{present: s.Present}
			}
			do(f.Address, a)
		}
	}
}

// Committing is told of a commit before it is made, so that no connection to a new endpoint is reset.
func (c *Cleaner) Committing(commit Commit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, change := range commit.Changes {
		eachAddress(change.New, func(a rules.Address, next address) {
			if known := c.known[a]; known.resets != nil {
				known.resets.coming = next.serving
			}
		})
	}
}

// Committed notes the addresses whose flows may now be stale.
func (c *Cleaner) Committed(commit Commit) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node = commit.Node
	c.commits++
	if len(c.known) == 0 {
		c.known = make(map[rules.Address]address, len(commit.Changes))
	}
	// An address can pass from one Service to another, so all that were go before all that are.
	was := map[rules.Address]address{}
	for _, change := range commit.Changes {
		eachAddress(change.Old, func(a rules.Address, before address) { was[a] = before })
	}
	for _, change := range commit.Changes {
		eachAddress(change.New, func(a rules.Address, now address) {
			before, existed := was[a]
			delete(was, a)
			c.known[a] = now
			switch {
			case commit.Full:
			case existed:
				c.noteChange(a, before, now)
			default:
				c.noteArrival(a, now)
			}
		})
	}
	for a, before := range was {
		if commit.Node.BeforeKubeProxy { // its flows go on, under the other proxy
			delete(c.known, a)
			delete(c.due, a)
			continue
		}
		c.known[a] = address{gone: true}
		c.noteDeparture(a, before)
	}
	if commit.Full {
		c.noteRewrite()
	}
	switch {
	case c.causes.urgent:
		c.requestSweep()
	case len(c.due) > 0:
		c.scheduleSweep()
	}
}

// scheduleSweep asks for a sweep ahead of a SYN's first retry, unless the table is so large that pods which come and
// go all day would keep more than a twentieth of a core busy.
func (c *Cleaner) scheduleSweep() {
	if c.sweepScheduled {
		return
	}
	c.sweepScheduled = true
	time.AfterFunc(max(500*time.Millisecond, 20*c.tcpSweepTook), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.sweepScheduled = false
		c.requestSweep()
	})
}

func (c *Cleaner) requestSweep() {
	select {
	case c.notify <- struct{}{}:
	default:
	}
}

// isDue reports whether an address awaits a sweep. It needs the lock.
func (c *Cleaner) isDue(a rules.Address) bool {
	_, known := c.known[a]
	return c.due[a] != 0 || c.allDue && known
}

// Refresh does for one flow, at once, what a sweep that is still due would do.
func (c *Cleaner) Refresh(client netip.AddrPort, to rules.Address) {
	c.mu.Lock()
	due := c.isDue(to) || c.isDue(to.AsNodePort())
	c.mu.Unlock()
	if !due {
		return
	}
	if err := c.refresh(flowKey{client, to}); err != nil {
		klog.ErrorS(err, "Could not delete a stale conntrack entry", "client", client, "address", to)
	}
}

func (c *Cleaner) refresh(key flowKey) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	c.deleting.Lock()
	defer c.deleting.Unlock()
	f, found, err := find(conn, key.client, key.to)
	if err != nil || !found || !c.stale(f, host.Addresses) {
		return err
	}
	err = f.remove(conn)
	c.refreshed[key] = err == nil
	return err
}

// stale judges by the latest commit, which may be later than the one that started the sweep.
func (c *Cleaner) stale(f Flow, local func() []netip.Addr) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	to := f.Address
	if _, known := c.known[to]; !known {
		to = to.AsNodePort()
	}
	// The flows of other addresses may be another program's, or meet rules that are still being written.
	if !c.isDue(to) {
		return false
	}
	if to != f.Address {
		if _, served := c.node.NodePortOf(f.Address, local()); !served {
			return false
		}
	}
	a := c.known[to]
	switch {
	case a.resets != nil && f.Answered && f.Translated && !c.isUnidler(f.Server):
		// Conntrack takes the client's next packet for a new connection's, and whatever that meets resets it.
		// On an address of the node, a host port may be what translated it.
		mayBeOthers := !to.IsNodePort() && rules.Has(local(), to.IP)
		return !mayBeOthers && !rules.Has(a.resets.present, f.Server.Addr()) && !rules.InPool(a.resets.coming, f.Server)
	case f.associated || f.Address.Protocol == rules.TCP && (f.Answered || c.isUnidler(f.Server)):
		// No other endpoint could take the connection over. One with no answer is tried again, and each
		// retry would follow the entry: past the rules, or to whichever pod gets the address next.
		return false
	case a.gone:
		return f.Translated
	default:
		return !rules.InPool(a.serving, f.Server)
	}
}

func (c *Cleaner) isUnidler(server netip.AddrPort) bool {
	stack := c.node.Stack(rules.FamilyOf(server.Addr()))
	return stack != nil && stack.Unidler == server
}
