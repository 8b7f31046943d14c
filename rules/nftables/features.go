package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

type queueSupport uint8

const (
	noQueue queueSupport = iota
	nativeQueue
	xtablesQueue
)

// A feature is something that a kernel may lack, and the back end can do without.
type feature struct {
	hold            rules.Hold
	queueViaXtables bool
	handshakeQueue  uint16
	expires         time.Time
	balance         rules.Balance
}

// detectFeatures tries every kind of object and expression that the layout uses.
func (b *Backend) detectFeatures(stacks []rules.Family) error {
	for _, f := range stacks {
		if err := b.try(f, feature{hold: rules.Relay}); err != nil {
			return err
		}
		if err := b.conn.TryNATChain(f.Netfilter()); err != nil {
			return explained(err)
		}
	}
	b.expiry = b.try(stacks[0], feature{expires: time.Unix(1, 0)}) == nil
	b.hash = b.try(stacks[0], feature{balance: rules.SourceHash}) == nil
	if b.try(stacks[0], feature{hold: rules.Packet}) == nil {
		b.queue = nativeQueue
	} else if b.try(stacks[0], feature{hold: rules.Packet, queueViaXtables: true}) == nil {
		b.queue = xtablesQueue
	}
	b.handshakes = b.try(stacks[0], feature{hold: rules.Packet, queueViaXtables: b.queue == xtablesQueue, handshakeQueue: 1}) == nil
	return nil
}

// try sends a batch without its end, which the kernel checks and then abandons. The batch has a
// table of its own and no hooks: abandoning a hook would drop every packet that anyone has queued.
func (b *Backend) try(f rules.Family, what feature) error {
	ip := f.Loopback().Addr()
	pool := []netip.AddrPort{netip.AddrPortFrom(ip, 1), netip.AddrPortFrom(ip, 2)}
	service := &rules.Service{Ports: []rules.Port{{
		Family: f, Protocol: rules.TCP, Affinity: time.Second, Cluster: pool, Hold: what.hold, MayQueue: true,
		Balancing: &rules.Balancing{Balance: what.balance},
		Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, pool[0]), Route: rules.ToCluster}},
	}}}
	l := newLayout(rules.Node{Mark: 1, HandshakeQueue: what.handshakeQueue, Expires: what.expires}, rules.Stack{Family: f, Unidler: pool[0]}, what.queueViaXtables)
	all := newTable(l).fill([]fragments{scheme.Fragments(service)}, func(element) {})
	for _, c := range all.chains {
		c.hook = nil
	}
	t := newBatch()
	t.table += "-trial"
	t.addTable(l.family)
	t.create(l.family, all.sets, all.chains)
	t.Ack(t.last)
	if err := errors.Join(t.err, b.conn.Do(t.Buffer, nil)); err != nil {
		return explained(err)
	}
	return nil
}

func unusable(err error) error {
	if errors.Is(err, unix.EPERM) {
		return netfilter.ErrNoCapability
	}
	return fmt.Errorf("%w: this kernel lacks part of nftables (Linux 5.13 or later, with nat chains and the nat, masq, reject, fib, ct and numgen expressions); try --proxy-mode=iptables: %w", rules.ErrUnusable, err)
}
