package iptables

import (
	"context"
	"net/netip"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// HasChain reports whether a table has a chain, in either variant. It runs no command.
func HasChain(f rules.Family, table, name string) (bool, error) {
	if found, err := nft.hasChain(f, table, name); found || err != nil {
		return found, err
	}
	return legacy.hasChain(f, table, name)
}

// HasChain reports whether the nat table has a chain in the variant that b uses.
func (b *Backend) HasChain(f rules.Family, name string) (bool, error) {
	return b.variant.hasChain(f, nat.String(), name)
}

func (v variant) hasChain(f rules.Family, table, name string) (bool, error) {
	if v == nft {
		return netfilter.HasChain(f.Netfilter(), table, name)
	}
	outline, err := tool{variant: v, family: f, name: command(f)}.outline(table)
	_, found := outline.chains[name]
	return found, err
}

// InstalledIPs returns the IPs that the kernel's rules serve, whoever has written those.
func (b *Backend) InstalledIPs(ctx context.Context) (ips []netip.Addr, err error) {
	for _, t := range b.tools {
		found, err := t.save(ctx, filter.String())
		if err != nil {
			return nil, err
		}
		for name, body := range found.chains {
			for _, rule := range body {
				_, rest, _ := strings.Cut(rule, "-d ")
				destination, _, _ := strings.Cut(rest, " ")
				if p, err := netip.ParsePrefix(destination); err == nil && p.IsSingleIP() && strings.HasPrefix(name, addressRoot) {
					ips = append(ips, p.Addr())
				}
			}
		}
	}
	return ips, nil
}
