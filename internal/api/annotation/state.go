package annotation

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

// statusPrefix is for annotations that must do no harm where they are not known. An older controller leaves awake a
// Service with an unknown annotation of the usual prefix, and operators copy annotations from one object to another.
const statusPrefix = "status." + prefix

// The annotations that hold state.
const (
	IdledAt       = prefix + "idled-at"
	UnidleTargets = prefix + "unidle-targets"
	PhaseKey      = prefix + "phase"
	AwakeUntil    = prefix + "awake-until"
	HoldChosen    = prefix + "hold-chosen"
	// ReadinessProbes is written only where the owner asks for Release by probe.
	ReadinessProbes = prefix + "readiness-probes"
	// WakeFailed is written only where nodes answer HTTP.
	WakeFailed = prefix + "wake-failed"
	// PodListKey is written only where a group that is no unit needs a PodList.
	PodListKey = prefix + "pod-list"
	// Inherited has the Service's Defaults. Agents may not read a Namespace, so the controller writes them here.
	Inherited  = prefix + "inherited"
	SavingsKey = statusPrefix + "savings"
	// Workloads has the owners of the Service's pods, where a pod template alone does not show them.
	Workloads = statusPrefix + "workloads"

	OpenShiftIdledAt = "idling.alpha.openshift.io/idled-at"
	OpenShiftTargets = "idling.alpha.openshift.io/unidle-targets"
)

// StateKeys are all of those.
var StateKeys = []string{IdledAt, UnidleTargets, PhaseKey, AwakeUntil, HoldChosen, ReadinessProbes, WakeFailed, PodListKey, Inherited, SavingsKey, Workloads, OpenShiftIdledAt, OpenShiftTargets}

// State is where a Service stands between awake and asleep.
type State struct {
	// IdledAt is when it was put to sleep, or zero.
	IdledAt time.Time
	// Own is set if wakeproxy, and not OpenShift's tools, wrote IdledAt.
	Own bool
	// Targets are the workloads to wake, with the counts that they had.
	Targets []Target
	Phase   Phase
	// AwakeUntil is a time before which it does not sleep by itself.
	AwakeUntil time.Time
	Savings    Savings
	// WakeFailed is set from a wake that ran out of time, or a sleep that began with no ready pod, until one is ready.
	WakeFailed bool
}

// Idled reports whether the Service is asleep, or on its way there or back.
func (s State) Idled() bool { return !s.IdledAt.IsZero() }

// Asleep reports whether the Service has finished going to sleep, and has not begun to wake.
func (s State) Asleep() bool { return s.Idled() && s.Phase == NoPhase }

// Forced reports whether the Service is held for a sleep that was asked for by hand.
func (s State) Forced() bool { return s.Own && s.Phase == Forced }

// AwaitsNodes reports whether a sleep waits for the nodes to confirm that they hold the Service.
func (s State) AwaitsNodes() bool { return s.Own && (s.Phase == Settling || s.Phase == Forced) }

// A Phase is a step that the controller has yet to finish.
type Phase string

// The phases.
const (
	// NoPhase is that of a Service that is plainly awake or asleep.
	NoPhase Phase = ""
	// Requested is set by hand on a Service that is awake, to have it put to sleep.
	Requested Phase = "requested"
	// Settling waits for every node to hold the Service, and to confirm that it is still unused.
	Settling Phase = "settling"
	// Forced follows Requested. It waits for the nodes to hold, and sleeps even if in use.
	Forced Phase = "forced"
	// Waking waits for a ready endpoint or, once IdledAt has gone, for the rest of Targets to be scaled up.
	Waking Phase = "waking"
)

func (s *State) set(key, value string) (err error) {
	switch key {
	case IdledAt, OpenShiftIdledAt, AwakeUntil:
		at, err := time.Parse(time.RFC3339, value)
		if err != nil || !CanStore(at) {
			return errors.New("want a time such as 2026-01-02T15:04:05Z")
		}
		if key == AwakeUntil {
			s.AwakeUntil = at
		} else {
			s.IdledAt = at
			s.Own = key == IdledAt
		}
	case UnidleTargets, OpenShiftTargets:
		var targets []Target
		if err := json.Unmarshal([]byte(value), &targets); err != nil || len(targets) > MaxListLength || slices.ContainsFunc(targets, Target.Malformed) {
			return errors.New(`want a list such as [{"kind":"Deployment","name":"web","group":"apps","replicas":3}]`)
		}
		s.Targets = targets
	case PhaseKey:
		if !slices.Contains([]Phase{Requested, Settling, Forced, Waking}, Phase(value)) {
			return errors.New("want requested, settling, forced or waking")
		}
		s.Phase = Phase(value)
	case WakeFailed:
		s.WakeFailed, err = boolean(value, false)
	case SavingsKey:
		s.Savings, err = parseSavings(value)
	}
	return err
}

// CanStore reports whether an annotation, an Event and a record could carry a time, and one just after it.
func CanStore(at time.Time) bool { return 1971 <= at.Year() && at.Year() <= 9000 }

// A Target is a workload in the Service's namespace. Its JSON is OpenShift's.
type Target struct {
	Kind     string `json:"kind"`
	Name     string `json:"name"`
	Group    string `json:"group"`
	Replicas int32  `json:"replicas"`
}

// Malformed reports whether no workload can have that name or count.
func (t Target) Malformed() bool {
	return !isLabel(strings.ToLower(t.Kind)) || len(validation.IsDNS1123Subdomain(t.Name)) > 0 ||
		t.Group != "" && len(validation.IsDNS1123Subdomain(t.Group)) > 0 || t.Replicas < 0
}

// EncodeTargets returns the value of the annotation UnidleTargets, which is "" for none.
func EncodeTargets(targets []Target) string {
	if len(targets) == 0 {
		return ""
	}
	text, _ := json.Marshal(targets) // it has nothing that can fail
	return string(text)
}

// EncodeWorkloads returns the value of the annotation Workloads, as in "Rollout.argoproj.io/web for app=web".
func EncodeWorkloads(names []string, selector labels.Set) string {
	if len(names) == 0 {
		return ""
	}
	return strings.TrimSuffix(strings.Join(names[:min(len(names), MaxListLength)], ",")+" for "+selector.String(), " for ")
}

// WorkloadsOf reads that annotation. A value that is bad, or is for another selector, counts as none.
func WorkloadsOf(s *corev1.Service) []Target {
	names, selector, _ := strings.Cut(s.Annotations[Workloads], " for ")
	if names == "" || selector != labels.Set(s.Spec.Selector).String() {
		return nil
	}
	targets, _ := list(names, parseTarget)
	return targets
}

// parseTarget reads KIND[.GROUP]/NAME.
func parseTarget(text string) (Target, error) {
	var t Target
	t.Kind, t.Name, _ = strings.Cut(text, "/")
	t.Kind, t.Group, _ = strings.Cut(t.Kind, ".")
	if t.Malformed() {
		return t, fmt.Errorf("%.80q is not of the form deployment/web", text)
	}
	return t, nil
}
