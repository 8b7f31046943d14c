package controller

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/report"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Status is one row of wakeproxy status.
type Status struct {
	rules.Name
	State   lifecycle.State `json:"state"`
	IdledAt time.Time       `json:"idledAt,omitzero"`
	LastUse time.Time       `json:"lastUse,omitzero"`
	Targets []string        `json:"targets"`
	// Reason says why a Service is where it is. WhyAwake repeats it for one that is awake.
	Reason   string `json:"reason,omitempty"`
	WhyAwake string `json:"whyAwake,omitempty"`
}

func (c *Client) fleet(ctx context.Context) lifecycle.Fleet {
	nodes, err := c.api.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return lifecycle.Fleet{Err: fmt.Errorf("unknown: %w", err)}
	}
	leases, err := c.api.CoordinationV1().Leases(report.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return lifecycle.Fleet{Err: fmt.Errorf("unknown: %w", err)}
	}
	reports := map[string]*lifecycle.NodeReport{}
	for _, l := range leases.Items {
		reports[l.Name] = lifecycle.ReportIn(&l, true, time.Now())
	}
	return lifecycle.NewFleet(convertAll(nodes.Items, func(n *corev1.Node) *corev1.Node { return n }), reports)
}

// warnings returns the controller's, by namespace. One who may not list Events is told less.
func (c *Client) warnings(ctx context.Context, namespace string) map[string][]lifecycle.PastEvent {
	selector := fields.SelectorFromSet(fields.Set{"type": corev1.EventTypeWarning, "source": component})
	list, err := c.api.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: selector.String()})
	if err != nil {
		return nil
	}
	found := map[string][]lifecycle.PastEvent{}
	for _, e := range list.Items {
		event := lifecycle.Event{Service: e.InvolvedObject.Name, UID: e.InvolvedObject.UID, Reason: lifecycle.Reason(e.Reason), Message: e.Message}
		found[e.Namespace] = append(found[e.Namespace], lifecycle.PastEvent{Event: event, At: e.LastTimestamp.Time})
	}
	return found
}

// describe calls each for the Services with our annotations, in order.
func (c *Client) describe(all map[string]*lifecycle.Objects, fleet lifecycle.Fleet, events map[string][]lifecycle.PastEvent, each func(rules.Name, lifecycle.Status)) {
	for _, namespace := range slices.Sorted(maps.Keys(all)) {
		in := lifecycle.Input{Objects: *all[namespace], Limits: c.limits, Fleet: fleet, Now: time.Now(), Command: lifecycle.Describe, PastEvents: events[namespace]}
		for _, s := range lifecycle.Decide(in).Services {
			each(rules.Name{Namespace: namespace, Name: s.Name}, s)
		}
	}
}

// Status describes each Service with our annotations, in one namespace or, for "", in all.
func (c *Client) Status(ctx context.Context, namespace string) ([]Status, error) {
	all, err := c.list(ctx, namespace)
	if err != nil {
		return nil, err
	}
	rows := []Status{}
	c.describe(all, c.fleet(ctx), c.warnings(ctx, namespace), func(name rules.Name, s lifecycle.Status) {
		row := Status{Name: name, State: s.State, Reason: s.Reason, IdledAt: s.IdledAt, LastUse: s.LastUse.Truncate(time.Second), Targets: []string{}}
		if s.State == lifecycle.Awake {
			row.WhyAwake = s.Reason
		}
		for _, r := range s.Targets {
			row.Targets = append(row.Targets, r.String())
		}
		rows = append(rows, row)
	})
	return rows, nil
}

// Sleepers returns the Services that a wake has work to do for, in one namespace or, for "", in all.
func (c *Client) Sleepers(ctx context.Context, namespace string) (names []rules.Name, err error) {
	all, err := c.list(ctx, namespace)
	c.describe(all, lifecycle.Fleet{}, nil, func(name rules.Name, s lifecycle.Status) {
		if s.NeedsWake {
			names = append(names, name)
		}
	})
	return names, err
}
