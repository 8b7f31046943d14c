package nftables

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables/expr"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// This file has the rules that send packets to the unidler's two queues.

// trackedPriority is after conntrack, and before any program's mangle table.
const trackedPriority = -190

// queueHooks makes the only chains that see the packets of established connections. Each Service that may be held needs the same ones.
func (l *layout) queueHooks(to sink) {
	if l.hooks == nil {
		l.hooks = &recording{}
		l.makeQueueHooks(l.hooks)
	}
	l.hooks.replay(to)
}

// makeQueueHooks puts those of the first queue before conntrack, so that an accepted packet is translated as if it had just arrived.
func (l *layout) makeQueueHooks(to sink) {
	var body []piece
	if l.node.HandshakeQueue != 0 {
		body = append(body, rule(protocolIs(rules.TCP), hasMark(l.node.Mark), setZone(naming.WaitingZone), flipMark(l.node.Mark), back.now()))
		l.handshakeHooks(to)
	}
	body = append(body, rule(midConnection, back.now()))
	l.onArrival(to, "queue-", "filter", rawPriority, append(body, l.byFrontend(to, func(n *lane) *set { return n.queued })...)...)
}

// byFrontend returns the rules that look a packet up in a verdict map of each lane.
func (l *layout) byFrontend(to sink, of func(*lane) *set) []piece {
	to.set(of(l.addresses))
	to.set(of(l.nodePorts))
	return append([]piece{l.addresses.key.vmap(of(l.addresses))}, l.toNodePorts(l.nodePorts.key.vmap(of(l.nodePorts)))...)
}

// handshakeHooks finds the packets of waiting connections. Conntrack has no entry for such a connection, until the
// unidler turns one of its packets into a SYN and has that meet these rules again.
func (l *layout) handshakeHooks(to sink) {
	isSYN := opensConnection(rules.TCP)
	// These are the pods that have lately answered the SYN of a waiting connection.
	pods := &set{name: "joining-pods", kind: recentSet, key: tuple{l.saddr()}}
	joining := &chain{name: "handshake-joining", rules: []piece{
		rule(isSYN, back.now()),
		rule(isSYNACK, note(pods, rate.RepeatedAnswers)),
		rule(setMark(l.node.Mark), enqueue(l.node.HandshakeQueue, l.queueViaXtables)),
	}}
	untracked := &chain{name: "handshake-untracked", rules: append([]piece{
		rule(confirmed, back.now()),
		rule(isSYNACK, invalid, pods.key.in(pods), drop.now()),
		rule(hasLabel(naming.QueuedLabel), isSYN, setLabel(naming.JoiningLabel)),
		rule(hasLabel(naming.QueuedLabel), back.now()),
		rule(flagsAre("syn == syn", syn, syn), back.now()),
	}, l.byFrontend(to, func(n *lane) *set { return n.waiting })...)}
	to.set(pods)
	to.chain(joining)
	to.chain(untracked)
	l.onArrival(to, "handshake-", "filter", trackedPriority,
		rule(protocolIs(rules.TCP), hasLabel(naming.JoiningLabel), goTo(joining.name).now()),
		rule(protocolIs(rules.TCP), newOrInvalid, goTo(untracked.name).now()))
}

// namespaceChain makes a chain that a namespace's ports share, which ends by queueing packets up to a limit.
func (l frontendLayout) namespaceChain(kind string, queue uint16, before ...piece) *chain {
	shared := &chain{name: kind + "-" + naming.Digest(l.Service.Namespace), rules: before}
	for _, limit := range rate.QueuedInNamespace {
		shared.rules = append(shared.rules, rule(atMost(limit), enqueue(queue, l.queueViaXtables)))
	}
	return shared
}

// toQueue leaves a datagram past the limits to its route. A SYN may be the retry of one that is held, and
// so is dropped, not refused.
func (l frontendLayout) toQueue() []piece {
	shared := l.namespaceChain("enqueue", l.node.Queue)
	l.to.chain(shared)
	opens := opensConnection(l.Port.Protocol)
	body := []piece{rule(opens, atMost(rate.Queued), jump(shared.name).now())}
	if l.Port.Protocol != rules.UDP {
		body = append(body, rule(opens, drop.now()))
	}
	return body
}

// toHandshakeQueue drops a packet past the limits, which the Service's rules would answer with a reset.
func (l frontendLayout) toHandshakeQueue() verdict {
	shared := l.namespaceChain("waiting", l.node.HandshakeQueue, rule(invalid, setMark(l.node.Mark)), setLabel(naming.QueuedLabel))
	shared.rules = append(shared.rules, drop.now())
	l.to.chain(shared)
	return goTo(shared.name)
}

const statusConfirmed = 1 << 3 // IPS_CONFIRMED

var (
	invalid      = anyBit("ct state invalid", conntrack(expr.CtKeySTATE)(first), expr.CtStateBitINVALID)
	newOrInvalid = anyBit("ct state invalid,new", conntrack(expr.CtKeySTATE)(first), expr.CtStateBitINVALID|expr.CtStateBitNEW)
	confirmed    = anyBit("ct status confirmed", conntrack(expr.CtKeySTATUS)(first), statusConfirmed)
)

func hasMark(mark uint32) piece {
	return says(fmt.Sprintf("meta mark %#x", mark), meta(expr.MetaKeyMARK)(first), equals(host32(mark)))
}

func setInConntrack(text string, key expr.CtKey, value []byte) piece {
	return says(text, &expr.Immediate{Register: first, Data: value}, &expr.Ct{Key: key, Register: first, SourceRegister: true})
}

func setZone(zone uint16) piece {
	return setInConntrack(fmt.Sprintf("ct zone set %d", zone), expr.CtKeyZONE, binary.NativeEndian.AppendUint16(nil, zone))
}

func hasLabel(label int) piece {
	none := make([]byte, len(naming.Labels()))
	some, _ := compare(false, none)
	return says(fmt.Sprintf("ct label %d", label), conntrack(expr.CtKeyLABELS)(first), bitwise(naming.Labels(label), none), some)
}

func setLabel(label int) piece {
	return setInConntrack(fmt.Sprintf("ct label set %d", label), expr.CtKeyLABELS, naming.Labels(label))
}
