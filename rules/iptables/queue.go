package iptables

import (
	"fmt"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// This file has the rules that send packets to the unidler's two queues.

// The ranks of the lines that come before the trees in the chain services, in order.
const (
	expiring = iota - 4
	sorting
	sorted
	repeated
)

const (
	isSYN    = "-p tcp -m tcp --tcp-flags SYN,ACK SYN "
	isSYNACK = "-p tcp -m tcp --tcp-flags SYN,ACK SYN,ACK "
	hasSYN   = "-p tcp -m tcp --tcp-flags SYN SYN "
)

// joiningPods names the recent list of the pods that have lately answered the SYN of a waiting connection.
const joiningPods = prefix + "JOINING-PODS"

var intoWaitingZone = fmt.Sprintf("-j CT --zone %d", naming.WaitingZone)

func hasLabel(label int) string   { return fmt.Sprintf(`-m connlabel --label "%d" `, label) }
func setLabel(label int) string   { return hasLabel(label) + "--set" }
func enqueue(queue uint16) string { return fmt.Sprintf("-j NFQUEUE --queue-num %d", queue) }

// share adds the rules of a chain that is the same for all who use it.
func (p *part) share(chain string, body ...string) string {
	for rank, text := range body {
		p.lines = append(p.lines, line{chain: chain, rank: rank, text: text})
	}
	return chain
}

// namespaceChain returns the name of a chain that a namespace's ports share.
func (l portLayout) namespaceChain(kind string) string {
	return prefix + kind + "-" + naming.Digest(l.owner.Namespace)
}

// limited returns the rules that queue a namespace's packets, up to a limit.
func limited(queue uint16) (body []string) {
	for _, limit := range rate.QueuedInNamespace {
		body = append(body, atMost(limit)+enqueue(queue))
	}
	return body
}

// queue adds a frontend to the raw table, which also has the unidler's own packets tracked in their zone.
func (l portLayout) queue(f rules.Frontend) {
	if l.node.Queues(l.port) {
		l.leadAllowed(f, acting, "-j "+l.holdChain(raw, portLayout.toQueue))
	}
	if l.node.FinishesHandshakes(l.port) {
		own := l.share(prefix+"OWN", intoWaitingZone, "-j MARK --set-xmark 0x0/0xffffffff")
		l.lines = append(l.lines, line{chain: services, rank: sorting, text: fmt.Sprintf("-p tcp -m mark --mark %#x -g %s", l.node.Mark, own)})
	}
}

// toQueue leaves a datagram past the limits to its route. A SYN may be the retry of one that is held, and so is
// dropped, not refused.
func (l portLayout) toQueue() []string {
	opens := map[rules.Protocol]string{rules.TCP: isSYN, rules.SCTP: "-p sctp -m sctp --chunk-types any INIT "}[l.port.Protocol]
	body := []string{opens + atMost(rate.Queued) + "-j " + l.share(l.namespaceChain("Q"), limited(l.node.Queue)...)}
	if l.port.Protocol != rules.UDP {
		body = append(body, opens+"-j DROP")
	}
	return body
}

// queueUntracked is for the nat table, which sees the packets that conntrack has no entry for. The unidler turns one of
// a waiting connection into a SYN, and has that meet the table again.
func (l portLayout) queueUntracked(f rules.Frontend) {
	if !l.node.FinishesHandshakes(l.port) {
		return
	}
	body := append([]string{
		isSYN + hasLabel(naming.QueuedLabel) + setLabel(naming.JoiningLabel),
		hasLabel(naming.QueuedLabel) + "-j RETURN",
		hasSYN + "-j RETURN",
		setLabel(naming.QueuedLabel),
	}, limited(l.node.HandshakeQueue)...)
	// The Service's rules would answer a packet past the limits with a reset. This table may not drop, but a queue with no listener does.
	body = append(body, enqueue(l.node.HandshakeQueue+1))
	l.lead(f, "", waiting, "-j "+l.share(l.namespaceChain("W"), body...))
}

// queueInvalid is for the mangle table, which gets the other packets of waiting connections: a FIN or a reset, for which
// conntrack makes no entry, and all that follows the SYN until the connection is joined.
func (l portLayout) queueInvalid(f rules.Frontend) {
	if !l.node.FinishesHandshakes(l.port) {
		return
	}
	joining := l.share(prefix+"JOINING", isSYN+"-j RETURN", isSYNACK+strings.TrimSpace(l.recent("--set", joiningPods)), l.mark(), enqueue(l.node.HandshakeQueue))
	hasAnswered := l.recent(fmt.Sprint("--rcheck --seconds ", int(rate.RepeatedAnswers.Seconds())), joiningPods)
	l.lines = append(l.lines,
		line{chain: services, rank: sorting, text: "-p tcp " + hasLabel(naming.JoiningLabel) + "-g " + joining},
		line{chain: services, rank: sorted, text: "-m conntrack ! --ctstate INVALID -j RETURN"},
		line{chain: services, rank: repeated, text: isSYNACK + hasAnswered + "-j DROP"})
	body := append([]string{hasSYN + "-j RETURN", l.mark()}, limited(l.node.HandshakeQueue)...)
	l.lead(f, "", acting, "-j "+l.share(l.namespaceChain("W"), append(body, "-j DROP")...))
}
