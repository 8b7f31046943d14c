package host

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

// ErrNotYet is for a pod that the node has yet to hear from. The node has now asked for it.
var ErrNotYet = errors.New("the node does not know the pod's hardware address yet")

// LinkTo returns the index of the link that all of a pod's packets pass, and no others if there is such a one.
func LinkTo(ip netip.Addr) (int, error) {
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
	return 0, askFor(bridge, ip.AsSlice())
}

// HardwareAddressOf returns the address to which the node sends a pod's frames.
func HardwareAddressOf(ip netip.Addr) (net.HardwareAddr, error) {
	routes, err := netlink.RouteGet(ip.AsSlice())
	if err != nil {
		return nil, fmt.Errorf("finding its route: %w", err)
	}
	nextHop := routes[0].Gw
	if nextHop == nil {
		nextHop = ip.AsSlice()
	}
	neighbours, err := netlink.NeighList(routes[0].LinkIndex, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("finding its hardware address: %w", err)
	}
	for _, neighbour := range neighbours {
		if neighbour.IP.Equal(nextHop) && len(neighbour.HardwareAddr) > 0 {
			return neighbour.HardwareAddr, nil
		}
	}
	return nil, askFor(routes[0].LinkIndex, nextHop)
}

// askFor has the node ask for a neighbour, as it would before it sent a packet there. It always returns an error.
func askFor(link int, ip net.IP) error {
	if err := netlink.NeighSet(&netlink.Neigh{LinkIndex: link, IP: ip, Flags: netlink.NTF_USE}); err != nil {
		return fmt.Errorf("asking for its address: %w", err)
	}
	return ErrNotYet
}

// IsVeth reports whether a link is one end of a veth pair.
func IsVeth(index int) bool {
	link, _ := netlink.LinkByIndex(index) // one that has gone is none
	_, is := link.(*netlink.Veth)
	return is
}
