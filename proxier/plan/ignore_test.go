package plan

import (
	"fmt"
	"maps"
	"net/netip"
	"testing"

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

// expectIgnored takes the clients that are not use, and then those that are not held.
func expectIgnored(t *testing.T, p *Planner, u Update, want string) {
	t.Helper()
	p.Apply(u)
	p.Plan(start)
	plan := p.Plans()[0]
	if got := fmt.Sprint(plan.Sleep.Watch.IgnoredSources, plan.Ports[0].Ignore); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestIgnoredPodsAreFollowed(t *testing.T) {
	p := planner(func(s *Settings, _ *rules.Abilities) { s.NodeIP = s.Host.IPs[rules.IPv4] })
	p.Apply(podsOf("ops", "scraper", "10.244.1.1"))
	annotations := map[string]string{annotation.Unidle: "true", annotation.IgnoreSources: "service/ops/scraper, namespace/monitoring"}
	expectIgnored(t, p, objects(annotations, ""), "[10.244.1.1/32] [10.244.1.1/32]")
	expectIgnored(t, p, podsOf("ops", "scraper"), "[] []")
	expectIgnored(t, p, podsOf("ops", "other", "10.244.1.2"), "[] []")
	expectIgnored(t, p, podsOf("monitoring", "prometheus", "10.244.1.3"), "[10.244.1.3/32] [10.244.1.3/32]")
	expectIgnored(t, p, podsOf("monitoring", "node-exporter", "192.168.0.2", "192.168.0.1"), "[10.244.1.3/32] [10.244.1.3/32]")

	var crowd []string
	for ip := netip.MustParseAddr("10.245.0.1"); len(crowd) < maxIgnoredPods; ip = ip.Next() {
		crowd = append(crowd, ip.String())
	}
	expectIgnored(t, p, podsOf("monitoring", "crowd", crowd...), "[] []")
	if problems := p.Plans()[0].Problems; len(problems) != 1 {
		t.Errorf("the problems are %v", problems)
	}
	p.Apply(objects(nil, ""))
	if len(p.ignored.groups) > 0 {
		t.Errorf("these are still followed: %v", p.ignored.groups)
	}
}

func TestAUnitsOwnPodsAreHeldOnlyWhileItWakes(t *testing.T) {
	p := planner(func(*Settings, *rules.Abilities) {})
	p.Apply(podsOf(web.Namespace, annotation.UnitName, "10.244.1.1"))
	const refused, held = "[10.244.1.1/32] [10.244.1.1/32]", "[10.244.1.1/32] []"
	member := map[string]string{annotation.Inherited: `{"idle-after":"1m","together":"true"}`}
	expectIgnored(t, p, objects(member, ""), refused)
	asleep := maps.Clone(member)
	asleep[annotation.IdledAt] = "2001-09-09T01:46:40Z"
	expectIgnored(t, p, objects(asleep, ""), refused)
	asleep[annotation.PhaseKey] = "waking"
	expectIgnored(t, p, objects(asleep, ""), held)
	expectIgnored(t, p, objects(member, ""), held)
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
