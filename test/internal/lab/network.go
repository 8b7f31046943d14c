package lab

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// The lab's ranges. Each has a twin in IPv6.
const (
	ServiceCIDR = "10.96.0.0/12"
	ClusterCIDR = "10.244.0.0/16"
	// BulkCIDR has endpoints without number, all on the first node.
	BulkCIDR = "10.128.0.0/10"
	// ExternalCIDR is for external and load balancer IPs.
	ExternalCIDR = "198.51.100.0/24"
	// ClientCIDR is further addresses of the client outside.
	ClientCIDR = "203.0.113.0/24"
)

// A Network is nodes, a client outside and a router, on one LAN.
//
//	outside 192.168.10.100 ─┬─ router 192.168.10.1, where untranslated packets end
//	    node1 192.168.10.11 ─┴─ node2 192.168.10.12
//	     ├ pod 10.244.1.2        ├ pod 10.244.2.2
//	     └ 10.244.1.0/24         └ 10.244.2.0/24       endpoints
//
// Every pod address and node answers on ports 8080 and 8081. The client outside reaches Services
// through node1. The router answers on ports 80 and 81 for every Service address, so that a packet
// which a proxy let by can be told from one that it dropped.
type Network struct {
	Outside, Router *Host
	Nodes           []*Node
}

// A Node is a host with pods. As with Calico, its side of a pod's link has no address.
type Node struct {
	*Host
	Pod, Endpoints *Host
	PodCIDR        string
}

// NewNetwork builds a network of two nodes.
func NewNetwork(t T) *Network { return NewNetworkAround(t, NewHost(t, "node1")) }

// NewNetworkAround builds a network with a given first node, such as Self.
func NewNetworkAround(t T, first *Host) *Network {
	t.Helper()
	n := &Network{Outside: NewHost(t, "outside"), Router: NewHost(t, "router")}
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "eth0", HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1}}}
	Must(t, n.Router.nl.LinkAdd(bridge))
	Must(t, n.Router.nl.LinkSetUp(bridge))
	var lan []*Host
	join := func(h *Host, number int) {
		if h.IP = netip.AddrFrom4([4]byte{192, 168, 10, byte(number)}); h != n.Router {
			n.Router.Plug(t, h, "eth0")
		}
		h.addAddress(t, "eth0", h.IP.String()+"/32")
		lan = append(lan, h)
	}
	join(n.Router, 1)
	join(n.Outside, 100)
	behind := map[*Host][]string{n.Outside: {ClientCIDR}}
	for i, h := range []*Host{first, NewHost(t, "node2")} {
		h.Name = fmt.Sprint("node", i+1)
		join(h, 11+i)
		node := newNode(t, h, i+1)
		n.Nodes, behind[h] = append(n.Nodes, node), []string{node.PodCIDR, fmt.Sprintf("192.168.10.%d/32", 21+i)}
		end{h, "eth0"}.route(t, end{n.Router, "eth0"}, "0.0.0.0/0")
	}
	for _, from := range lan {
		for _, to := range lan {
			via := to
			if from == n.Router && to == n.Outside {
				via = first // so that it sees both directions of what it let by
			}
			if from != to {
				end{from, "eth0"}.route(t, end{via, "eth0"}, append(behind[to], to.IP.String()+"/32")...)
			}
		}
	}
	end{n.Outside, "eth0"}.route(t, end{first, "eth0"}, "0.0.0.0/0")
	n.Outside.own(t, ClientCIDR)
	n.Router.own(t, ServiceCIDR)
	n.Router.own(t, ExternalCIDR)
	for _, all := range bothNets("0.0.0.0/0") {
		Must(t, n.Router.nl.RouteAdd(&netlink.Route{Dst: all, Type: unix.RTN_BLACKHOLE}))
	}
	n.Router.serve(t, stray, 80, 81)

	// A link takes a moment to come up.
	for _, node := range n.Nodes {
		for _, ip := range []netip.Addr{node.Pod.IP, Six(node.Pod.IP), node.Endpoints.IP, Six(node.Endpoints.IP)} {
			Eventually(t, func() error { return Client{Host: n.Outside}.Try(UDP, netip.AddrPortFrom(ip, 8080)).Is(Answered) })
		}
	}
	return n
}

func newNode(t T, h *Host, number int) *Node {
	node := &Node{Host: h, Pod: NewHost(t, "pod"), Endpoints: NewHost(t, "endpoints"), PodCIDR: fmt.Sprintf("10.244.%d.0/24", number)}
	h.Sysctl(t, "ipv4/ip_forward", "1")
	h.Sysctl(t, "ipv6/conf/all/forwarding", "1")
	h.serve(t, served, 8080, 8081)
	ranges := []string{node.PodCIDR}
	if number == 1 {
		ranges = append(ranges, BulkCIDR)
	}
	for i, pod := range []*Host{node.Pod, node.Endpoints} {
		pod.IP = netip.AddrFrom4([4]byte{10, 244, byte(number), byte(2 + i)})
		outer, inner := end{h, "cali-" + pod.Name}, end{pod, "eth0"}
		cable(t, outer, inner)
		pod.addAddress(t, "eth0", pod.IP.String()+"/32")
		outer.route(t, inner, [][]string{{pod.IP.String() + "/32"}, ranges}[i]...)
		inner.route(t, outer, "0.0.0.0/0")
		pod.serve(t, served, 8080, 8081)
	}
	// The range must not swallow the other pod, or replies to it would never leave.
	for _, cidr := range ranges[1:] {
		node.Endpoints.own(t, cidr)
	}
	for bits := 25; bits <= 29; bits++ {
		node.Endpoints.own(t, fmt.Sprintf("10.244.%d.%d/%d", number, 1<<(32-bits), bits))
	}
	return node
}

// Pod, Node and Out return the three kinds of client, all of which go through the first node.
func (n *Network) Pod() Client  { return Client{Host: n.Nodes[0].Pod} }
func (n *Network) Node() Client { return Client{Host: n.Nodes[0].Host} }
func (n *Network) Out() Client  { return Client{Host: n.Outside} }

// OutFrom returns the client outside with an address of ClientCIDR.
func (n *Network) OutFrom(last byte) Client {
	return Client{Host: n.Outside, From: netip.AddrFrom4([4]byte{203, 0, 113, last})}
}

// AddSecondAddress gives the first node 192.168.10.21 and its twin, which are never its source.
func (n *Node) AddSecondAddress(t T) {
	for _, ip := range bothNets("192.168.10.21/32") {
		Must(t, n.nl.AddrAdd(n.link(t, "eth0"), &netlink.Addr{IPNet: ip, Flags: unix.IFA_F_NODAD, PreferedLft: 0, ValidLft: 86400}))
	}
}
