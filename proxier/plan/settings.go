package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
	"unique"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A DetectMode is a way to tell pods from other clients, by kube-proxy's name for it.
type DetectMode string

// The ways to detect pods.
const (
	ByClusterCIDR     DetectMode = "ClusterCIDR"
	ByNodeCIDR        DetectMode = "NodeCIDR"
	ByBridge          DetectMode = "BridgeInterface"
	ByInterfacePrefix DetectMode = "InterfaceNamePrefix"
)

// An UnidleMode says which Services are held when they have no endpoints.
type UnidleMode string

// The Services to hold.
const (
	UnidleAnnotated UnidleMode = "annotated"
	UnidleAll       UnidleMode = "all"
	UnidleOff       UnidleMode = "off"
)

// Settings are the operator's choices and the facts about the host.
type Settings struct {
	NodeName string
	// NodeIP, if valid, stands in for the Node's own address of that family.
	NodeIP netip.Addr
	// ProxyName, if set, selects the Services with that label, beside another proxy.
	ProxyName string
	// BesideKubeProxy leaves each Service to kube-proxy, except from when it settles until a little after its wake.
	BesideKubeProxy bool
	// Inherited has, sorted, the addresses that an earlier agent served ahead of kube-proxy until InheritedAt.
	Inherited   []netip.Addr
	InheritedAt time.Time
	// RulesExpire, unless it is zero, is when the rules stop acting on new connections, if the back end can see to that.
	RulesExpire time.Time

	MasqueradeAll bool
	MasqueradeBit uint8

	// Balance is for the Services that do not choose.
	Balance rules.Balance
	// CountConnections has the kernel count them for each Service port.
	CountConnections bool

	Detect       DetectMode
	ClusterCIDRs []netip.Prefix
	Interface    string

	// NodePortCIDRs and PrimaryNodePorts add up. With neither, the back end's preference applies.
	NodePortCIDRs      []netip.Prefix
	PrimaryNodePorts   bool
	LocalhostNodePorts bool
	// OwnAddresses is set while the node also takes Services' addresses for its own, as under IPVS. It has the true ones.
	OwnAddresses []netip.Addr
	// AsIPVS is set if kube-proxy would be in that mode, were it to come back while these rules are still there.
	AsIPVS bool

	// NoExternalIPs leaves spec.externalIPs unserved, NoNodeHints ignores the endpoints' hints for nodes, and
	// NoServiceCIDRs ignores those objects. NoLoopbackRelay keeps NodePorts off localhost in nftables mode.
	NoExternalIPs, NoNodeHints, NoServiceCIDRs, NoLoopbackRelay bool

	Unidle      UnidleMode
	UnidlerPort uint16

	Host Host
}

// SharesNode reports whether the node has another proxy, which owns the standard ports and the sysctls.
func (s *Settings) SharesNode() bool { return s.ProxyName != "" || s.BesideKubeProxy }

// HandshakeQueue returns the number of the second netfilter queue, which follows that of the first.
func (s *Settings) HandshakeQueue() uint16 { return s.UnidlerPort%0xffff + 1 }

// Host is what is found out about the machine, and not about the back end.
type Host struct {
	// IPs has an address of each family, for when the Node gives none.
	IPs              [len(rules.Families)]netip.Addr
	LiberalConntrack bool
}

// A place is everything besides its own objects that a Service's plan depends on.
type place struct {
	*Settings
	can  rules.Abilities
	self unique.Handle[string]
	zone string
	ips  [len(rules.Families)]netip.Addr
	node rules.Node
}

func newPlace(s *Settings, can rules.Abilities, n *Node, serviceCIDRs map[rules.Name]*ServiceCIDR) *place {
	n = cmp.Or(n, &Node{})
	sharesNode := s.SharesNode()
	p := &place{Settings: s, can: can, self: unique.Make(s.NodeName), zone: n.zone, ips: n.ips}
	if s.NodeIP.IsValid() {
		p.ips[rules.FamilyOf(s.NodeIP)] = s.NodeIP
	}
	p.node = rules.Node{Mark: 1 << s.MasqueradeBit, SharesNode: sharesNode, BeforeKubeProxy: s.BesideKubeProxy, DropInvalid: can.DropInvalid && !sharesNode && !s.Host.LiberalConntrack}
	p.node.CountConnections = s.CountConnections
	if s.Unidle != UnidleOff && can.Queue {
		p.node.Queue = s.UnidlerPort
	}
	if p.node.Queue != 0 && can.Handshakes {
		p.node.HandshakeQueue = s.HandshakeQueue()
	}
	if can.Expiry {
		p.node.Expires = s.RulesExpire
	}
	var ranges []netip.Prefix
	if can.DropUnallocated && !sharesNode && !s.NoServiceCIDRs {
		for _, c := range serviceCIDRs {
			ranges = append(ranges, c.cidrs...)
		}
	}
	for _, f := range can.Families {
		stack := rules.Stack{Family: f, Pods: s.detector(f, n), ServiceCIDRs: tidy(f.Select(ranges)), NodePorts: tidy(f.Select(s.NodePortCIDRs))}
		ip := p.ips[f]
		primary := s.PrimaryNodePorts || can.PreferPrimaryAddress && !s.BesideKubeProxy && len(s.NodePortCIDRs) == 0
		if primary && ip.IsValid() && !ip.IsLoopback() {
			stack.NodePorts = tidy(append(stack.NodePorts, netip.PrefixFrom(ip, ip.BitLen())))
		}
		stack.LoopbackNodePorts = can.LoopbackNodePorts && s.LocalhostNodePorts && f == rules.IPv4 && !sharesNode &&
			(len(stack.NodePorts) == 0 || slices.ContainsFunc(stack.NodePorts, f.Loopback().Overlaps))
		if !ip.IsValid() || ip.IsLoopback() {
			ip = s.Host.IPs[f]
		}
		// A range that merely includes localhost does not ask for it.
		namesLoopback := slices.ContainsFunc(stack.NodePorts, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
		if can.LoopbackRelay && !s.NoLoopbackRelay && !s.BesideKubeProxy && namesLoopback {
			stack.LoopbackRelay = ip
		}
		if ip.IsValid() && s.Unidle != UnidleOff {
			stack.Unidler = netip.AddrPortFrom(ip, s.UnidlerPort)
		}
		// The node connects to an address of its own from that address, to which no answer would come back. With a
		// detector it is masqueraded anyway.
		stack.MasqueradeNode = (s.AsIPVS || len(s.OwnAddresses) > 0) && !stack.Pods.Exists()
		if len(s.OwnAddresses) > 0 {
			stack.NodePorts = narrowed(stack, s.OwnAddresses)
		}
		p.node.Stacks = append(p.node.Stacks, stack)
	}
	return p
}

// narrowed returns a stack's ranges for NodePorts, cut down to some addresses. Other fields decide about
// loopback, whose range only keeps the result from being empty, which would mean every address.
func narrowed(stack rules.Stack, ips []netip.Addr) []netip.Prefix {
	ranges := []netip.Prefix{stack.Family.Loopback()}
	for _, ip := range ips {
		if rules.FamilyOf(ip) == stack.Family && ip.IsGlobalUnicast() && stack.ServesNodePorts(ip) {
			ranges = append(ranges, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	return tidy(ranges)
}

func (s *Settings) detector(f rules.Family, n *Node) rules.Detector {
	switch s.Detect {
	case ByBridge, ByInterfacePrefix:
		return rules.Detector{Interface: s.Interface, Wildcard: s.Detect == ByInterfacePrefix}
	case ByNodeCIDR:
		return rules.Detector{CIDR: n.podCIDRs[f]}
	default:
		if cidrs := f.Select(s.ClusterCIDRs); len(cidrs) > 0 {
			return rules.Detector{CIDR: cidrs[0]}
		}
		return rules.Detector{}
	}
}

// tidy sorts prefixes and removes repeats.
func tidy(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes)
}
