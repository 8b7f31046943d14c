// Package rules is the plain model of what a node does with a new connection, and the interface
// of the back ends that install it. Every decision has been made by the time a value gets here:
// a back end only translates. It must not know the Kubernetes API.
//
// The back ends are in the packages nftables and iptables, each of which can also render a Set as text.
// The one in dryrun prints such text, and touches nothing.
package rules

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"
)

// A Set is the complete rule set of a node.
type Set struct {
	Node     Node
	Services map[Name]*Service
	// PodSets has those that the Services' ports name.
	PodSets map[Name]*PodSet
}

// Empty reports whether the node is to have no rules at all.
func (s *Set) Empty() bool { return s.Node.BeforeKubeProxy && len(s.Services) == 0 }

// Sorted returns the Services in order of name.
func (s *Set) Sorted() []*Service {
	return slices.SortedFunc(maps.Values(s.Services), func(a, b *Service) int { return a.Compare(b.Name) })
}

// SortedPodSets returns the PodSets in order of name.
func (s *Set) SortedPodSets() []*PodSet {
	return slices.SortedFunc(maps.Values(s.PodSets), func(a, b *PodSet) int { return a.Compare(b.Name) })
}

// Node is the part of the rules that belongs to no Service.
type Node struct {
	Stacks []Stack `json:"stacks"`
	// Mark is the packet mark, of one bit, that asks for masquerading.
	Mark uint32 `json:"masqueradeMark"`
	// Queue is the netfilter queue in which held packets wait, or 0 if none are held.
	Queue uint16 `json:"queue"`
	// HandshakeQueue gets the packets of the TCP connections whose handshake the unidler has finished. It is 0 if
	// their SYNs wait in Queue instead. Nobody may listen on the number after it.
	HandshakeQueue uint16 `json:"handshakeQueue,omitempty"`
	// Expires, unless it is zero, is when the rules stop acting on new connections.
	Expires time.Time `json:"expires,omitzero"`
	// DropInvalid drops forwarded packets that conntrack calls invalid.
	DropInvalid bool `json:"dropInvalid"`
	// SharesNode is set beside another proxy, whose connections are not ours to accept (iptables only).
	SharesNode bool `json:"guest,omitempty"`
	// BeforeKubeProxy is set if that proxy has rules for the same Services, and ours must come first.
	BeforeKubeProxy bool `json:"ahead,omitempty"`
	// CountConnections has the kernel count each port's new and refused connections.
	CountConnections bool `json:"countConnections,omitempty"`
}

// Queues reports whether the first packet of each new connection to a port goes to the queue. That of a relayed one
// only passes through. So it is dropped while no agent runs, where the relay's closed port would refuse it.
func (n *Node) Queues(p *Port) bool { return p.Hold == Packet || p.Hold == Relay && n.Queue != 0 }

// FinishesHandshakes reports whether a port has the rules for connections that wait with a finished handshake.
func (n *Node) FinishesHandshakes(p *Port) bool {
	return n.HandshakeQueue != 0 && p.MayQueue && p.Protocol == TCP
}

// Stack returns the settings of a family, or nil if the node lacks it.
func (n *Node) Stack(f Family) *Stack {
	for i := range n.Stacks {
		if n.Stacks[i].Family == f {
			return &n.Stacks[i]
		}
	}
	return nil
}

// NodePortOf returns the NodePort that a connection to an address would meet, given the node's own
// addresses, sorted.
func (n *Node) NodePortOf(a Address, local []netip.Addr) (Address, bool) {
	stack := n.Stack(FamilyOf(a.IP))
	return a.AsNodePort(), (Has(local, a.IP) || a.IP.IsLoopback()) && stack != nil && (stack.ServesNodePorts(a.IP) || stack.relays(a))
}

// A Stack is the node's settings for one family.
type Stack struct {
	Family Family   `json:"family"`
	Pods   Detector `json:"pods,omitzero"`
	// MasqueradeNode masquerades each translated connection of the node's own, whatever its frontend says.
	MasqueradeNode bool `json:"masqueradeNode,omitempty"`
	// NodePorts limits the node's addresses that serve NodePorts. Empty means all of them.
	NodePorts []netip.Prefix `json:"nodePortAddresses,omitempty"`
	// LoopbackNodePorts serves NodePorts on loopback addresses too.
	LoopbackNodePorts bool `json:"loopbackNodePorts,omitempty"`
	// LoopbackRelay, if it is valid, is the node's address from which the agent repeats each TCP connection
	// to a NodePort on localhost. Only those repeats are translated.
	LoopbackRelay netip.Addr `json:"loopbackRelay,omitzero"`
	// ServiceCIDRs are the ranges in which what no proxy serves is dropped.
	ServiceCIDRs []netip.Prefix `json:"serviceCIDRs,omitempty"`
	// Unidler is where relayed connections go. It is invalid if the node has no address.
	Unidler netip.AddrPort `json:"unidler,omitzero"`
}

// ServesNodePorts reports whether ip, an address of the node, serves NodePorts.
func (s *Stack) ServesNodePorts(ip netip.Addr) bool {
	return (s.LoopbackNodePorts || !ip.IsLoopback()) && (len(s.NodePorts) == 0 || Contains(s.NodePorts, ip))
}

func (s *Stack) relays(a Address) bool {
	return s.LoopbackRelay.IsValid() && a.Protocol == TCP && a.IP == s.Family.Localhost()
}

// A Detector tells a pod's packets from others, by source or by interface. The zero Detector
// cannot tell.
type Detector struct {
	CIDR      netip.Prefix `json:"cidr,omitzero"`
	Interface string       `json:"interface,omitempty"`
	// Wildcard makes Interface a prefix of names.
	Wildcard bool `json:"wildcard,omitempty"`
}

// Exists reports whether d can tell pods from others.
func (d Detector) Exists() bool { return d != Detector{} }

// A Service is the rules of one Service. It is never changed once made, so it can be shared.
type Service struct {
	Name
	// ClusterIPs refuse connections to ports that they lack, where the back end can.
	ClusterIPs []netip.Addr `json:"clusterIPs,omitempty"`
	Ports      []Port       `json:"ports,omitempty"`
	// Hairpins are the endpoints that are masqueraded when they reach themselves.
	Hairpins []netip.Addr `json:"hairpins,omitempty"`
	// HealthPort is the health check port that the firewall lets in (iptables only), or 0.
	HealthPort uint16 `json:"healthCheckNodePort,omitempty"`
}

// A Port is one port of a Service in one family.
type Port struct {
	Name     string   `json:"name,omitempty"`
	Family   Family   `json:"family"`
	Protocol Protocol `json:"protocol"`
	// Affinity is how long a client keeps its endpoint, or 0.
	Affinity time.Duration `json:"affinityNanoseconds,omitempty"`
	// Cluster and Local are the pools, sorted. A pool that no frontend uses is empty.
	Cluster   []netip.AddrPort `json:"clusterPool,omitempty"`
	Local     []netip.AddrPort `json:"localPool,omitempty"`
	Frontends []Frontend       `json:"frontends"`
	// Balancing is nil if endpoints are picked at random, each with the same chance.
	Balancing *Balancing `json:"balancing,omitempty"`
	// Resets is set for a TCP port whose connections are reset once their endpoint has gone. Where a route
	// drops, a packet from the middle of a connection then gets a reset.
	Resets bool `json:"resetConnections,omitempty"`
	// Hold takes new connections ahead of their route, except those from Ignore, which is sorted, and from the PodSets in IgnorePods.
	Hold       Hold           `json:"hold,omitempty"`
	Ignore     []netip.Prefix `json:"ignoreSources,omitempty"`
	IgnorePods []Name         `json:"ignorePods,omitempty"`
	// MayQueue keeps the queues' hooks in place, in every family, and for TCP the rules for waiting connections. Removing
	// any hook drops every queued packet, so it stays true from before a packet is held until well after its release.
	MayQueue bool `json:"mayQueue,omitempty"`
}

// Pool returns the endpoints that a route leads to.
func (p *Port) Pool(r Route) []netip.AddrPort {
	switch r {
	case ToCluster:
		return p.Cluster
	case ToLocal:
		return p.Local
	default:
		return nil
	}
}

// IgnoredRanges returns Ignore without the prefixes that are within another.
func (p *Port) IgnoredRanges() (outermost []netip.Prefix) {
	for _, prefix := range p.Ignore {
		if len(outermost) == 0 || !outermost[len(outermost)-1].Contains(prefix.Addr()) {
			outermost = append(outermost, prefix)
		}
	}
	return outermost
}

// Endpoints returns the members of both pools, sorted.
func (p *Port) Endpoints() []netip.AddrPort {
	if len(p.Local) == 0 {
		return p.Cluster
	}
	all := slices.Concat(p.Cluster, p.Local)
	slices.SortFunc(all, netip.AddrPort.Compare)
	return slices.Compact(all)
}

// InPool reports whether a sorted pool has the endpoint.
func InPool(pool []netip.AddrPort, endpoint netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(pool, endpoint, netip.AddrPort.Compare)
	return found
}

// A Frontend is one address of a Port. No two frontends in a Set have the same Address.
type Frontend struct {
	Address
	Kind Kind `json:"kind"`
	// Sources, if not empty, are the only clients let in. Others are dropped, before all else.
	Sources []netip.Prefix `json:"sources,omitempty"`
	// Shortcut sends pods and the node to the cluster pool, and masquerades only the node,
	// whatever Route and Masquerade say.
	Shortcut   bool       `json:"shortcut,omitempty"`
	Route      Route      `json:"route"`
	Masquerade Masquerade `json:"masquerade"`
}

// A Backend installs rule sets in the kernel. Rules stay when it is closed.
type Backend interface {
	// Name is for logs, and chooses among kube-proxy's metrics of failures if it is that of one of its modes.
	Name() string
	// Abilities says what the back end can do on this host. The planner asks for nothing else.
	Abilities() Abilities
	// Replace makes the kernel hold exactly set, whatever it held before. It keeps affinity, and the counts of connections.
	Replace(ctx context.Context, set *Set) error
	// Update writes what differs for the changed Services. It may only follow a Replace or an
	// Update that succeeded, with the same Node. It cannot make a set bare, or add to one that is.
	Update(ctx context.Context, changes []Change) error
	// Watch calls drifted whenever another program has changed the rules, until ctx ends.
	Watch(ctx context.Context, drifted func(reason string)) error
	Close() error
}

// A Stepper is a Backend that can write one Service's change in several transactions, so that other Services'
// changes need not wait for all of it.
type Stepper interface {
	// Steps returns nil for a change that is small enough for Update. Otherwise its results, called in order,
	// take the place of that. Between them may come Updates that have none of the Service's addresses. A Replace
	// ends them. None of these calls may overlap.
	Steps(Change) []func(context.Context) error
}

// Abilities are what back ends differ in.
type Abilities struct {
	Families []Family
	// Queue is set if it can hold packets, Handshakes if it acts on Node.HandshakeQueue, and Expiry on Node.Expires.
	Queue, Handshakes, Expiry bool
	// RefuseUnknownPorts is set if it acts on Service.ClusterIPs, and DropUnallocated on Stack.ServiceCIDRs.
	RefuseUnknownPorts bool
	DropUnallocated    bool
	// DropInvalid is set if it acts on Node.DropInvalid, and LoopbackNodePorts on Stack.LoopbackNodePorts.
	DropInvalid       bool
	LoopbackNodePorts bool
	// LoopbackRelay is set if it acts on Stack.LoopbackRelay.
	LoopbackRelay bool
	// PreferPrimaryAddress is set if NodePorts are to be on the node's primary address alone, unless the
	// operator says otherwise.
	PreferPrimaryAddress bool
	// RoundRobin is set if it can balance so, and Hash if it can by SourceHash and FlowHash.
	RoundRobin, Hash bool
}

// Balances reports whether a back end can balance so.
func (a Abilities) Balances(b Balance) bool {
	return b == Random || b == RoundRobin && a.RoundRobin || b.Hashes() && a.Hash
}

// A Change replaces one Service's rules. Old is nil for a new Service, and New for one that went.
type Change struct{ Old, New *Service }

// ErrUnusable marks a failure that trying again cannot cure, such as a missing capability.
var ErrUnusable = errors.New("cannot install rules")
