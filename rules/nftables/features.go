package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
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

// detectFeatures tries every kind of object and expression that the layout uses, each feature in a table of its own.
func (b *Backend) detectFeatures(stacks []rules.Family) error {
	trial := trials{batch: newBatch()}
	for _, f := range stacks {
		trial.add(f, feature{hold: rules.Relay})
	}
	required := len(trial.tables)
	family := stacks[0]
	expiry := trial.add(family, feature{expires: time.Unix(1, 0)})
	hash := trial.add(family, feature{balance: rules.SourceHash})
	queues := map[queueSupport]string{}
	handshakes := map[queueSupport]string{}
	for _, way := range []queueSupport{nativeQueue, xtablesQueue} {
		queues[way] = trial.add(family, feature{hold: rules.Packet, queueViaXtables: way == xtablesQueue})
		handshakes[way] = trial.add(family, feature{hold: rules.Packet, queueViaXtables: way == xtablesQueue, handshakeQueue: 1})
	}
	trial.Ack(trial.last)
	refusals, err := b.conn.Try(trial.Buffer)
	if err := errors.Join(trial.err, err); err != nil {
		return explained(err)
	}

	lacks := map[string]bool{}
	for _, refusal := range refusals {
		table := refusal.Request.Attrs().Get(unix.NFTA_TABLE_NAME).Text()
		if !slices.Contains(trial.tables[required:], table) {
			return explained(refusal)
		}
		lacks[table] = true
	}
	b.expiry = !lacks[expiry]
	b.hash = !lacks[hash]
	for _, way := range []queueSupport{nativeQueue, xtablesQueue} {
		if !lacks[queues[way]] {
			b.queue = way
			b.handshakes = !lacks[handshakes[way]]
			break
		}
	}
	return nil
}

// trials are a batch that the kernel checks and then abandons.
type trials struct {
	*batch
	tables []string
	// basic has the text of each rule in the first table. The others leave those out.
	basic map[string]bool
}

// add appends a table with the rules for a feature, and returns its name. Those rules have no hooks, as the kernel
// would drop every queued packet on abandoning one.
func (t *trials) add(f rules.Family, what feature) (table string) {
	ip := f.Loopback().Addr()
	pool := []netip.AddrPort{netip.AddrPortFrom(ip, 1), netip.AddrPortFrom(ip, 2)}
	service := &rules.Service{Ports: []rules.Port{{
		Family: f, Protocol: rules.TCP, Affinity: time.Second, Cluster: pool, Hold: what.hold, MayQueue: true,
		Balancing: &rules.Balancing{Balance: what.balance},
		Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, pool[0]), Route: rules.ToCluster}},
	}}}
	l := newLayout(rules.Node{Mark: 1, HandshakeQueue: what.handshakeQueue, Expires: what.expires}, rules.Stack{Family: f, Unidler: pool[0]}, what.queueViaXtables)
	all := newTable(l).fill([]fragments{scheme.Fragments(service)}, func(element) {})
	tried := map[string]bool{}
	for _, c := range all.chains {
		c.hook = nil
		c.rules = slices.DeleteFunc(slices.Clone(c.rules), func(r piece) bool {
			repeats := tried[r.text] || t.basic[r.text]
			tried[r.text] = true
			return repeats
		})
	}
	if t.basic == nil {
		t.basic = tried
	}
	t.table = fmt.Sprintf("%s-trial-%d", tableName, len(t.tables))
	t.tables = append(t.tables, t.table)
	t.AddTrialChain(l.proto, t.table, "nat")
	t.create(l.family, all.sets, all.chains)
	return t.table
}

func unusable(err error) error {
	if errors.Is(err, unix.EPERM) {
		return netfilter.ErrNoCapability
	}
	return fmt.Errorf("%w: this kernel lacks part of nftables (Linux 5.13 or later, with nat chains and the nat, masq, reject, fib, ct and numgen expressions); try --proxy-mode=iptables: %w", rules.ErrUnusable, err)
}
