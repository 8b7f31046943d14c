package usage

import (
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
)

const (
	// kubeletPort is where kubelet listens. Its probes have the same owner as that socket.
	kubeletPort = 10250
	// longestProbe is how long a connection with kubelet's owner passes for a probe. Other programs can have that
	// owner too, as the API server of k3s does.
	longestProbe = time.Minute
)

// nodeSockets says who has each of the node's own connections open.
type nodeSockets struct {
	// owners is keyed by the local and the remote address.
	owners   map[[2]netip.AddrPort]host.Owner
	kubelets []host.Owner
}

// readNodeSockets returns nil if the kernel does not list them.
func readNodeSockets() *nodeSockets {
	all, err := host.Sockets()
	if err != nil {
		klog.V(2).InfoS("Some of kubelet's probes will count as use", "err", err)
		return nil
	}
	return indexSockets(all)
}

func indexSockets(all []host.Socket) *nodeSockets {
	n := &nodeSockets{owners: map[[2]netip.AddrPort]host.Owner{}}
	for _, s := range all {
		if !s.Listens {
			n.owners[[2]netip.AddrPort{s.Local, s.Remote}] = s.Owner
		} else if s.Local.Port() == kubeletPort {
			n.kubelets = append(n.kubelets, s.Owner)
		}
	}
	return n
}

// isProbe judges a flow from the node to its own pod, which conntrack has had as established for some time.
//
// Such a flow may have no socket. A gRPC probe often closes with data unread, which sends a reset. If the pod has yet to
// acknowledge the last bytes before that reset, conntrack leaves the entry established for five minutes.
func (n *nodeSockets) isProbe(f conntrack.Flow, age time.Duration) bool {
	if n == nil {
		return false
	}
	owner, isOpen := n.owners[[2]netip.AddrPort{f.Client, f.Server}]
	return !isOpen || age <= longestProbe && slices.Contains(n.kubelets, owner)
}
