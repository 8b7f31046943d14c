package tap

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

const (
	tcpHeaderLength = 20
	flagSYN         = 0x02
	// longestPacket is more than segmentation offload makes, apart from BIG TCP.
	longestPacket = 1<<16 + 256
)

// A segment is what is read of one TCP packet. Its payload is valid only until the next is read.
type segment struct {
	from, to netip.AddrPort
	toServer bool
	seq, ack uint32
	opens    bool
	payload  []byte
}

// parseSegment reports false for a packet that is not whole.
func parseSegment(packet []byte) (s segment, ok bool) {
	var source, destination []byte
	var start, end int
	switch {
	case len(packet) >= ipv4.HeaderLen && packet[0]>>4 == ipv4.Version:
		source = packet[12:16]
		destination = packet[16:20]
		start = int(packet[0]&0xf) * 4
		end = int(binary.BigEndian.Uint16(packet[2:]))
	case len(packet) >= ipv6.HeaderLen:
		source = packet[8:24]
		destination = packet[24:40]
		start = ipv6.HeaderLen
		end = start + int(binary.BigEndian.Uint16(packet[4:]))
	}
	if end > len(packet) || end < start+tcpHeaderLength {
		return s, false
	}
	tcp := packet[start:end]
	dataAt := int(tcp[12]>>4) * 4
	if dataAt > len(tcp) {
		return s, false
	}
	from, _ := netip.AddrFromSlice(source)
	to, _ := netip.AddrFromSlice(destination)
	return segment{
		from:    netip.AddrPortFrom(from, binary.BigEndian.Uint16(tcp)),
		to:      netip.AddrPortFrom(to, binary.BigEndian.Uint16(tcp[2:])),
		seq:     binary.BigEndian.Uint32(tcp[4:]),
		ack:     binary.BigEndian.Uint32(tcp[8:]),
		opens:   tcp[13]&flagSYN != 0,
		payload: tcp[dataAt:],
	}, true
}

// A program is a socket filter. Each of its checks drops the packet or goes on, so no jump is long.
type program []bpf.Instruction

var drop, pass = bpf.RetConstant{}, bpf.RetConstant{Val: longestPacket}

func (p program) require(load bpf.Instruction, test bpf.JumpTest, value uint32) program {
	return append(p, load, bpf.JumpIf{Cond: test, Val: value, SkipTrue: 1}, drop)
}

// filter passes the TCP segments to and from some ports of an address that have a SYN or any data.
func filter(ip netip.Addr, ports []uint16) ([]bpf.RawInstruction, error) {
	var p program
	protocol := bpf.LoadExtension{Num: bpf.ExtProto}
	var sourceAt, destinationAt uint32
	// From here on X has the length of the IP header.
	if ip.Is4() {
		sourceAt = 12
		destinationAt = 16
		p = p.require(protocol, bpf.JumpEqual, unix.ETH_P_IP)
		p = p.require(bpf.LoadAbsolute{Off: 9, Size: 1}, bpf.JumpEqual, unix.IPPROTO_TCP)
		p = p.require(bpf.LoadAbsolute{Off: 6, Size: 2}, bpf.JumpBitsNotSet, 0x1fff) // not a later fragment
		p = append(p, bpf.LoadMemShift{})
	} else {
		sourceAt = 8
		destinationAt = 24
		p = p.require(protocol, bpf.JumpEqual, unix.ETH_P_IPV6)
		p = p.require(bpf.LoadAbsolute{Off: 6, Size: 1}, bpf.JumpEqual, unix.IPPROTO_TCP)
		p = append(p, bpf.LoadConstant{Dst: bpf.RegX, Val: ipv6.HeaderLen})
	}
	incoming := matchEnd(ip, ports, destinationAt, 2)
	outgoing := matchEnd(ip, ports, sourceAt, 0)
	p = append(p, incoming...)
	p = append(p, bpf.Jump{Skip: uint32(len(outgoing) + 2)})
	p = append(p, outgoing...)
	p = append(p, bpf.Jump{Skip: 1}, drop)

	p = append(p, bpf.LoadIndirect{Off: 13, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: flagSYN, SkipFalse: 1}, pass)
	p = append(p,
		bpf.LoadIndirect{Off: 12, Size: 1},
		bpf.ALUOpConstant{Op: bpf.ALUOpShiftRight, Val: 4},
		bpf.ALUOpConstant{Op: bpf.ALUOpShiftLeft, Val: 2},
		bpf.ALUOpX{Op: bpf.ALUOpAdd},
		bpf.TAX{}, // the length of both headers
		bpf.LoadExtension{Num: bpf.ExtLen},
		bpf.JumpIfX{Cond: bpf.JumpGreaterThan, SkipTrue: 1},
		drop,
		pass,
	)
	return bpf.Assemble(p)
}

// matchEnd goes on with the next instruction if one end of a packet is at the address and one of the ports, and
// otherwise skips that.
func matchEnd(ip netip.Addr, ports []uint16, addressAt, portAt uint32) (p program) {
	address := ip.AsSlice()
	length := len(address)/4*2 + 1 + len(ports) + 1
	toEnd := func() uint8 { return uint8(length - len(p) - 1) }
	for i := 0; i < len(address); i += 4 {
		p = append(p, bpf.LoadAbsolute{Off: addressAt + uint32(i), Size: 4})
		p = append(p, bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(address[i:]), SkipFalse: toEnd() + 1})
	}
	p = append(p, bpf.LoadIndirect{Off: portAt, Size: 2})
	for _, port := range ports {
		p = append(p, bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(port), SkipTrue: toEnd()})
	}
	return append(p, bpf.Jump{Skip: 1})
}
