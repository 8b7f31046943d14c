package netfilter

import "golang.org/x/sys/unix"

const trialTable = "wakeproxy-trial"

// TryNATChain has the kernel check a base chain of the type nat, which is a module of its own, and changes nothing.
// The batch lacks its end, so it is abandoned. The table is dormant, so no hook is added and taken away again,
// which would drop every packet that anyone has queued.
func (c *Conn) TryNATChain(family uint8) error { return c.tryBaseChain(family, "nat") }

func (c *Conn) tryBaseChain(family uint8, kind string) error {
	var b Buffer
	b.BeginBatch()
	start := b.Begin(Nftables(unix.NFT_MSG_NEWTABLE), unix.NLM_F_CREATE, family, 0)
	b.Text(unix.NFTA_TABLE_NAME, trialTable)
	b.Uint32(unix.NFTA_TABLE_FLAGS, unix.NFT_TABLE_F_DORMANT)
	b.End(start)
	start = b.Begin(Nftables(unix.NFT_MSG_NEWCHAIN), unix.NLM_F_CREATE|unix.NLM_F_ACK, family, 0)
	b.Text(unix.NFTA_CHAIN_TABLE, trialTable)
	b.Text(unix.NFTA_CHAIN_NAME, kind)
	hook := b.Open(unix.NFTA_CHAIN_HOOK)
	b.Uint32(unix.NFTA_HOOK_HOOKNUM, unix.NF_INET_PRE_ROUTING)
	b.Uint32(unix.NFTA_HOOK_PRIORITY, 0)
	b.Close(hook)
	b.Text(unix.NFTA_CHAIN_TYPE, kind)
	b.End(start)
	return c.Do(b, nil)
}
