package iptables

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// pollPeriod is how often a table that another program has written to is compared.
	pollPeriod = 2 * time.Second
	// Every so many polls, each legacy table is compared regardless: replacing one rule by
	// another leaves no sign.
	pollsPerFullCheck = 150
)

// A checkLevel is how closely a table is to be looked at. Each includes the one before.
type checkLevel uint32

const (
	noCheck   checkLevel = 0b00
	byOutline checkLevel = 0b01
	inFull    checkLevel = 0b11
)

// Watch implements rules.Backend. Reading a table is costly, so it waits for a sign that another
// program wrote to our chains: a notification in the nft variant, the table's outline in legacy.
func (b *Backend) Watch(ctx context.Context, drifted func(string)) error {
	group, ctx := errgroup.WithContext(ctx)
	if b.monitor != nil {
		group.Go(func() error {
			return b.monitor.Listen(ctx, b.heard, b.checkAllSoon)
		})
	}
	// others has each legacy table's number of entries that are not ours, when it was last intact.
	type place struct {
		family rules.Family
		table  tableID
	}
	others := map[place]int{}
	for poll := 1; pause.For(ctx, pollPeriod); poll++ {
		drift := b.inspect(ctx, func(s *stack, id tableID) checkLevel {
			f := s.stack.Family
			if b.variant == nft {
				return checkLevel(b.dueChecks[f][id].Swap(uint32(noCheck)))
			}
			at := place{f, id}
			before, known := others[at]
			others[at] = legacyEntries(f, id) - s.tables[id].entries()
			if poll%pollsPerFullCheck == 0 {
				return inFull
			}
			if !known || others[at] != before {
				return byOutline
			}
			return noCheck
		})
		if drift != "" {
			clear(others)
			drifted(drift)
		}
	}
	return group.Wait()
}

func (b *Backend) heard(e netfilter.Edit) {
	if e.Chain != "" && !isOurs(e.Chain) && e.Chain != markMasq && !slices.Contains(builtins, e.Chain) {
		return
	}
	for _, f := range rules.Families {
		for _, id := range tableIDs {
			if e.Table == id.String() && e.Family == f.Netfilter() {
				b.dueChecks[f][id].Or(uint32(inFull))
			}
		}
	}
}

// checkAllSoon is for when notifications were missed.
func (b *Backend) checkAllSoon() {
	for _, f := range rules.Families {
		for _, id := range tableIDs {
			b.dueChecks[f][id].Or(uint32(byOutline))
		}
	}
}

// inspect compares the tables that are due with what was installed, and describes a difference.
func (b *Backend) inspect(ctx context.Context, levelOf func(*stack, tableID) checkLevel) string {
	for i := range rules.Families {
		for _, id := range tableIDs {
			if drift := b.inspectTable(ctx, i, id, levelOf); drift != "" {
				return drift
			}
		}
	}
	return ""
}

// inspectTable takes the lock for one table only, as syncs wait for it.
func (b *Backend) inspectTable(ctx context.Context, index int, id tableID, levelOf func(*stack, tableID) checkLevel) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if index >= len(b.stacks) {
		return ""
	}
	s := b.stacks[index]
	if !s.uses(id) {
		return ""
	}
	switch levelOf(s, id) {
	case noCheck:
		return ""
	case byOutline:
		// Another program's commit can disturb the reading, so a difference is checked in full.
		if found, err := s.tool.outline(id.String()); err == nil && s.firstDifference(id, found) == "" {
			return ""
		}
	case inFull:
	}
	found, err := s.tool.save(ctx, id.String())
	if err != nil {
		if ctx.Err() == nil {
			klog.ErrorS(err, "Could not check the rules")
		}
	} else if chain := s.firstDifference(id, found); chain != "" {
		return fmt.Sprintf("another program changed chain %s of %s table %s", chain, s.stack.Family, id)
	}
	return ""
}

func (s *stack) firstDifference(id tableID, found snapshot) (chain string) {
	for _, h := range hooks[id] {
		if !s.isHooked(id, h, found.chains[h.builtin]) {
			return h.builtin
		}
	}
	same := func(a, b string) bool { return found.outline || a == b || normalized(a) == normalized(b) }
	for name, body := range s.tables[id].chains {
		if saved, ok := found.chains[name]; !ok || !slices.EqualFunc(body, saved, same) {
			return name
		}
	}
	return ""
}

// normalized keeps what every version of iptables-save prints alike: addresses, ports and targets.
// Comparing more would have a version with its own spelling rewritten for ever.
func normalized(rule string) string {
	var kept []string
	words := strings.Fields(rule)
	for i := 1; i < len(words); i++ {
		switch words[i-1] {
		case "-s", "-d", "-j", "-g", "--dport", "--to-destination":
			// An IPv6 address has several spellings.
			if p, err := netip.ParsePrefix(words[i]); err == nil && p.Bits() > 0 {
				kept = append(kept, p.String())
			} else if to, toErr := netip.ParseAddrPort(words[i]); toErr == nil {
				kept = append(kept, to.String())
			} else if err != nil {
				kept = append(kept, words[i])
			}
		}
	}
	return strings.Join(kept, " ")
}

// entries returns how many entries our chains take in a legacy table: a head and a tail each.
func (t *table) entries() int { return countRules(t.chains) + 2*len(t.chains) }
