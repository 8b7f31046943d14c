package rules

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
)

// A Family is an IP version.
type Family uint8

// The families. Their values index arrays.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists every Family.
var Families = [...]Family{IPv4, IPv6}

// FamilyOf returns the family of ip.
func FamilyOf(ip netip.Addr) Family {
	if ip.Is4() {
		return IPv4
	}
	return IPv6
}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// MarshalText implements encoding.TextMarshaler.
func (f Family) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// These are Linux's numbers, which x/sys has only where the program is built for Linux.
const nfprotoIPv4, nfprotoIPv6 = 2, 10

// Netfilter returns the kernel's number for the family.
func (f Family) Netfilter() uint8 { return [...]uint8{nfprotoIPv4, nfprotoIPv6}[f] }

// Unspecified returns the family's all-zero address.
func (f Family) Unspecified() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Loopback returns the family's loopback range.
func (f Family) Loopback() netip.Prefix {
	if f == IPv4 {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)
	}
	return netip.PrefixFrom(netip.IPv6Loopback(), 128)
}

// Localhost returns the family's usual loopback address.
func (f Family) Localhost() netip.Addr {
	if f == IPv4 {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// Select returns those of the prefixes that are of this family.
func (f Family) Select(prefixes []netip.Prefix) []netip.Prefix {
	var selected []netip.Prefix
	for _, p := range prefixes {
		if FamilyOf(p.Addr()) == f {
			selected = append(selected, p)
		}
	}
	return selected
}

// Contains reports whether ip is in any of the prefixes.
func Contains(prefixes []netip.Prefix, ip netip.Addr) bool {
	for _, p := range prefixes {
		if p.Contains(ip) {
			return true
		}
	}
	return false
}

// Has reports whether sorted addresses have ip.
func Has(sorted []netip.Addr, ip netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, ip, netip.Addr.Compare)
	return found
}

// A Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a Service can carry.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// Protocols lists every Protocol that a Service can carry.
var Protocols = [...]Protocol{TCP, UDP, SCTP}

// String returns the name that nft and iptables use.
func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return strconv.Itoa(int(p))
}

// MarshalText implements encoding.TextMarshaler.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// An Address is what a client connects to. A NodePort has the unspecified IP of its family.
type Address struct {
	IP       netip.Addr `json:"ip"`
	Protocol Protocol   `json:"protocol"`
	Port     uint16     `json:"port"`
}

// AddressOf returns the Address of a socket address.
func AddressOf(protocol Protocol, to netip.AddrPort) Address {
	return Address{IP: to.Addr(), Protocol: protocol, Port: to.Port()}
}

// IsNodePort reports whether a stands for a port on the node's own addresses.
func (a Address) IsNodePort() bool { return a.IP.IsUnspecified() }

// AsNodePort returns the NodePort with a's family, protocol and port.
func (a Address) AsNodePort() Address {
	a.IP = FamilyOf(a.IP).Unspecified()
	return a
}

func (a Address) String() string {
	return netip.AddrPortFrom(a.IP, a.Port).String() + "/" + a.Protocol.String()
}

// A Name identifies a namespaced object.
type Name struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

func (n Name) String() string { return n.Namespace + "/" + n.Name }

// Compare orders names by namespace, then name.
func (n Name) Compare(o Name) int {
	return cmp.Or(cmp.Compare(n.Namespace, o.Namespace), cmp.Compare(n.Name, o.Name))
}
