package tap

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

// longestPacket is more than segmentation offload makes, apart from BIG TCP.
const longestPacket = 1<<16 + 256

// A segment is one TCP packet that a tap has read. Its payload is valid only until the next is read.
type segment struct {
	tcp.Segment
	toServer bool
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

	p = append(p, bpf.LoadIndirect{Off: 13, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: uint32(tcp.SYN), SkipFalse: 1}, pass)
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
