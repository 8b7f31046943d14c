package controller

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Status is one row of wakeproxy status.
type Status struct {
	rules.Name
	State      lifecycle.State `json:"state"`
	IdledAt    time.Time       `json:"idledAt,omitzero"`
	LastUse    time.Time       `json:"lastUse,omitzero"`
	LastClient *User           `json:"lastClient,omitempty"`
	Targets    []string        `json:"targets"`
	// Reason says why a Service is where it is. WhyAwake repeats it for one that is awake.
	Reason   string `json:"reason,omitempty"`
	WhyAwake string `json:"whyAwake,omitempty"`
	// Together is set for a member of a unit, and Observed if the sleeps below are those that it would have had.
	Together bool `json:"together,omitempty"`
	Observed bool `json:"observed,omitempty"`
	// Window is the one that is open, or else the next.
	Window        annotation.Window `json:"window,omitzero"`
	AsleepSeconds int64             `json:"asleepSeconds"`
	Wakes         int64             `json:"wakes"`
	// MilliCPU and MemoryBytes are the requests that a sleep frees.
	MilliCPU    int64 `json:"milliCPU"`
	MemoryBytes int64 `json:"memoryBytes"`
}

// aggregator reads the Nodes and their reports.
func (c *Client) aggregator(ctx context.Context) (*reports.Aggregator, []corev1.Node, error) {
	nodes, err := c.api.CoreV1().Nodes().List(ctx, everything)
	if err != nil {
		return nil, nil, err
	}
	leases, err := c.api.CoordinationV1().Leases(report.Namespace).List(ctx, everything)
	if err != nil {
		return nil, nodes.Items, err
	}
	now := time.Now()
	aggregator := reports.NewAggregator()
	for _, n := range nodes.Items {
		aggregator.SetNode(n.Name, reports.NodeOf(&n, c.settings.NodesWithoutAgent), now)
	}
	for _, l := range leases.Items {
		aggregator.SetReport(l.Name, reports.ReportIn(&l, true, now), now)
	}
	aggregator.Sum(now)
	return aggregator, nodes.Items, nil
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

func (c *Client) describing(o *lifecycle.Objects) lifecycle.Input {
	return lifecycle.Input{Objects: *o, Limits: c.settings.Limits, Now: time.Now(), Command: lifecycle.Describe}
}

// describe decides once, and once more if that asked for the pods to be read.
func (c *Client) describe(ctx context.Context, in lifecycle.Input) lifecycle.Decision {
	d := lifecycle.Decide(in)
	if len(d.Actions) > 0 {
		in.Memory = d.Memory
		in.Results = c.doAll(ctx, in.Namespace, d.Actions)
		d = lifecycle.Decide(in)
	}
	return d
}

// A Listing is the status of one namespace or of all, in two forms.
type Listing struct {
	// Services has each with our annotations. Folded has the same, but one row for all the members of a unit.
	Services, Folded []Status
}

// Status describes one namespace or, for "", all.
func (c *Client) Status(ctx context.Context, namespace string) (Listing, error) {
	all, err := c.list(ctx, namespace)
	if err != nil {
		return Listing{}, err
	}
	aggregator, nodes, unknown := c.aggregator(ctx)
	warnings := c.warnings(ctx, namespace)
	calls := c.lastCalls(ctx, namespace)
	directory := c.newDirectory(nodes)
	listing := Listing{Services: []Status{}}
	for _, namespace := range slices.Sorted(maps.Keys(all)) {
		in := c.describing(all[namespace])
		in.PastEvents = warnings[namespace]
		if unknown != nil {
			in.Fleet.Err = fmt.Errorf("unknown: %w", unknown)
		} else {
			in.Fleet = aggregator.View(keysOf(in.Services), in.Now)
		}
		decision := c.describe(ctx, in)
		var unit Status
		if decision.Unit != nil {
			unit = rowOf(namespace, *decision.Unit)
			unit.Name.Name = "namespace/" + namespace
			unit.Reason = withKeptRunning(unit.Reason, decision.Unit.KeptRunning)
		}
		var others []Status
		for _, s := range decision.Services {
			row := rowOf(namespace, s)
			last := s.LastUse
			if call := calls[row.Name]; call.At.After(last.At) {
				last = call
			}
			row.LastUse = last.At.Truncate(time.Second)
			if last.Client.IsValid() {
				row.LastClient = new(directory.find(ctx, last.Client, namespace))
			}
			listing.Services = append(listing.Services, row)
			if !s.InUnit {
				others = append(others, row)
			} else if row.LastUse.After(unit.LastUse) {
				unit.LastUse = row.LastUse
				unit.LastClient = row.LastClient
			}
		}
		if decision.Unit != nil {
			listing.Folded = append(listing.Folded, unit)
		}
		listing.Folded = append(listing.Folded, others...)
	}
	return listing, nil
}

// withKeptRunning adds to a unit's reason the workloads that are left to their operators.
func withKeptRunning(reason string, kept []lifecycle.Operated) string {
	for _, workload := range kept {
		reason += fmt.Sprintf("; %s, so it keeps running", workload)
	}
	return strings.TrimPrefix(reason, "; ")
}

func rowOf(namespace string, s lifecycle.Status) Status {
	row := Status{
		Name: rules.Name{Namespace: namespace, Name: s.Name}, State: s.State, Reason: s.Reason, IdledAt: s.IdledAt, Targets: []string{},
		Together: s.InUnit, Observed: s.Observed, Window: s.Window,
		AsleepSeconds: int64(s.TimeAsleep / time.Second), Wakes: s.Wakes, MilliCPU: s.Frees.MilliCPU, MemoryBytes: s.Frees.MemoryBytes,
	}
	if s.State == lifecycle.Awake {
		row.WhyAwake = s.Reason
	}
	for _, r := range s.Targets {
		row.Targets = append(row.Targets, r.String())
	}
	return row
}

// Find returns the Services with our annotations that match, in one namespace or, for "", in all.
func (c *Client) Find(ctx context.Context, namespace string, matches func(lifecycle.Status) bool) (names []rules.Name, err error) {
	all, err := c.list(ctx, namespace)
	for _, namespace := range slices.Sorted(maps.Keys(all)) {
		for _, s := range lifecycle.Decide(c.describing(all[namespace])).Services {
			if matches(s) {
				names = append(names, rules.Name{Namespace: namespace, Name: s.Name})
			}
		}
	}
	return names, err
}
