package tap

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// everyLink is the index for a pod on the host's network.
const everyLink = 0

// errNotYet is for a pod behind a bridge, which the node has yet to hear from.
var errNotYet = errors.New("the bridge does not know the pod's address yet")

// linkTo returns the index of the link that all of a pod's packets pass, and no others if there is such a one.
func linkTo(ip netip.Addr) (int, error) {
	routes, err := netlink.RouteGet(ip.AsSlice())
	if err != nil {
		return 0, fmt.Errorf("finding its route: %w", err)
	}
	if routes[0].Type == unix.RTN_LOCAL {
		return everyLink, nil
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return 0, fmt.Errorf("finding its link: %w", err)
	}
	if _, bridged := link.(*netlink.Bridge); bridged {
		return portTo(link.Attrs().Index, ip)
	}
	return link.Attrs().Index, nil
}

// portTo returns the port of a bridge that a pod is behind. The bridge's own link does not see one pod talk to another.
func portTo(bridge int, ip netip.Addr) (int, error) {
	neighbours, err1 := netlink.NeighList(bridge, netlink.FAMILY_ALL)
	learned, err2 := netlink.NeighList(0, unix.AF_BRIDGE)
	if err := errors.Join(err1, err2); err != nil {
		return 0, fmt.Errorf("finding its port on the bridge: %w", err)
	}
	for _, neighbour := range neighbours {
		if !neighbour.IP.Equal(ip.AsSlice()) {
			continue
		}
		for _, entry := range learned {
			if entry.MasterIndex == bridge && bytes.Equal(entry.HardwareAddr, neighbour.HardwareAddr) {
				return entry.LinkIndex, nil
			}
		}
	}
	// This has the node ask for the address, as it would before it sent a packet there.
	asking := &netlink.Neigh{LinkIndex: bridge, IP: net.IP(ip.AsSlice()), Flags: netlink.NTF_USE}
	if err := netlink.NeighSet(asking); err != nil {
		return 0, fmt.Errorf("asking for its address: %w", err)
	}
	return 0, errNotYet
}
