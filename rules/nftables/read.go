package nftables

import (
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

// list finds what a table has. It misses no chain that has a rule: to make that one again would double its
// rules, and to overlook it would keep the sets that it names from being deleted.
func (b *Backend) list(f *family) (contents, error) {
	found := contents{map[string]bool{}, map[string]bool{}}
	chains, err := b.conn.Chains(f.proto, tableName)
	if err != nil {
		return found, fmt.Errorf("nftables: listing the chains of table %s %s: %w", f.name, tableName, err)
	}
	if err := b.findSkipped(f, chains); err != nil {
		return found, err
	}
	for name, c := range chains {
		if !c.Bound {
			found.chains[name] = true
		}
	}
	return found, b.dump(f, unix.NFT_MSG_GETSET, "", func(a netfilter.Attrs) {
		if a.Get(unix.NFTA_SET_FLAGS).Uint()&unix.NFT_SET_ANONYMOUS == 0 {
			found.sets[a.Get(unix.NFTA_SET_NAME).Text()] = true
		}
	})
}

// findSkipped adds to a listing the chains that have a rule.
func (b *Backend) findSkipped(f *family, chains map[string]netfilter.Chain) error {
	return b.dump(f, unix.NFT_MSG_GETRULE, "", func(a netfilter.Attrs) {
		name := a.Get(unix.NFTA_RULE_CHAIN).Text()
		if _, listed := chains[name]; !listed {
			chains[name] = netfilter.Chain{}
		}
	})
}
