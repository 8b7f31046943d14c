package client

import (
	"context"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A State is a record's phase, in lower case.
type State string

// StateOf converts a phase.
func StateOf(phase record.Phase) State { return State(strings.ToLower(record.Line(string(phase)))) }

// Status is one row of wakeproxy status.
type Status struct {
	rules.Name
	// Group is the name of its record.
	Group      string    `json:"group,omitempty"`
	State      State     `json:"state"`
	IdledAt    time.Time `json:"idledAt,omitzero"`
	LastUse    time.Time `json:"lastUse,omitzero"`
	LastClient *User     `json:"lastClient,omitempty"`
	Targets    []string  `json:"targets"`
	// Reason says why a Service is where it is. WhyAwake repeats it for one that is awake.
	Reason   string           `json:"reason,omitempty"`
	WhyAwake string           `json:"whyAwake,omitempty"`
	Blockers []record.Blocker `json:"blockers,omitempty"`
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

// A Listing is the status of one namespace or of all, in two forms.
type Listing struct {
	// Services has a row for each. Folded has the same, but one row for a whole unit.
	Services, Folded []Status
}

func (c *Client) records(ctx context.Context, namespace string) (records []*record.SleepGroup, err error) {
	_, err = c.api.List(ctx, cluster.Records, namespace, func(o metav1.Object) { records = append(records, o.(*record.SleepGroup)) })
	return records, err
}

// Status reads the records of one namespace or, for "", of all. It decides nothing, and so agrees with the controller.
func (c *Client) Status(ctx context.Context, namespace string) (Listing, error) {
	records, err := c.records(ctx, namespace)
	if err != nil {
		return Listing{}, err
	}
	listing, directory := Listing{Services: []Status{}}, &directory{Client: c}
	for _, r := range records {
		whole := rowOf(r)
		use := r.Status.LastUse
		if wake := r.Status.LastWake; wake.Client.IsValid() && wake.At.After(use.At) {
			use = record.Use{At: wake.At, Client: wake.Client}
		}
		if whole.LastUse = use.At; use.Client.IsValid() {
			whole.LastClient = new(directory.find(ctx, use.Client, r.Namespace))
		}
		for _, s := range r.Status.Services {
			row := whole.of(s)
			listing.Services = append(listing.Services, row)
			if whole.Targets = append(whole.Targets, row.Targets...); !whole.Together {
				listing.Folded = append(listing.Folded, row)
			}
		}
		if whole.Together {
			whole.Name.Name, whole.Targets = "namespace/"+r.Namespace, slices.Compact(slices.Sorted(slices.Values(whole.Targets)))
		}
		if whole.Together || len(r.Status.Services) == 0 {
			listing.Folded = append(listing.Folded, whole)
		}
	}
	err = c.addUnrecorded(ctx, namespace, &listing)
	for _, rows := range [][]Status{listing.Services, listing.Folded} {
		slices.SortFunc(rows, func(a, b Status) int { return a.Compare(b.Name) })
	}
	return listing, err
}

// addUnrecorded adds the Services that have our annotations, and that no controller has looked at.
func (c *Client) addUnrecorded(ctx context.Context, namespace string, listing *Listing) error {
	recorded := map[rules.Name]bool{}
	for _, row := range listing.Services {
		recorded[row.Name] = true
	}
	_, err := c.api.List(ctx, cluster.Services, namespace, func(o metav1.Object) {
		name := rules.Name{Namespace: o.GetNamespace(), Name: o.GetName()}
		if recorded[name] || !annotation.Any(o.GetAnnotations()) {
			return
		}
		const reason = "no controller has written its SleepGroup yet"
		row := Status{Name: name, State: StateOf(record.Awake), Targets: []string{}, Reason: reason, WhyAwake: reason}
		if state := annotation.Parse(o.GetAnnotations()).State; state.Idled() {
			row.State, row.IdledAt, row.WhyAwake = StateOf(record.Asleep), state.IdledAt, ""
		}
		listing.Services, listing.Folded = append(listing.Services, row), append(listing.Folded, row)
	})
	return err
}

// rowOf describes a whole group. Anyone who may write the record can have put control characters in its text.
func rowOf(r *record.SleepGroup) Status {
	savings := r.Status.Savings
	row := Status{
		Name: rules.Name{Namespace: r.Namespace, Name: r.Name}, Group: r.Name, State: StateOf(r.Spec.Phase), IdledAt: r.Spec.IdledAt,
		Targets: lines(r.Status.OtherWorkloads), Reason: record.Line(r.Status.Reason), Together: r.Status.Together, Observed: savings.Observed,
		Window: r.Status.Window.InZone(), AsleepSeconds: savings.End(time.Now()).AsleepSeconds, Wakes: savings.Wakes,
		MilliCPU: r.Status.Frees.MilliCPU, MemoryBytes: r.Status.Frees.MemoryBytes,
	}
	for _, b := range r.Status.Blockers {
		row.Blockers = append(row.Blockers, record.Blocker{
			Reason: record.Reason(record.Line(string(b.Reason))), Service: record.Line(b.Service), Message: record.Line(b.Message), Remedy: record.Line(b.Remedy),
		})
	}
	if r.Spec.Phase == record.Awake {
		row.WhyAwake = row.Reason
	}
	return row
}

// of returns the row of one of a group's Services.
func (row Status) of(s record.Service) Status {
	row.Name.Name, row.Targets, row.MilliCPU, row.MemoryBytes = record.Line(s.Name), lines(s.Targets), s.Frees.MilliCPU, s.Frees.MemoryBytes
	if s.Down && row.State != StateOf(record.Down) {
		row.State, row.IdledAt, row.Reason, row.WhyAwake, row.Blockers = StateOf(record.Down), time.Time{}, "", "", nil
	}
	return row
}

func lines(texts []string) []string {
	safe := []string{}
	for _, text := range texts {
		safe = append(safe, record.Line(text))
	}
	return safe
}
