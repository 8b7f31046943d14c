package keepalive

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

const (
	// longestPacket is more than segmentation offload makes, apart from BIG TCP.
	longestPacket = 1<<16 + 256
	// maxPackets bounds those that are read of one connection at a time.
	maxPackets = 256
)

var errMissed = errors.New("the node has missed some of its packets")

// A network is all the I/O of a Checker.
type network interface {
	linkTo(pod netip.Addr) (int, error)
	open(c Connection, link int) (wire, error)
	close()
}

// A wire carries one connection.
type wire interface {
	// read passes on the segments since the last call, and fails if it has missed any.
	read(each func(*tcp.Segment)) error
	toPod(*tcp.Segment) error
	toClient(*tcp.Segment) error
	close()
}

// sockets are the real network.
type sockets struct {
	sender  tcp.Sender
	buffer  [longestPacket]byte
	closing sync.WaitGroup
}

func (*sockets) linkTo(pod netip.Addr) (int, error) { return host.LinkTo(pod) }

func (s *sockets) close() {
	s.sender.Close()
	s.closing.Wait()
}

// A packetSocket is on the link that leads to the pod.
type packetSocket struct {
	Connection
	shared   *sockets
	fd, link int
}

func (s *sockets) open(c Connection, link int) (wire, error) {
	program, err := filter(c)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a packet socket, which needs the capability NET_RAW: %w", err)
	}
	p := &packetSocket{Connection: c, shared: s, fd: fd, link: link}
	err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: link, Protocol: networkOrder(unix.ETH_P_ALL)})
	}
	if err != nil {
		p.close()
		return nil, fmt.Errorf("setting up a packet socket: %w", err)
	}
	return p, nil
}

func networkOrder(n uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, n))
}

func etherType(ip netip.Addr) uint16 {
	if ip.Is4() {
		return unix.ETH_P_IP
	}
	return unix.ETH_P_IPV6
}

// filter passes the TCP segments with a connection's two ports, in either order.
func filter(c Connection) ([]unix.SockFilter, error) {
	protocolAt := uint32(6)
	var loadHeaderLength bpf.Instruction = bpf.LoadConstant{Dst: bpf.RegX, Val: ipv6.HeaderLen}
	if c.Server.Addr().Is4() {
		protocolAt = 9
		loadHeaderLength = bpf.LoadMemShift{}
	}
	client, server := uint32(c.Seen.Port()), uint32(c.Server.Port())
	raw, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtProto},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(etherType(c.Server.Addr())), SkipFalse: 7},
		bpf.LoadAbsolute{Off: protocolAt, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_TCP, SkipFalse: 5},
		loadHeaderLength,
		bpf.LoadIndirect{Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: client<<16 | server, SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: server<<16 | client, SkipFalse: 1},
		bpf.RetConstant{Val: longestPacket},
		bpf.RetConstant{},
	})
	var program []unix.SockFilter
	for _, i := range raw {
		program = append(program, unix.SockFilter{Code: i.Op, Jt: i.Jt, Jf: i.Jf, K: i.K})
	}
	return program, err
}

func (p *packetSocket) read(each func(*tcp.Segment)) error {
	for range maxPackets {
		n, err := unix.Read(p.fd, p.shared.buffer[:])
		if errors.Is(err, unix.EAGAIN) {
			return p.checkDrops()
		} else if err != nil {
			return fmt.Errorf("reading a packet socket: %w", err)
		}
		s, whole := tcp.Parse(p.shared.buffer[:n])
		clear(p.shared.buffer[:n]) // only the payload's length is of use
		if !whole {
			break
		}
		each(&s)
	}
	return errMissed
}

func (p *packetSocket) checkDrops() error {
	if stats, err := unix.GetsockoptTpacketStats(p.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err != nil || stats.Drops > 0 {
		return errors.Join(errMissed, err)
	}
	return nil
}

func (p *packetSocket) toPod(s *tcp.Segment) error {
	if !host.IsVeth(p.link) { // any other link may lead out of the node
		return errors.New("the pod is not behind a veth pair")
	}
	hardware, err := host.HardwareAddressOf(s.To.Addr())
	if errors.Is(err, host.ErrNotYet) {
		return nil // it is tried again, as if it had been lost
	} else if err != nil {
		return err
	}
	to := &unix.SockaddrLinklayer{Ifindex: p.link, Protocol: networkOrder(etherType(s.To.Addr()))}
	to.Halen = uint8(copy(to.Addr[:], hardware))
	if err := unix.Sendto(p.fd, s.Packet(), 0, to); err != nil {
		return fmt.Errorf("sending a packet to the pod: %w", err)
	}
	return nil
}

// toClient fails if a rule of this node drops the segment.
func (p *packetSocket) toClient(s *tcp.Segment) error { return p.shared.sender.Send(s, p.Client) }

// close does not wait for the kernel, which takes a while.
func (p *packetSocket) close() { p.shared.closing.Go(func() { _ = unix.Close(p.fd) }) }
