// Package ipvs winds down what kube-proxy's IPVS mode has left on a node, without breaking the connections that
// IPVS still translates. It must not know when that is safe, which is once other rules take every new connection.
package ipvs

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Present reports whether the node has anything to wind down. kube-proxy's link is the last thing to go.
func Present() bool {
	_, err := netlink.LinkByName(host.IPVSLink)
	return err == nil
}

// Serves reports whether kube-proxy has written its virtual servers in a family. It binds their addresses as it
// goes, and lists them when it has finished.
func Serves(f rules.Family) bool {
	for _, ip := range host.IPVSAddresses() {
		if rules.FamilyOf(ip) == f {
			listed, _ := entriesOf(setName(boundSet, f)) // a set that cannot be read proves nothing
			return len(listed) > 0
		}
	}
	return false
}

// A Drain is one look at what is left.
type Drain struct {
	// Others are the ranges of other programs' virtual servers.
	Others []netip.Prefix
	// Sources has, by family, the address from which the node is to connect to Services.
	Sources [len(rules.Families)]netip.Addr
	// Served has the frontends of the rules that take IPVS's place.
	Served map[rules.Address]bool
}

// open returns kube-proxy's virtual servers, and the routes for its addresses. The table must be closed.
func (d Drain) open() (*table, routes, error) {
	routes, err := unbind(d.Sources)
	if err != nil {
		return nil, nil, fmt.Errorf("moving the addresses off %s: %w", host.IPVSLink, err)
	}
	table, err := openTable(routes, d.Others)
	if err != nil {
		return nil, nil, fmt.Errorf("reading the virtual servers: %w", err)
	}
	return table, routes, nil
}

// RemoveServers removes all of kube-proxy's virtual servers. Their connections get a reset at their next packet, for
// which those of the node's own need the routes.
func (d Drain) RemoveServers() error {
	table, _, err := d.open()
	if err != nil {
		return err
	}
	defer table.close()
	return table.keepOnly(nil, nil)
}

// RemoveUnused removes each virtual server and address that no connection needs. It returns how many connections are left.
func (d Drain) RemoveUnused() (left int, err error) {
	table, routes, err := d.open()
	if err != nil {
		return 0, err
	}
	defer table.close()
	busyServers := map[rules.Address]bool{}
	busyIPs := map[netip.Addr]bool{}
	err = conntrack.Walk(func(f conntrack.Flow) {
		// kube-proxy has IPVS keep conntrack entries, which do not count as translated.
		_, toServer := table.servers[f.Address]
		throughIPVS := toServer && !f.Translated
		_, fromBound := routes[f.Client.Addr()]
		if f.Closed || !throughIPVS && !fromBound {
			return
		}
		left++
		busyIPs[f.Client.Addr()] = true
		if throughIPVS {
			busyServers[f.Address] = true
			busyIPs[f.Address.IP] = true
		}
	})
	if err != nil {
		return 0, err
	}
	if err := table.keepOnly(busyServers, d.Served); err != nil {
		return left, err
	}
	return left, routes.keepOnly(busyIPs)
}

// RemoveLink reports whether there was one.
func RemoveLink() (bool, error) {
	link, err := netlink.LinkByName(host.IPVSLink)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, netlink.LinkDel(link)
}
