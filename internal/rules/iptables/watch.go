package iptables

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/rules"
)

const (
	// glancePeriod is how often a table that another program has written to is compared.
	glancePeriod = 2 * time.Second
	// Every so many glances, each legacy table is compared regardless: replacing one rule by
	// another leaves no sign.
	glancesPerAudit = 15
)

// Watch implements rules.Backend. Reading a table is costly, so it waits for a sign that another
// program wrote to it: a notification in the nft variant, the number of entries in legacy.
func (b *Backend) Watch(ctx context.Context, damaged func(string)) error {
	group, ctx := errgroup.WithContext(ctx)
	if b.monitor != nil {
		group.Go(func() error {
			return b.monitor.Listen(ctx, func(e netfilter.Edit) {
				b.suspect(func(f rules.Family, id tableID) bool {
					return e.Table == id.String() && e.Family == f.Netfilter()
				})
			}, func() { b.suspect(func(rules.Family, tableID) bool { return true }) })
		})
	}
	// others has each legacy table's number of entries that are not ours, when it was last intact.
	type place struct {
		family rules.Family
		table  tableID
	}
	others := map[place]int{}
	for glance := 1; ; glance++ {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-time.After(glancePeriod):
		}
		damage := b.inspect(ctx, func(s *stack, id tableID) bool {
			f := s.stack.Family
			if b.variant == nft {
				return b.written[f][id].Swap(false)
			}
			at := place{f, id}
			before, known := others[at]
			others[at] = legacyEntries(f, id) - s.tables[id].entries()
			return !known || others[at] != before || glance%glancesPerAudit == 0
		})
		if damage != "" {
			clear(others)
			damaged(damage)
		}
	}
}

func (b *Backend) suspect(is func(rules.Family, tableID) bool) {
	for _, f := range rules.Families {
		for _, id := range tableIDs {
			if is(f, id) {
				b.written[f][id].Store(true)
			}
		}
	}
}

// inspect compares the suspect tables with what was installed, and describes a difference.
func (b *Backend) inspect(ctx context.Context, suspect func(*stack, tableID) bool) string {
	for i := range rules.Families {
		for _, id := range tableIDs {
			if damage := b.inspectTable(ctx, i, id, suspect); damage != "" {
				return damage
			}
		}
	}
	return ""
}

// inspectTable takes the lock for one table only, as syncs wait for it.
func (b *Backend) inspectTable(ctx context.Context, index int, id tableID, suspect func(*stack, tableID) bool) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if index >= len(b.stacks) {
		return ""
	}
	s := b.stacks[index]
	if !s.uses(id) || !suspect(s, id) {
		return ""
	}
	found, err := s.tool.save(ctx, id.String())
	if err != nil {
		if ctx.Err() == nil {
			klog.ErrorS(err, "Could not check the rules")
		}
	} else if chain := s.tables[id].firstDifference(id, found); chain != "" {
		return fmt.Sprintf("another program changed chain %s of %s table %s", chain, s.stack.Family, id)
	}
	return ""
}

func (t *table) firstDifference(id tableID, found listing) (chain string) {
	for _, h := range hooks[id] {
		if !h.in(found[h.builtin]) {
			return h.builtin
		}
	}
	for name, body := range t.chains {
		if saved, ok := found[name]; !ok || !slices.EqualFunc(body, saved, func(a, b string) bool { return a == b || essence(a) == essence(b) }) {
			return name
		}
	}
	return ""
}

// essence keeps what every version of iptables-save prints alike: addresses, ports and targets.
// Comparing more would have a version with its own spelling rewritten for ever.
func essence(rule string) string {
	var kept []string
	words := strings.Fields(rule)
	for i := 1; i < len(words); i++ {
		switch words[i-1] {
		case "-s", "-d", "-j", "--dport", "--to-destination":
			if !strings.HasSuffix(words[i], "/0") {
				kept = append(kept, words[i])
			}
		}
	}
	return strings.Join(kept, " ")
}

// entries returns how many entries our chains take in a legacy table: a head and a tail each.
func (t *table) entries() int { return countRules(t.chains) + 2*len(t.chains) }

// legacyEntries returns the number of entries in a legacy table, or 0 if it cannot be had.
func legacyEntries(f rules.Family, id tableID) int {
	const getInfo, entriesAt = 64, 76 // IPT_SO_GET_INFO, and num_entries in struct ipt_getinfo
	domain, level := unix.AF_INET, unix.SOL_IP
	if f == rules.IPv6 {
		domain, level = unix.AF_INET6, unix.SOL_IPV6
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	var info [84]byte
	copy(info[:], id.String())
	size := uint32(len(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), getInfo, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return int(binary.NativeEndian.Uint32(info[entriesAt:]))
}
