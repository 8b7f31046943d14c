package conntrack

import (
	"net/netip"
	"slices"
	"testing"
	"time"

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

func TestWhichChangesNeedAWalk(t *testing.T) {
	at := netip.MustParseAddrPort
	const clusterIP, external = "10.96.0.10:80", "198.51.100.1:80"
	const stays, unused, picked, silent = "10.244.0.1:8080", "10.244.0.2:8080", "10.244.0.3:8080", "10.244.0.4:8080"
	serving := func(protocol rules.Protocol, address string, endpoints ...string) Service {
		s := Service{Serving: make([][]netip.AddrPort, 1), Ports: []rules.Port{{Frontends: []rules.Frontend{{Address: rules.AddressOf(protocol, at(address))}}}}}
		for _, endpoint := range endpoints {
			s.Serving[0] = append(s.Serving[0], at(endpoint))
		}
		return s
	}
	tcp := func(endpoints ...string) Service { return serving(rules.TCP, clusterIP, endpoints...) }
	resetting := func(s Service) Service {
		s.Ports[0].Resets = true
		for _, endpoint := range s.Serving[0] {
			s.Present = append(s.Present, endpoint.Addr())
		}
		return s
	}
	node := rules.Node{Stacks: []rules.Stack{{ServiceCIDRs: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16")}}}}
	unanswered, answered, udp := []scope{{protocol: rules.TCP}}, []scope{{protocol: rules.TCP, answered: true}}, []scope{{protocol: rules.UDP}}
	for name, test := range map[string]struct {
		Change
		full, neverWalked, noPicks bool
		want                       []scope
	}{
		"an endpoint comes":                        {Change: Change{tcp(stays), tcp(stays, picked)}},
		"one goes that the node has not picked":    {Change: Change{tcp(stays, unused), tcp(stays)}},
		"the same, before any walk":                {Change: Change{tcp(stays, unused), tcp(stays)}, neverWalked: true, want: unanswered},
		"the same, in rules that note no picks":    {Change: Change{tcp(stays, unused), tcp(stays)}, noPicks: true, want: unanswered},
		"the same, where connections are reset":    {Change: Change{resetting(tcp(stays, unused)), resetting(tcp(stays))}, want: answered},
		"the same, for UDP":                        {Change: Change{serving(rules.UDP, clusterIP, unused), serving(rules.UDP, clusterIP)}, want: udp},
		"one goes that the node has picked":        {Change: Change{tcp(stays, picked), tcp(stays)}, want: unanswered},
		"one goes that had not answered":           {Change: Change{tcp(stays, silent), tcp(stays)}, want: unanswered},
		"one goes that is the address itself":      {Change: Change{serving(rules.TCP, external, external), serving(rules.TCP, external, stays)}, want: unanswered},
		"a Service goes that is not in use":        {Change: Change{Old: tcp(stays, unused)}},
		"a Service goes that is in use":            {Change: Change{Old: tcp(stays, picked)}, want: unanswered},
		"a cluster IP comes":                       {Change: Change{New: tcp(stays)}},
		"one comes that a SYN has got by":          {Change: Change{New: serving(rules.TCP, "10.96.0.99:80")}, want: unanswered},
		"one comes for UDP":                        {Change: Change{New: serving(rules.UDP, clusterIP)}, want: udp},
		"an address comes that is not dropped":     {Change: Change{New: serving(rules.TCP, external)}, want: unanswered},
		"nothing changes, but all is written anew": {Change: Change{tcp(stays), tcp(stays)}, full: true, want: unanswered},
	} {
		c := NewCleaner(nil)
		if !test.noPicks {
			c.PickedSince = func(ip netip.Addr, _ time.Time) bool { return ip == at(picked).Addr() }
		}
		if !test.neverWalked {
			found := &tcpWalk{unanswered: map[netip.Addr]bool{}}
			for server, isAnswered := range map[string]bool{silent: false, "10.96.0.99:80": false, unused: true} {
				found.see(Flow{Address: rules.Address{Protocol: rules.TCP}, Server: at(server), Answered: isAnswered})
			}
			c.walked(unanswered, found, 0)
		}
		c.Committed(Commit{Node: node, Changes: []Change{test.Change}, Full: test.full})
		if got, _ := c.dueScopes(); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
