package netfilter

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Dump passes on each nftables rule or set of a table, or the elements of one set. What does not exist has none.
// The kernel keeps its place in these by counting within the table, so commits to other tables do not disturb it.
func (c *Conn) Dump(kind int, family uint8, table, set string, each func(Attrs)) error {
	_, err := c.dump(kind, family, table, set, each)
	return err
}

// dump also reports whether anyone committed between two parts of the reply.
func (c *Conn) dump(kind int, family uint8, table, set string, each func(Attrs)) (interrupted bool, err error) {
	request := requestFor(kind, unix.NLM_F_DUMP, family, table, unix.NFTA_SET_ELEM_LIST_SET, set)
	c.interrupted = false
	err = c.Do(request, func(m Message) {
		if m.Attrs().Get(unix.NFTA_TABLE_NAME).Text() == table { // chains come for every table
			each(m.Attrs())
		}
	})
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return c.interrupted, err
}

// A Chain is what a listing tells of one.
type Chain struct {
	// Bound is set for one that is part of a rule, and goes with it.
	Bound bool
}

// maxChainDumps bounds the tries for a listing that no commit interrupts.
const maxChainDumps = 4

// Chains returns the chains of a table by name. It may miss some, and a dump of the rules does not.
//
// The kernel keeps its place by counting the chains of every table, so when another program deletes some of its
// own, the listing skips as many of ours. One that is marked as interrupted is read again, and the result is all
// that any try found. But a commit that was already under way when a listing began leaves no mark.
func (c *Conn) Chains(family uint8, table string) (map[string]Chain, error) {
	const attrFlags, bound = 10, 4
	chains := map[string]Chain{}
	for range maxChainDumps {
		interrupted, err := c.dump(unix.NFT_MSG_GETCHAIN, family, table, "", func(a Attrs) {
			chains[a.Get(unix.NFTA_CHAIN_NAME).Text()] = Chain{Bound: a.Get(attrFlags).Uint()&bound != 0}
		})
		if err != nil || !interrupted {
			return chains, err
		}
	}
	return chains, nil
}

// HasTable asks for one table by name, which unlike a listing no commit can disturb.
func (c *Conn) HasTable(family uint8, table string) (bool, error) {
	return c.has(unix.NFT_MSG_GETTABLE, family, table, "")
}

// HasChain does the same for a chain.
func (c *Conn) HasChain(family uint8, table, chain string) (bool, error) {
	return c.has(unix.NFT_MSG_GETCHAIN, family, table, chain)
}

func (c *Conn) has(kind int, family uint8, table, chain string) (bool, error) {
	request := requestFor(kind, unix.NLM_F_ACK, family, table, unix.NFTA_CHAIN_NAME, chain)
	err := c.Do(request, nil)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// requestFor asks about a table or, unless name is "", about one object in it.
func requestFor(kind int, flags uint16, family uint8, table string, nameAttr uint16, name string) (request Buffer) {
	start := request.Begin(Nftables(kind), flags, family, 0)
	request.Text(unix.NFTA_TABLE_NAME, table)
	if name != "" {
		request.Text(nameAttr, name)
	}
	request.End(start)
	return request
}
