package rules_test

import (
	"net/netip"
	"os"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

// Rules are plain values, which need no planner. The package iptables has the same functions as nftables.
func Example() {
	node := rules.Node{Mark: 1 << 14, Stacks: []rules.Stack{{Family: rules.IPv4}}}
	web := &rules.Service{
		Name: rules.Name{Namespace: "shop", Name: "web"},
		Ports: []rules.Port{{
			Family:    rules.IPv4,
			Protocol:  rules.TCP,
			Cluster:   []netip.AddrPort{netip.MustParseAddrPort("10.244.1.10:8080")},
			Frontends: []rules.Frontend{{Address: rules.AddressOf(rules.TCP, netip.MustParseAddrPort("10.96.0.10:80")), Route: rules.ToCluster}},
		}},
	}
	nftables.RenderService(os.Stdout, node, web)
	// Output:
	// map pools-10: 10.96.0.10 . tcp . 80 . 0 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 1 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 2 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 3 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 4 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 5 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 6 : 10.244.1.10 . 8080, # shop/web
	// map pools-10: 10.96.0.10 . tcp . 80 . 7 : 10.244.1.10 . 8080, # shop/web
	// set frontends: 10.96.0.10 . tcp . 80 comment "shop/web",
	// map shards: 0.0.0.10 : jump random-10-of-16,
	// set refused-if-untranslated: 10.96.0.10 . tcp . 80, # shop/web
}
