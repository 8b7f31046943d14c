package netfilter

import "golang.org/x/sys/unix"

const trialTable = "wakeproxy-trial"

// Try has the kernel check a batch that lacks its end, and so changes nothing. It returns every refusal. To abandon
// a batch takes the kernel some milliseconds, whatever its size, so one batch should have all that is to be tried.
func (c *Conn) Try(unfinished Buffer) ([]*RequestError, error) { return c.exchange(unfinished, nil) }

// TryNATChain has the kernel check a base chain of the type nat, which is a module of its own, and changes nothing.
func (c *Conn) TryNATChain(family uint8) error { return c.tryBaseChain(family, "nat") }

func (c *Conn) tryBaseChain(family uint8, kind string) error {
	var b Buffer
	b.BeginBatch()
	b.Ack(b.AddTrialChain(family, trialTable, kind))
	return c.Do(b, nil)
}

// AddTrialChain appends a table with one base chain, and returns where the last message starts. The table is dormant,
// so no hook is added and taken away again, which would drop every packet that anyone has queued.
func (b *Buffer) AddTrialChain(family uint8, table, kind string) (last int) {
	start := b.Begin(Nftables(unix.NFT_MSG_NEWTABLE), unix.NLM_F_CREATE, family, 0)
	b.Text(unix.NFTA_TABLE_NAME, table)
	b.Uint32(unix.NFTA_TABLE_FLAGS, unix.NFT_TABLE_F_DORMANT)
	b.End(start)
	start = b.Begin(Nftables(unix.NFT_MSG_NEWCHAIN), unix.NLM_F_CREATE, family, 0)
	b.Text(unix.NFTA_CHAIN_TABLE, table)
	b.Text(unix.NFTA_CHAIN_NAME, kind)
	hook := b.Open(unix.NFTA_CHAIN_HOOK)
	b.Uint32(unix.NFTA_HOOK_HOOKNUM, unix.NF_INET_PRE_ROUTING)
	b.Uint32(unix.NFTA_HOOK_PRIORITY, 0)
	b.Close(hook)
	b.Text(unix.NFTA_CHAIN_TYPE, kind)
	b.End(start)
	return start
}
