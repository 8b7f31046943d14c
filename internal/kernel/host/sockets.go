package host

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// The layout of linux/inet_diag.h: the sizes of a request and of an answer, and the attribute with a socket's cgroup.
const diagRequestSize, diagAnswerSize, diagCgroupID = 56, 72, 21

// A Socket is a TCP socket of the node's network namespace that listens or is established.
type Socket struct {
	Local, Remote netip.AddrPort
	Listens       bool
	Owner         Owner
}

// An Owner is what the kernel tells of the process that opened a socket.
type Owner struct {
	UID uint32
	// Cgroup is the ID of its cgroup of version 2. It is the same for all on a node without those, and before Linux 5.8.
	Cgroup uint64
}

// Sockets returns those of every family.
func Sockets() (all []Socket, err error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, fmt.Errorf("opening a sock_diag socket: %w", err)
	}
	defer conn.Close()
	for _, family := range Families() {
		request := make([]byte, diagRequestSize)
		request[0] = [...]byte{rules.IPv4: unix.AF_INET, rules.IPv6: unix.AF_INET6}[family]
		request[1] = unix.IPPROTO_TCP
		binary.NativeEndian.PutUint32(request[4:], 1<<unix.BPF_TCP_ESTABLISHED|1<<unix.BPF_TCP_LISTEN)
		answers, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump}, Data: request})
		if err != nil {
			return nil, fmt.Errorf("listing the node's TCP sockets: %w", err)
		}
		for _, answer := range answers {
			if len(answer.Data) >= diagAnswerSize {
				all = append(all, parseSocket(answer.Data))
			}
		}
	}
	return all, nil
}

func parseSocket(b []byte) Socket {
	end := func(portAt, addressAt int) netip.AddrPort {
		ip := netip.AddrFrom16([16]byte(b[addressAt:])).Unmap()
		if b[0] == unix.AF_INET {
			ip = netip.AddrFrom4([4]byte(b[addressAt:]))
		}
		return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(b[portAt:]))
	}
	s := Socket{Local: end(4, 8), Remote: end(6, 24), Listens: b[1] == unix.BPF_TCP_LISTEN, Owner: Owner{UID: binary.NativeEndian.Uint32(b[64:])}}
	attrs, err := netlink.NewAttributeDecoder(b[diagAnswerSize:])
	for err == nil && attrs.Next() {
		if attrs.Type() == diagCgroupID {
			s.Owner.Cgroup = attrs.Uint64()
		}
	}
	return s
}
