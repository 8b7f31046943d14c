package ipvs

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/rules"
)

// routeProtocol marks the routes as ours, for an agent that starts in the middle of a drain. No routing daemon has this number.
const routeProtocol = 119

// routes stand in for the addresses that kube-proxy had bound.
//
// IPVS sees only packets that are routed to the node itself, so its connections need their address to stay local.
// But the node connects to a bound address from that very address, and would so go on making connections that
// need it. A local route can name another source.
type routes map[netip.Addr]netlink.Route

// unbind replaces each address of kube-proxy's link by a route, and returns all such routes. It keeps their
// sources current, as a drain can outlast one of the node's addresses.
func unbind(sources [len(rules.Families)]netip.Addr) (routes, error) {
	link, err := netlink.LinkByName(host.IPVSLink)
	if err != nil {
		return nil, err
	}
	all, err := listRoutes()
	if err != nil {
		return nil, err
	}
	for ip, route := range all {
		if source := sources[rules.FamilyOf(ip)]; !route.Src.Equal(source.AsSlice()) {
			err = errors.Join(err, all.put(ip, source))
		}
	}
	for _, ip := range host.IPVSAddresses() {
		if err == nil {
			err = all.put(ip, sources[rules.FamilyOf(ip)])
		}
		if err == nil {
			err = netlink.AddrDel(link, &netlink.Addr{IPNet: all[ip].Dst})
		}
	}
	return all, err
}

func (r routes) put(ip, source netip.Addr) error {
	const loopbackIndex = 1
	route := netlink.Route{
		Dst: netlink.NewIPNet(ip.AsSlice()), Src: source.AsSlice(), LinkIndex: loopbackIndex, Protocol: routeProtocol,
		Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST,
		Priority: 1, // the address's own route has 0, and must not be replaced
	}
	r[ip] = route
	return netlink.RouteReplace(&route)
}

func listRoutes() (routes, error) {
	ours := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Protocol: routeProtocol}
	list, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, ours, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL)
	all := routes{}
	for _, route := range list {
		ip, _ := netip.AddrFromSlice(route.Dst.IP)
		all[ip.Unmap()] = route
	}
	return all, err
}

func (r routes) keepOnly(ips map[netip.Addr]bool) (err error) {
	for ip, route := range r {
		if !ips[ip] {
			err = errors.Join(err, netlink.RouteDel(&route))
		}
	}
	return err
}

// RemoveRoutes removes them whether or not they are in use, and reports whether there were any.
func RemoveRoutes() (bool, error) {
	all, err := listRoutes()
	return len(all) > 0, errors.Join(err, all.keepOnly(nil))
}
