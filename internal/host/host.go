// Package host finds out what this machine has, and keeps two agents from sharing it.
package host

import (
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"k8s.io/klog/v2"
	"k8s.io/utils/cpuset"

	"github.com/wakeproxy/wakeproxy/rules"
)

// Addresses returns the addresses of every interface, sorted.
func Addresses() (ips []netip.Addr) {
	all, err := net.InterfaceAddrs()
	if err != nil {
		klog.ErrorS(err, "Could not list the node's addresses")
	}
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			ips = append(ips, p.Addr())
		}
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	return slices.Compact(ips)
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
	if _, err := os.Stat("/proc/self/net/if_inet6"); err != nil {
		return []rules.Family{rules.IPv4}
	}
	return rules.Families[:]
}
