// Package iptables installs a rule set with iptables-restore, in either variant. It names only the
// chains that changed, and touches no rule of another program. It must not decide anything about a
// Service.
package iptables

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/connections"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// A Backend implements rules.Backend.
type Backend struct {
	tools       map[rules.Family]tool
	variant     variant
	monitor     *netfilter.Monitor // of the nft variant
	abilities   rules.Abilities
	metrics     *metrics
	connections *connections.Collector[counterID]
	splitter    step.Splitter
	// counts is set if the kernel has packet counters.
	counts bool
	// dueChecks has the check that each table is due in the nft variant, from notifications.
	dueChecks [len(rules.Families)][len(tableIDs)]atomic.Uint32

	mu sync.Mutex
	// stacks is nil while the kernel's state is unknown.
	stacks []*stack
}

// A stack is what is installed in one family.
type stack struct {
	layout
	tool    tool
	metrics *metrics
	tables  [len(tableIDs)]*table
}

// New finds the commands for these families. A missing one is an exec.ErrNotFound. An error that is not rules.ErrUnusable may pass.
func New(ctx context.Context, families []rules.Family, mayQueue bool) (*Backend, error) {
	b := &Backend{tools: map[rules.Family]tool{}, variant: chooseVariant(), abilities: Abilities(), metrics: newMetrics()}
	b.splitter.Scheme = scheme
	b.abilities.Families = families
	b.abilities.Queue = false
	b.abilities.Handshakes = false
	b.abilities.Expiry = false
	// The legacy variant replaces the whole table at any Service's change, and every turn then starts again.
	b.abilities.RoundRobin = b.variant == nft
	b.connections = connections.NewCollector(b.readCounters, countersOf)
	for _, f := range families {
		t, err := findTool(b.variant, f)
		if err != nil {
			return nil, err
		}
		if err := t.checkNATTable(); err != nil {
			return nil, err
		}
		if b.variant == nft {
			// A process's first netlink socket has its ID as its port.
			t.started = func(pid int) { _ = b.monitor.Ignore(uint32(pid)) }
		}
		t.timer = b.metrics.timer
		b.tools[f] = t
	}
	if b.variant == nft {
		var err error
		b.monitor, err = netfilter.NewMonitor()
		if err != nil {
			return nil, fmt.Errorf("%w: iptables needs the capability CAP_NET_ADMIN: %w", rules.ErrUnusable, err)
		}
	}
	err := b.tryCounting(ctx, b.tools[families[0]])
	if err == nil && mayQueue {
		err = b.tryHolding(ctx, b.tools[families[0]])
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	klog.InfoS("Using iptables", "variant", b.variant, "clientsPerEndpointWithAffinity", recentListSize())
	return b, nil
}

func (b *Backend) tryCounting(ctx context.Context, t tool) (err error) {
	if makeCounters() == nil {
		b.counts, err = t.takes(ctx, filter, invalidDropped.match()+"-j RETURN")
	}
	if err == nil && !b.counts {
		klog.InfoS("Warning: this kernel lacks nfacct, so the metrics kubeproxy_iptables_*_packets_total count nothing")
	}
	return err
}

func (b *Backend) tryHolding(ctx context.Context, t tool) (err error) {
	b.abilities.Queue, err = t.takes(ctx, raw, atMost(rate.Queued)+"-j NFQUEUE")
	if err == nil && b.abilities.Queue {
		b.abilities.Handshakes, err = t.takes(ctx, raw, hasLabel(naming.QueuedLabel)+intoWaitingZone)
	}
	if err == nil && b.abilities.Handshakes {
		b.abilities.Handshakes, err = t.takes(ctx, mangle, "-m recent --rcheck -j RETURN")
	}
	if err == nil {
		b.abilities.Expiry, err = t.takes(ctx, nat, from(time.Now())+"-j RETURN")
	}
	return err
}

// takes reports whether the kernel has what a rule needs. Replace removes the chain that it leaves.
func (t tool) takes(ctx context.Context, id tableID, rule string) (bool, error) {
	err := t.restore(ctx, id.String(), edit{write: listing{prefix + "TRIAL": {rule}}})
	if errors.Is(err, rules.ErrUnusable) || errors.Is(err, errLocked) {
		return false, err
	}
	return err == nil, nil
}

// Abilities returns those of the back end on a host that has everything.
func Abilities() rules.Abilities {
	return rules.Abilities{Families: rules.Families[:], Queue: true, Handshakes: true, Expiry: true, DropInvalid: true, LoopbackNodePorts: true, RoundRobin: true}
}

// Abilities implements rules.Backend.
func (b *Backend) Abilities() rules.Abilities { return b.abilities }

// Name implements rules.Backend.
func (b *Backend) Name() string { return "iptables" }

// Collectors returns the back end's metrics, for the caller to register.
func (b *Backend) Collectors() []prometheus.Collector {
	return append(b.metrics.timer.Collectors(), b.metrics.ownedRules, b.metrics.writtenRules, counterCollector{}, b.connections)
}

// Close implements rules.Backend.
func (b *Backend) Close() error {
	if b.monitor != nil {
		_ = b.monitor.Close() // Watch may have closed it
	}
	return nil
}

// Replace implements rules.Backend.
func (b *Backend) Replace(ctx context.Context, set *rules.Set) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.monitor == nil {
		return b.replace(ctx, set)
	}
	defer b.checkAllSoon() // whoever wrote meanwhile went unheard
	return b.monitor.Without(func() error { return b.replace(ctx, set) })
}

func (b *Backend) replace(ctx context.Context, set *rules.Set) error {
	b.stacks = nil
	b.splitter.Forget()
	b.connections.Replace(set)
	if set.Empty() {
		_, err := remove(ctx, map[variant]selection{b.variant: isOurs})
		return err
	}
	if b.counts { // whoever removed the rules may have removed them too
		if err := makeCounters(); err != nil {
			return err
		}
	}
	var stacks []*stack
	for _, settings := range set.Node.Stacks {
		s := &stack{layout: layout{set.Node, settings, b.counts}, tool: b.tools[settings.Family], metrics: b.metrics}
		stacks = append(stacks, s)
		// The order is that of Update, for the same reasons.
		for _, id := range []tableID{nat, filter, mangle, raw} {
			s.tables[id] = s.fullTable(id, set)
			if err := s.rewrite(ctx, id); err != nil {
				return err
			}
		}
	}
	b.stacks = stacks
	return nil
}

// rewrite makes one table hold our chains, and no others with our prefix.
func (s *stack) rewrite(ctx context.Context, id tableID) error {
	if !s.uses(id) {
		_, err := s.tool.removeChains(ctx, id.String(), isOurs)
		return err
	}
	found, err := s.tool.save(ctx, id.String())
	if err != nil {
		return err
	}
	if !s.stack.LoopbackNodePorts {
		s.tool.closeLoopback(found)
	}
	e := edit{write: sparingCounters(s.tables[id].chains, found)}
	for name := range found.chains {
		if _, wanted := s.tables[id].chains[name]; isOurs(name) && !wanted {
			e.remove = append(e.remove, name)
		}
	}
	if err := s.commit(ctx, id, e); err != nil {
		return err
	}
	for _, h := range hooks[id] {
		if err := s.ensure(ctx, id, h, found.chains[h.builtin]); err != nil {
			return fmt.Errorf("adding a jump to %s %s: %w", id, h.builtin, err)
		}
	}
	if id == filter && s.stack.LoopbackNodePorts {
		if err := sysctl.Set(sysctl.RouteLocalnet, 1); err != nil {
			klog.ErrorS(err, "NodePorts will not work on localhost")
		}
	}
	return nil
}

func (s *stack) commit(ctx context.Context, id tableID, e edit) error {
	err := s.tool.restore(ctx, id.String(), e)
	if err == nil && !e.empty() {
		s.measure(id, e)
	}
	return err
}

func isOurs(chain string) bool { return strings.HasPrefix(chain, prefix) }

// Update implements rules.Backend.
func (b *Backend) Update(ctx context.Context, changes []rules.Change) error {
	b.connections.Update(changes...)
	return b.write(ctx, b.splitter.Whole(changes), memo{})
}

// scheme makes a step take a few tenths of a second. The kernel finds a recent list by a linear search.
var scheme = step.Scheme{Weights: step.Weights{Step: 4000, StickyEndpoint: 40}}

// Steps implements rules.Stepper. The legacy variant has none, as it replaces the whole table at any change.
func (b *Backend) Steps(c rules.Change) (steps []func(context.Context) error) {
	if b.variant == legacy {
		return nil
	}
	b.connections.Update(c)
	made := memo{}
	for _, swaps := range b.splitter.Split(c) {
		steps = append(steps, func(ctx context.Context) error { return b.write(ctx, swaps, made) })
	}
	return steps
}

// write commits the tables one by one. A queue rule comes before the endpoints go and goes after they have
// come, so that no packet is refused between. Filter follows nat so that a new Service is not
// refused either, except that it must already let by an address that is its own endpoint.
func (b *Backend) write(ctx context.Context, swaps []step.Swap, made memo) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	rawFirst, rawLast := partition(swaps, func(u step.Fragment) bool { return u.Port.Hold != rules.NoHold })
	filterFirst, filterLast := partition(swaps, func(u step.Fragment) bool {
		return leadsToItself(*u.Frontend, u.Port.Cluster) || leadsToItself(*u.Frontend, u.Port.Local)
	})
	for _, s := range b.stacks {
		for _, next := range []struct {
			id    tableID
			swaps []step.Swap
		}{{raw, rawFirst}, {filter, filterFirst}, {nat, swaps}, {mangle, swaps}, {filter, filterLast}, {raw, rawLast}} {
			var old, now part
			for _, swap := range next.swaps {
				s.fragment(&old, next.id, swap.Old, made)
				s.fragment(&now, next.id, swap.New, made)
			}
			if err := s.commit(ctx, next.id, s.tables[next.id].replace(old, now)); err != nil {
				b.stacks = nil
				return err
			}
		}
	}
	return nil
}

// partition separates the swaps that lead to such a frontend.
func partition(swaps []step.Swap, such func(step.Fragment) bool) (with, without []step.Swap) {
	for _, s := range swaps {
		if s.New.Kind == step.Frontend && such(s.New) {
			with = append(with, s)
		} else {
			without = append(without, s)
		}
	}
	return with, without
}
