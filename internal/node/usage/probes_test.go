package usage

import (
	"net/netip"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

var (
	onNode, onClient    = netip.MustParseAddrPort("192.168.0.1:5000"), netip.MustParseAddrPort("10.244.2.2:5000")
	podHere, podFarAway = netip.MustParseAddrPort("10.244.1.10:8080"), netip.MustParseAddrPort("10.244.2.10:8080")
)

// twoPods returns the plan of a Service with a pod on this node and one on another.
func twoPods() *plan.Plan {
	return &plan.Plan{Sleep: &plan.Sleep{Watch: watched.Service{
		IdleAfter: 10 * time.Minute, Endpoints: tcpAddresses(podHere.String(), podFarAway.String()), Here: []netip.Addr{podHere.Addr()},
	}}}
}

func scanAt(seconds int, before sightings, plans ...*plan.Plan) *scan {
	return newScan(rules.Node{Stacks: []rules.Stack{{}}}, plans, []netip.Addr{onNode.Addr()}, before, time.Unix(int64(seconds), 0))
}

func direct(from, to netip.AddrPort) conntrack.Flow {
	return conntrack.Flow{ID: 1, Client: from, Seen: from, Address: rules.AddressOf(rules.TCP, to), Server: to}
}

func TestWhichLastingFlowsFromTheNodeAreProbes(t *testing.T) {
	kubelet := host.Socket{Local: netip.MustParseAddrPort("[::]:10250"), Listens: true, Owner: host.Owner{Cgroup: 7}}
	ownedBy := func(o host.Owner) host.Socket { return host.Socket{Local: onNode, Remote: podHere, Owner: o} }
	for name, c := range map[string]struct {
		sockets *nodeSockets
		age     int
		use     bool
	}{
		"an entry that a reset has left":   {indexSockets(nil), 290, false},
		"a slow probe":                     {indexSockets([]host.Socket{kubelet, ownedBy(kubelet.Owner)}), 60, false},
		"one that outlasts any probe":      {indexSockets([]host.Socket{kubelet, ownedBy(kubelet.Owner)}), 65, true},
		"a connection of another cgroup":   {indexSockets([]host.Socket{kubelet, ownedBy(host.Owner{Cgroup: 8})}), 5, true},
		"one of another user":              {indexSockets([]host.Socket{kubelet, ownedBy(host.Owner{UID: 101, Cgroup: 7})}), 5, true},
		"a kubelet that cannot be found":   {indexSockets([]host.Socket{ownedBy(host.Owner{})}), 5, true},
		"sockets that could not be listed": {nil, 5, true},
	} {
		p, f := twoPods(), direct(onNode, podHere)
		f.Established = true
		first := scanAt(0, nil, p)
		first.see(f)
		s := scanAt(c.age, first.sightings, p)
		s.sockets = func() *nodeSockets { return c.sockets }
		if s.see(f); s.used[p].IsValid() != c.use {
			t.Errorf("%s: want use %v", name, c.use)
		}
	}
}

func TestAHandshakeIsUseUnlessItsClientAbortsIt(t *testing.T) {
	for name, c := range map[string]struct{ opening, aborted, abortedLater, use bool }{
		"a TCP check":                 {aborted: true},
		"one that is caught half way": {opening: true, abortedLater: true},
		"a SYN that the pod ignores":  {opening: true, use: true},
	} {
		p, f := twoPods(), direct(onClient, podHere)
		f.Opening, f.Aborted = c.opening, c.aborted
		s, waited := scanAt(0, nil, p), false
		s.see(f)
		s.resolveHandshakes(func() { waited = true }, func(conntrack.Flow) bool { return waited && c.abortedLater })
		if s.used[p].IsValid() != c.use {
			t.Errorf("%s: want use %v", name, c.use)
		}
	}
}
