package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A sliceOfPods is so many endpoints, in a slice with some annotations.
type sliceOfPods struct {
	pods        int
	annotations map[string]string
}

func weighs(pods int, weight string) sliceOfPods {
	return sliceOfPods{pods, map[string]string{annotation.Weight: weight}}
}

// withSlices returns a Service with some ports. The endpoints of slice N are in 10.N.0.0/16.
func withSlices(annotations map[string]string, ports int, all ...sliceOfPods) Update {
	var slicePorts []discoveryv1.EndpointPort
	u := objects(annotations, "", func(s *corev1.Service) {
		s.Spec = corev1.ServiceSpec{ClusterIP: s.Spec.ClusterIP}
		for i := range int32(ports) {
			s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: 80 + i})
			slicePorts = append(slicePorts, discoveryv1.EndpointPort{Name: new(fmt.Sprint("p", i)), Port: new(8080 + i)})
		}
	})
	for n, some := range all {
		s := &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}, Annotations: some.annotations},
			AddressType: "IPv4", Ports: slicePorts,
		}
		for i := range some.pods {
			s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{Addresses: []string{fmt.Sprintf("10.%d.%d.%d", n, i>>8, i&255)}})
		}
		u.Slices[rules.Name{Namespace: web.Namespace, Name: fmt.Sprint("slice", n)}] = SliceOf(s)
	}
	return u
}

func by(balance string) map[string]string { return map[string]string{annotation.Balance: balance} }

func TestBalancing(t *testing.T) {
	able := func(_ *Settings, can *rules.Abilities) {
		can.RoundRobin = true
		can.Hash = true
	}
	byDefault := func(b rules.Balance) func(*Settings, *rules.Abilities) {
		return func(s *Settings, can *rules.Abilities) {
			able(s, can)
			s.Balance = b
		}
	}
	unable := func(*Settings, *rules.Abilities) {}
	three := sliceOfPods{pods: 3}
	for name, test := range map[string]struct {
		node    func(*Settings, *rules.Abilities)
		objects Update
		want    string
		problem string
	}{
		"none of it":                  {able, withSlices(nil, 1, three), "3 endpoints", ""},
		"the node's default":          {byDefault(rules.RoundRobin), withSlices(nil, 1, three), "3 endpoints, round-robin in 3 slots", ""},
		"the Service's own":           {byDefault(rules.RoundRobin), withSlices(by(" flow-hash\n"), 1, three), "3 endpoints, flow-hash in 1024 slots", ""},
		"random over the default":     {byDefault(rules.SourceHash), withSlices(by("random"), 1, three), "3 endpoints", ""},
		"a bad value":                 {byDefault(rules.RoundRobin), withSlices(by("rr"), 1, three), "3 endpoints, round-robin in 3 slots", `balance has the value "rr": want random,`},
		"one endpoint needs no table": {able, withSlices(by("source-hash"), 1, sliceOfPods{pods: 1}), "1 endpoints", ""},
		"a larger table":              {able, withSlices(by("source-hash"), 1, sliceOfPods{pods: 65}), "65 endpoints, source-hash in 2048 slots", ""},

		"equal weights":       {able, withSlices(nil, 1, weighs(2, "7"), weighs(1, "7")), "3 endpoints", ""},
		"beside the default":  {able, withSlices(nil, 1, three, weighs(1, "50")), "4 endpoints, random in 7 slots", ""},
		"drained":             {able, withSlices(nil, 1, three, weighs(2, "0")), "3 endpoints", ""},
		"Cilium's":            {able, withSlices(nil, 1, three, sliceOfPods{1, map[string]string{annotation.CiliumWeight: "200"}}), "4 endpoints, random in 5 slots", ""},
		"ours before theirs":  {able, withSlices(nil, 1, three, sliceOfPods{1, map[string]string{annotation.CiliumWeight: "0", annotation.Weight: "100"}}), "4 endpoints", ""},
		"a bad weight":        {able, withSlices(nil, 1, three, weighs(1, "65536")), "4 endpoints", `EndpointSlice slice1: annotation wakeproxy.io/weight has the value "65536"`},
		"a weight on Service": {able, withSlices(map[string]string{annotation.Weight: "0"}, 1, three), "3 endpoints", "belongs on an EndpointSlice"},

		"slots within the limit": {able, withSlices(by("flow-hash"), 487, three), "3 endpoints, flow-hash in 1024 slots", ""},
		"slots past the limit":   {byDefault(rules.FlowHash), withSlices(nil, 488, three), "3 endpoints", "its slots exceed 500000"},
		"turns within the limit": {able, withSlices(by("round-robin"), 1500, three), "3 endpoints, round-robin in 3 slots", ""},
		"turns past the limit":   {able, withSlices(by("round-robin"), 1600, three), "3 endpoints", "with round-robin"},

		"affinity stands in":        {unable, withSlices(by("source-hash"), 1, three), "3 endpoints, affinity 3h0m0s", "keeps each client to its endpoint"},
		"unless it could not fit":   {unable, withSlices(by("source-hash"), 334, three), "3 endpoints", "so it picks at random"},
		"weights outlast the turns": {unable, withSlices(by("round-robin"), 1, three, weighs(1, "50")), "4 endpoints, random in 7 slots", "cannot balance by round-robin"},
		"no Event for the default":  {func(s *Settings, _ *rules.Abilities) { s.Balance = rules.FlowHash }, withSlices(nil, 1, three), "3 endpoints", ""},

		"beside kube-proxy": {func(s *Settings, can *rules.Abilities) {
			able(s, can)
			s.BesideKubeProxy = true
		}, withSlices(by("source-hash"), 1, three, weighs(1, "0")), "4 endpoints", "have no effect"},
	} {
		p := planner(test.node)
		p.Apply(test.objects)
		plan := p.Plan(start)[0].New
		port := plan.Ports[0]
		got := fmt.Sprint(len(port.Cluster), " endpoints")
		if port.Balancing != nil {
			got += fmt.Sprintf(", %s in %d slots", port.Balancing.Balance, port.Balanced(rules.ToCluster).Size())
		}
		if port.Affinity > 0 {
			got += fmt.Sprint(", affinity ", port.Affinity)
		}
		if got != test.want || plan.Sleep != nil {
			t.Errorf("%s: got %s, and sleep %v; want %s, and none", name, got, plan.Sleep, test.want)
		}
		if !strings.Contains(fmt.Sprint(plan.Problems), test.problem) || (len(plan.Problems) == 0) != (test.problem == "") {
			t.Errorf("%s: the problems are %v; want %q", name, plan.Problems, test.problem)
		}
	}
}

func TestAChangeOfWeightAloneIsPlanned(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	for weight, want := range []int{1, 101, 51} {
		p.Apply(withSlices(nil, 1, sliceOfPods{pods: 1}, weighs(1, fmt.Sprint(weight))))
		if got := p.Plan(start)[0].New.Ports[0].Balanced(rules.ToCluster).Size(); got != want {
			t.Errorf("with the weight %d there are %d slots, want %d", weight, got, want)
		}
	}
}

func TestNodesBeginTheirTurnsAtDifferentEndpoints(t *testing.T) {
	beginnings := func(names ...string) map[netip.AddrPort]int {
		counts := map[netip.AddrPort]int{}
		for _, name := range names {
			p := planner(func(s *Settings, can *rules.Abilities) {
				s.NodeName = name
				can.RoundRobin = true
			})
			p.Apply(withSlices(by("round-robin"), 1, sliceOfPods{pods: 5}))
			counts[p.Plan(start)[0].New.Ports[0].Balanced(rules.ToCluster).At(0)]++
		}
		return counts
	}
	if got := beginnings("worker-1", "worker-2", "worker-3", "worker-4", "worker-5"); len(got) != 5 {
		t.Errorf("five nodes in a row begin at %v", got)
	}
	var names []string
	for i := range 500 {
		names = append(names, fmt.Sprintf("ip-10-0-%d-%d.internal", i*7%64, i*37%251))
	}
	got := beginnings(names...)
	for _, count := range got {
		if len(got) != 5 || count < 60 || count > 140 {
			t.Fatalf("500 nodes begin at %v", got)
		}
	}
}

func TestAnEndpointThatMovesBetweenSlicesHasNotGone(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	resets := map[string]string{annotation.ResetConnections: "true"}
	for _, step := range []struct {
		at   time.Duration
		pods int
		want string
	}{
		{0, 3, "[10.0.0.0 10.0.0.1 10.0.0.2]"},
		{time.Minute, 2, "[10.0.0.0 10.0.0.1 10.0.0.2]"},
		{time.Minute + moveGrace/2, 3, "[10.0.0.0 10.0.0.1 10.0.0.2]"},
		{time.Hour, 2, "[10.0.0.0 10.0.0.1 10.0.0.2]"},
		{time.Hour + moveGrace/2, 1, "[10.0.0.0 10.0.0.1 10.0.0.2]"},
		{time.Hour + moveGrace, 1, "[10.0.0.0 10.0.0.1]"},
		{time.Hour + 2*moveGrace, 1, "[10.0.0.0]"},
	} {
		p.Apply(withSlices(resets, 1, sliceOfPods{pods: step.pods}))
		p.Plan(start.Add(step.at))
		if got := fmt.Sprint(p.Plans()[0].Present); got != step.want {
			t.Errorf("after %v, with %d listed: got %s, want %s", step.at, step.pods, got, step.want)
		}
	}
}

func TestWhileIPVSHasServicesAddresses(t *testing.T) {
	var own []netip.Addr
	for _, text := range strings.Fields("127.0.0.1 10.0.0.1 192.168.0.1 ::1") {
		own = append(own, netip.MustParseAddr(text))
	}
	for ranges, want := range map[string]string{
		"":               "[10.0.0.1/32 127.0.0.0/8 192.168.0.1/32] [::1/128]",
		"192.168.0.0/16": "[127.0.0.0/8 192.168.0.1/32] [::1/128]",
	} {
		node := planner(func(s *Settings, can *rules.Abilities) {
			s.OwnAddresses = own
			can.LoopbackRelay = true
			for _, text := range strings.Fields(ranges) {
				s.NodePortCIDRs = append(s.NodePortCIDRs, netip.MustParsePrefix(text))
			}
		}).NodeRules()
		if got := fmt.Sprint(node.Stacks[0].NodePorts, node.Stacks[1].NodePorts); got != want || !node.Stacks[0].MasqueradeNode {
			t.Errorf("%q: NodePorts are on %s, and MasqueradeNode is %v; want %s and true", ranges, got, node.Stacks[0].MasqueradeNode, want)
		}
		if _, served := node.NodePortOf(rules.AddressOf(rules.TCP, netip.MustParseAddrPort("127.0.0.1:30080")), own); served {
			t.Errorf("%q: localhost has NodePorts", ranges)
		}
	}
}
