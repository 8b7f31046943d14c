// Package host finds out what this machine has, and keeps two agents from sharing it.
package host

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
	"k8s.io/utils/cpuset"

	"github.com/wakeproxy/wakeproxy/rules"
)

// IPVSLink is where kube-proxy's IPVS mode binds every Service's addresses. They are not the node's own.
const IPVSLink = "kube-ipvs0"

// Addresses returns the node's addresses, sorted.
func Addresses() []netip.Addr {
	own, _ := addresses()
	return own
}

// IPVSAddresses returns those of IPVSLink.
func IPVSAddresses() []netip.Addr {
	_, bound := addresses()
	return bound
}

func addresses() (own, bound []netip.Addr) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		klog.ErrorS(err, "Could not list the node's addresses")
	}
	link, _ := netlink.LinkByName(IPVSLink) // most nodes have none
	for _, a := range all {
		ip, _ := netip.AddrFromSlice(a.IP)
		if link == nil || a.LinkIndex != link.Attrs().Index {
			own = append(own, ip.Unmap())
		} else if a.Scope == unix.RT_SCOPE_UNIVERSE { // a link that is up has an address of its own too
			bound = append(bound, ip.Unmap())
		}
	}
	slices.SortFunc(own, netip.Addr.Compare)
	return slices.Compact(own), bound
}

// IPs returns one address of each family that other machines could reach, where there is one.
func IPs() (ips [len(rules.Families)]netip.Addr) {
	for _, ip := range Addresses() {
		if f := rules.FamilyOf(ip); ip.IsGlobalUnicast() && !ips[f].IsValid() {
			ips[f] = ip
		}
	}
	return ips
}

// CPUs counts the machine's, however few of them this process may use.
func CPUs() int {
	text, _ := os.ReadFile("/sys/devices/system/cpu/online") // without it, the process's will do
	online, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return max(online.Size(), runtime.NumCPU())
}

// Families returns the families that the kernel has.
func Families() []rules.Family {
	if _, err := os.Stat("/proc/thread-self/net/if_inet6"); err != nil {
		return []rules.Family{rules.IPv4}
	}
	return rules.Families[:]
}

// HasLink reports whether the machine has a network interface. It does not list the others, of which a node has hundreds.
func HasLink(name string) (bool, error) {
	_, err := netlink.LinkByName(name)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return false, nil
	}
	return err == nil, err
}
