package nftables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/connections"
)

// A layout translates the model into the objects of one family's table. This file has the part
// that every Service shares.
type layout struct {
	*family
	node  rules.Node
	stack rules.Stack
	// queueViaXtables is for kernels without nftables' own queue statement.
	queueViaXtables bool

	addresses, nodePorts *lane
	clusterIPs, hairpins *set
	picks                map[pick]*chain
	podSets              map[string]*set
	tables               map[int]*set
	hooks                *recording
}

// A lane is the sets that look up one kind of frontend: those with an IP, or NodePorts.
type lane struct {
	prefix string
	// key loads a frontend from a packet, and original from a connection after translation.
	key, original tuple

	frontends                      *set
	sources, held, queued, waiting *set
	sticky, members                *set
	shortcuts, always, unlessPod   *set
	// refused and dropped say what becomes of a connection that nobody has translated. The second goes first.
	refused, dropped  *set
	general, shortcut *routes
	// counters are by connections.Kind.
	counters [2]*set
}

func newLayout(node rules.Node, stack rules.Stack, queueViaXtables bool) *layout {
	f := families[stack.Family]
	return &layout{
		family: f, node: node, stack: stack, queueViaXtables: queueViaXtables,
		addresses:  newLane(f, "", f.daddr(), tuple{f.daddr(), l4proto, dport}, tuple{f.originalAddress(), l4proto, originalPort}),
		nodePorts:  newLane(f, "nodeport-", dport, tuple{l4proto, dport}, tuple{l4proto, originalPort}),
		clusterIPs: &set{name: "cluster-ips", kind: ipSet, key: tuple{f.daddr()}},
		hairpins:   &set{name: "hairpins", kind: hairpinSet, key: tuple{f.saddr(), f.daddr()}},
		picks:      map[pick]*chain{},
		podSets:    map[string]*set{},
		tables:     map[int]*set{},
	}
}

func newLane(f *family, prefix string, shardedBy field, key, original tuple) *lane {
	named := func(name string, kind setKind) *set { return &set{name: prefix + name, kind: kind, key: key} }
	return &lane{
		prefix: prefix, key: key, original: original,
		frontends: named("frontends", frontendSet),
		sources:   named("sources", verdictMap),
		held:      named("held", verdictMap),
		queued:    named("queued", verdictMap),
		waiting:   named("waiting", verdictMap),
		sticky:    named("sticky", verdictMap),
		members:   &set{name: prefix + "sticky-endpoints", kind: memberSet, key: slices.Concat(original, tuple{f.daddr()})},
		refused:   named("refused-if-untranslated", addressSet),
		dropped:   named("dropped-if-untranslated", addressSet),
		shortcuts: named("shortcuts", addressSet),
		always:    named("masqueraded", addressSet),
		unlessPod: named("masqueraded-unless-pod", addressSet),
		counters: [...]*set{
			connections.New:     named("new-connections", counterSet),
			connections.Refused: named("refused-connections", counterSet),
		},
		general:  newRoutes(prefix, key, shardedBy),
		shortcut: newRoutes(prefix+"shortcut-", key, shardedBy),
	}
}

func (n *lane) refuse() verdict { return goTo(n.prefix + "refuse") }

func (l *layout) lanes() []*lane { return []*lane{l.addresses, l.nodePorts} }

func (l *layout) lane(a rules.Address) *lane {
	if a.IsNodePort() {
		return l.nodePorts
	}
	return l.addresses
}

const (
	rawPriority    = -300
	dstnatPriority = -100
	// aheadPriority is before kube-proxy in each of its modes. Of two chains with one priority, the later goes first.
	aheadPriority = dstnatPriority - 10
	// Once a chain has translated a packet, later nat chains do not see it. So connections are
	// refused or dropped after every other program's turn, and affinity is recorded before a
	// network plugin's masquerading.
	latePriority  = dstnatPriority + 10
	earlyPriority = 100 - 10
)

func (c *chain) refusesUntranslated() bool { return c.hook != nil && c.hook.priority == latePriority }

// onArrival makes the two base chains that see a packet first, from outside and from the node.
func (l *layout) onArrival(to sink, prefix, kind string, priority int32, body ...piece) {
	if expires := l.node.Expires; !expires.IsZero() {
		body = slices.Insert(body, 0, rule(from(expires), back.now()))
	}
	to.chain(&chain{name: prefix + "prerouting", hook: &hook{kind, "prerouting", unix.NF_INET_PRE_ROUTING, priority}, rules: body})
	to.chain(&chain{name: prefix + "output", hook: &hook{kind, "output", unix.NF_INET_LOCAL_OUT, priority}, rules: body})
}

// base makes the objects that exist with no Service.
func (l *layout) base(to sink) {
	to.set(l.clusterIPs)
	to.set(l.hairpins)
	if l.node.BeforeKubeProxy { // a chain's priority cannot be changed, so these have names of their own
		l.onArrival(to, "ahead-", "nat", aheadPriority, jump("dispatch").now())
	} else {
		l.onArrival(to, "", "nat", dstnatPriority, jump("dispatch").now())
	}
	l.onArrival(to, "untranslated-", "nat", latePriority, l.untranslated()...)
	l.dispatch(to, l.addresses, l.toNodePorts(goTo("nodeport-dispatch").now()))
	l.dispatch(to, l.nodePorts, nil)

	// Only a connection that went to a present endpoint binds its client. Any other would bind it
	// to one that has just gone, or to another Service's whose port has a NodePort's number.
	// It need not count as translated: an external IP can be its own endpoint.
	// nft takes a connection's port only after its protocol has been matched.
	remember := []piece{l.notePicked(to)}
	for _, p := range rules.Protocols {
		for _, n := range l.lanes() {
			remember = append(remember, rule(protocolIs(p), n.members.key.in(n.members), n.original.vmap(n.sticky)))
		}
	}
	to.chain(&chain{name: "remember", rules: remember})
	record := jump("remember").now()
	to.chain(&chain{name: "input", hook: &hook{"nat", "input", unix.NF_INET_LOCAL_IN, earlyPriority}, rules: []piece{record}})
	leave := []piece{
		record,
		// The mark is cleared so that a packet which comes by again, encapsulated, is left alone.
		rule(marked(l.node.Mark), flipMark(l.node.Mark), masquerade),
		rule(translated, l.hairpins.key.in(l.hairpins), masquerade),
	}
	if l.stack.MasqueradeNode {
		leave = append(leave, rule(translated, fromNode, masquerade))
	}
	to.chain(&chain{name: "postrouting", hook: &hook{"nat", "postrouting", unix.NF_INET_POST_ROUTING, earlyPriority}, rules: leave})
}

// untranslated returns the rules for the connections that every program has had its turn to translate, such as
// one for a host port on a node that is its own load balancer. They name no verdict map, which the kernel would
// walk once more each time that it validates the table.
func (l *layout) untranslated() []piece {
	out := append(l.turnAway(l.addresses, piece{}), rule(l.clusterIPs.key.in(l.clusterIPs), l.addresses.refuse().now()))
	for _, toNodePort := range l.toNodePorts(piece{}) {
		out = append(out, l.turnAway(l.nodePorts, toNodePort)...)
	}
	return append(out, l.each(l.daddr(), l.stack.ServiceCIDRs, drop)...)
}

// turnAway returns the rules that drop or refuse, of the packets that match, those for a lane's frontends.
func (l *layout) turnAway(n *lane, match piece) []piece {
	dropped := rule(n.key.in(n.dropped), match)
	return append(l.count(n, connections.Refused, dropped),
		rule(dropped, drop.now()),
		rule(n.key.in(n.refused), match, n.refuse().now()))
}

// count returns the rule that counts the packets that match, or none if nothing is counted.
func (l *layout) count(n *lane, kind connections.Kind, match piece) []piece {
	if !l.node.CountConnections {
		return nil
	}
	return []piece{rule(match, n.key.in(n.counters[kind]))}
}

// dispatch makes the chains that decide a new connection in one lane.
func (l *layout) dispatch(to sink, n *lane, otherwise []piece) {
	for _, s := range []*set{n.frontends, n.refused, n.dropped, n.sources, n.held, n.shortcuts, n.always, n.unlessPod, n.sticky, n.members} {
		to.set(s)
	}
	if l.node.CountConnections {
		for _, s := range n.counters {
			to.set(s)
		}
	}
	mark := setMark(l.node.Mark)
	steps := slices.Concat([]piece{n.key.vmap(n.sources)}, l.count(n, connections.New, piece{}), []piece{
		n.key.vmap(n.held),
		rule(n.key.in(n.shortcuts), jump(n.prefix+"shortcut").now()),
		rule(n.key.in(n.always), mark),
	})
	var shortcut []piece
	if pods := l.stack.Pods; pods.Exists() {
		steps = append(steps, rule(l.fromPod(false, pods), n.key.in(n.unlessPod), mark))
		shortcut = append(shortcut, rule(l.fromPod(true, pods), n.shortcut.pick().now()))
	}
	steps = append(steps, rule(n.key.in(n.frontends), n.general.pick().now()))
	to.chain(&chain{name: n.prefix + "dispatch", rules: slices.Concat(steps, otherwise)})
	// A commit can empty a pool after a packet has been sent to it. That packet must not leave untranslated; its
	// retry gets the new rules.
	n.general.base(to, drop.now())
	n.shortcut.base(to)
	to.chain(&chain{name: n.prefix + "shortcut", rules: append(shortcut, rule(fromNode, mark, n.shortcut.pick().now()))})
	to.chain(&chain{name: n.refuse().chain, rules: append(l.count(n, connections.Refused, piece{}),
		rule(protocolIs(rules.TCP), reset), // ICMP errors are rate-limited
		l.reject(),
	)})
}

// toNodePorts returns the rules that apply then to packets for the addresses with NodePorts.
func (l *layout) toNodePorts(then piece) []piece {
	notLoopback := l.daddr().within(false, l.stack.Family.Loopback())
	var out []piece
	if len(l.stack.NodePorts) == 0 {
		out = append(out, rule(notLoopback, toNode, then))
	}
	for _, cidr := range l.stack.NodePorts {
		if !cidr.Addr().IsLoopback() {
			out = append(out, rule(l.daddr().within(true, cidr), notLoopback, toNode, then))
		}
	}
	if relay := l.stack.LoopbackRelay; relay.IsValid() {
		out = append(out, rule(l.saddr().is(relay), l.daddr().is(l.stack.Family.Localhost()), protocolIs(rules.TCP), then))
	}
	return out
}

// each returns a rule for each prefix. A set would be no faster for the few that a Service has,
// and the kernel finds sets by a linear search when it loads rules.
func (l *layout) each(f field, prefixes []netip.Prefix, v verdict) (out []piece) {
	for _, p := range prefixes {
		out = append(out, rule(f.within(true, p), v.now()))
	}
	return out
}
