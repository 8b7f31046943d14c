package handshake

import (
	"errors"
	"fmt"
	"math/bits"
	"os"

	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

// Obstacle says why this process could not join a connection, or returns nil. The back end knows about the rules.
func Obstacle() error {
	var first, firstOutside, count uint64
	if ids, err := os.ReadFile("/proc/self/uid_map"); err == nil {
		// The kernel drops such a packet, and does not say so.
		if _, _ = fmt.Sscan(string(ids), &first, &firstOutside, &count); count != 1<<32-1 {
			return errors.New("the agent is in a user namespace, where the kernel may refuse to change a queued packet")
		}
	}
	if loose, err := sysctl.Get("net/netfilter/nf_conntrack_tcp_loose"); err == nil && loose == 0 {
		return errors.New("the sysctl net.netfilter.nf_conntrack_tcp_loose is 0")
	}
	return tcp.CanSend()
}

// HostShift returns the window scale of this host's sockets. Pods inherit the sysctls that decide it, and a cluster's
// nodes are mostly alike.
func HostShift() uint8 {
	var least, usual, most uint
	sizes, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_rmem") // without it, the next will do
	_, _ = fmt.Sscan(string(sizes), &least, &usual, &most)
	limit, _ := sysctl.Get("net/core/rmem_max")
	return uint8(min(max(bits.Len(max(most, uint(max(limit, 0))))-16, 0), tcp.MaxShift))
}
