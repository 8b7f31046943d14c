package netfilter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dial(t *testing.T) *Conn {
	c, err := Dial()
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// create returns a transaction that makes a table, and chains in it. A name that is repeated is refused.
func create(table string, chains ...string) (b Buffer) {
	b.BeginBatch()
	last := b.Begin(Nftables(unix.NFT_MSG_NEWTABLE), unix.NLM_F_CREATE, unix.NFPROTO_IPV4, 0)
	b.Text(unix.NFTA_TABLE_NAME, table)
	b.End(last)
	for _, name := range chains {
		last = b.Begin(Nftables(unix.NFT_MSG_NEWCHAIN), unix.NLM_F_CREATE|unix.NLM_F_EXCL, unix.NFPROTO_IPV4, 0)
		b.Text(unix.NFTA_CHAIN_TABLE, table)
		b.Text(unix.NFTA_CHAIN_NAME, name)
		b.End(last)
	}
	b.EndBatch(last)
	return b
}

var tables int

func newTableName() string {
	tables++
	return fmt.Sprint("table", tables)
}

func chainsOf(t *testing.T, c *Conn, table string) (names []string) {
	t.Helper()
	must(t, c.Dump(unix.NFT_MSG_GETCHAIN, unix.NFPROTO_IPV4, table, "", func(a Attrs) {
		names = append(names, a.Get(unix.NFTA_CHAIN_NAME).Text())
	}))
	return names
}

func TestADumpOfManyRepliesHasOneTable(t *testing.T) {
	c := dial(t)
	var want []string
	for i := range 2000 {
		want = append(want, fmt.Sprint("chain", i))
	}
	table := newTableName()
	must(t, c.Do(create(table, want...), nil))
	must(t, c.Do(create(newTableName(), "other"), nil))
	if got := chainsOf(t, c, table); !slices.Equal(got, want) {
		t.Errorf("it has %d chains, want %d", len(got), len(want))
	}
}

func TestARefusalNamesItsRequestAndLeavesTheSocketUsable(t *testing.T) {
	c := dial(t)
	table := newTableName()
	err := c.Do(create(table, "a", "b", "b", "a", "c"), nil)
	refusal, ok := errors.AsType[*RequestError](err)
	if !ok || !errors.Is(err, unix.EEXIST) || refusal.Request.Attrs().Get(unix.NFTA_CHAIN_NAME).Text() != "b" {
		t.Fatalf("got %#v", err)
	}
	if got := chainsOf(t, c, table); len(got) > 0 {
		t.Errorf("the refused transaction left %v", got)
	}
	must(t, c.Do(create(table, "a"), nil))
}

func TestAMonitorHearsOnlyOthers(t *testing.T) {
	own := dial(t)
	other := dial(t)
	monitor, err := NewMonitor()
	must(t, err)
	must(t, monitor.Ignore(own.Port()))
	table := newTableName()
	must(t, own.Do(create(table, "own"), nil))
	must(t, monitor.Without(func() error { return other.Do(create(table, "unheard"), nil) }))
	must(t, other.Do(create(table, "heard"), nil))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var edits []Edit
	must(t, monitor.Listen(ctx, func(e Edit) {
		if e.Chain != "" {
			edits = append(edits, e)
			cancel()
		}
	}, func() { t.Error("it lost some") }))
	if want := []Edit{{other.Port(), unix.NFPROTO_IPV4, table, "heard"}}; !slices.Equal(edits, want) {
		t.Errorf("got %v, want %v", edits, want)
	}
}

func TestATrialOfABaseChainLeavesNothing(t *testing.T) {
	c := dial(t)
	must(t, c.TryNATChain(unix.NFPROTO_IPV4))
	if left, err := c.Table(unix.NFPROTO_IPV4, trialTable); left.Exists || err != nil {
		t.Errorf("the table is left: %v, %v", left, err)
	}
	// This is what a kernel without the module says of nat.
	if err := c.tryBaseChain(unix.NFPROTO_IPV4, "absent"); !errors.Is(err, unix.ENOENT) {
		t.Errorf("a type that does not exist gave %v", err)
	}
}
