package plan

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/slots"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// maxTurnWork bounds ports × entries under round-robin. Each port then has chains of its own, and for each
	// of those the kernel walks the entries of all.
	maxTurnWork = 10_000_000
	// standInAffinity takes the place of a source hash. maxStandIn keeps that within the limits of affinity, even if
	// each endpoint is in both pools and has a target port of its own.
	standInAffinity = time.Duration(corev1.DefaultClientIPServiceAffinitySeconds) * time.Second
	maxStandIn      = maxAffinityMaps / 2
)

// portMembers are the members of a port's pools.
type portMembers struct{ cluster, local []slots.Member }

type hashedPool struct {
	members []slots.Member
	slots   []uint32
}

// decideBalance decides how this node picks the Service's endpoints, which is the nearest that it can to what is asked.
func (d *draft) decideBalance() {
	s := d.entry.service
	d.affinity = s.affinity
	d.checkTraffic()
	if d.BesideKubeProxy {
		return
	}
	d.balance = d.Balance
	if s.traffic.Balance != nil {
		d.balance = *s.traffic.Balance
	}
	d.weighted = slices.ContainsFunc(d.entry.slices, func(s namedSlice) bool { return s.weight != annotation.DefaultWeight })
	if d.can.Balances(d.balance) {
		return
	}
	instead := "picks at random"
	if d.balance == rules.SourceHash && d.affinity == 0 && d.entry.portsTimesEndpoints() <= maxStandIn {
		d.affinity = standInAffinity
	}
	if d.affinity > 0 {
		instead += ", and keeps each client to its endpoint by affinity"
	}
	if s.traffic.Balance != nil { // the node tells of its own default once
		d.problem("CannotBalance", "Node %s cannot balance by %s with the rules that it writes, so it %s", d.NodeName, d.balance, instead)
	}
	d.balance = rules.Random
}

// checkTraffic tells of the annotations that are bad, or can have no effect.
func (d *draft) checkTraffic() {
	traffic := d.entry.service.traffic
	for _, err := range traffic.Errors {
		d.problem("InvalidAnnotation", "%v", err)
	}
	for _, s := range d.entry.slices {
		if s.badWeight != nil {
			d.problem("InvalidAnnotation", "EndpointSlice %s: %v", s.name, s.badWeight)
		}
	}
	if d.BesideKubeProxy && traffic.Any() {
		d.problem("CannotBalance", "kube-proxy serves the Service while it is awake, so %s and %s have no effect", annotation.Balance, annotation.ResetConnections)
	}
}

func (e *entry) portsTimesEndpoints() (n int) {
	for _, s := range e.slices {
		n += len(s.ports) * len(s.endpoints)
	}
	return n
}

// hasSlots reports whether the Service's pools may need more than their endpoints.
func (d *draft) hasSlots() bool { return d.balance != rules.Random || d.weighted }

// addMembers notes the weights of a port that has been planned.
func (d *draft) addMembers(p *rules.Port, candidates []candidate) {
	if !d.hasSlots() {
		return
	}
	membersOf := func(pool []netip.AddrPort) (members []slots.Member) {
		for _, c := range candidates {
			if rules.InPool(pool, c.address()) {
				members = append(members, slots.Member{Endpoint: c.address(), Weight: c.weight})
			}
		}
		return members
	}
	d.members = append(d.members, portMembers{membersOf(p.Cluster), membersOf(p.Local)})
}

// dealSlots comes after the ports have been planned. A Service whose slots would be past a limit is still served, at
// random: a change of the node's default must not have it refuse connections.
func (d *draft) dealSlots() {
	if !d.hasSlots() {
		return
	}
	entries := d.entries
	for i, p := range d.out.Ports {
		extra := map[rules.Route]int{rules.ToCluster: d.extraSlots(d.members[i].cluster), rules.ToLocal: d.extraSlots(d.members[i].local)}
		for _, f := range p.Frontends {
			entries += extra[f.Route]
			if f.Shortcut {
				entries += extra[rules.ToCluster]
			}
		}
	}
	const instead = "Endpoints are picked at random, and with no weights"
	if entries > maxEntries {
		d.problem("CannotBalance", "%s: its ports times its addresses times its slots exceed %d", instead, maxEntries)
		return
	}
	if d.balance == rules.RoundRobin && entries*len(d.out.Ports) > maxTurnWork {
		d.problem("CannotBalance", "%s: with round-robin, its ports times the slots of all its addresses exceed %d", instead, maxTurnWork)
		return
	}
	for i, m := range d.members {
		b := rules.Balancing{Balance: d.balance, Cluster: d.slotsOf(m.cluster), Local: d.slotsOf(m.local)}
		if b.Cluster != nil || b.Local != nil {
			d.out.Ports[i].Balancing = &b
		}
	}
}

// extraSlots returns how many more slots a pool has than endpoints.
func (d *draft) extraSlots(members []slots.Member) int {
	switch {
	case len(members) < 2:
		return 0
	case d.balance.Hashes():
		return slots.TableSize(len(members)) - len(members)
	default:
		return slots.InterleavedSize(members) - len(members)
	}
}

// slotsOf returns nil for a pool in which each endpoint simply has the same chance.
func (d *draft) slotsOf(members []slots.Member) []uint32 {
	switch {
	case len(members) < 2 || d.balance == rules.Random && d.extraSlots(members) == 0:
		return nil
	case d.balance.Hashes():
		if !slots.DealtAlike(d.lastHashed.members, members) {
			d.lastHashed = hashedPool{members, slots.Consistent(members)}
		}
		return d.lastHashed.slots
	}
	table := slots.Interleaved(members)
	if d.balance == rules.RoundRobin {
		first := firstTurn(d.entry.name, d.NodeName) % uint64(len(table))
		return slices.Concat(table[first:], table[:first])
	}
	return table
}

// firstTurn keeps all nodes from beginning at one endpoint. Unlike a better hash, it gives nodes that are numbered
// in a row turns in a row.
func firstTurn(service rules.Name, node string) (turn uint64) {
	for _, c := range []byte(service.String() + " " + node) {
		turn = 31*turn + uint64(c)
	}
	return turn
}
