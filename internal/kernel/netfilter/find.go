package netfilter

import (
	"errors"

	"golang.org/x/sys/unix"
)

// HasChain reports whether an nftables table has a chain. A kernel without nftables has none.
func HasChain(family uint8, table, chain string) (found bool, err error) {
	// This is the most that the kernel answers about one chain. Callers poll, so Dial's buffer would be most of an idle agent's garbage.
	conn, err := dialFor(8 << 10)
	if err == nil {
		defer conn.Close()
		found, err = conn.HasChain(family, table, chain)
	}
	if MeansNoNftables(err) {
		return false, nil
	}
	return found, err
}

// MeansNoNftables reports whether an error is what a kernel without nftables answers to any request for it.
func MeansNoNftables(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)
}
