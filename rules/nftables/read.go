package nftables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
)

func (b *Backend) dump(f *family, kind int, set string, each func(netfilter.Attrs)) error {
	if err := b.conn.Dump(kind, f.proto, tableName, set, each); err != nil {
		return fmt.Errorf("nftables: reading table %s %s: %w", f.name, tableName, err)
	}
	return nil
}

// contents are the names in a table. Anonymous objects go with their rules, and are left out.
type contents struct{ sets, chains map[string]bool }

func (b *Backend) list(f *family, into *contents) error {
	const chainFlags, boundChain = 10, 4
	collect := func(names map[string]bool, name, flags uint16, anonymous uint64) func(netfilter.Attrs) {
		return func(a netfilter.Attrs) {
			if a.Get(flags).Uint()&anonymous == 0 {
				names[a.Get(name).Text()] = true
			}
		}
	}
	*into = contents{map[string]bool{}, map[string]bool{}}
	return errors.Join(
		b.dump(f, unix.NFT_MSG_GETCHAIN, "", collect(into.chains, unix.NFTA_CHAIN_NAME, chainFlags, boundChain)),
		b.dump(f, unix.NFT_MSG_GETSET, "", collect(into.sets, unix.NFTA_SET_NAME, unix.NFTA_SET_FLAGS, unix.NFT_SET_ANONYMOUS)))
}
