package proxier_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A recorder is a back end that notes its writes. It takes each change of the Service "large" in two steps.
type recorder struct {
	backend
	writes  []string
	failure error
}

func (r *recorder) Abilities() rules.Abilities {
	return rules.Abilities{Families: []rules.Family{rules.IPv4}, Queue: true}
}

func (r *recorder) note(write string) (err error) {
	r.writes = append(r.writes, write)
	err, r.failure = r.failure, nil
	return err
}

func (r *recorder) Replace(_ context.Context, set *rules.Set) error {
	return r.note(fmt.Sprint("all with ", len(set.PodSets)))
}

func (r *recorder) Update(_ context.Context, changes []rules.Change) error {
	return r.note(changes[0].New.Name.Name)
}

func (r *recorder) Steps(c rules.Change) []func(context.Context) error {
	if c.New.Name.Name != "large" {
		return nil
	}
	step := func(context.Context) error { return r.note("step") }
	return []func(context.Context) error{step, step}
}

func (r *recorder) UpdatePodSets(_ context.Context, changes []rules.PodSetChange) error {
	var sets []string
	for _, c := range changes {
		if c.New == nil {
			sets = append(sets, "-"+c.Old.Namespace)
		} else {
			sets = append(sets, fmt.Sprint(c.New.Namespace, "=", len(c.New.IPs)))
		}
	}
	return r.note(strings.Join(sets, " "))
}

// ignoring returns a Service that is held, and ignores some namespaces.
func ignoring(name, clusterIP string, namespaces ...string) plan.Update {
	u := plan.NewUpdate()
	u.Services[rules.Name{Namespace: "shop", Name: name}] = plan.ServiceOf(&corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{
			annotation.Unidle: "true", annotation.IgnoreSources: "namespace/" + strings.Join(namespaces, ",namespace/"),
		}},
		Spec: corev1.ServiceSpec{ClusterIP: clusterIP, Ports: []corev1.ServicePort{{Port: 80}}},
	})
	return u
}

func podsIn(counts map[string]int) plan.Update {
	u := plan.NewUpdate()
	for namespace, count := range counts {
		slice := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "pods"}}, AddressType: "IPv4"}
		for ip := netip.MustParseAddr("10.244.0.1"); len(slice.Endpoints) < count; ip = ip.Next() {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip.String()}})
		}
		u.Slices[rules.Name{Namespace: namespace, Name: "pods"}] = plan.SliceOf(slice)
	}
	return u
}

func TestWhenPodSetsAreWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		objects, r := make(source), &recorder{}
		loop := proxier.New(proxier.Config{
			Source: objects, Settings: plan.Settings{Unidle: plan.UnidleAnnotated, UnidlerPort: 10276},
			Open: func(context.Context) (rules.Backend, error) { return r, nil },
		})
		go func() { _ = loop.Run(t.Context()) }()
		time.Sleep(time.Second) // the wait for the Node is over
		const web, large = "10.96.0.10", "10.96.0.11"
		for _, c := range []struct {
			what    string
			objects plan.Update
			failure error
			want    string
			// sets is how many the status has afterwards.
			sets int
		}{
			{"a start", ignoring("web", web, "a"), nil, "all with 1", 1},
			{"pods come", podsIn(map[string]int{"a": 3, "b": 1, "c": 1997, "d": 1998, "e": 1999, "f": 2000}), nil, "a=3", 1},
			{"a write fails", podsIn(map[string]int{"a": 2}), errors.New("busy"), "a=2, all with 1", 1},
			{"another set in place of one", ignoring("web", web, "b"), nil, "b=1, web, -a", 1},
			{"a second Service with that set", ignoring("large", large, "b"), nil, "step, step", 1},
			{"more than one write takes", ignoring("web", web, "a", "c", "d", "e", "f"), nil, "a=2 c=1997 d=1998 e=1999, web, f=2000", 6},
			{"a set outlasts the steps that take it out", ignoring("large", large, "a"), nil, "step, step, -b", 5},
		} {
			r.writes, r.failure = nil, c.failure
			objects <- c.objects
			time.Sleep(time.Second)
			synctest.Wait()
			if got, sets := strings.Join(r.writes, ", "), len(loop.Status().Rules().PodSets); got != c.want || sets != c.sets {
				t.Errorf("%s: got %q and %d sets, want %q and %d", c.what, got, sets, c.want, c.sets)
			}
		}
	})
}
