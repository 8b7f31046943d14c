package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// An Origin is a kind of client.
type Origin string

// The kinds of client that rules can tell apart.
const (
	FromPod     Origin = "pod"
	FromNode    Origin = "node"
	FromOutside Origin = "outside"
)

// A Client is who connects. IP may be invalid, for any client of that origin.
type Client struct {
	Origin Origin     `json:"origin"`
	IP     netip.Addr `json:"ip,omitzero"`
}

// An Outcome is what becomes of a new connection.
type Outcome string

// The outcomes.
const (
	Forwarded Outcome = "forwarded"
	Refused   Outcome = "refused"
	Dropped   Outcome = "dropped"
	Held      Outcome = "held"
	Untouched Outcome = "untouched"
)

// An Explanation is where one client's connection to one address goes, and why.
type Explanation struct {
	Service rules.Name    `json:"service,omitzero"`
	Port    string        `json:"portName,omitempty"`
	Address rules.Address `json:"address"`
	Kind    *rules.Kind   `json:"kind,omitempty"`
	From    Client        `json:"from"`
	Outcome Outcome       `json:"outcome"`
	Reason  string        `json:"reason"`
	// Balance is how an endpoint is picked, unless that is at random.
	Balance rules.Balance `json:"balance,omitempty"`
	// Notes are conditions that the answer depends on.
	Notes     []string `json:"notes,omitempty"`
	Endpoints []Share  `json:"endpoints,omitempty"`
}

// A Share is one endpoint's chance of getting the connection.
type Share struct {
	Endpoint    netip.AddrPort `json:"endpoint"`
	Probability float64        `json:"probability"`
	Masqueraded bool           `json:"masqueraded,omitempty"`
	LeftOut     Exclusion      `json:"leftOut,omitempty"`
}

// ClientAt says what the rules take an address for.
func (p *Planner) ClientAt(ip netip.Addr) Client {
	switch stack := p.place.node.Stack(rules.FamilyOf(ip)); {
	case p.place.isNode(ip):
		return Client{FromNode, ip}
	case stack != nil && stack.Pods.CIDR.Contains(ip):
		return Client{FromPod, ip}
	}
	return Client{FromOutside, ip}
}

func (p *place) isNode(ip netip.Addr) bool { return ip == p.ips[rules.FamilyOf(ip)] || ip.IsLoopback() }

// ExplainService explains each address of a Service, as of the last call to Plan.
func (p *Planner) ExplainService(name rules.Name, clients []Client) (all []Explanation, problems []Problem, err error) {
	e := p.entries[name]
	if e == nil || e.plan == nil {
		return nil, nil, fmt.Errorf("Service %s has no rules: it does not exist, is headless or has no cluster IP, or is another proxy's", name)
	}
	for i := range e.plan.Ports {
		port := &e.plan.Ports[i]
		for _, f := range port.Frontends {
			for _, c := range clients {
				if !c.IP.IsValid() || rules.FamilyOf(c.IP) == port.Family {
					all = append(all, p.explain(e, port, f, c))
				}
			}
		}
	}
	return all, e.plan.Problems, nil
}

// ExplainAddress explains one address, as of the last call to Plan.
func (p *Planner) ExplainAddress(to rules.Address, c Client) Explanation {
	x := Explanation{Address: to, From: c, Outcome: Untouched, Reason: "no Service has this address and port"}
	stack := p.place.node.Stack(rules.FamilyOf(to.IP))
	if stack == nil {
		return x
	}
	addresses := []rules.Address{to}
	if nodePort, ok := p.place.node.NodePortOf(to, []netip.Addr{p.place.ips[stack.Family]}); ok {
		addresses = append(addresses, nodePort)
	}
	for _, address := range addresses {
		if winner := p.claims.winners[address]; winner != nil {
			for i := range winner.plan.Ports {
				port := &winner.plan.Ports[i]
				if at := slices.IndexFunc(port.Frontends, func(f rules.Frontend) bool { return f.Address == address }); at >= 0 {
					x = p.explain(winner, port, port.Frontends[at], c)
					if to.IP.IsLoopback() && stack.LoopbackRelay.IsValid() {
						x.Notes = append(x.Notes, "the agent relays connections to localhost, so they end when it stops")
					}
					return x
				}
			}
		}
	}
	for _, plan := range p.Plans() {
		if p.place.can.RefuseUnknownPorts && !p.place.BesideKubeProxy && slices.Contains(plan.ClusterIPs, to.IP) {
			x.Service = plan.Name
			x.Outcome = Refused
			x.Reason = "the Service with this cluster IP has no such port"
			return x
		}
	}
	if rules.Contains(stack.ServiceCIDRs, to.IP) {
		x.Outcome = Dropped
		x.Reason = "the address is in a ServiceCIDR, and no Service has it"
	}
	return x
}

func (p *Planner) explain(e *entry, port *rules.Port, f rules.Frontend, c Client) Explanation {
	x := Explanation{Service: e.name, Port: port.Name, Address: f.Address, Kind: &f.Kind, From: c}
	if e.plan.LeftToKubeProxy {
		x.Outcome = Untouched
		x.Reason = "kube-proxy serves the Service while it is awake"
		return x
	}
	isPod := c.Origin == FromPod && p.place.node.Stack(port.Family).Pods.Exists()
	route := f.Route
	masqueraded := f.Masquerade == rules.Always || f.Masquerade == rules.UnlessPod && !isPod
	policy := "the traffic policy is Local"
	if f.Shortcut && (isPod || c.Origin == FromNode) {
		route = rules.ToCluster
		masqueraded = !isPod
		policy = "the external traffic policy Local does not bind pods or the node"
	} else if f.Shortcut && route == rules.ToCluster {
		policy = "the Service is waking, so this node forwards though it has no endpoint"
	} else if route == rules.ToCluster {
		policy = "the traffic policy is Cluster"
	}
	held := port.Hold != rules.NoHold && !p.ignores(port, c.IP)
	switch {
	case len(f.Sources) > 0 && c.IP.IsValid() && !rules.Contains(f.Sources, c.IP):
		x.Outcome = Dropped
		x.Reason = "the client is not in loadBalancerSourceRanges"
		return x
	case held:
		x.Outcome = Held
		x.Reason = fmt.Sprintf("the Service is asleep or has no endpoints; it is woken, and the connection waits up to %v (%s)", e.plan.Sleep.HoldTimeout, port.Hold)
	case route == rules.Refuse:
		x.Outcome = Refused
		x.Reason = "the port has no usable endpoint"
	case route == rules.Drop:
		x.Outcome = Dropped
		x.Reason = "the traffic policy is Local, and this node has no usable endpoint"
	default:
		x.Outcome = Forwarded
		x.Reason = policy
	}
	if len(f.Sources) > 0 && !c.IP.IsValid() {
		x.Notes = append(x.Notes, fmt.Sprintf("clients outside %v are dropped", f.Sources))
	}
	x.Notes = append(x.Notes, e.service.sleepNotes(port, held)...)
	if port.Affinity > 0 && x.Outcome == Forwarded {
		x.Notes = append(x.Notes, fmt.Sprintf("a client that connected within %v keeps its endpoint", port.Affinity.Round(time.Second)))
	}
	var shares map[netip.AddrPort]float64
	if x.Outcome == Forwarded {
		shares = x.share(port.Balanced(route))
	}
	if port.Resets {
		x.Notes = append(x.Notes, "a connection is reset once its endpoint has left every slice")
	}

	all, _ := p.place.gather(e, port.Family, &scratch{})
	id := familyPort{portID{port.Name, port.Protocol}, port.Family}
	candidates := p.place.distinct(all[slices.IndexFunc(e.service.ports, func(sp servicePort) bool { return sp.portID == id.portID })])
	pick := p.place.selector(candidates, route == rules.ToLocal || route == rules.Drop, e.plan.sleeps(id))
	for _, candidate := range candidates {
		share := Share{Endpoint: candidate.address(), LeftOut: pick.excludes(candidate)}
		if share.LeftOut == "" && x.Outcome == Forwarded {
			share.Probability = shares[share.Endpoint]
			// A packet for the node itself, from elsewhere, never reaches the hook that masquerades.
			leaves := c.Origin == FromNode || !p.place.isNode(candidate.ip)
			share.Masqueraded = leaves && (masqueraded || candidate.ip == c.IP && slices.Contains(e.plan.Hairpins, c.IP))
		}
		x.Endpoints = append(x.Endpoints, share)
	}
	return x
}

// share returns each endpoint's chance, and notes how it comes about.
func (x *Explanation) share(pool rules.Pool) map[netip.AddrPort]float64 {
	x.Balance = pool.Balance
	switch pool.Balance {
	case rules.Random:
	case rules.RoundRobin:
		x.Notes = append(x.Notes, fmt.Sprintf("the endpoints take turns, which on this node begin at %s", pool.At(0)))
	case rules.SourceHash:
		x.Notes = append(x.Notes, "a hash of the client's address picks the endpoint, alike on each node that has the same pool")
		if x.From.IP.IsValid() {
			return map[netip.AddrPort]float64{pool.Choose(netip.AddrPortFrom(x.From.IP, 0), 0): 1}
		}
	case rules.FlowHash:
		x.Notes = append(x.Notes, "a hash of the client's address and port picks the endpoint, alike on each node that has the same pool")
	}
	return pool.Shares()
}

func (s *Service) sleepNotes(port *rules.Port, held bool) (notes []string) {
	switch {
	case s.policy.Paused:
		notes = append(notes, "the Service is paused, so no connection is held or wakes it")
	case s.ignores(port.Name):
		notes = append(notes, "the port is ignored, so a connection to it is not use, and wakes nothing")
	case s.policy.Observe:
		notes = append(notes, "the Service is only observed, so it does not sleep")
	}
	if held && port.Hold == rules.Relay {
		notes = append(notes, s.httpNotes()...)
	}
	if held && port.Hold == rules.Packet && port.Protocol == rules.TCP {
		notes = append(notes, s.packetNotes()...)
	}
	if held && s.policy.Together {
		notes = append(notes, "the whole namespace wakes with it")
	}
	if held && s.policy.ReleaseOnProbe {
		notes = append(notes, releaseNote(port.Protocol, s.policy.Probes))
	}
	if len(port.Ignore) > 0 {
		notes = append(notes, fmt.Sprintf("clients in %v are not held", port.Ignore))
	}
	for _, name := range port.IgnorePods {
		notes = append(notes, describePods(name)+" are not held")
	}
	return notes
}

func releaseNote(protocol rules.Protocol, probes []annotation.Probe) string {
	var checks []string
	for _, p := range probes {
		checks = append(checks, fmt.Sprintf("passes the probe %q", fmt.Sprintf("%s://:%d%s", p.Scheme, p.Port, p.Path)))
	}
	if protocol == rules.TCP {
		checks = append(checks, "accepts a connection")
	}
	if len(checks) == 0 {
		return "it waits for a ready pod, as there is no HTTP or TCP probe for the node to make"
	}
	return "the node tries the pods that are starting, and uses the first that " + strings.Join(checks, " and ")
}
