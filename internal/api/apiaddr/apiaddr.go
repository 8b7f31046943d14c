// Package apiaddr reads addresses and ranges as the API server does, which in older fields allows
// leading zeros and IPv4 in IPv6 form.
package apiaddr

import (
	"net/netip"
	"strings"

	netutils "k8s.io/utils/net"
)

// ParseIP reads an address. The unspecified one is of no use to a Service, and is refused.
func ParseIP(text string) (netip.Addr, bool) {
	ip, err := netip.ParseAddr(text)
	if err != nil {
		ip, _ = netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	}
	ip = ip.Unmap()
	return ip, ip.IsValid() && !ip.IsUnspecified() && ip.Zone() == ""
}

// ParseCIDR reads a range.
func ParseCIDR(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, false
	}
	p, err := netip.ParsePrefix(network.String())
	return p, err == nil
}
