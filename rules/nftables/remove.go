package nftables

import (
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Remove deletes wakeproxy's tables, and reports whether there were any.
func Remove() (bool, error) {
	return netfilter.RemoveInEachFamily(func(c *netfilter.Conn, family uint8) (bool, error) { return c.RemoveTable(family, tableName) })
}

// removeUnwanted deletes the table of each family in which a set has no rules. An earlier agent may have served more.
func (b *Backend) removeUnwanted(set *rules.Set) error {
	for _, f := range rules.Families {
		if set.Node.Stack(f) != nil && !set.Empty() {
			continue
		}
		if _, err := b.conn.RemoveTable(f.Netfilter(), tableName); err != nil {
			return err
		}
	}
	return nil
}
