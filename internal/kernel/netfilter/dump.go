package netfilter

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Dump passes on each nftables rule or set of a table or, given a name, the rules of one chain or the elements of one set.
// What does not exist has none.
// The kernel keeps its place in these by counting within the table, so commits to other tables do not disturb it.
func (c *Conn) Dump(kind int, family uint8, table, name string, each func(Attrs)) error {
	_, err := c.dump(kind, family, table, name, each)
	return err
}

// dump also reports whether anyone committed between two parts of the reply.
func (c *Conn) dump(kind int, family uint8, table, name string, each func(Attrs)) (interrupted bool, err error) {
	var b Buffer
	b.request(kind, unix.NLM_F_DUMP, family, table, unix.NFTA_SET_ELEM_LIST_SET, name) // NFTA_RULE_CHAIN is the same number
	c.interrupted = false
	err = c.Do(b, func(m Message) {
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
	// Hook is nil for one that only other chains lead to.
	Hook *Hook
	// Drops is set if that is its policy.
	Drops bool
}

// A Hook is where packets enter a chain.
type Hook struct {
	Type     string
	Number   uint32
	Priority int32
}

func chainIn(a Attrs) Chain {
	const attrFlags, bound, drop = 10, 4, 0
	c := Chain{Bound: a.Get(attrFlags).Uint()&bound != 0}
	if hook := a.Get(unix.NFTA_CHAIN_HOOK); hook != nil {
		c.Hook = &Hook{
			Type:     a.Get(unix.NFTA_CHAIN_TYPE).Text(),
			Number:   uint32(hook.Get(unix.NFTA_HOOK_HOOKNUM).Uint()),
			Priority: int32(hook.Get(unix.NFTA_HOOK_PRIORITY).Uint()),
		}
		c.Drops = a.Get(unix.NFTA_CHAIN_POLICY).Uint() == drop
	}
	return c
}

// maxChainDumps bounds the tries for a listing that no commit interrupts.
const maxChainDumps = 4

// Chains returns the chains of a table by name. It may miss some, and a dump of the rules does not.
//
// The kernel keeps its place by counting the chains of every table, so when another program deletes some of its
// own, the listing skips as many of ours. One that is marked as interrupted is read again, and the result is all
// that any try found. But a commit that was already under way when a listing began leaves no mark.
func (c *Conn) Chains(family uint8, table string) (map[string]Chain, error) {
	chains := map[string]Chain{}
	for range maxChainDumps {
		interrupted, err := c.dump(unix.NFT_MSG_GETCHAIN, family, table, "", func(a Attrs) {
			chains[a.Get(unix.NFTA_CHAIN_NAME).Text()] = chainIn(a)
		})
		if err != nil || !interrupted {
			return chains, err
		}
	}
	return chains, nil
}

// A TableState is what the kernel says of a table.
type TableState struct {
	Exists bool
	// Awake is set if it exists and is not dormant.
	Awake bool
}

// Table asks for one table by name, which unlike a listing no commit can disturb.
func (c *Conn) Table(family uint8, table string) (state TableState, err error) {
	state.Exists, err = c.get(unix.NFT_MSG_GETTABLE, family, table, "", func(m Message) {
		state.Awake = m.Attrs().Get(unix.NFTA_TABLE_FLAGS).Uint()&unix.NFT_TABLE_F_DORMANT == 0
	})
	return state, err
}

// HasChain asks for one chain by name.
func (c *Conn) HasChain(family uint8, table, chain string) (bool, error) {
	_, exists, err := c.Chain(family, table, chain)
	return exists, err
}

// Chain is HasChain, with what a listing would tell.
func (c *Conn) Chain(family uint8, table, name string) (chain Chain, exists bool, err error) {
	exists, err = c.get(unix.NFT_MSG_GETCHAIN, family, table, name, func(m Message) { chain = chainIn(m.Attrs()) })
	return chain, exists, err
}

func (c *Conn) get(kind int, family uint8, table, chain string, read func(Message)) (exists bool, err error) {
	var b Buffer
	b.request(kind, unix.NLM_F_ACK, family, table, unix.NFTA_CHAIN_NAME, chain)
	err = c.Do(b, read)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// request appends a message about a table or, unless name is "", about one object in it.
func (b *Buffer) request(kind int, flags uint16, family uint8, table string, nameAttr uint16, name string) (start int) {
	start = b.Begin(Nftables(kind), flags, family, 0)
	b.Text(unix.NFTA_TABLE_NAME, table)
	if name != "" {
		b.Text(nameAttr, name)
	}
	b.End(start)
	return start
}

// Generation returns the number that each commit in the namespace raises.
func (c *Conn) Generation() (n uint64, err error) {
	var request Buffer
	request.End(request.Begin(Nftables(unix.NFT_MSG_GETGEN), unix.NLM_F_ACK, unix.NFPROTO_UNSPEC, 0))
	err = c.Do(request, func(m Message) { n = m.Attrs().Get(unix.NFTA_GEN_ID).Uint() })
	return n, err
}
