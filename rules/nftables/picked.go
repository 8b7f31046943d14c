package nftables

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// pickedMemory is a little longer than a Linux client goes on repeating a segment that has no answer. That need not be
// a SYN, as conntrack also picks up a connection in its middle.
const pickedMemory = 16 * time.Minute

// pickedEndpoints returns the set of those to which the node has lately sent a new TCP connection. Its size is far
// above the pods of any cluster.
func pickedEndpoints(f *family) *set {
	return &set{name: "picked-endpoints", kind: recentSet, key: tuple{f.daddr()}, size: 1 << 20}
}

// notePicked returns the rule that fills that set, for a chain that sees connections after their translation.
func (l *layout) notePicked(to sink) piece {
	picked := pickedEndpoints(l.family)
	to.set(picked)
	return rule(protocolIs(rules.TCP), translated, note(picked, pickedMemory))
}

// PickedSince reports whether the node may have translated a TCP connection to an IP since a time, and so lately that
// its client could still be waiting for an answer. It may be called from any goroutine.
func (b *Backend) PickedSince(ip netip.Addr, since time.Time) (picked bool) {
	f := families[rules.FamilyOf(ip)]
	err := b.session(func() error {
		listed, err := b.get(f, element{set: pickedEndpoints(f), address: rules.Address{IP: ip}})
		if listed != nil {
			left := milliseconds(listed.Get(unix.NFTA_SET_ELEM_EXPIRATION))
			picked = time.Now().Add(left - pickedMemory).After(since)
		}
		return err
	})
	return picked || err != nil
}
