package usage

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/tap"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

func tcpAddresses(texts ...string) (all []rules.Address) {
	for _, text := range texts {
		all = append(all, rules.AddressOf(rules.TCP, netip.MustParseAddrPort(text)))
	}
	return all
}

func TestWhatCountsAsUse(t *testing.T) {
	at := netip.MustParseAddrPort
	const node, client, here, there, service = "192.168.0.1", "10.244.1.2", "10.244.1.10", "10.244.2.10", "10.96.0.10:80"
	p := &plan.Plan{
		Service: rules.Service{Ports: []rules.Port{{Protocol: rules.TCP, Frontends: []rules.Frontend{
			{Address: rules.AddressOf(rules.TCP, at(service))}, {Address: rules.AddressOf(rules.TCP, at("0.0.0.0:30080"))},
		}}, {Name: "metrics", Protocol: rules.TCP, Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, at("10.96.0.10:90"))}}}}},
		Sleep: &plan.Sleep{Watch: watched.Service{
			Endpoints:      tcpAddresses(here+":8080", there+":8080"),
			Here:           []netip.Addr{netip.MustParseAddr(here), netip.MustParseAddr("10.244.1.20")},
			IgnoredSources: []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}, IgnoredPorts: []string{"metrics"},
			Headless: []rules.Address{rules.AddressOf(rules.TCP, at("10.244.1.20:5432"))},
		}},
	}
	const ignoringSilence = "the Service, with ignore-silent: 10s"
	// A letter for each scan: open, half-closed or closed.
	const open, closed = "ooo", "ccc"
	// Each flow is seen in three scans, five seconds apart, with these timeouts left.
	running, renewed := [3]int{120, 115, 109}, [3]int{120, 115, 120}
	for _, c := range []struct {
		name, from, to string
		states         string
		timeouts       [3]int
		want           string
	}{
		{"an open connection", client, service, open, running, "[true true true]"},
		{"one that waits for its answer", client, service, "ohh", running, "[true true true]"},
		{"one to a pod that has gone", client, service + ">10.244.9.9:8080", open, running, "[true false false]"},
		{"one that is relayed", client, service + ">" + node + ":10276", open, running, "[true true true]"},
		{"a probe that was caught open", node, here + ":8080", "occ", running, "[false false false]"},
		{"a probe that the pod never closes", node, here + ":8080", "ohh", running, "[false false false]"},
		{"one that has closed", client, service, closed, running, "[true false false]"},
		{"one that saw another packet", client, service, closed, renewed, "[true false true]"},
		{"a NodePort", client, node + ":30080", closed, running, "[true false false]"},
		{"that port on another machine", client, "192.168.0.2:30080", open, running, "[false false false]"},
		{"straight to a pod", client, there + ":8080", closed, running, "[true false false]"},
		{"another port of the pod", client, there + ":9090", open, running, "[false false false]"},
		{"an ignored port", client, "10.96.0.10:90>" + there + ":9100", open, running, "[false false false]"},
		{"its target port", client, there + ":9100", open, running, "[false false false]"},
		{"a pod of the unit, by its headless Service", client, "10.244.1.20:5432", open, running, "[true true true]"},
		{"through Istio's tunnel", client, here + ":15008", open, running, "[true true true]"},
		{"through Linkerd's", client, here + ":4143", closed, running, "[true false false]"},
		{"a tunnel to another pod", client, "10.244.9.9:15008", open, running, "[false false false]"},
		{"a tunnel among its own pods", here, there + ":15008", open, running, "[false false false]"},
		{"one that falls silent", client, ignoringSilence, open, running, "[true true false]"},
		{"one that speaks again", client, ignoringSilence, open, renewed, "[true true true]"},
		{"among its own pods", here, there + ":8080", open, running, "[false false false]"},
		{"an ignored source", "203.0.113.5", service, open, running, "[false false false]"},
		{"a probe", node, here + ":8080", closed, running, "[false false false]"},
		{"a long connection from the node", node, here + ":8080", open, running, "[false true true]"},
		{"the node to another node's pod", node, there + ":8080", closed, running, "[true false false]"},
	} {
		p.Sleep.Watch.IgnoreSilent = 0
		if c.to == ignoringSilence {
			p.Sleep.Watch.IgnoreSilent = 10 * time.Second
			c.to = service
		}
		var memory sightings
		var used []bool
		to, server, translated := strings.Cut(c.to, ">")
		if to == service && !translated {
			server = there + ":8080"
		}
		for i, timeout := range c.timeouts {
			s := newScan(rules.Node{Stacks: []rules.Stack{{}}}, []*plan.Plan{p}, []netip.Addr{netip.MustParseAddr(node)}, memory, time.Unix(int64(5*i), 0))
			s.sockets = func() *nodeSockets { return indexSockets([]host.Socket{{Local: at(c.from + ":5000"), Remote: at(to)}}) }
			s.see(conntrack.Flow{
				ID: 1, Client: at(c.from + ":5000"), Address: rules.AddressOf(rules.TCP, at(to)), Server: at(cmp.Or(server, to)),
				Established: c.states[i] == 'o', HalfClosed: c.states[i] == 'h', Timeout: time.Duration(timeout) * time.Second,
			})
			s.resolveDoubts(tap.Classification{})
			memory, used = s.sightings, append(used, s.used[p].IsValid())
		}
		if fmt.Sprint(used) != c.want {
			t.Errorf("%s: got %v, want %s", c.name, used, c.want)
		}
	}
}
