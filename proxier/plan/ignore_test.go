package plan

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/node/usage/watched"
	"github.com/wakeproxy/wakeproxy/rules"
)

func podsOf(namespace, service string, ips ...string) Update {
	slice := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: service}}, AddressType: "IPv4"}
	if service == annotation.UnitName {
		slice.Labels[discoveryv1.LabelManagedBy] = annotation.PlaceholderManager
	}
	for _, ip := range ips {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip}})
	}
	u := NewUpdate()
	u.Slices[rules.Name{Namespace: namespace, Name: service + "-1"}] = SliceOf(slice)
	return u
}

// clientsIn returns those of 10.244.1.1 to .9 that match.
func clientsIn(matches func(netip.Addr) bool) (last []int) {
	for i := range byte(10) {
		if matches(netip.AddrFrom4([4]byte{10, 244, 1, i})) {
			last = append(last, int(i))
		}
	}
	return last
}

// expectIgnored takes the last bytes of the clients that are not use, and of those that are not held. Then come the
// PodSets of the rules, and whether the Service was planned again.
func expectIgnored(t *testing.T, p *Planner, u Update, want string) {
	t.Helper()
	p.Apply(u)
	planned := len(p.Plan(start)) > 0
	plan := p.Plans()[0]
	notHeld := func(ip netip.Addr) bool {
		return p.ExplainAddress(plan.Ports[0].Frontends[0].Address, Client{FromPod, ip}).Outcome != Held
	}
	sets := slices.SortedFunc(maps.Keys(p.Rules().PodSets), rules.Name.Compare)
	got := fmt.Sprint(clientsIn(plan.Sleep.Watch.Ignores), clientsIn(notHeld), sets)
	if planned {
		got += " planned"
	}
	if got != want || !slices.Equal(sets, slices.SortedFunc(slices.Values(plan.Ports[0].IgnorePods), rules.Name.Compare)) {
		t.Errorf("the port names %v\ngot  %s\nwant %s", plan.Ports[0].IgnorePods, got, want)
	}
}

func ignoring(sources string, edit ...func(*corev1.Service)) Update {
	return objects(map[string]string{annotation.Unidle: "true", annotation.IgnoreSources: sources}, "", edit...)
}

func crowd() (ips []string) {
	for ip := netip.MustParseAddr("10.245.0.1"); len(ips) < maxIgnoredPods; ip = ip.Next() {
		ips = append(ips, ip.String())
	}
	return ips
}

func expectProblems(t *testing.T, p *Planner, want int) {
	t.Helper()
	if problems := p.Plans()[0].Problems; len(problems) != want {
		t.Errorf("the problems are %v; want %d", problems, want)
	}
}

func TestIgnoredPodsAreFollowed(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.NodeIP = s.Host.IPs[rules.IPv4] })
	p.Apply(podsOf("ops", "scraper", "10.244.1.1"))
	const sets = " [monitoring/ ops/scraper]"
	expectIgnored(t, p, ignoring("service/ops/scraper, namespace/monitoring"), "[1] [1]"+sets+" planned")
	expectIgnored(t, p, podsOf("ops", "scraper"), "[] []"+sets)
	expectIgnored(t, p, podsOf("ops", "other", "10.244.1.2"), "[] []"+sets)
	expectIgnored(t, p, podsOf("monitoring", "prometheus", "10.244.1.3"), "[3] [3]"+sets)
	expectIgnored(t, p, podsOf("monitoring", "node-exporter", "10.244.1.4", "192.168.0.1"), "[3] [3]"+sets)
	expectIgnored(t, p, podsOf("monitoring", annotation.UnitName, "10.244.1.5"), "[3] [3]"+sets)

	expectIgnored(t, p, podsOf("monitoring", "crowd", crowd()...), "[] []"+sets+" planned")
	expectProblems(t, p, 1)
	expectIgnored(t, p, podsOf("monitoring", "crowd", crowd()[1:]...), "[3] [3]"+sets+" planned")
	expectProblems(t, p, 0)

	p.Apply(objects(nil, ""))
	p.Plan(start)
	if x := p.ignored; len(x.groups)+len(x.inRules)+len(x.ports) > 0 {
		t.Errorf("these are still followed: %v %v %v", x.groups, x.inRules, x.ports)
	}
}

func TestRepeatedAndOverlappingItemsCountOnce(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(podsOf("ops", "scraper", "10.244.1.1"))
	p.Apply(podsOf("ops", "scraper-too", "10.244.1.1"))
	expectIgnored(t, p, ignoring(strings.Repeat("service/ops/scraper, namespace/ops, 10.244.1.2,", 80)), "[1 2] [1 2] [ops/] planned")
	watch := p.Plans()[0].Sleep.Watch
	if got := fmt.Sprint(watch.IgnoredSources, len(watch.IgnoredPods), p.Rules().SortedPodSets()[0].IPs); got != "[10.244.1.2/32] 1 [10.244.1.1]" {
		t.Errorf("the watch's ranges and sets, and the pods: %s", got)
	}
	// The one Service is still ignored if its namespace is too large.
	expectIgnored(t, p, podsOf("ops", "crowd", crowd()...), "[1 2] [1 2] [ops/ ops/scraper] planned")
}

func TestAServiceWithTooManyLookupsIgnoresNoPod(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(podsOf("a", "scraper", "10.244.1.1"))
	manyPorts := func(s *corev1.Service) {
		for port := range int32(maxPodLookups/2 - 1) {
			s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", port), Port: 1000 + port})
		}
	}
	expectIgnored(t, p, ignoring("namespace/a", manyPorts), "[1] [1] [a/] planned")
	expectIgnored(t, p, ignoring("namespace/a, namespace/b, 10.244.1.2", manyPorts), "[2] [2] [] planned")
	expectProblems(t, p, 1)
}

func TestBesideKubeProxyOnlyTheWatchHasThePodsOfAServiceThatIsAwake(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.BesideKubeProxy = true })
	p.Apply(podsOf("ops", "scraper", "10.244.1.1"))
	p.Apply(objects(map[string]string{annotation.IdleAfter: "1m", annotation.IgnoreSources: "namespace/ops"}, "node1"))
	p.Plan(start)
	if got := fmt.Sprint(clientsIn(p.Plans()[0].Sleep.Watch.Ignores), p.Empty(), p.PodSetChanges(), p.Rules().PodSets); got != "[1] true [] map[]" {
		t.Errorf("the clients that are not use, whether there are no rules, and the PodSets: %s", got)
	}
}

var unitMember = map[string]string{annotation.Inherited: `{"idle-after":"1m","together":"true"}`}

func TestAUnitsOwnPodsAreHeldOnlyWhileItWakes(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(podsOf(web.Namespace, annotation.UnitName, "10.244.1.1"))
	const refused, held = "[1] [1] [default/wakeproxy.unit] planned", "[1] [] [] planned"
	expectIgnored(t, p, objects(unitMember, ""), refused)
	asleep := maps.Clone(unitMember)
	asleep[annotation.IdledAt] = "2001-09-09T01:46:40Z"
	expectIgnored(t, p, objects(asleep, ""), refused)
	asleep[annotation.PhaseKey] = "waking"
	expectIgnored(t, p, objects(asleep, ""), held)
	expectIgnored(t, p, objects(unitMember, ""), held)
}

func TestOnlyAHeadlessPodOnThisNodeHasItsUnitPlannedAgain(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(objects(unitMember, ""))
	p.Plan(start)
	const ignored = "[1] [1] [default/wakeproxy.unit]"
	listed := func(node string, serving bool) Update {
		u := podsOf(web.Namespace, annotation.UnitName, "10.244.1.1")
		for _, s := range u.Slices {
			s.endpoints[0].node, s.endpoints[0].serving = unique.Make(node), serving
		}
		return u
	}
	expectIgnored(t, p, listed("node1", false), ignored)
	expectIgnored(t, p, listed("node2", true), ignored)
	expectIgnored(t, p, listed("node1", true), ignored+" planned")
	if here := fmt.Sprint(p.Plans()[0].Sleep.Watch.Here); here != "[10.244.1.1]" {
		t.Errorf("the pods here are %s", here)
	}
	expectIgnored(t, p, listed("node1", false), ignored+" planned")
}

func TestWhatIsNotHeld(t *testing.T) {
	withMetrics := func(s *corev1.Service) {
		s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: "metrics", Port: 9090})
	}
	for want, annotations := range map[string]map[string]string{
		"packet none, weight 1":   {annotation.IdleAfter: "1m"},
		"packet packet, weight 1": {annotation.IdleAfter: "1m", annotation.IgnorePorts: "none"},
		"none none, weight 0":     {annotation.IdleAfter: "1m", annotation.Observe: "true"},
	} {
		p := planner(func(*Settings, *rules.Abilities) {})
		p.Apply(objects(annotations, "", withMetrics))
		p.Plan(start)
		plan := p.Plans()[0]
		got := fmt.Sprintf("%s %s, weight %d", plan.Ports[0].Hold, plan.Ports[1].Hold, plan.Health[rules.IPv4].Endpoints)
		if got != want || plan.Sleep.Watch.Report != watched.ReportRegularly {
			t.Errorf("got %s, want %s; it reports %v", got, want, plan.Sleep.Watch.Report)
		}
	}
}
