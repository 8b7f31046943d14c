package annotation

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// The annotations that say how to treat workloads. Each can be on a workload too, and then wins.
const (
	LocalData    = prefix + "local-data"
	CPUThreshold = prefix + "cpu-threshold"
	// CronJobs is not for a Service.
	CronJobs = prefix + "cronjobs"
)

// The marks that the controller leaves on workloads and autoscalers.
const (
	// PausedForSleep tells our pause of a ScaledObject from its owner's.
	PausedForSleep = prefix + "paused-for-sleep"
	// Previous has the old value of a field that the controller has changed, as in {"spec.replicas":3}.
	Previous = statusPrefix + "previous"
	// Fence is written only to change an object's resourceVersion.
	Fence = statusPrefix + "fence"
)

// A Choice is the value of an annotation that has two, or Unset.
type Choice int

// The choices.
const (
	Unset Choice = iota
	No
	Yes
)

// MilliCPU is the value of CPUThreshold. It is 0 if that is not set.
type MilliCPU int64

// NoThreshold has the use of CPU ignored.
const NoThreshold MilliCPU = -1

// Treatment is what one object says of how to treat workloads.
type Treatment struct {
	DiscardsData, SuspendsCronJobs Choice
	CPUThreshold                   MilliCPU
}

// Or takes each setting that t lacks from another Treatment.
func (t Treatment) Or(other Treatment) Treatment {
	return Treatment{cmp.Or(t.DiscardsData, other.DiscardsData), cmp.Or(t.SuspendsCronJobs, other.SuspendsCronJobs), cmp.Or(t.CPUThreshold, other.CPUThreshold)}
}

// Safer is Or, but of two values it takes the one that stops less.
func (t Treatment) Safer(other Treatment) Treatment {
	both := t.Or(other)
	if other.DiscardsData == No {
		both.DiscardsData = No
	}
	if other.CPUThreshold > 0 && (both.CPUThreshold == NoThreshold || other.CPUThreshold < both.CPUThreshold) {
		both.CPUThreshold = other.CPUThreshold
	}
	return both
}

func (t *Treatment) set(key, value string) (err error) {
	switch key {
	case LocalData:
		t.DiscardsData, err = choice(value, "keep", "discard")
	case CronJobs:
		t.SuspendsCronJobs, err = choice(value, "run", "suspend")
	case CPUThreshold:
		t.CPUThreshold, err = parseThreshold(value)
	}
	return err
}

func choice(value, no, yes string) (Choice, error) {
	switch strings.ToLower(value) {
	case no:
		return No, nil
	case yes:
		return Yes, nil
	}
	return Unset, fmt.Errorf("want %s or %s", no, yes)
}

func parseThreshold(value string) (MilliCPU, error) {
	if is(value, "none", "off") {
		return NoThreshold, nil
	}
	// The upper limit catches 250 and 250M, which were meant as 250m.
	cpu, err := resource.ParseQuantity(value)
	if err != nil || cpu.Sign() <= 0 || cpu.CmpInt64(16) > 0 {
		return 0, errors.New("want none, or an amount of CPU such as 250m, up to 16")
	}
	return MilliCPU(cpu.MilliValue()), nil
}

// A WorkloadPolicy is what the annotations of a workload and of its pod template say.
type WorkloadPolicy struct {
	Treatment
	NeverSleeps bool
	Awake       Schedule
	// Read has the owner's annotations that the fields above come from.
	Read map[string]string
	// Unread has the annotations with our prefix that cannot be honoured, in order.
	Unread []Unread
}

// IsAnnotated reports whether the workload has an owner's annotation with our prefix, right or wrong.
func (w *WorkloadPolicy) IsAnnotated() bool { return len(w.Read)+len(w.Unread) > 0 }

// An Unread annotation has a bad value, or means nothing on a workload.
type Unread struct {
	Key, Value string
	Err        error
}

var workloadKeys = []string{IdleAfter, Awake, LocalData, CPUThreshold, CronJobs}

// ParseWorkload takes the annotations of a workload's templates, and last its own. It reads all of them: any that says
// never counts, and the windows add up.
func ParseWorkload(annotations ...map[string]string) (w WorkloadPolicy) {
	for _, some := range annotations {
		for _, key := range slices.Sorted(maps.Keys(NamespaceDefaults(some))) {
			switch err := w.set(key, trim(some[key])); {
			case err != nil && len(w.Unread) < maxErrors:
				w.Unread = append(w.Unread, Unread{key, some[key], err})
			case err == nil && slices.Contains(workloadKeys, key):
				if w.Read == nil {
					w.Read = map[string]string{}
				}
				w.Read[key] = some[key]
			}
		}
	}
	return w
}

func (w *WorkloadPolicy) set(key, value string) (err error) {
	switch {
	case key == Reprobe || key == PausedForSleep:
	case key == IdleAfter && is(value, Never):
		w.NeverSleeps = true
	case key == IdleAfter:
		err = errors.New("a workload can only have never; a duration belongs on its Service or Namespace")
	case key == Awake:
		var windows Schedule
		windows, err = parseSchedule(value)
		w.Awake = append(w.Awake, windows...)
	case slices.Contains(workloadKeys, key):
		err = w.Treatment.set(key, value)
	case known(key):
		err = errors.New("it belongs on a Service or a Namespace, and not on a workload")
	default:
		return Unknown(map[string]string{key: value}, nil)
	}
	if err != nil {
		return badValue(describe(key, true), value, err)
	}
	return nil
}
