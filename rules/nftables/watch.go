package nftables

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
)

// Watch implements rules.Backend.
func (b *Backend) Watch(ctx context.Context, damaged func(string)) error {
	return b.monitor.Listen(ctx, func(e netfilter.Edit) {
		if e.Table == tableName && (e.Family == unix.NFPROTO_IPV4 || e.Family == unix.NFPROTO_IPV6) {
			damaged("another program changed table " + tableName)
		}
	}, func() { damaged("too many nftables changes at once to tell whose they were") })
}

// largeWrite is the size of a batch, in bytes, from which it is not worth being notified of it.
const largeWrite = 64 << 10

// commitTables commits what brings the kernel to b.tables. A large write goes unwatched, so if
// anyone else has committed meanwhile, the tables are counted.
func (b *Backend) commitTables(prepare, main *batch) error {
	if len(prepare.Buffer)+len(main.Buffer) < largeWrite {
		return b.commit(prepare, main)
	}
	expected, err := b.generation()
	for _, t := range []*batch{prepare, main} {
		if !t.empty() {
			expected++
		}
	}
	if err == nil {
		err = b.monitor.Without(func() error { return b.commit(prepare, main) })
	}
	if err != nil {
		return err
	}
	if now, err := b.generation(); err != nil || now == expected {
		return err
	}
	for _, t := range b.tables {
		if found, err := b.measure(t); err != nil {
			return err
		} else if found != t.size {
			return fmt.Errorf("nftables: another program changed table %s %s as it was written: it has %+v, not %+v", t.name, tableName, found, t.size)
		}
	}
	return nil
}

// generation returns the number that each commit raises.
func (b *Backend) generation() (n uint64, err error) {
	var request netfilter.Buffer
	request.End(request.Begin(netfilter.Nftables(unix.NFT_MSG_GETGEN), unix.NLM_F_ACK, unix.NFPROTO_UNSPEC, 0))
	err = b.conn.Do(request, func(m netfilter.Message) { n = m.Attrs().Get(unix.NFTA_GEN_ID).Uint() })
	return n, err
}

// measure counts what a table has in the kernel, apart from affinity.
func (b *Backend) measure(t *table) (found size, err error) {
	err = b.dump(t.family, unix.NFT_MSG_GETRULE, "", func(netfilter.Attrs) { found.rules++ })
	for name := range t.sets {
		if _, dynamic := b.affinities[affinityID{t.family, name}]; dynamic {
			continue
		}
		// A set that is still being resized can repeat elements.
		keys := map[string]bool{}
		err = errors.Join(err, b.dump(t.family, unix.NFT_MSG_GETSETELEM, name, func(list netfilter.Attrs) {
			for _, e := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				keys[string(e.Get(unix.NFTA_SET_ELEM_KEY))] = true
			}
		}))
		found.elements += len(keys)
	}
	return found, err
}
