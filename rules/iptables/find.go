package iptables

import (
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// HasChain reports whether the nat table has a chain, in either variant. It runs no command.
func HasChain(f rules.Family, name string) (bool, error) {
	if found, err := nft.hasChain(f, name); found || err != nil {
		return found, err
	}
	return legacy.hasChain(f, name)
}

// HasChain reports whether the nat table has a chain in the variant that b uses.
func (b *Backend) HasChain(f rules.Family, name string) (bool, error) {
	return b.variant.hasChain(f, name)
}

func (v variant) hasChain(f rules.Family, name string) (bool, error) {
	if v == nft {
		return netfilter.HasChain(f.Netfilter(), nat.String(), name)
	}
	table, err := tool{variant: v, family: f, name: command(f)}.outline(nat.String())
	_, found := table.chains[name]
	return found, err
}
