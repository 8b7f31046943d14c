// Package resend gives the kernel a packet again, as if it came once more by the link that it first came by.
// So it meets the same rules with the same source, interface and mark, and passes no NetworkPolicy by. A raw
// socket would make it the node's own, which most policies let in. It must not decide what is sent again.
//
// Only traffic control can put a packet into another link's receive path. The filter for that is on a link
// of our own, which exists only during a call, and has no carrier.
package resend

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

const (
	linkName, peerName = "wakeproxy0", "wakeproxy1"
	// MaxLength is that of the longest packet that can be sent.
	MaxLength = 1500
)

// A Packet is a whole IP packet, and how it came.
type Packet struct {
	netfilter.Arrival
	Bytes []byte
	// TransportAt is where its TCP or UDP header begins, and ChecksumAt where that has its checksum.
	TransportAt, ChecksumAt uint16
}

// A Sender must be closed. There can be one at a time on a host.
type Sender struct {
	socket int
	link   netlink.Link
	// target is the link that the filter leads to, or 0.
	target int
}

// Open needs the capabilities NET_ADMIN and NET_RAW, and a kernel with veth, clsact, u32 and mirred.
func Open() (*Sender, error) {
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a packet socket, which needs the capability NET_RAW: %w", err)
	}
	s := &Sender{socket: socket, link: &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: linkName, TxQLen: -1, Flags: net.FlagUp}, PeerName: peerName}}
	_, err = Remove()
	if err == nil {
		err = unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1)
	}
	if err == nil {
		err = netlink.LinkAdd(s.link)
	}
	if err == nil {
		err = netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: s.link.Attrs().Index, Parent: netlink.HANDLE_CLSACT}})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("making the link %s: %w", linkName, err), s.Close())
	}
	return s, nil
}

// Close removes the link.
func (s *Sender) Close() error {
	_, err := Remove()
	return errors.Join(err, unix.Close(s.socket))
}

// Remove removes the link that a process which was killed may have left, and reports whether there was one.
func Remove() (bool, error) {
	link, err := netlink.LinkByName(linkName)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, netlink.LinkDel(link)
}

// Send returns once the kernel has the packet.
func (s *Sender) Send(p Packet) error {
	device, err := netlink.LinkByIndex(p.Device)
	if err != nil {
		return fmt.Errorf("finding the link that a packet came by: %w", err)
	}
	if len(p.Bytes) > device.Attrs().MTU || device.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
		return fmt.Errorf("the link %s is down, or the packet came in fragments", device.Attrs().Name)
	}
	target := p.Device
	if p.BridgePort != 0 {
		target = p.BridgePort
	}
	if err := s.leadTo(target); err != nil {
		return fmt.Errorf("redirecting to the link %s: %w", device.Attrs().Name, err)
	}
	if err := unix.SetsockoptInt(s.socket, unix.SOL_SOCKET, unix.SO_MARK, int(p.Mark)); err != nil {
		return err
	}
	etherType := binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP)
	if p.Bytes[0]>>4 == 6 {
		etherType = binary.BigEndian.AppendUint16(nil, unix.ETH_P_IPV6)
	}
	frame := slices.Concat(p.offloadHeader(), etherAddress(device.Attrs().HardwareAddr), etherAddress(p.Sender), etherType, p.Bytes)
	return unix.Sendto(s.socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: s.link.Attrs().Index, Protocol: binary.NativeEndian.Uint16(etherType)})
}

func (s *Sender) leadTo(target int) error {
	if target == s.target {
		return nil
	}
	redirect := netlink.NewMirredAction(target)
	redirect.MirredAction = netlink.TCA_INGRESS_REDIR
	attrs := netlink.FilterAttrs{LinkIndex: s.link.Attrs().Index, Parent: netlink.HANDLE_MIN_EGRESS, Priority: 1, Protocol: unix.ETH_P_ALL}
	if s.target != 0 {
		if err := netlink.FilterDel(&netlink.U32{FilterAttrs: attrs}); err != nil {
			return err
		}
	}
	s.target = 0
	if err := netlink.FilterAdd(&netlink.U32{FilterAttrs: attrs, Actions: []netlink.Action{redirect}}); err != nil {
		return err
	}
	s.target = target
	return nil
}

// etherAddress returns zeros for a link that is not Ethernet, where nothing reads them.
func etherAddress(a net.HardwareAddr) []byte {
	var address [6]byte
	copy(address[:], a)
	return address[:]
}

// offloadHeader returns a struct virtio_net_hdr, by which a checksum that was left to a device still is.
func (p Packet) offloadHeader() []byte {
	const etherHeaderLength = 14
	header := make([]byte, 10)
	if p.LacksChecksum {
		header[0] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
		binary.NativeEndian.PutUint16(header[6:], etherHeaderLength+p.TransportAt)
		binary.NativeEndian.PutUint16(header[8:], p.ChecksumAt)
	}
	return header
}
