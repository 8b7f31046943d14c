package nftables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

func (b *Backend) dump(f *family, kind int, set string, each func(netfilter.Attrs)) error {
	if err := b.conn.Dump(kind, f.proto, tableName, set, each); err != nil {
		return fmt.Errorf("nftables: reading table %s %s: %w", f.name, tableName, err)
	}
	return nil
}

// get returns the kernel's element with the key of e, or nil if it has none.
func (b *Backend) get(f *family, e element) (listed netfilter.Attrs, err error) {
	var request netfilter.Buffer
	start := request.Begin(netfilter.Nftables(unix.NFT_MSG_GETSETELEM), unix.NLM_F_ACK, f.proto, 0)
	request.Text(unix.NFTA_SET_ELEM_LIST_TABLE, tableName)
	request.Text(unix.NFTA_SET_ELEM_LIST_SET, e.set.name)
	list := request.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	e.encode(&request, keyOnly)
	request.Close(list)
	request.End(start)
	err = b.conn.Do(request, func(m netfilter.Message) {
		listed = slices.Clone(m.Attrs().Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Get(unix.NFTA_LIST_ELEM))
	})
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	return listed, err
}

func milliseconds(value netfilter.Attrs) time.Duration {
	return time.Duration(value.Uint()) * time.Millisecond
}

// contents are what a table has, apart from elements. Anonymous objects go with their rules, and are left out.
type contents struct {
	state  netfilter.TableState
	sets   map[string]definition
	chains map[string]netfilter.Chain
	// seals has those of each chain's rules, joined.
	seals map[string]string
}

// list finds what a table has. It misses no chain that has a rule: to make that one again would double its
// rules, and to overlook it would keep the sets that it names from being deleted.
func (b *Backend) list(f *family) (found contents, err error) {
	found.state, err = b.conn.Table(f.proto, tableName)
	if err == nil {
		found.chains, err = b.conn.Chains(f.proto, tableName)
	}
	if err == nil {
		found.seals, err = b.readSeals(f)
	}
	if err == nil {
		err = b.findSkipped(f, found)
	}
	if err != nil {
		return found, fmt.Errorf("nftables: listing the chains of table %s %s: %w", f.name, tableName, err)
	}
	for name, c := range found.chains {
		if c.Bound {
			delete(found.chains, name)
		}
	}
	found.sets = map[string]definition{}
	return found, b.dump(f, unix.NFT_MSG_GETSET, "", func(a netfilter.Attrs) {
		if d := definitionIn(a); d.flags&unix.NFT_SET_ANONYMOUS == 0 {
			found.sets[a.Get(unix.NFTA_SET_NAME).Text()] = d
		}
	})
}

func (b *Backend) readSeals(f *family) (map[string]string, error) {
	seals := map[string]string{}
	return seals, b.conn.Dump(unix.NFT_MSG_GETRULE, f.proto, tableName, "", func(a netfilter.Attrs) {
		seal := string(a.Get(unix.NFTA_RULE_USERDATA))
		if seal == "" {
			seal = "none"
		}
		seals[a.Get(unix.NFTA_RULE_CHAIN).Text()] += seal
	})
}

// findSkipped adds to a listing the chains that have a rule.
func (b *Backend) findSkipped(f *family, found contents) error {
	for name := range found.seals {
		if _, listed := found.chains[name]; listed {
			continue
		}
		c, exists, err := b.conn.Chain(f.proto, tableName, name)
		if err != nil {
			return err
		}
		if exists {
			found.chains[name] = c
		}
	}
	return nil
}

// isLive reports whether packets meet any of the table's rules.
func (c contents) isLive() bool {
	for name, found := range c.chains {
		if found.Hook != nil && c.seals[name] != "" {
			return true
		}
	}
	return false
}

// InstalledIPs returns the IPs that the kernel's rules serve, whoever has written those.
func (b *Backend) InstalledIPs(context.Context) (ips []netip.Addr, err error) {
	addresses := map[rules.Address]uint64{}
	err = b.session(func() error {
		for _, f := range b.stacks {
			l := newLayout(rules.Node{}, rules.Stack{Family: f}, false)
			if err := l.readSet(b.conn, l.addresses.frontends, addresses); err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
		return nil
	})
	for a := range addresses {
		ips = append(ips, a.IP)
	}
	return ips, err
}
