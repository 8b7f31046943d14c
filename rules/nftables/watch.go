package nftables

import (
	"context"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
)

// Watch implements rules.Backend.
func (b *Backend) Watch(ctx context.Context, damaged func(string)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		b.audit(ctx, damaged)
		return nil
	})
	group.Go(func() error {
		return b.monitor.Listen(ctx, func(e netfilter.Edit) {
			if e.Table == tableName && (e.Family == unix.NFPROTO_IPV4 || e.Family == unix.NFPROTO_IPV6) {
				damaged("another program changed table " + tableName)
			}
		}, func() { damaged("too many nftables changes at once to tell whose they were") })
	})
	return group.Wait()
}

// largeWrite is the size of a batch, in bytes, from which it is not worth being notified of it.
const largeWrite = 64 << 10

// commitTables commits what brings the kernel to b.tables. A large write goes unwatched, so if
// anyone else has committed meanwhile, it asks for an audit.
func (b *Backend) commitTables(prepare, main *batch) error {
	if len(prepare.Buffer)+len(main.Buffer) < largeWrite {
		return b.commit(prepare, main)
	}
	expected, err := b.generation()
	if err != nil {
		return err
	}
	for _, t := range []*batch{prepare, main} {
		if !t.empty() {
			expected++
		}
	}
	if err := b.monitor.Without(func() error { return b.commit(prepare, main) }); err != nil {
		return err
	}
	now, err := b.generation()
	if err == nil && now != expected {
		b.askForAudit()
	}
	return err
}

// generation returns the number that each commit raises.
func (b *Backend) generation() (n uint64, err error) {
	var request netfilter.Buffer
	request.End(request.Begin(netfilter.Nftables(unix.NFT_MSG_GETGEN), unix.NLM_F_ACK, unix.NFPROTO_UNSPEC, 0))
	err = b.conn.Do(request, func(m netfilter.Message) { n = m.Attrs().Get(unix.NFTA_GEN_ID).Uint() })
	return n, err
}
