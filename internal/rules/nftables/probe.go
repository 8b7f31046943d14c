package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/rules"
)

type queueSupport uint8

const (
	noQueue queueSupport = iota
	nativeQueue
	xtablesQueue
)

// CanQueue reports whether the kernel can hold packets.
func (b *Backend) CanQueue() bool { return b.queue != noQueue }

// probe tries every kind of object and expression that the layout uses.
func (b *Backend) probe(stacks []rules.Family) error {
	for _, f := range stacks {
		if err := b.try(f, rules.Relay, false); err != nil {
			return err
		}
	}
	if b.try(stacks[0], rules.Packet, false) == nil {
		b.queue = nativeQueue
	} else if b.try(stacks[0], rules.Packet, true) == nil {
		b.queue = xtablesQueue
	}
	return nil
}

// try sends a batch without its end, which the kernel checks and then abandons. The batch has a
// table of its own and no hooks: abandoning a hook would drop every packet that anyone has queued.
func (b *Backend) try(f rules.Family, hold rules.Hold, queueViaXtables bool) error {
	ip := f.Loopback().Addr()
	pool := []netip.AddrPort{netip.AddrPortFrom(ip, 1)}
	service := &rules.Service{Ports: []rules.Port{{
		Family: f, Protocol: rules.TCP, Affinity: time.Second, Cluster: pool, Hold: hold, MayQueue: true,
		Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, pool[0]), Route: rules.ToCluster}},
	}}}
	l := newLayout(rules.Node{Mark: 1}, rules.Stack{Family: f, Unidler: pool[0]}, queueViaXtables)
	all := newTable(l).fill([]*rules.Service{service}, func(element) {})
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

// ErrNoCapability is a rules.ErrUnusable that no other back end would escape.
var ErrNoCapability = fmt.Errorf("%w: the capability CAP_NET_ADMIN is missing; run as root, or add NET_ADMIN to the container", rules.ErrUnusable)

func unusable(err error) error {
	if errors.Is(err, unix.EPERM) {
		return ErrNoCapability
	}
	return fmt.Errorf("%w: this kernel lacks part of nftables (Linux 5.13 or later, with the nat, masq, reject, fib, ct and numgen expressions); try --proxy-mode=iptables: %w", rules.ErrUnusable, err)
}

// Remove deletes wakeproxy's tables, and reports whether there were any.
func Remove() (bool, error) { return RemoveTables(tableName) }

// RemoveTables deletes the ip and ip6 tables of a name, and reports whether there were any.
func RemoveTables(name string) (removed bool, err error) {
	b := &Backend{}
	defer b.hangUp()
	err = b.session(func() error {
		t := newBatch()
		t.table = name
		var request netfilter.Buffer
		request.End(request.Begin(netfilter.Nftables(unix.NFT_MSG_GETTABLE), unix.NLM_F_DUMP, unix.NFPROTO_UNSPEC, 0))
		err := b.conn.Do(request, func(m netfilter.Message) {
			for _, f := range families {
				if m.Family() == f.proto && m.Attrs().Get(unix.NFTA_TABLE_NAME).Text() == name {
					t.deleteTable(f)
					removed = true
				}
			}
		})
		if err != nil {
			return err
		}
		return b.commit(t)
	})
	switch {
	case errors.Is(err, unix.EPERM):
		return false, unusable(err)
	case !removed && (errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)):
		return false, nil // a kernel without nftables has no tables
	}
	return removed, err
}
