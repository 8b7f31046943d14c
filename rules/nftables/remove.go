package nftables

import "github.com/wakeproxy/wakeproxy/internal/netfilter"

// Remove deletes wakeproxy's tables, and reports whether there were any.
func Remove() (bool, error) {
	return netfilter.RemoveInEachFamily(func(c *netfilter.Conn, family uint8) (bool, error) { return c.RemoveTable(family, tableName) })
}

func (b *Backend) removeTables() error {
	for _, f := range b.stacks {
		if _, err := b.conn.RemoveTable(f.Netfilter(), tableName); err != nil {
			return err
		}
	}
	return nil
}
