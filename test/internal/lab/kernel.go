package lab

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// Flows returns the host's conntrack table, as the conntrack tool prints it.
func (h *Host) Flows(t T) string {
	Need(t, "conntrack")
	return h.Run(t, "conntrack", "-L", "-f", "ipv4") + h.Run(t, "conntrack", "-L", "-f", "ipv6")
}

// LostSYNs returns how many times the host has had to send a SYN again.
func (h *Host) LostSYNs(t T) int {
	lines := strings.Split(h.Read(t, "/proc/thread-self/net/netstat"), "\n")
	n, err := strconv.Atoi(strings.Fields(lines[1])[slices.Index(strings.Fields(lines[0]), "TCPSynRetrans")])
	Must(t, err)
	return n
}

// LostSYNsOfClients counts only those of the lab's clients, to other addresses than localhost. A node also makes
// connections that no proxy serves: its proxy's own, and polls of a metrics port that is just being opened.
func (h *Host) LostSYNsOfClients() int { return int(h.resentSYNs.Load()) }

// WatchNFTables returns a function that counts the objects written to nftables from now on.
func WatchNFTables(t T, h *Host) func() int {
	var monitor *netfilter.Monitor
	var err error
	h.Do(func() { monitor, err = netfilter.NewMonitor() })
	Must(t, err)
	ctx, stop := context.WithCancel(context.Background())
	t.Cleanup(stop)
	var edits atomic.Int64
	go func() {
		_ = monitor.Listen(ctx, func(netfilter.Edit) { edits.Add(1) }, func() { edits.Add(1 << 30) })
	}()
	return func() int { return int(edits.Load()) }
}

// NeedLargeTransactions skips a test in a user namespace, unless the machine's limit on a socket's
// buffer has been raised.
func NeedLargeTransactions(t T) {
	t.Helper()
	var limit int
	_, _ = fmt.Sscan(Self().Read(t, "/proc/sys/net/core/wmem_max"), &limit)
	if inUserNamespace(t) && limit < 32<<20 {
		lacks(t, "a large transaction needs root, or sysctl net.core.wmem_max=33554432")
	}
}
