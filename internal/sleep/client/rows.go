package client

import (
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/rules"
)

// This file turns records into what status prints. Anyone who may write a record can have put control characters in its text.

// A State is a record's phase, in lower case.
type State string

// StateOf converts a phase.
func StateOf(phase record.Phase) State { return State(strings.ToLower(record.Line(string(phase)))) }

const whyDown = "something else has scaled it to zero"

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
	Warnings []record.Warning `json:"warnings,omitempty"`
	Settings []record.Setting `json:"settings,omitempty"`
	// History has the last sleeps and wakes, with the latest first.
	History []Change `json:"history,omitempty"`
	// Together is set for a member of a unit, and Observed if the sleeps below are those that it would have had.
	Together bool `json:"together,omitempty"`
	Observed bool `json:"observed,omitempty"`
	// Window is the one that is open, or else the next.
	Window        annotation.Window `json:"window,omitzero"`
	AsleepSeconds int64             `json:"asleepSeconds"`
	Wakes         int64             `json:"wakes"`
	// Resources are the pods that a sleep frees, with their requests.
	record.Resources
}

// A Change is the start of a sleep or of a wake.
type Change struct {
	At time.Time `json:"at"`
	// State is asleep or waking.
	State State `json:"state"`
	// Cause completes "because". It is "" for a sleep that another tool or an earlier release has begun.
	Cause   string `json:"cause,omitempty"`
	Service string `json:"service,omitempty"`
	record.Connection
}

// A Group is the status of all that sleeps as one. Its name is that of its record, or namespace/NAME for a namespace.
type Group struct {
	Status
	Services []Status
	// OtherWorkloads sleep with it, and serve none of its Services.
	OtherWorkloads []string
}

// Rows returns one for each Service or, if it has none, its own.
func (g *Group) Rows() []Status {
	if len(g.Services) == 0 {
		return []Status{g.Status}
	}
	return g.Services
}

// UnitPrefix begins the name of a whole namespace, in what status prints and in what a person types.
const UnitPrefix = "namespace/"

func groupOf(r *record.SleepGroup) *Group {
	status := &r.Status
	g := &Group{OtherWorkloads: lines(status.OtherWorkloads), Status: Status{
		Name: rules.Name{Namespace: r.Namespace, Name: r.Name}, Group: r.Name, State: StateOf(r.Spec.Phase), IdledAt: r.Spec.IdledAt,
		Reason: record.Line(status.Reason), History: historyOf(r), Together: status.Together, Observed: status.Savings.Observed,
		Window: status.Window.InZone(), AsleepSeconds: status.Savings.End(time.Now()).AsleepSeconds, Wakes: status.Savings.Wakes, Resources: status.Frees,
	}}
	for _, b := range status.Blockers {
		g.Blockers = append(g.Blockers, cleaned(b))
	}
	for _, w := range status.Warnings {
		g.Warnings = append(g.Warnings, record.Warning(cleaned(record.Blocker(w))))
	}
	for _, s := range status.Settings {
		g.Settings = append(g.Settings, record.Setting{Name: record.Line(s.Name), Value: record.Line(s.Value), From: record.Line(s.From)})
	}
	if r.Spec.Phase == record.Awake {
		g.WhyAwake = g.Reason
	} else if r.Spec.Phase == record.Down && g.Reason == "" {
		g.Reason = whyDown
	}
	g.noteLastUse(status)
	targets := g.OtherWorkloads
	for _, s := range status.Services {
		row := g.rowOf(s)
		g.Services, targets = append(g.Services, row), slices.Concat(targets, row.Targets)
	}
	slices.Sort(targets)
	if g.Targets = slices.Compact(targets); g.Together || r.Name == annotation.UnitName {
		g.Name.Name = UnitPrefix + r.Namespace
	}
	return g
}

// noteLastUse counts a wake by a client as a use.
func (g *Group) noteLastUse(status *record.Status) {
	at, client := status.LastUse.At, User{Address: status.LastUse.Client}
	wake := status.LastWake
	if wake.Client.IsValid() && wake.At.After(at) {
		at, client = wake.At, User{Address: wake.Client, Pod: record.Line(wake.Pod)}
	}
	if g.LastUse = at; client.Address.IsValid() {
		client.Address = client.Address.WithZone("") // a zone is free text
		g.LastClient = &client
	}
}

// rowOf returns the row of one of the group's Services. It shares the group's LastClient.
func (g *Group) rowOf(s record.Service) Status {
	row := g.Status
	row.Name.Name, row.Targets, row.Resources = record.Line(s.Name), lines(s.Targets), s.Frees
	if s.Down && row.State != StateOf(record.Down) {
		row.State, row.IdledAt, row.Reason, row.WhyAwake, row.Blockers = StateOf(record.Down), time.Time{}, whyDown, "", nil
	}
	return row
}

func historyOf(r *record.SleepGroup) (history []Change) {
	if r.Spec.Phase == record.Asleep {
		history = append(history, Change{At: r.Spec.IdledAt, State: StateOf(record.Asleep), Cause: record.Line(r.Status.SleepCause)})
	}
	for _, wake := range append([]record.Wake{r.Status.LastWake}, r.Status.EarlierWakes...) {
		if !wake.At.IsZero() {
			connection := record.Connection{Client: wake.Client.WithZone(""), Pod: record.Line(wake.Pod), Port: record.Line(wake.Port)}
			history = append(history, Change{wake.At, StateOf(record.Waking), record.Line(wake.Cause), record.Line(wake.Service), connection})
		}
		if !wake.IdledAt.IsZero() {
			history = append(history, Change{At: wake.IdledAt, State: StateOf(record.Asleep), Cause: record.Line(wake.SleepCause)})
		}
	}
	return history
}

// unrecordedGroupOf is for a Service that has our annotations, and that no controller has looked at.
func unrecordedGroupOf(service metav1.Object) *Group {
	const reason = "no controller has written its SleepGroup yet"
	row := Status{Name: rules.Name{Namespace: service.GetNamespace(), Name: service.GetName()}, State: StateOf(record.Awake), Targets: []string{}, Reason: reason, WhyAwake: reason}
	if state := annotation.Parse(service.GetAnnotations()).State; state.Idled() {
		row.State, row.IdledAt, row.WhyAwake = StateOf(record.Asleep), state.IdledAt, ""
	}
	return &Group{Status: row, Services: []Status{row}}
}

func cleaned(b record.Blocker) record.Blocker {
	return record.Blocker{Reason: record.Reason(record.Line(string(b.Reason))), Service: record.Line(b.Service), Message: record.Line(b.Message), Remedy: record.Line(b.Remedy)}
}

func lines(texts []string) []string {
	safe := []string{}
	for _, text := range texts {
		safe = append(safe, record.Line(text))
	}
	return safe
}
