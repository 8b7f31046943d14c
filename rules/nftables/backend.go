// Package nftables installs a rule set over netlink. Services are data: a few shared rules look
// everything up in maps, so neither loading nor a packet's path grows with their number. It must
// not decide anything about a Service.
package nftables

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/node/slots"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/connections"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
	"github.com/wakeproxy/wakeproxy/rules/internal/transaction"
)

// A Backend implements rules.Backend.
type Backend struct {
	monitor *netfilter.Monitor
	queue   queueSupport
	// These say which features the kernel has.
	handshakes, expiry bool
	hash               bool
	stacks             []rules.Family
	timer              *transaction.Timer
	counts             *connections.Collector[rules.Address]
	// auditDue has one slot.
	auditDue chan struct{}
	splitter step.Splitter

	mu         sync.Mutex
	conn       *netfilter.Conn // nil after an error
	closed     bool
	tables     []*table
	affinities map[affinityID]affinity
}

var errClosed = errors.New("the nftables back end is closed")

// New checks, without changing anything, that the kernel takes our rules in these families.
func New(stacks []rules.Family) (*Backend, error) {
	b := &Backend{stacks: stacks, timer: transaction.NewTimer(), auditDue: make(chan struct{}, 1), splitter: step.Splitter{Scheme: scheme}}
	b.counts = connections.NewCollector(b.readCounters, countersOf)
	err := b.session(func() error { return b.detectFeatures(stacks) })
	if err == nil {
		b.monitor, err = netfilter.NewMonitor()
	}
	if err == nil {
		err = b.monitor.Ignore(b.conn.Port())
	}
	if err != nil {
		_ = b.Close()
		return nil, unusable(err)
	}
	return b, nil
}

// Abilities returns those of the back end on a host that has everything.
func Abilities() rules.Abilities {
	return rules.Abilities{
		Families: rules.Families[:], Queue: true, Handshakes: true, Expiry: true, RefuseUnknownPorts: true, DropUnallocated: true,
		LoopbackRelay: true, PreferPrimaryAddress: true, RoundRobin: true, Hash: true,
	}
}

// Abilities implements rules.Backend.
func (b *Backend) Abilities() rules.Abilities {
	abilities := Abilities()
	abilities.Families = b.stacks
	abilities.Queue = b.queue != noQueue
	abilities.Handshakes = b.handshakes
	abilities.Expiry = b.expiry
	abilities.Hash = b.hash
	return abilities
}

// Name implements rules.Backend.
func (b *Backend) Name() string { return "nftables" }

// Collectors returns the back end's metrics, for the caller to register.
func (b *Backend) Collectors() []prometheus.Collector { return append(b.timer.Collectors(), b.counts) }

// Close implements rules.Backend.
func (b *Backend) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.hangUp()
	if b.monitor != nil {
		_ = b.monitor.Close() // Watch may have closed it
	}
	return nil
}

func (b *Backend) hangUp() {
	if b.conn != nil {
		_ = b.conn.Close()
		b.conn = nil
	}
}

// session runs do with the socket to itself. After an error the socket is replaced, since replies
// may be left in it.
func (b *Backend) session(do func() error) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return errClosed
	}
	if b.conn == nil {
		b.conn, err = netfilter.Dial()
		if err == nil && b.monitor != nil {
			err = b.monitor.Ignore(b.conn.Port())
		}
	}
	if err == nil {
		err = do()
	}
	if err != nil {
		b.hangUp()
	}
	return err
}

func (b *Backend) commit(batches ...*batch) error {
	for _, t := range batches {
		if t.err != nil {
			return t.err
		}
		if t.empty() {
			continue
		}
		began := time.Now()
		err := b.conn.Do(t.finish(), nil)
		b.timer.Done(began)
		if err != nil {
			return explained(err)
		}
	}
	return nil
}

func explained(err error) error {
	if refused, ok := errors.AsType[*netfilter.RequestError](err); ok {
		return fmt.Errorf("nftables: %s: %w", describe(refused.Request), err)
	}
	return fmt.Errorf("nftables: %w", err)
}

// Update implements rules.Backend.
func (b *Backend) Update(_ context.Context, changes []rules.Change) error {
	return b.write(b.splitter.Whole(changes), memo{}, changes)
}

// scheme makes a step take about a tenth of a second.
var scheme = step.Scheme{Place: slots.Placed, Turns: slots.Dozen, Weights: step.Weights{Step: 10_000, StickyPort: 80, StickyEndpoint: 2}}

// Steps implements rules.Stepper.
func (b *Backend) Steps(c rules.Change) (steps []func(context.Context) error) {
	groups := b.splitter.Split(c)
	made := memo{}
	for i, swaps := range groups {
		var completed []rules.Change
		if i == len(groups)-1 {
			completed = append(completed, c)
		}
		steps = append(steps, func(context.Context) error { return b.write(swaps, made, completed) })
	}
	return steps
}

// write commits swaps, and then frees the clients whose endpoints have gone in the changes that this completes.
//
// New chains are committed first, while nothing leads to them. A packet keeps the generation of
// rules that it started with but sees the newest elements, so it would find a chain that came in
// the same commit as its element empty, and leave untranslated.
func (b *Backend) write(swaps []step.Swap, made memo, completed []rules.Change) error {
	return b.session(func() error {
		prepare := newBatch()
		main := newBatch()
		for _, t := range b.tables {
			e := t.apply(swaps, made)
			prepare.create(t.family, e.newSets, e.newChains)
			main.deleteElements(t.family, e.oldElements) // an element cannot be overwritten
			main.addElements(t.family, e.newElements)
			main.destroy(t.family, setNames(e.oldSets), chainNames(e.oldChains))
		}
		if err := b.commitTables(prepare, main); err != nil {
			return err
		}
		b.counts.Update(completed...)
		var shrunk []affinity
		for _, c := range completed {
			shrunk = append(shrunk, b.trackAffinity(c)...)
		}
		return b.purgeShrunk(shrunk)
	})
}
