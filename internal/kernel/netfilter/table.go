package netfilter

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// PacketTime is how long maps outlast the rules that named them. A packet that is still inside those would
// find them empty, and be refused.
const PacketTime = 50 * time.Millisecond

// ErrNoCapability is a rules.ErrUnusable that no other back end would escape.
var ErrNoCapability = fmt.Errorf("%w: the capability CAP_NET_ADMIN is missing; run as root, or add NET_ADMIN to the container", rules.ErrUnusable)

// A tableRequest is about a whole table or, unless chain is "", about one chain of it.
type tableRequest struct {
	kind  int
	flags uint16
	chain string
}

func addChain(name string) []tableRequest {
	return []tableRequest{{unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, ""}, {unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, name}}
}

func (c *Conn) commit(family uint8, table string, requests ...tableRequest) error {
	var b Buffer
	var last int
	b.BeginBatch()
	for _, r := range requests {
		last = b.request(r.kind, r.flags, family, table, unix.NFTA_CHAIN_NAME, r.chain)
	}
	b.EndBatch(last)
	if err := c.Do(b, nil); err != nil {
		return fmt.Errorf("nftables: changing table %s: %w", table, err)
	}
	return nil
}

// AddChain makes sure that a table exists and has a chain.
func (c *Conn) AddChain(family uint8, table, chain string) error {
	return c.commit(family, table, addChain(chain)...)
}

// RemoveChain takes that back. It leaves a table that has anything else.
func (c *Conn) RemoveChain(family uint8, table, chain string) error {
	if exists, err := c.HasChain(family, table, chain); !exists {
		return err
	}
	if err := c.commit(family, table, tableRequest{kind: unix.NFT_MSG_DELCHAIN, chain: chain}); err != nil {
		return err
	}
	err := c.commit(family, table, tableRequest{kind: unix.NFT_MSG_DELTABLE, flags: unix.NLM_F_NONREC})
	if errors.Is(err, unix.EBUSY) {
		return nil
	}
	return err
}

// RemoveTable deletes a table, and reports whether it existed.
func (c *Conn) RemoveTable(family uint8, table string) (bool, error) {
	return c.removeTable(family, table)
}

// EmptyTable does the same, and in that transaction makes it again with one empty chain.
func (c *Conn) EmptyTable(family uint8, table, chain string) (bool, error) {
	return c.removeTable(family, table, addChain(chain)...)
}

func (c *Conn) removeTable(family uint8, table string, then ...tableRequest) (bool, error) {
	if state, err := c.Table(family, table); !state.Exists {
		return false, err
	}
	if err := c.commit(family, table, tableRequest{kind: unix.NFT_MSG_DELRULE}); err != nil {
		return true, err
	}
	time.Sleep(PacketTime)
	return true, c.commit(family, table, append([]tableRequest{{kind: unix.NFT_MSG_DELTABLE}}, then...)...)
}

// RemoveInEachFamily runs a removal, and reports whether it found anything. A kernel without nftables has nothing.
func RemoveInEachFamily(remove func(c *Conn, family uint8) (bool, error)) (removed bool, err error) {
	conn, err := Dial()
	if err == nil {
		defer conn.Close()
	}
	for i := 0; i < len(rules.Families) && err == nil; i++ {
		var found bool
		found, err = remove(conn, rules.Families[i].Netfilter())
		removed = removed || found
	}
	switch {
	case errors.Is(err, unix.EPERM):
		return false, ErrNoCapability
	case !removed && MeansNoNftables(err):
		return false, nil
	}
	return removed, err
}
