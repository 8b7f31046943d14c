package plan

import (
	"fmt"
	"maps"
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

// What packets can show is in test/e2e. These are the cases that need a clock or another host.

var (
	web   = rules.Name{Namespace: "default", Name: "web"}
	start = time.Unix(1e9, 0)
)

func planner(edit func(*Settings, *rules.Abilities)) *Planner {
	s := Settings{NodeName: "node1", Unidle: UnidleAnnotated, UnidlerPort: 10276}
	s.Host.IPs[rules.IPv4] = netip.MustParseAddr("192.168.0.1")
	can := rules.Abilities{Families: rules.Families[:], Queue: true}
	edit(&s, &can)
	return New(s, can)
}

// objects returns a load balancer with the policy Local, and an endpoint on a node if one is named.
func objects(annotations map[string]string, node string, edit ...func(*corev1.Service)) Update {
	s := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Annotations: annotations}, Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeLoadBalancer, ClusterIP: "10.96.0.10", ExternalTrafficPolicy: "Local", HealthCheckNodePort: 32000,
		Ports: []corev1.ServicePort{{Port: 80, NodePort: 30080}},
	}}
	for _, e := range edit {
		e(s)
	}
	u := NewUpdate()
	u.Services[web], u.Slices[web] = ServiceOf(s), nil
	if node != "" {
		u.Slices[web] = SliceOf(&discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			AddressType: "IPv4", Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"10.244.0.1"}, NodeName: &node}},
		})
	}
	return u
}

func expect(t *testing.T, p *Planner, after time.Duration, want string) {
	t.Helper()
	p.Plan(start.Add(after))
	plan := p.Plans()[0]
	port, alarm := plan.Ports[0], "none"
	if !p.NextAlarm().IsZero() {
		alarm = p.NextAlarm().Sub(start).String()
	}
	got := fmt.Sprintf("hold %s, outside %s, weight %d, hooks %v, alarm %s", port.Hold, port.Frontends[1].Route, plan.Health[rules.IPv4].Endpoints, port.MayQueue, alarm)
	if got != want {
		t.Errorf("after %v:\ngot  %s\nwant %s", after, got, want)
	}
}

func TestWakeTimersAroundAWake(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(objects(map[string]string{annotation.OpenShiftIdledAt: "2026-01-01T00:00:00Z", annotation.Hold: "packet"}, ""))
	expect(t, p, 0, "hold packet, outside refuse, weight 1, hooks true, alarm none")
	chosen := map[string]string{annotation.Hold: "packet"}
	p.Apply(objects(chosen, ""))
	expect(t, p, time.Second, "hold packet, outside refuse, weight 1, hooks true, alarm 5m1s")
	p.Apply(objects(chosen, "node2"))
	expect(t, p, 10*time.Second, "hold packet, outside cluster, weight 0, hooks true, alarm 10.25s")
	expect(t, p, 11*time.Second, "hold none, outside cluster, weight 0, hooks true, alarm 1m10s")
	expect(t, p, 70*time.Second, "hold none, outside drop, weight 0, hooks false, alarm none")
}

func TestWakeTimersRunFromTheCommit(t *testing.T) {
	chosen := map[string]string{annotation.Hold: "packet"}
	woken := func() *Planner {
		p := planner(func(*Settings, *rules.Abilities) {})
		p.Apply(objects(map[string]string{annotation.OpenShiftIdledAt: "2026-01-01T00:00:00Z", annotation.Hold: "packet"}, ""))
		p.Plan(start)
		p.Apply(objects(chosen, "node2"))
		expect(t, p, time.Second, "hold packet, outside cluster, weight 0, hooks true, alarm 1.25s")
		return p
	}
	late := woken()
	late.RestartWakeTimers(start, start.Add(90*time.Second))
	expect(t, late, 90*time.Second, "hold packet, outside cluster, weight 0, hooks true, alarm 1m30.25s")

	goneBeforeTheCommit := woken()
	goneBeforeTheCommit.Apply(objects(chosen, ""))
	goneBeforeTheCommit.RestartWakeTimers(start, start.Add(2*time.Second))
	expect(t, goneBeforeTheCommit, 2*time.Second, "hold packet, outside refuse, weight 1, hooks true, alarm 1m2s")

	goneAfterIt := woken()
	goneAfterIt.Apply(objects(chosen, ""))
	expect(t, goneAfterIt, 2*time.Second, "hold none, outside refuse, weight 0, hooks true, alarm 1m1s")
}

func TestHoldingEndsIfNoPodComes(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(objects(map[string]string{annotation.OpenShiftIdledAt: "2026-01-01T00:00:00Z"}, ""))
	expect(t, p, 0, "hold packet, outside refuse, weight 1, hooks true, alarm none")
	p.Apply(objects(nil, ""))
	expect(t, p, 0, "hold packet, outside refuse, weight 1, hooks true, alarm 5m0s")
	expect(t, p, 5*time.Minute, "hold packet, outside refuse, weight 0, hooks true, alarm 5m0.25s")
	expect(t, p, 5*time.Minute+time.Second, "hold none, outside refuse, weight 0, hooks true, alarm 6m0s")
}

func TestAKernelWithNoQueueNeverRelaysInstead(t *testing.T) {
	p := planner(func(_ *Settings, can *rules.Abilities) { can.Queue = false })
	p.Apply(objects(map[string]string{annotation.Unidle: "true", annotation.Hold: "packet"}, ""))
	expect(t, p, 0, "hold none, outside refuse, weight 0, hooks false, alarm none")
	if plan := p.Plans()[0]; !plan.Sleep.Watch.CannotHold || !strings.Contains(fmt.Sprint(plan.Problems), "NFQUEUE") {
		t.Errorf("%+v", plan)
	}
}

func TestHoldingCanBeTurnedOffWhileAServiceIsHeld(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(objects(map[string]string{annotation.Unidle: "true"}, ""))
	expect(t, p, 0, "hold packet, outside refuse, weight 1, hooks true, alarm none")
	p.SetSettings(Settings{NodeName: "node1", Unidle: UnidleOff})
	expect(t, p, 0, "hold none, outside refuse, weight 0, hooks false, alarm none")
}

func TestAHostWithoutIPv6(t *testing.T) {
	p := planner(func(_ *Settings, can *rules.Abilities) { can.Families = []rules.Family{rules.IPv4} })
	p.Apply(objects(nil, "node1", func(s *corev1.Service) { s.Spec.ClusterIPs = []string{"fd00::10", "10.96.0.10"} }))
	expect(t, p, 0, "hold none, outside local, weight 1, hooks false, alarm none")
	if set := p.Rules(); len(set.Node.Stacks) != 1 || len(set.Services[web].Ports) != 1 {
		t.Errorf("%+v", set)
	}
}

func TestSourceRanges(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.NodeIP = netip.MustParseAddr("192.168.0.1") })
	p.Apply(objects(nil, "node1", func(s *corev1.Service) {
		s.Spec.ClusterIPs, s.Spec.ExternalIPs, s.Spec.LoadBalancerSourceRanges = []string{"10.96.0.10", "fd00::10"}, []string{"198.51.100.2"}, []string{"192.168.0.0/24"}
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "198.51.100.2"}, {IP: "2001:db8::2"}}
	}))
	plan := p.Plan(start)[0].New
	if got := fmt.Sprint(plan.Ports[0].Frontends[1].Sources, plan.Ports[1].Frontends[1].Sources); got != "[192.168.0.0/24 198.51.100.2/32] []" {
		t.Errorf("the sources are %s", got)
	}
	if len(plan.Problems) != 1 || plan.Problems[0].Reason != "SourceRangesLeaveFamilyOpen" {
		t.Errorf("the problems are %v", plan.Problems)
	}
}

func TestTheOlderServiceWinsAnAddress(t *testing.T) {
	younger := rules.Name{Namespace: "a", Name: "a"}
	claimant := func(ip string, created int64) *Service {
		return objects(nil, "", func(s *corev1.Service) { s.Spec.ClusterIP, s.CreationTimestamp = ip, metav1.Unix(created, 0) }).Services[web]
	}
	p := planner(func(*Settings, *rules.Abilities) {})
	for _, step := range []struct {
		name    rules.Name
		service *Service
		want    int
	}{{younger, claimant("10.96.0.11", 2), 2}, {web, claimant("10.96.0.10", 1), 1}, {web, nil, 2}} {
		p.Apply(Update{Services: map[rules.Name]*Service{step.name: step.service}})
		p.Plan(start)
		if got := len(p.Rules().Services[younger].Ports[0].Frontends); got != step.want {
			t.Errorf("the younger Service has %d addresses, want %d", got, step.want)
		}
	}
}

func TestTheFirstSyncAwaitsTheNode(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.Detect = ByNodeCIDR })
	for _, step := range []struct {
		node corev1.Node
		want string
	}{
		{corev1.Node{}, "the Node's pod CIDR true"},
		{corev1.Node{Spec: corev1.NodeSpec{PodCIDR: "10.244.1.0/24"}}, "the Node's address false"},
	} {
		p.Apply(Update{Nodes: map[rules.Name]*Node{{}: NodeOf(&step.node)}})
		if what, needed := p.Awaited(); fmt.Sprint(what, " ", needed) != step.want {
			t.Errorf("it awaits %s %v, want %s", what, needed, step.want)
		}
	}
}

func TestAPortWhoseSliceIsLateWaitsForItsOwnPod(t *testing.T) {
	// Each family has slices of its own, so one can name a new pod while the other still names the one that has ended.
	withIPv6 := func(annotations map[string]string, node string, ready bool) Update {
		u := objects(annotations, node, func(s *corev1.Service) { s.Spec.ClusterIPs = []string{"10.96.0.10", "fd00::10"} })
		conditions := discoveryv1.EndpointConditions{Ready: &ready, Serving: new(true), Terminating: new(!ready)}
		u.Slices[rules.Name{Namespace: "default", Name: "web-ipv6"}] = SliceOf(&discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			AddressType: "IPv6", Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"fd00:1::1"}, Conditions: conditions}},
		})
		return u
	}
	for name, awake := range map[string]map[string]string{"opted in": {annotation.Unidle: "true"}, "idled by OpenShift": {}} {
		t.Run(name, func(t *testing.T) {
			awake[annotation.Hold] = "relay" // its release shows at once
			asleep := maps.Clone(awake)
			asleep[annotation.OpenShiftIdledAt] = "2026-01-01T00:00:00Z"
			p := planner(func(s *Settings, _ *rules.Abilities) { s.Host.IPs[rules.IPv6] = netip.MustParseAddr("fd00:2::1") })
			step := func(u Update, want string) {
				t.Helper()
				p.Apply(u)
				p.Plan(start)
				ports := p.Plans()[0].Ports
				if got := fmt.Sprint(ports[0].Hold, len(ports[0].Cluster), ports[1].Hold, len(ports[1].Cluster)); got != want {
					t.Errorf("each family's hold and endpoints: got %s, want %s", got, want)
				}
			}
			step(withIPv6(asleep, "", false), "relay 0 relay 0")
			step(withIPv6(awake, "node2", false), "none 1 relay 0")
			step(withIPv6(awake, "node2", true), "none 1 none 1")
			// Once it has woken, an endpoint that is terminating is its last resort again.
			step(withIPv6(awake, "node2", false), "none 1 none 1")
		})
	}
}

func TestAnEditThatPlanningDoesNotReadIsNoChange(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	held := map[string]string{annotation.Unidle: "true", annotation.IgnoreSources: "10.0.0.0/8"}
	labelled := func(s *corev1.Service) { s.Labels, s.ResourceVersion = map[string]string{"a": "b"}, "2" }
	for i, c := range []struct {
		objects Update
		changes int
	}{{objects(held, "node1"), 1}, {objects(held, "node1", labelled), 0}, {objects(held, "node2", labelled), 1}, {objects(nil, "node2"), 1}} {
		p.Apply(c.objects)
		if got := len(p.Plan(start)); got != c.changes {
			t.Errorf("edit %d made %d changes, want %d", i, got, c.changes)
		}
	}
}

func TestGatesThatChangeTheNodesRules(t *testing.T) {
	for _, off := range []bool{false, true} {
		p := planner(func(s *Settings, can *rules.Abilities) {
			can.DropUnallocated = true
			can.LoopbackRelay = true
			s.NodePortCIDRs = []netip.Prefix{rules.IPv4.Loopback()}
			s.NoServiceCIDRs = off
			s.NoLoopbackRelay = off
		})
		u := NewUpdate()
		u.ServiceCIDRs[rules.Name{Name: "kubernetes"}] = &ServiceCIDR{cidrs: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")}}
		p.Apply(u)
		stack := p.NodeRules().Stacks[0]
		if (len(stack.ServiceCIDRs) == 0) != off || stack.LoopbackRelay.IsValid() == off {
			t.Errorf("with the gates off=%v: %+v", off, stack)
		}
	}
}
