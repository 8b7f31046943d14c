package unidler

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A flow is the addresses of a packet.
type flow struct {
	client netip.AddrPort
	to     rules.Address
}

// parsePacket reads the start of an IP packet.
func parsePacket(b []byte) (f flow, ok bool) {
	protocol, at := transportOf(b)
	if at < 20 || at+4 > len(b) {
		return f, false
	}
	source := netip.AddrFrom4([4]byte(b[12:]))
	destination := netip.AddrFrom4([4]byte(b[16:]))
	if b[0]>>4 == 6 {
		source = netip.AddrFrom16([16]byte(b[8:]))
		destination = netip.AddrFrom16([16]byte(b[24:]))
	}
	f.client = netip.AddrPortFrom(source, binary.BigEndian.Uint16(b[at:]))
	f.to = rules.Address{IP: destination, Protocol: protocol, Port: binary.BigEndian.Uint16(b[at+2:])}
	return f, true
}

// transportOf returns an IP packet's protocol, and where that header begins. It returns zeros for anything else.
func transportOf(b []byte) (_ rules.Protocol, at int) {
	var protocol byte
	switch {
	case len(b) >= 20 && b[0]>>4 == 4:
		protocol = b[9]
		at = int(b[0]&0xf) * 4
	case len(b) >= 40 && b[0]>>4 == 6:
		protocol = b[6]
		at = 40
		for at+2 <= len(b) && isExtensionHeader(protocol) {
			protocol = b[at]
			at += 8 + 8*int(b[at+1]) // a fragment header has a zero there
		}
	}
	return rules.Protocol(protocol), at
}

func isExtensionHeader(protocol byte) bool {
	return protocol == unix.IPPROTO_HOPOPTS || protocol == unix.IPPROTO_ROUTING || protocol == unix.IPPROTO_FRAGMENT || protocol == unix.IPPROTO_DSTOPTS
}
