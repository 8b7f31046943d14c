// Package tcp reads, writes and sends TCP segments, with their IP headers. It must not keep any state of a connection.
package tcp

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// HeaderLength is that of a TCP header with no options.
const HeaderLength = 20

// Flags are the control bits of a segment.
type Flags uint8

// The flags that wakeproxy looks at or sets.
const (
	FIN Flags = 1 << iota
	SYN
	RST
	PSH
	ACK
)

// A Segment is one TCP packet.
type Segment struct {
	From, To netip.AddrPort
	Seq, Ack uint32
	Flags    Flags
	// Window is the header's field, which has yet to be scaled.
	Window uint16
	// Options are those of a segment with SYN.
	Options Options
	// Timestamps are those of a segment without SYN.
	Timestamps Timestamps
	// Payload is part of the packet that the segment was parsed from.
	Payload []byte
}

// Has reports whether the segment has any of the flags.
func (s *Segment) Has(flags Flags) bool { return s.Flags&flags != 0 }

// Is reports whether the segment has these flags and no other, apart from PSH and those of ECN.
func (s *Segment) Is(flags Flags) bool { return s.Flags&(FIN|SYN|RST|ACK) == flags }

// split returns the addresses and the TCP part of a packet. It reports false for a packet that is not whole, is not
// TCP, or has an IPv6 extension header.
func split(packet []byte) (from, to netip.Addr, tcp []byte, ok bool) {
	var start, end int
	var protocol byte
	switch {
	case len(packet) >= ipv4.HeaderLen && packet[0]>>4 == ipv4.Version:
		from = netip.AddrFrom4([4]byte(packet[12:]))
		to = netip.AddrFrom4([4]byte(packet[16:]))
		protocol = packet[9]
		start = int(packet[0]&0xf) * 4
		end = int(binary.BigEndian.Uint16(packet[2:]))
	case len(packet) >= ipv6.HeaderLen && packet[0]>>4 == ipv6.Version:
		from = netip.AddrFrom16([16]byte(packet[8:]))
		to = netip.AddrFrom16([16]byte(packet[24:]))
		protocol = packet[6]
		start = ipv6.HeaderLen
		end = start + int(binary.BigEndian.Uint16(packet[4:]))
	}
	if protocol != unix.IPPROTO_TCP || start < ipv4.HeaderLen || end > len(packet) || end < start+HeaderLength {
		return from, to, nil, false
	}
	return from, to, packet[start:end], true
}

// Parse reads an IP packet. It reports false for one that is not a whole TCP segment.
func Parse(packet []byte) (s Segment, ok bool) {
	from, to, tcp, ok := split(packet)
	if !ok {
		return s, false
	}
	dataAt := int(tcp[12]>>4) * 4
	if dataAt < HeaderLength || dataAt > len(tcp) {
		return s, false
	}
	s = Segment{
		From:    netip.AddrPortFrom(from, binary.BigEndian.Uint16(tcp)),
		To:      netip.AddrPortFrom(to, binary.BigEndian.Uint16(tcp[2:])),
		Seq:     binary.BigEndian.Uint32(tcp[4:]),
		Ack:     binary.BigEndian.Uint32(tcp[8:]),
		Flags:   Flags(tcp[13]),
		Window:  binary.BigEndian.Uint16(tcp[14:]),
		Payload: tcp[dataAt:],
	}
	if s.Has(SYN) {
		s.Options = parseOptions(tcp[HeaderLength:dataAt])
	} else {
		s.Timestamps = parseTimestamps(tcp[HeaderLength:dataAt])
	}
	return s, true
}

// Intact reports whether a packet is a TCP segment with the right checksum.
func Intact(packet []byte) bool {
	from, to, tcp, ok := split(packet)
	return ok && checksum(pseudoHeader(from, to, len(tcp)), tcp) == 0
}

// Packet returns the segment as an IP packet.
func (s *Segment) Packet() []byte {
	const hopLimit, dontFragment = 64, 0x40
	from := s.From.Addr()
	to := s.To.Addr()
	tcp := s.encode()
	binary.BigEndian.PutUint16(tcp[16:], checksum(pseudoHeader(from, to, len(tcp)), tcp))
	if from.Is6() {
		header := []byte{ipv6.Version << 4, 0, 0, 0, 0, 0, unix.IPPROTO_TCP, hopLimit}
		binary.BigEndian.PutUint16(header[4:], uint16(len(tcp)))
		return slices.Concat(header, from.AsSlice(), to.AsSlice(), tcp)
	}
	header := []byte{ipv4.Version<<4 | ipv4.HeaderLen/4, 0, 0, 0, 0, 0, dontFragment, 0, hopLimit, unix.IPPROTO_TCP, 0, 0}
	packet := slices.Concat(header, from.AsSlice(), to.AsSlice(), tcp)
	binary.BigEndian.PutUint16(packet[2:], uint16(len(packet)))
	binary.BigEndian.PutUint16(packet[10:], checksum(packet[:ipv4.HeaderLen]))
	return packet
}

// encode leaves the checksum zero.
func (s *Segment) encode() []byte {
	options := append(s.Options.encode(), s.Timestamps.encode()...)
	header := make([]byte, HeaderLength)
	binary.BigEndian.PutUint16(header, s.From.Port())
	binary.BigEndian.PutUint16(header[2:], s.To.Port())
	binary.BigEndian.PutUint32(header[4:], s.Seq)
	binary.BigEndian.PutUint32(header[8:], s.Ack)
	header[12] = byte((HeaderLength+len(options))/4) << 4
	header[13] = byte(s.Flags)
	binary.BigEndian.PutUint16(header[14:], s.Window)
	return slices.Concat(header, options, s.Payload)
}

// pseudoHeader has the same sum as that of either family.
func pseudoHeader(from, to netip.Addr, length int) []byte {
	return binary.BigEndian.AppendUint16(slices.Concat(from.AsSlice(), to.AsSlice(), []byte{0, unix.IPPROTO_TCP}), uint16(length))
}

// checksum is that of RFC 1071. Only the last part may have an odd length.
func checksum(parts ...[]byte) uint16 {
	var sum uint64
	for _, part := range parts {
		for i, b := range part {
			sum += uint64(b) << (8 * (1 - i%2))
		}
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
