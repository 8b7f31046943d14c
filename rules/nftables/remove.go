package nftables

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
)

// Remove deletes wakeproxy's tables, and reports whether there were any.
func Remove() (bool, error) { return removeTables(tableName) }

// RemoveKubeProxy does the same for the tables of kube-proxy's nftables mode.
func RemoveKubeProxy() (bool, error) { return removeTables("kube-proxy") }

// removeTables deletes the ip and ip6 tables of a name.
func removeTables(name string) (removed bool, err error) {
	b := &Backend{}
	defer b.hangUp()
	err = b.session(func() error {
		flush := newBatch()
		remove := newBatch()
		flush.table = name
		remove.table = name
		var request netfilter.Buffer
		request.End(request.Begin(netfilter.Nftables(unix.NFT_MSG_GETTABLE), unix.NLM_F_DUMP, unix.NFPROTO_UNSPEC, 0))
		err := b.conn.Do(request, func(m netfilter.Message) {
			for _, f := range families {
				if m.Family() == f.proto && m.Attrs().Get(unix.NFTA_TABLE_NAME).Text() == name {
					flush.flushTable(f)
					remove.deleteTable(f)
					removed = true
				}
			}
		})
		if err == nil {
			err = b.commit(flush)
		}
		if err != nil || !removed {
			return err
		}
		// A packet that is still inside the old rules would find the maps empty, and be refused.
		time.Sleep(50 * time.Millisecond)
		return b.commit(remove)
	})
	switch {
	case errors.Is(err, unix.EPERM):
		return false, unusable(err)
	case !removed && (errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)):
		return false, nil // a kernel without nftables has no tables
	}
	return removed, err
}
