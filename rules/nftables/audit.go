package nftables

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
)

const (
	// auditPause lets the kernel finish growing its hash tables, which it does after the commit.
	auditPause = 200 * time.Millisecond
	auditRetry = 5 * time.Second
	// maxCounts bounds the counts of something that we keep changing, and so can never compare.
	maxCounts = 10
	// allRules stands for a set's name, in the census of a table's rules.
	allRules = ""
)

// A census is how many elements a set has, or how many rules a table has.
type census struct {
	count int
	// edits shows whether it has changed between two readings.
	edits int
}

func (t *table) countIn(name string, delta int) {
	c := t.census[name]
	t.census[name] = census{c.count + delta, c.edits + 1}
}

// A subject is one thing to count.
type subject struct {
	table *table
	name  string
}

func (s subject) String() string {
	if s.name == allRules {
		return fmt.Sprintf("the rules of table %s %s", s.table.name, tableName)
	}
	return fmt.Sprintf("the elements of %s in table %s %s", s.name, s.table.name, tableName)
}

func (b *Backend) askForAudit() {
	select {
	case b.auditDue <- struct{}{}:
	default:
	}
}

// audit counts what the tables have whenever it is asked to, until ctx ends. It has a socket of its own and holds
// up no sync, as a large set takes seconds to read.
func (b *Backend) audit(ctx context.Context, drifted func(string)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.auditDue:
		}
		start := time.Now()
		drift, err := b.findDrift(ctx)
		if err != nil {
			klog.ErrorS(err, "Could not check the rules; trying again")
			pause.For(ctx, auditRetry)
			b.askForAudit()
		}
		if drift != "" {
			drifted(drift)
			continue
		}
		pause.For(ctx, 4*time.Since(start))
	}
}

// findDrift believes a wrong count only when it gets the same one twice running. A listing skips and repeats
// elements while their set is being resized, but not the same ones each time.
func (b *Backend) findDrift(ctx context.Context) (string, error) {
	conn, err := netfilter.Dial()
	if err != nil {
		return "", err
	}
	defer conn.Close()
	const noCount = -1
	lastCounts := map[subject]int{}
	for _, s := range b.subjects() {
		lastCounts[s] = noCount
		if s.name != allRules {
			continue
		}
		disabled, err := isDisabled(conn, s.table)
		if err != nil {
			return "", err
		}
		if _, current := b.censusOf(s); current && disabled {
			return fmt.Sprintf("another program disabled table %s %s during a large write", s.table.name, tableName), nil
		}
	}
	for round := 0; round < maxCounts && len(lastCounts) > 0 && pause.For(ctx, auditPause); round++ {
		for s, last := range lastCounts {
			want, _ := b.censusOf(s)
			found, err := s.count(conn)
			if err != nil || ctx.Err() != nil {
				return "", err
			}
			after, current := b.censusOf(s)
			switch {
			case !current || found == want.count:
				delete(lastCounts, s)
			case after != want:
				lastCounts[s] = noCount
			case found == last:
				return fmt.Sprintf("another program changed %s during a large write: there are %d, not %d", s, found, want.count), nil
			default:
				lastCounts[s] = found
			}
		}
	}
	return "", nil
}

// isDisabled finds what no count shows: a table that is dormant, or a chain whose policy is to drop.
func isDisabled(conn *netfilter.Conn, t *table) (bool, error) {
	state, err := conn.Table(t.proto, tableName)
	if err != nil || !state.Awake {
		return true, err
	}
	chains, err := conn.Chains(t.proto, tableName)
	for _, c := range chains {
		if c.Drops {
			return true, nil
		}
	}
	return false, err
}

// subjects leaves out the sets that packets fill.
func (b *Backend) subjects() (all []subject) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, t := range b.tables {
		all = append(all, subject{t, allRules})
		for name := range t.sets {
			if !t.dynamic[name] {
				all = append(all, subject{t, name})
			}
		}
	}
	return all
}

// censusOf also reports whether the subject's table is still the one that is installed.
func (b *Backend) censusOf(s subject) (c census, current bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, t := range b.tables {
		current = current || t == s.table
	}
	return s.table.census[s.name], current
}

func (s subject) count(conn *netfilter.Conn) (n int, err error) {
	if s.name == allRules {
		err = conn.Dump(unix.NFT_MSG_GETRULE, s.table.proto, tableName, "", func(netfilter.Attrs) { n++ })
		return n, err
	}
	keys := map[string]bool{}
	err = conn.Dump(unix.NFT_MSG_GETSETELEM, s.table.proto, tableName, s.name, func(list netfilter.Attrs) {
		for _, e := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			keys[string(e.Get(unix.NFTA_SET_ELEM_KEY))] = true
		}
	})
	return len(keys), err
}
