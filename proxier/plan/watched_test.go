package plan

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

func TestEveryListedEndpointIsWatchedAndReportedOn(t *testing.T) {
	type slice = discoveryv1.EndpointSlice
	for name, c := range map[string]struct {
		edit    func(*slice)
		watched int
		hosted  bool
	}{
		"not ready":       {func(*slice) {}, 1, true},
		"terminating":     {func(s *slice) { s.Endpoints[0].Conditions.Terminating = new(true) }, 1, true},
		"on another node": {func(s *slice) { s.Endpoints[0].NodeName = new("node2") }, 1, false},
		"on no node":      {func(s *slice) { s.Endpoints[0].NodeName = nil }, 1, true},
		"with no port":    {func(s *slice) { s.Ports = nil }, 0, true},
		"an ignored port": {func(s *slice) { s.Ports[0].Name = new("metrics") }, 0, true},
		"of another family": {func(s *slice) {
			s.AddressType, s.Endpoints[0].Addresses = "IPv6", []string{"fd00::1"}
		}, 0, true},
		"also listed as ready on another node": {func(s *slice) {
			s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{Addresses: s.Endpoints[0].Addresses, NodeName: new("node2")})
		}, 1, true},
	} {
		s := &slice{
			ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
			AddressType: "IPv4", Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
			Endpoints: []discoveryv1.Endpoint{{
				Addresses: []string{"10.244.0.1"}, NodeName: new("node1"),
				Conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(false)},
			}},
		}
		c.edit(s)
		u := objects(map[string]string{annotation.IdleAfter: "10m"}, "", func(s *corev1.Service) {
			s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: "metrics", Port: 90})
		})
		u.Slices[web] = SliceOf(s)
		p := planner(func(*Settings, *rules.Abilities) {})
		p.Apply(u)
		p.Plan(start)
		watch := p.Plans()[0].Sleep.Watch
		if got, want := fmt.Sprint(len(watch.Endpoints), watch.Hosted), fmt.Sprint(c.watched, c.hosted); got != want {
			t.Errorf("%s: the watched endpoints and whether it is hosted are %s, want %s", name, got, want)
		}
	}
}
