package tcp

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// sendBuffer leaves room beside the answers to forged addresses, which wait for a neighbour that does not exist.
const sendBuffer = 16 << 20

// A Sender sends segments from any address, through the node's rules. It opens a family's socket when it first needs that.
type Sender struct {
	// Mark is put on each packet.
	Mark uint32
	// sockets is keyed by domain.
	sockets map[int]int
}

// CanSend says why this process could not use a Sender, or returns nil.
func CanSend() error {
	socket, err := openRaw(unix.AF_INET)
	if err != nil {
		return err
	}
	return unix.Close(socket)
}

func openRaw(domain int) (int, error) {
	socket, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
	if err != nil {
		return 0, fmt.Errorf("opening a raw socket, which needs the capability NET_RAW: %w", err)
	}
	return socket, nil
}

func (r *Sender) socket(to netip.Addr) (int, error) {
	domain := unix.AF_INET6
	if to.Is4() {
		domain = unix.AF_INET
	}
	if socket, isOpen := r.sockets[domain]; isOpen {
		return socket, nil
	}
	socket, err := openRaw(domain)
	if err != nil {
		return 0, err
	}
	err = errors.Join(
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_MARK, int(r.Mark)),
		setSendBuffer(socket))
	if domain == unix.AF_INET6 {
		err = errors.Join(err, unix.SetsockoptInt(socket, unix.SOL_IPV6, unix.IPV6_FREEBIND, 1))
	}
	if err != nil {
		return 0, errors.Join(fmt.Errorf("setting up a raw socket: %w", err), unix.Close(socket))
	}
	if r.sockets == nil {
		r.sockets = map[int]int{}
	}
	r.sockets[domain] = socket
	return socket, nil
}

// setSendBuffer takes what it may in a user namespace, where it cannot pass the machine's limit.
func setSendBuffer(socket int) error {
	if unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer) == nil {
		return nil
	}
	return unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer)
}

// Send takes the route to an address. It names the source as well, for the routing rules that go by that.
func (r *Sender) Send(s *Segment, via netip.Addr) error {
	socket, err := r.socket(via)
	if err != nil {
		return err
	}
	if via.Is4() {
		err = unix.Sendmsg(socket, s.Packet(), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: s.From.Addr().As4()}), &unix.SockaddrInet4{Addr: via.As4()}, 0)
	} else {
		err = unix.Sendmsg(socket, s.Packet(), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: s.From.Addr().As16()}), &unix.SockaddrInet6{Addr: via.As16()}, 0)
	}
	if err != nil {
		return fmt.Errorf("sending a packet to %s: %w", via, err)
	}
	return nil
}

// Close closes the sockets.
func (r *Sender) Close() {
	for _, socket := range r.sockets {
		_ = unix.Close(socket)
	}
}
