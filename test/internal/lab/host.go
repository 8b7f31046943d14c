package lab

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A Host is one network namespace.
type Host struct {
	Name string
	// IP is its IPv4 address. Every address in the lab has a twin in IPv6: see Six.
	IP netip.Addr
	ns netns.NsHandle
	nl *netlink.Handle
	// xtablesLock is the host's own, as a real one's is. With one for all, each would wait for the others.
	xtablesLock string
	// resentSYNs counts its clients' connections, other than to localhost, that had to send a SYN again.
	resentSYNs atomic.Int64
}

// Self returns the namespace of this process.
var Self = sync.OnceValue(func() *Host {
	ns, err := netns.Get()
	if err != nil || Root() == "" {
		panic(fmt.Sprint("not inside the lab: ", err))
	}
	h := &Host{Name: "lab", ns: ns, xtablesLock: os.Getenv(xtablesLockVariable)}
	h.prepare(&Script{})
	return h
})

// NewHost makes an empty namespace.
func NewHost(t T, name string) *Host {
	t.Helper()
	h := &Host{Name: name, xtablesLock: filepath.Join(t.TempDir(), "xtables.lock")}
	var err error
	Self().Do(func() { h.ns, err = netns.New() })
	Must(t, err)
	h.prepare(t)
	t.Cleanup(func() {
		h.nl.Close()
		_ = h.ns.Close()
	})
	return h
}

// OpenHost returns a namespace that something else has made, such as a real pod's.
func OpenHost(t T, name, path string) (*Host, error) {
	ns, err := netns.GetFromPath(path)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = ns.Close() })
	// The file is there a moment before the namespace is mounted on it.
	if _, err := unix.IoctlRetInt(int(ns), unix.NS_GET_NSTYPE); err != nil {
		return nil, fmt.Errorf("%s is not a namespace: %w", path, err)
	}
	return &Host{Name: name, ns: ns}, nil
}

func (h *Host) prepare(t T) {
	var err error
	h.Do(func() { h.nl, err = netlink.NewHandle(unix.NETLINK_ROUTE) })
	Must(t, err)
	for _, conf := range []string{"all", "default"} {
		for _, off := range []string{"ipv6/conf/%s/accept_dad", "ipv6/conf/%s/accept_redirects", "ipv4/conf/%s/accept_redirects", "ipv4/conf/%s/send_redirects", "ipv4/conf/%s/rp_filter", "ipv4/conf/%s/route_localnet"} {
			h.Sysctl(t, fmt.Sprintf(off, conf), "0")
		}
	}
	h.Sysctl(t, "ipv4/ip_forward", "0")
	h.Sysctl(t, "ipv4/icmp_ratemask", "0")
	h.Sysctl(t, "ipv6/icmp/ratemask", "0")
	h.Sysctl(t, "ipv6/ip_nonlocal_bind", "1")
	Must(t, h.nl.LinkSetUp(h.link(t, "lo")))
}

// Do runs a function on a thread that is in the namespace. Sockets that it opens stay there.
func (h *Host) Do(do func()) {
	if h == inPod {
		do()
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	move := func(to netns.NsHandle) {
		if err := netns.Set(to); err != nil {
			panic(fmt.Sprintf("entering the namespace of %s: %v", h.Name, err))
		}
	}
	was, err := netns.Get()
	for ; err != nil; was, err = netns.Get() { // out of descriptors, for the moment
		runtime.Gosched()
	}
	defer was.Close()
	move(h.ns)
	defer move(was)
	do()
}

// Sysctl sets one of the namespace's sysctls, named from below net.
func (h *Host) Sysctl(t T, name, value string) {
	t.Helper()
	var err error
	h.Do(func() { err = os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
	Must(t, err)
}

// Read returns a file as the namespace sees it, such as one below /proc/sys/net.
func (h *Host) Read(t T, path string) string {
	t.Helper()
	var text []byte
	var err error
	h.Do(func() { text, err = os.ReadFile(path) })
	Must(t, err)
	return string(text)
}

// Six returns the IPv6 twin of an IPv4 address: the same 32 bits, in fd00::/96.
func Six(ip netip.Addr) netip.Addr {
	if !ip.Is4() {
		return ip
	} else if ip.IsLoopback() {
		return netip.IPv6Loopback()
	}
	b := [16]byte{0xfd}
	copy(b[12:], ip.AsSlice())
	return netip.AddrFrom16(b)
}

// Four returns the IPv4 address that has a twin.
func Four(ip netip.Addr) netip.Addr {
	b := ip.As16()
	return netip.AddrFrom4([4]byte(b[12:]))
}

// Both returns an IPv4 address or CIDR, and its twin. Other text is returned alone.
func Both(text string) []string {
	if ip, err := netip.ParseAddr(text); err == nil && ip.Is4() {
		return []string{text, Six(ip).String()}
	} else if p, err := netip.ParsePrefix(text); err == nil && p.Bits() == 0 {
		return []string{text, "::/0"}
	} else if err == nil && p.Addr().Is4() {
		return []string{text, netip.PrefixFrom(Six(p.Addr()), p.Bits()+96).String()}
	}
	return []string{text}
}

func bothNets(cidr string) (nets []*net.IPNet) {
	for _, text := range Both(cidr) {
		p := netip.MustParsePrefix(text)
		nets = append(nets, &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())})
	}
	return nets
}

func (h *Host) link(t T, name string) netlink.Link {
	l, err := h.nl.LinkByName(name)
	Must(t, err)
	return l
}

// An end is one end of a cable.
type end struct {
	*Host
	name string
}

func cable(t T, a, b end) {
	Must(t, a.nl.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: a.name, TxQLen: -1}, PeerName: b.name, PeerNamespace: netlink.NsFd(b.ns)}))
	Must(t, a.nl.LinkSetUp(a.link(t, a.name)))
	Must(t, b.nl.LinkSetUp(b.link(t, b.name)))
}

// Plug gives another host an eth0 that is a port of one of this host's bridges.
func (h *Host) Plug(t T, other *Host, bridge string) {
	cable(t, end{h, other.Name}, end{other, "eth0"})
	Must(t, h.nl.LinkSetMaster(h.link(t, other.Name), h.link(t, bridge)))
}

// addAddress gives an interface an address such as 192.168.10.21/24, and its twin.
func (h *Host) addAddress(t T, link, cidr string) {
	for _, n := range bothNets(cidr) {
		Must(t, h.nl.AddrAdd(h.link(t, link), &netlink.Addr{IPNet: n, Flags: unix.IFA_F_NODAD}))
	}
}

// own makes every address of a range the host's, so that one listener answers for all of them.
func (h *Host) own(t T, cidr string) {
	for _, n := range bothNets(cidr) {
		Must(t, h.nl.RouteAdd(&netlink.Route{Dst: n, LinkIndex: h.link(t, "lo").Attrs().Index, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: unix.RT_SCOPE_HOST}))
	}
}

// route sends ranges out of one end to another. The neighbour is fixed, so no packet ever waits for
// it to be found.
func (from end) route(t T, to end, cidrs ...string) {
	index, mac := from.link(t, from.name).Attrs().Index, to.link(t, to.name).Attrs().HardwareAddr
	gateways := []net.IP{{169, 254, mac[4] | 0x80, mac[5]}, append(net.IP{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0}, mac...)}
	for _, g := range gateways {
		Must(t, from.nl.NeighSet(&netlink.Neigh{LinkIndex: index, IP: g, HardwareAddr: mac, State: netlink.NUD_PERMANENT}))
	}
	for _, cidr := range cidrs {
		for i, n := range bothNets(cidr) {
			Must(t, from.nl.RouteAdd(&netlink.Route{Dst: n, LinkIndex: index, Gw: gateways[i], Flags: unix.RTNH_F_ONLINK * (1 - i)}))
		}
	}
}
