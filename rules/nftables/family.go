package nftables

import (
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A family is what differs between the ip and the ip6 table.
type family struct {
	name  string // in nft's syntax, for both the table and the header
	proto uint8
	addr  datatype
	// The offsets of the addresses in the header.
	saddrAt, daddrAt uint32
	// nft's numbers for the header and for its two addresses.
	headerID, saddrID, daddrID uint32
	// originalDaddr is the conntrack key. nft crashes listing the generic one.
	originalDaddr   uint32
	portUnreachable uint8
}

var families = [...]*family{
	rules.IPv4: {
		name: "ip", proto: unix.NFPROTO_IPV4, addr: datatype{"ipv4_addr", 7, 4},
		saddrAt: 12, daddrAt: 16, headerID: 12, saddrID: 11, daddrID: 12,
		originalDaddr: unix.NFT_CT_DST_IP, portUnreachable: 3,
	},
	rules.IPv6: {
		name: "ip6", proto: unix.NFPROTO_IPV6, addr: datatype{"ipv6_addr", 8, 16},
		saddrAt: 8, daddrAt: 24, headerID: 13, saddrID: 8, daddrID: 9,
		originalDaddr: unix.NFT_CT_DST_IP6, portUnreachable: 4,
	},
}

// A datatype is one of nft's types. The kernel stores its number without reading it.
type datatype struct {
	name string
	id   uint32
	size uint32
}

var (
	// slotType is for a random number. nft 1.0.2 goes by this type and not by the expression, and aborts on
	// a concatenation that has a plain integer, which has no size.
	slotType     = datatype{"mark", 19, 4}
	protocolType = datatype{"inet_proto", 12, 1}
	portType     = datatype{"inet_service", 13, 2}
)

// appendValue appends the address or port that is a number below 256.
func (d datatype) appendValue(b []byte, n uint32) []byte {
	b = append(b, make([]byte, d.size-1)...)
	return append(b, byte(n))
}

// text returns the same in nft's syntax.
func (d datatype) text(n uint32) string {
	if ip, isIP := netip.AddrFromSlice(d.appendValue(nil, n)); isIP {
		return ip.String()
	}
	return strconv.Itoa(int(n))
}

// padded returns the bytes that a value takes in registers and in a concatenation.
func (d datatype) padded() uint32 { return (d.size + 3) &^ 3 }
