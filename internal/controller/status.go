package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/report"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A State is a word for where a Service stands.
type State string

// The states.
const (
	Awake    State = "awake"
	Settling State = "settling"
	Asleep   State = "asleep"
	Waking   State = "waking"
	// Down is a Service that something else has scaled to zero. A connection wakes it.
	Down State = "down"
)

// Status is one row of wakeproxy status.
type Status struct {
	rules.Name
	State   State     `json:"state"`
	IdledAt time.Time `json:"idledAt,omitzero"`
	LastUse time.Time `json:"lastUse,omitzero"`
	Targets []string  `json:"targets"`
	// WhyAwake is set for a Service that is awake.
	WhyAwake string `json:"whyAwake,omitempty"`
}

// views lists one namespace, or all of them.
func (c *Client) views(ctx context.Context, namespace string) (map[string]*view, error) {
	all := map[string]*objects{}
	in := func(object metav1.Object) *objects {
		if all[object.GetNamespace()] == nil {
			all[object.GetNamespace()] = &objects{}
		}
		return all[object.GetNamespace()]
	}
	addWorkload := func(w *workload) { in(w).workloads = append(in(w).workloads, w) }
	var everything metav1.ListOptions
	services, err := c.api.CoreV1().Services(namespace).List(ctx, everything)
	if err != nil {
		return nil, err
	}
	endpoints, err1 := c.api.DiscoveryV1().EndpointSlices(namespace).List(ctx, everything)
	deploys, err2 := c.api.AppsV1().Deployments(namespace).List(ctx, everything)
	stateful, err3 := c.api.AppsV1().StatefulSets(namespace).List(ctx, everything)
	replicated, err4 := c.api.AppsV1().ReplicaSets(namespace).List(ctx, everything)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return nil, err
	}
	for _, s := range services.Items {
		in(&s).services = append(in(&s).services, &s)
	}
	for _, s := range endpoints.Items {
		in(&s).slices = append(in(&s).slices, &s)
	}
	for _, w := range deploys.Items {
		addWorkload(workloadOf(&w))
	}
	for _, w := range stateful.Items {
		addWorkload(workloadOf(&w))
	}
	for _, w := range replicated.Items {
		addWorkload(workloadOf(&w))
	}
	views := map[string]*view{}
	for name, o := range all {
		views[name] = newView(*o, c.limits)
	}
	return views, nil
}

func (c *Client) fleet(ctx context.Context, now time.Time) fleet {
	nodes, err := c.api.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return fleet{err: fmt.Errorf("unknown: %w", err)}
	}
	leases, err := c.api.CoordinationV1().Leases(report.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fleet{err: fmt.Errorf("unknown: %w", err)}
	}
	var all []*corev1.Node
	for _, n := range nodes.Items {
		all = append(all, &n)
	}
	f := fleet{nodes: reporters(all), reports: map[string]*nodeReport{}}
	for _, l := range leases.Items {
		f.reports[l.Name] = reportIn(&l, true, now)
	}
	return f
}

// Status describes each Service with our annotations, in one namespace or, for "", in all. It
// judges as the controller does.
func (c *Client) Status(ctx context.Context, namespace string) ([]Status, error) {
	views, err := c.views(ctx, namespace)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	f := c.fleet(ctx, now)
	rows := []Status{}
	for _, name := range slices.Sorted(maps.Keys(views)) {
		v := views[name]
		why := v.whyAwake(f, now, func(*service) error { return nil })
		for _, s := range v.services {
			if concerns(s.Service) {
				rows = append(rows, v.status(s, f, why[s]))
			}
		}
	}
	return rows, nil
}

func (v *view) status(s *service, f fleet, why error) Status {
	state := s.policy.State
	row := Status{Name: s.key, IdledAt: state.IdledAt, LastUse: f.lastUse(s).Truncate(time.Second), Targets: []string{}}
	for _, r := range s.targets {
		row.Targets = append(row.Targets, r.String())
	}
	switch {
	case s.asleep():
		row.State = Asleep
	case state.Phase == annotation.Waking:
		row.State = Waking
	case state.Phase != "":
		row.State = Settling
	case v.atZero(s):
		row.State = Down
	case why != nil:
		row.State, row.WhyAwake = Awake, why.Error()
	default:
		row.State, row.WhyAwake = Awake, "idle, and waiting for the controller"
	}
	return row
}
