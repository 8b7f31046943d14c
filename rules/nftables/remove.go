package nftables

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	kubeProxyTable = "kube-proxy"
	// markerChain is an empty chain in kube-proxy's table. Calico uses nftables only while that table has a
	// chain, and restarts into another data plane when it has none.
	markerChain = "replaced-by-wakeproxy"
)

// packetTime is how long maps outlast the rules that named them. A packet that is still inside those would
// find them empty, and be refused.
const packetTime = 50 * time.Millisecond

// Remove deletes wakeproxy's tables, and reports whether there were any.
func Remove() (bool, error) {
	return inEachFamily(func(b *Backend, f *family) (bool, error) {
		if err := b.unmark(f); err != nil {
			return false, err
		}
		return b.removeTable(f, tableName, nil)
	})
}

// RemoveKubeProxy does the same for the tables of kube-proxy's nftables mode.
func RemoveKubeProxy() (bool, error) {
	return inEachFamily(func(b *Backend, f *family) (bool, error) { return b.removeTable(f, kubeProxyTable, nil) })
}

// EmptyKubeProxy deletes all that kube-proxy's tables have, and reports whether they had anything. It leaves
// those that exist as MarkKubeProxy makes them, in the same transaction.
func EmptyKubeProxy() (bool, error) {
	return inEachFamily(func(b *Backend, f *family) (bool, error) {
		hasRules := false
		if err := b.conn.Dump(unix.NFT_MSG_GETRULE, f.proto, kubeProxyTable, "", func(netfilter.Attrs) { hasRules = true }); err != nil {
			return false, err
		}
		if marked, err := b.conn.HasChain(f.proto, kubeProxyTable, markerChain); err != nil || marked && !hasRules {
			return false, err
		}
		return b.removeTable(f, kubeProxyTable, func(t *batch) { t.mark(f) })
	})
}

// MarkKubeProxy makes sure that kube-proxy's tables exist and have a chain, by which other programs tell that the
// node's proxy uses nftables. Remove takes that back.
func MarkKubeProxy(stacks []rules.Family) error {
	b := &Backend{}
	defer b.hangUp()
	return b.session(func() error {
		t := newBatch()
		t.table = kubeProxyTable
		for _, f := range stacks {
			t.mark(families[f])
		}
		return b.commit(t)
	})
}

func (t *batch) mark(f *family) {
	t.addTable(f)
	t.addChain(f, &chain{name: markerChain})
}

// unmark leaves the table if kube-proxy has come back to it.
func (b *Backend) unmark(f *family) error {
	if marked, err := b.conn.HasChain(f.proto, kubeProxyTable, markerChain); !marked {
		return err
	}
	t := newBatch()
	t.table = kubeProxyTable
	t.deleteChain(f, markerChain)
	if err := b.commit(t); err != nil {
		return err
	}
	t = newBatch()
	t.table = kubeProxyTable
	t.message(f, unix.NFT_MSG_DELTABLE, unix.NLM_F_NONREC, func() {})
	if err := b.commit(t); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return nil
}

func (b *Backend) removeTables() error {
	for _, f := range b.stacks {
		if _, err := b.removeTable(families[f], tableName, nil); err != nil {
			return err
		}
	}
	return nil
}

// removeTable deletes a table if it exists. then, unless it is nil, adds to that transaction.
func (b *Backend) removeTable(f *family, name string, then func(*batch)) (removed bool, err error) {
	if exists, err := b.conn.HasTable(f.proto, name); !exists {
		return false, err
	}
	flush := newBatch()
	flush.table = name
	flush.flushTable(f)
	if err := b.commit(flush); err != nil {
		return true, err
	}
	time.Sleep(packetTime)
	remove := newBatch()
	remove.table = name
	remove.deleteTable(f)
	if then != nil {
		then(remove)
	}
	return true, b.commit(remove)
}

// inEachFamily runs a removal, and reports whether it found anything in some family.
func inEachFamily(remove func(*Backend, *family) (bool, error)) (removed bool, err error) {
	b := &Backend{}
	defer b.hangUp()
	err = b.session(func() error {
		for _, f := range families {
			found, err := remove(b, f)
			removed = removed || found
			if err != nil {
				return err
			}
		}
		return nil
	})
	switch {
	case errors.Is(err, unix.EPERM):
		return false, unusable(err)
	case !removed && netfilter.MeansNoNftables(err):
		return false, nil // a kernel without nftables has no tables
	}
	return removed, err
}
