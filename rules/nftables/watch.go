package nftables

import (
	"context"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// Watch implements rules.Backend.
func (b *Backend) Watch(ctx context.Context, drifted func(string)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		b.audit(ctx, drifted)
		return nil
	})
	group.Go(func() error {
		return b.monitor.Listen(ctx, func(e netfilter.Edit) {
			if e.Table == tableName && (e.Family == unix.NFPROTO_IPV4 || e.Family == unix.NFPROTO_IPV6) {
				drifted("another program changed table " + tableName)
			}
		}, func() { drifted("too many nftables changes at once to tell whose they were") })
	})
	return group.Wait()
}

// largeWrite is the size of a batch, in bytes, from which it is not worth being notified of it.
const largeWrite = 64 << 10

// commitTables commits what brings the kernel to b.tables. A large write goes unwatched, so if
// anyone else has committed meanwhile, it asks for an audit.
func (b *Backend) commitTables(batches ...*batch) error {
	size := 0
	for _, t := range batches {
		size += len(t.Buffer)
	}
	if size < largeWrite {
		return b.commit(batches...)
	}
	expected, err := b.conn.Generation()
	if err != nil {
		return err
	}
	for _, t := range batches {
		if !t.empty() {
			expected++
		}
	}
	if err := b.monitor.Without(func() error { return b.commit(batches...) }); err != nil {
		return err
	}
	now, err := b.conn.Generation()
	if err == nil && now != expected {
		b.askForAudit()
	}
	return err
}
