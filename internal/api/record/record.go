// Package record is the custom resource SleepGroup, in which the controller stores the state of one group of
// Services. It is a stored format. Anyone who may write one can put anything in it, so no reader may trust it.
package record

import (
	"encoding/json"
	"net/netip"
	"strings"
	"time"
	"unicode"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// Resource and Kind are those of deploy/controller/crd.yaml.
var (
	Resource = schema.GroupVersionResource{Group: "wakeproxy.io", Version: "v1", Resource: "sleepgroups"}
	Kind     = Resource.GroupVersion().WithKind("SleepGroup")
)

// A SleepGroup has the name of one of the group's Services or, for a whole namespace, annotation.UnitName.
type SleepGroup struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status"`
}

// Spec has all that a wake needs, because a restore from a backup drops Status.
type Spec struct {
	Phase Phase `json:"phase"`
	// IdledAt is when the present sleep began. It is zero in the phases Awake and Down.
	IdledAt time.Time `json:"idledAt,omitzero"`
	// Forced is set while a sleep that was asked for by hand settles.
	Forced bool `json:"forced,omitempty"`
	// Stopping is set while a request to scale down may be on its way to the API server. A wake must outdate it.
	// The controller that has begun a sleep leaves it out while that settles, so every other reader must assume it then.
	Stopping bool `json:"stopping,omitempty"`
	// IdledByOthers is set if OpenShift's tools began the present sleep.
	IdledByOthers bool `json:"idledByOthers,omitempty"`
	// Restore has the workloads that a wake scales up, with their counts.
	Restore []annotation.Target `json:"restore,omitempty"`
	// ScaledDownByOthers has the workloads that only a connection to their own Service brings back.
	ScaledDownByOthers []annotation.Target `json:"scaledDownByOthers,omitempty"`
	// Revisions has a digest of each workload's pod template as the sleep began, as under Deployment.apps/web.
	// After the wake it has those that were replaced, until the new template has had a ready pod.
	Revisions map[string]string `json:"revisions,omitempty"`
}

// Permits reports whether the workloads may be scaled down for the sleep that began at a time.
func (s Spec) Permits(idledAt time.Time) bool {
	return s.Phase == Settling && s.IdledAt.Equal(idledAt)
}

// A Phase is a state of a group.
type Phase string

// The phases.
const (
	Awake Phase = "Awake"
	// Settling waits for every node to hold the group's connections, and then scales the workloads down.
	Settling Phase = "Settling"
	Asleep   Phase = "Asleep"
	// Waking scales the workloads up, and waits for ready endpoints.
	Waking Phase = "Waking"
	// Down is a group that something else has scaled to zero. A connection wakes it.
	Down Phase = "Down"
)

// Status is for people. The controller decides nothing by it.
type Status struct {
	// Conditions has the types Awake and Asleep, for kubectl wait.
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Reason is one line that says why the group is in its phase.
	Reason string `json:"reason,omitempty"`
	// Blockers are the reasons to stay awake, with the weightiest first. A group that is awake has at least one.
	Blockers []Blocker `json:"blockers,omitempty"`
	// Warnings say what does not happen as the group's owner has asked, and yet does not keep the group awake.
	Warnings []Warning `json:"warnings,omitempty"`
	Services []Service `json:"services,omitempty"`
	// Settings are the annotations that are in force, in order of name.
	Settings []Setting `json:"settings,omitempty"`
	// Together is set if the group is a whole namespace.
	Together bool `json:"together,omitempty"`
	// OtherWorkloads sleep with a unit, and serve none of its Services.
	OtherWorkloads []string `json:"otherWorkloads,omitempty"`
	// Window is the one that is open, or else the next.
	Window   Window `json:"window,omitzero"`
	LastUse  Use    `json:"lastUse,omitzero"`
	LastWake Wake   `json:"lastWake,omitzero"`
	// EarlierWakes has up to MaxEarlierWakes of those before LastWake, with the latest first.
	EarlierWakes []Wake `json:"earlierWakes,omitempty"`
	// SleepCause is that of the present sleep. It completes "because", as in "it was asked to sleep".
	SleepCause string `json:"sleepCause,omitempty"`
	// LastRefusal is why the last sleep was refused or called off. The next sleep removes it.
	LastRefusal Refusal            `json:"lastRefusal,omitzero"`
	Savings     annotation.Savings `json:"savings"`
	// Frees is what does not run while the group sleeps.
	Frees Resources `json:"frees"`
}

// A Blocker is one reason to stay awake.
type Blocker struct {
	Reason Reason `json:"reason"`
	// Service is the one that the message is about, or "" for the whole group.
	Service string `json:"service,omitempty"`
	Message string `json:"message"`
	// Remedy is what would let the group sleep, or "" if time will.
	Remedy string `json:"remedy,omitempty"`
}

// A Reason names a kind of Blocker, in CamelCase.
type Reason string

func (b Blocker) String() string { return strings.TrimSuffix(b.Message+"; "+b.Remedy, "; ") }

// A Warning has the fields of a Blocker.
type Warning Blocker

func (w Warning) String() string { return Blocker(w).String() }

// A Setting is one annotation, without our prefix.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
	// From says where it stands, as in "Service web" or "the Namespace".
	From string `json:"from"`
}

// A Service is one of a group.
type Service struct {
	Name string `json:"name"`
	// Targets are its workloads, such as deployment/web.
	Targets []string `json:"targets,omitempty"`
	// Down is set if something else has scaled its workloads to zero.
	Down bool `json:"down,omitempty"`
	// Frees is its share of the group's. A workload counts for one Service.
	Frees Resources `json:"frees,omitzero"`
}

// Resources are some pods, and what they request.
type Resources struct {
	Pods        int64 `json:"pods"`
	MilliCPU    int64 `json:"milliCPU"`
	MemoryBytes int64 `json:"memoryBytes"`
}

// Plus adds a multiple of other resources.
func (r Resources) Plus(other Resources, times int32) Resources {
	n := int64(times)
	return Resources{r.Pods + n*other.Pods, r.MilliCPU + n*other.MilliCPU, r.MemoryBytes + n*other.MemoryBytes}
}

// A Window is a stretch of time in which a group is kept awake.
type Window struct {
	annotation.Window
	// Zone is the name of the time zone in which it was given.
	Zone string `json:"zone"`
}

// InZone returns the window with the names of its zone, which JSON does not keep.
func (w Window) InZone() annotation.Window {
	if zone, err := time.LoadLocation(w.Zone); err == nil && !w.Opens.IsZero() {
		return annotation.Window{Opens: w.Opens.In(zone), Closes: w.Closes.In(zone)}
	}
	return w.Window
}

// A Use is one time that a Service was used.
type Use struct {
	At   time.Time `json:"at"`
	Node string    `json:"node,omitempty"`
	// Client is invalid if it is not known.
	Client netip.Addr `json:"client,omitzero"`
}

// A Wake is the start of one.
type Wake struct {
	At time.Time `json:"at"`
	// Cause completes "because", as in "a connection is waiting".
	Cause string `json:"cause"`
	// Service is the one that was asked for, or "" if the whole group was.
	Service string `json:"service,omitempty"`
	Connection
	// IdledAt and SleepCause are those of the sleep that it ended. IdledAt is zero if it ended none.
	IdledAt    time.Time `json:"idledAt,omitzero"`
	SleepCause string    `json:"sleepCause,omitempty"`
	// Shortfall says which workload was given fewer replicas than it slept with.
	Shortfall string `json:"shortfall,omitempty"`
}

// MaxEarlierWakes keeps a record small, as each change writes all of it.
const MaxEarlierWakes = 9

// A Connection is one that has waited for a wake. What is not known of it is zero.
type Connection struct {
	Client netip.Addr `json:"client,omitzero"`
	// Pod had the client's address, as namespace/name.
	Pod string `json:"pod,omitempty"`
	// Port is the one that the client dialled, as 80/tcp.
	Port string `json:"port,omitempty"`
}

// A Refusal is a sleep that did not come about.
type Refusal struct {
	At      time.Time `json:"at"`
	Message string    `json:"message"`
}

// Encode returns the JSON of a record or of a part of one.
func Encode[T SleepGroup | Status](value *T) []byte {
	text, _ := json.Marshal(value) // every time in it has come from a clock, or from JSON
	return text
}

// Time returns a time as a record has it.
func Time(t time.Time) time.Time { return t.UTC().Truncate(time.Second) }

// maxLine is the length of an Event's message.
const maxLine = 1024

// Line makes text from outside fit for a terminal, a log or an Event: one line, with no control character.
func Line(text string) string {
	line := strings.Join(strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }), " ")
	return strings.ToValidUTF8(line[:min(len(line), maxLine)], "")
}
