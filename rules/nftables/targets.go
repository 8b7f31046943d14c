package nftables

import (
	"net/netip"
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
)

// targets are the verdicts that lead from a frontend to chains of its port's own. One that it lacks is zero.
type targets struct{ allow, hold, queue, waiting, recall, recallShortcut, remember verdict }

// A shape is all that the targets depend on. A port can have thousands of frontends, and few shapes.
type shape struct {
	port        *rules.Port
	lane        *lane
	kind        rules.Kind
	route       rules.Route
	shortcut    bool
	firstSource *netip.Prefix
	sources     int
}

// A memo has the targets that have been made, for as long as one change is being written.
type memo map[shape]*recording

// A recording is a sink for the sets and chains that some targets need.
type recording struct {
	targets
	sets   []*set
	chains []*chain
}

func (r *recording) set(s *set)      { r.sets = append(r.sets, s) }
func (r *recording) chain(c *chain)  { r.chains = append(r.chains, c) }
func (r *recording) element(element) {}

func (r *recording) replay(to sink) {
	for _, s := range r.sets {
		to.set(s)
	}
	for _, c := range r.chains {
		to.chain(c)
	}
}

// targets makes the sets and chains that a frontend leads to.
func (l frontendLayout) targets(made memo) targets {
	f := l.Frontend
	if len(l.Port.Frontends) == 1 { // nearly every port, which has nothing to share
		return l.makeTargets()
	}
	key := shape{port: l.Port, lane: l.lane, kind: f.Kind, route: f.Route, shortcut: f.Shortcut, sources: len(f.Sources)}
	if len(f.Sources) > 0 {
		key.firstSource = &f.Sources[0]
	}
	r := made[key]
	if r == nil {
		r = &recording{}
		recorder := l
		recorder.to = r
		r.targets = recorder.makeTargets()
		made[key] = r
	}
	r.replay(l.to)
	return r.targets
}

func (l frontendLayout) makeTargets() (to targets) {
	f := l.Frontend
	p := l.Port
	if p.Affinity > 0 && len(p.Cluster)+len(p.Local) > 0 {
		to.remember = goTo(l.rememberChain())
	}
	var guard []piece
	if len(f.Sources) > 0 {
		to.allow = jump(l.ownChain("allow", append(l.each(l.saddr(), f.Sources, back), drop.now())))
		guard = []piece{to.allow.now()}
	}
	if p.Hold == rules.Relay {
		ignored := back
		if f.Route == rules.Refuse {
			ignored = l.lane.refuse()
		}
		to.hold = l.holdChain(nil, ignored, []piece{l.dnatTo(rules.TCP, l.stack.Unidler)})
	}
	if l.node.Queues(p) || l.node.FinishesHandshakes(p) {
		l.queueHooks(l.to)
	}
	if l.node.Queues(p) {
		to.queue = l.holdChain(guard, back, l.toQueue())
	}
	if l.node.FinishesHandshakes(p) {
		to.waiting = l.toHandshakeQueue()
	}
	if f.Shortcut {
		to.recallShortcut = l.toRecall(rules.ToCluster)
	}
	to.recall = l.toRecall(f.Route)
	return to
}

// ownChain makes a chain for this port, and names it for its content and for any details.
func (l frontendLayout) ownChain(kind string, body []piece, details ...string) string {
	parts := append([]string{l.label}, details...)
	for _, r := range body {
		parts = append(parts, r.text)
	}
	c := &chain{name: kind + "-" + naming.Digest(parts...), label: l.label, rules: body}
	l.to.chain(c)
	return c.name
}

func (l frontendLayout) holdChain(guard []piece, ignored verdict, hold []piece) verdict {
	exempt := l.each(l.saddr(), l.Port.IgnoredRanges(), ignored)
	for _, name := range l.Port.IgnorePods {
		pods := l.podSet(l.to, name)
		exempt = append(exempt, rule(pods.key.in(pods), ignored.now()))
	}
	return jump(l.ownChain("hold", slices.Concat(guard, exempt, hold)))
}

// toResetter leaves a SYN to be dropped once others have had their turn.
func (l frontendLayout) toResetter() verdict {
	c := &chain{name: "reset-unless-syn", rules: []piece{rule(midConnection, reset)}}
	l.to.chain(c)
	return goTo(c.name)
}

// toRecall sends a known client to its endpoint, and lets others go on to pick one. It is zero without affinity.
func (l frontendLayout) toRecall(route rules.Route) verdict {
	var body []piece
	for _, m := range affinitiesOf(l.Service.Name, l.Port, route) {
		l.to.set(m.set)
		body = append(body, m.recall(l.Port.Protocol))
	}
	if body == nil {
		return verdict{}
	}
	return jump(l.ownChain("recall", body))
}

// rememberChain binds the client of a translated connection in each pool that has its endpoint,
// so that it keeps the endpoint whichever of the port's addresses it uses.
func (l frontendLayout) rememberChain() string {
	p := l.Port
	shared := bindsInSharedMaps(p, l.Frontend.Kind)
	cluster := affinitiesIn(shared, l.Service.Name, p, rules.ToCluster)
	local := affinitiesIn(shared, l.Service.Name, p, rules.ToLocal)
	for _, m := range append(cluster, local...) {
		l.to.set(m.set)
	}
	var body []piece
	record := func(m affinity, only piece) {
		body = append(body, rule(only, portIs(m.port), m.remember(p.Affinity)))
	}
	if len(cluster) == 0 {
		cluster = local
		local = nil
	}
	for _, m := range local {
		for _, ip := range m.members {
			record(m, l.daddr().is(ip))
			if !rules.InPool(p.Cluster, netip.AddrPortFrom(ip, m.port)) {
				body = append(body, rule(l.daddr().is(ip), portIs(m.port), back.now()))
			}
		}
	}
	for _, m := range cluster {
		record(m, piece{})
	}
	return l.ownChain("remember", body)
}
