package usage

import (
	"cmp"
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/tap"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

func TestWhoJudgesTheFlowsOfAServiceWithHealthChecks(t *testing.T) {
	at := netip.MustParseAddrPort
	const (
		node, client, ignored   = "192.168.0.1", "10.244.1.2", "203.0.113.5"
		here, unreadyHere, away = "10.244.1.10:8080", "10.244.1.11:8080", "10.244.2.10:8080"
		service                 = "10.96.0.10:80"
	)
	p := &plan.Plan{
		Service: rules.Service{Ports: []rules.Port{{Protocol: rules.TCP, Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, at(service))}}}}},
		Sleep: &plan.Sleep{Watch: watched.Service{
			Endpoints:             tcpAddresses(here, unreadyHere, away),
			Here:                  []netip.Addr{at(here).Addr(), at(unreadyHere).Addr()},
			HealthChecksAreNotUse: true, Tapped: []netip.AddrPort{at(here), at(unreadyHere)},
		}},
	}
	type tapSays int
	const (
		nothing tapSays = iota
		harmless
		requested
		// unasked is a request that conntrack has no flow for.
		unasked
	)
	for name, c := range map[string]struct {
		from, seenAs, to, server string
		tap                      tapSays
		nodeIsIgnored, use       bool
	}{
		"probes":                                     {from: client, to: service, server: here, tap: harmless},
		"a request":                                  {from: client, to: service, server: here, tap: requested, use: true},
		"what no tap vouches for":                    {from: client, to: service, server: here, use: true},
		"a request of an ignored source":             {from: ignored, seenAs: node, to: service, server: here, tap: requested},
		"a pod on another node":                      {from: client, to: service, server: away},
		"that, masqueraded as an ignored one":        {from: client, seenAs: ignored, to: service, server: away, use: true},
		"a pod that is not ready":                    {from: client, to: service, server: unreadyHere, use: true},
		"a pod that has left the slices":             {from: client, to: service, server: "10.244.2.11:8080", use: true},
		"a connection that the node answers":         {from: client, to: service, server: node + ":10276"},
		"that, or a relayed one, on an ignored node": {from: client, to: service, server: node + ":10276", nodeIsIgnored: true, use: true},
		"kubelet's probe over TLS":                   {from: node, to: here, server: here},
		"a short request from the node's side":       {from: node, to: here, server: here, tap: requested, use: true},
		"a request that passed conntrack by":         {from: client, server: here, tap: unasked, use: true},
		"that, from an ignored source":               {from: ignored, server: here, tap: unasked},
	} {
		p.Sleep.Watch.IgnoredSources = []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}
		if c.nodeIsIgnored {
			p.Sleep.Watch.IgnoredSources = []netip.Prefix{netip.MustParsePrefix("192.168.0.0/24")}
		}
		s := newScan(rules.Node{Stacks: []rules.Stack{{}}}, []*plan.Plan{p}, []netip.Addr{netip.MustParseAddr(node)}, nil, time.Unix(0, 0))
		seen := tap.Connection{Client: at(cmp.Or(c.seenAs, c.from) + ":5000"), Server: at(c.server)}
		classification := tap.Classification{Harmless: map[tap.Connection]bool{seen: c.tap == harmless}, Requested: map[tap.Connection]bool{seen: c.tap >= requested}}
		if c.tap == unasked {
			classification.AlsoUsed = []tap.Connection{seen}
		} else {
			s.see(conntrack.Flow{
				Client: at(c.from + ":5000"), Seen: seen.Client, Address: rules.AddressOf(rules.TCP, at(c.to)), Server: seen.Server,
				Translated: c.to != c.server, Established: true,
			})
		}
		s.resolveDoubts(classification)
		if s.used[p].IsValid() != c.use {
			t.Errorf("%s: want use %v", name, c.use)
		}
	}
}
