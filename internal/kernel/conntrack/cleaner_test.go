package conntrack

import (
	"net/netip"
	"testing"

	"github.com/wakeproxy/wakeproxy/rules"
)

func TestWhichConnectionsAreReset(t *testing.T) {
	node := netip.MustParseAddr("192.168.0.1")
	clusterIP := rules.AddressOf(rules.TCP, netip.MustParseAddrPort("10.96.0.10:80"))
	onNode := rules.Address{IP: node, Protocol: rules.TCP, Port: 80}
	nodePort := rules.Address{IP: node, Protocol: rules.TCP, Port: 30080}
	pod := func(last byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 0, last}), 8080)
	}
	with := func(pods ...byte) Service {
		s := Service{Serving: make([][]netip.AddrPort, 1), Ports: []rules.Port{{
			Resets: true, Frontends: []rules.Frontend{{Address: clusterIP}, {Address: onNode}, {Address: nodePort.AsNodePort()}},
		}}}
		for _, last := range pods {
			s.Serving[0] = append(s.Serving[0], pod(last))
			s.Present = append(s.Present, pod(last).Addr())
		}
		return s
	}
	c := NewCleaner(nil)
	c.Committed(Commit{Node: rules.Node{Stacks: []rules.Stack{{}}}, Changes: []Change{{New: with(2)}}})
	c.Committing(Commit{Changes: []Change{{Old: with(2), New: with(2, 3)}}})
	for name, test := range map[string]struct {
		to    rules.Address
		pod   byte
		reset bool
	}{
		"to an endpoint that has gone":     {clusterIP, 1, true},
		"the same by a NodePort":           {nodePort, 1, true},
		"to one that is there":             {clusterIP, 2, false},
		"to one that is being committed":   {clusterIP, 3, false},
		"to what may be a host port's pod": {onNode, 1, false},
	} {
		flow := Flow{Address: test.to, Server: pod(test.pod), Translated: true, Answered: true, Established: true}
		if got := c.stale(flow, func() []netip.Addr { return []netip.Addr{node} }); got != test.reset {
			t.Errorf("%s: got %v, want %v", name, got, test.reset)
		}
	}
}
