package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A probe is one client's connections to one address.
type probe struct {
	client   string
	protocol rules.Protocol
	to       netip.AddrPort
}

func (p probe) String() string { return fmt.Sprintf("%s to %s/%s", p.client, p.to, p.protocol) }

// A fate is what a probe's connections come to. endpoints says for each whether it masquerades.
type fate struct {
	outcome   lab.Outcome
	endpoints map[netip.AddrPort]bool
}

func (f fate) String() string {
	text := string(f.outcome)
	for _, e := range slices.SortedFunc(maps.Keys(f.endpoints), netip.AddrPort.Compare) {
		text += fmt.Sprintf(" %s(masqueraded: %v)", e, f.endpoints[e])
	}
	return text
}

func clientOf(n *lab.Network, name string) lab.Client {
	if ip, err := netip.ParseAddr(name); err == nil {
		return lab.Client{Host: n.Outside, From: ip}
	}
	return map[string]lab.Client{"pod": n.Pod(), "node": n.Node(), "outside": n.Out(), "pod2": {Host: n.Nodes[1].Pod}}[name]
}

func parseExpectations(proxy lab.Proxy, n *lab.Network, text string) map[probe]fate {
	all := map[probe]fate{}
	for line := range strings.Lines(strings.TrimSpace(text)) {
		line, exception, _ := strings.Cut(line, "[not:")
		if strings.HasPrefix(exception, proxy.Name+"]") {
			continue
		}
		words := strings.Fields(line)
		for _, client := range strings.Split(words[0], ",") {
			for _, address := range strings.Split(words[1], ",") {
				for _, to := range lab.Twins(address) {
					for _, protocol := range rules.Protocols {
						p := probe{client, protocol, to}
						if f, applies := parseFate(n, p, words[3:]); applies {
							all[p] = f
						}
					}
				}
			}
		}
	}
	return all
}

func parseFate(n *lab.Network, p probe, words []string) (f fate, applies bool) {
	f = fate{lab.Answered, map[netip.AddrPort]bool{}}
	masqueraded := slices.ContainsFunc(words, func(w string) bool {
		clients, ok := strings.CutPrefix(w, "masqueraded:")
		return w == "masqueraded" || ok && slices.Contains(strings.Split(clients, ","), p.client)
	})
	family := map[bool]int{true: 1}[p.to.Addr().Is6()]
	for _, word := range words {
		switch {
		case word[0] == '[':
			if word != "["+p.protocol.String()+"]" && word != []string{"[v4]", "[v6]"}[family] {
				return f, false
			}
		case word[0] == '1':
			if !strings.Contains(word, ":") {
				word += ":8080"
			}
			e := lab.Twins(word)[family]
			f.endpoints[e] = masqueraded || p.client != "node" && e.Addr() == clientOf(n, p.client).Address(p.to)
		case !strings.HasPrefix(word, "masqueraded"):
			f.outcome = lab.Outcome(word)
		}
	}
	return f, true
}

// observe makes enough connections to meet each of so many endpoints, and one more.
func observe(n *lab.Network, p probe, endpoints int, timeout time.Duration) fate {
	c := clientOf(n, p.client).Waiting(timeout)
	f := fate{endpoints: map[netip.AddrPort]bool{}}
	votes := map[netip.AddrPort]int{}
	for i := range 8 * (endpoints + 1) {
		r := c.Try(p.protocol, p.to)
		if i > 0 && r.Outcome != f.outcome {
			return fate{outcome: lab.Outcome(fmt.Sprintf("first %s and then %s", f.outcome, r))}
		}
		if f.outcome = r.Outcome; r.Outcome != lab.Answered {
			break
		}
		// A node keeps its address when it is masqueraded, but not its port. A clash can change a
		// port too, so the majority decides.
		if r.Seen.Addr() != c.Address(p.to) || p.client == "node" && r.Seen.Port() != r.Port {
			votes[r.Server] += 2
		}
		votes[r.Server]--
		f.endpoints[r.Server] = votes[r.Server] > 0
	}
	return f
}

// explained returns what the planner says of a probe.
func explained(planner *plan.Planner, n *lab.Network, p probe) fate {
	client := planner.ClientAt(clientOf(n, p.client).Address(p.to))
	if planner.NodeRules().Stacks[0].Pods.Interface != "" && p.client == "pod" {
		client.Origin = plan.FromPod // an address does not show the interface
	}
	x := planner.ExplainAddress(rules.AddressOf(p.protocol, p.to), client)
	f := fate{lab.Outcome(x.Outcome), map[netip.AddrPort]bool{}}
	for _, share := range x.Endpoints {
		if share.Probability > 0 {
			f.outcome, f.endpoints[share.Endpoint] = lab.Answered, share.Masqueraded
		}
	}
	return f
}
