// Package annotation reads the annotations that put a Service to sleep and wake it, and those that say how it
// is served. The agent and the controller both read them here, so that they agree. It must not act on them.
package annotation

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/rules"
)

const prefix = "wakeproxy.io/"

// The annotations that a Service's owner writes.
const (
	IdleAfter     = prefix + "idle-after"
	Unidle        = prefix + "unidle"
	HoldTimeout   = prefix + "hold-timeout"
	Hold          = prefix + "hold"
	Release       = prefix + "release"
	IgnoreSources = prefix + "ignore-sources"
	IgnorePorts   = prefix + "ignore-ports"
	IgnoreSilent  = prefix + "ignore-silent"
	Paused        = prefix + "paused"
	Targets       = prefix + "targets"
	DependsOn     = prefix + "depends-on"
	Placeholder   = prefix + "placeholder"
	Awake         = prefix + "awake"
	Observe       = prefix + "observe"
	ProbePaths    = prefix + "probe-paths"
	ProbeAgents   = prefix + "probe-agents"
	WaitingPage   = prefix + "waiting-page"
	// Together is only for a Namespace.
	Together = prefix + "together"
)

// Never is the value of IdleAfter that keeps a workload up.
const Never = "never"

// Defaults and limits.
const (
	defaultHoldTimeout = 5 * time.Minute
	minIdleAfter       = 10 * time.Second
	maxIdleAfter       = 366 * 24 * time.Hour
	maxHoldTimeout     = time.Hour
	// DefaultIdleAfter is for a Service that is observed or has a weekly window, and has no idle-after.
	DefaultIdleAfter = 10 * time.Minute
	// MaxListLength bounds every list in an annotation.
	MaxListLength = 256
)

// A Policy is what a Service's annotations say. A bad value leaves its field at the default.
type Policy struct {
	Treatment
	// OptedIn is set if the owner asks for connections to be held.
	OptedIn bool
	unidle  bool
	// Observe is set if sleeps are only to be recorded.
	Observe bool
	// NeverSleeps is set if the Service keeps its workloads up.
	NeverSleeps bool
	// Together is set if the Service is a member of its namespace's unit.
	Together bool
	// PodList names the slices that list the pods of the Service's group, whose traffic among themselves is not use.
	// It is "" if there are none.
	PodList string
	// Awake is empty if BadSchedule is set.
	Awake       Schedule
	BadSchedule bool
	// ScheduleAlone is set if the Service has opted in by nothing but a weekly window.
	ScheduleAlone bool
	// IdleAfter is 0 if the Service never sleeps by itself, as when any annotation is bad.
	IdleAfter   time.Duration
	HoldTimeout time.Duration
	// Hold is how TCP is held. OwnerChoseHold is set if that is not the controller's to choose.
	Hold           rules.Hold
	OwnerChoseHold bool
	// AsksForProbing is set if the owner wants nodes to try starting pods themselves. ReleaseOnProbe is set if
	// the nodes are to do so, by Probes and by the pods' ports.
	AsksForProbing, ReleaseOnProbe bool
	Probes                         []Probe
	waitForKubelet                 bool
	Ignore                         []netip.Prefix
	// IgnorePods has Services whose pods are ignored too. One with no name stands for all of its namespace.
	IgnorePods  []rules.Name
	ignorePorts portChoice
	// IgnoreSilent, unless it is 0, is how long an open connection counts as use after its last packet.
	IgnoreSilent time.Duration
	// HealthChecks are the requests that are neither use nor a reason to wake.
	HealthChecks plainhttp.HealthChecks
	WaitingPage  bool
	// Paused is set if the Service is neither to sleep nor to wake, and so is not to be held.
	Paused bool
	// Targets is empty if the Service's selector is to find them.
	Targets []Target
	// NoTargets leaves scaling to others.
	NoTargets bool
	DependsOn []string
	// NoPlaceholder and WantsPlaceholder are both unset if the owner has not chosen.
	NoPlaceholder, WantsPlaceholder bool
	State                           State
	// Errors has one entry for each bad annotation.
	Errors []error
}

// Holds reports whether the Service, unless it is paused, is held when it has no endpoints. One that is
// asleep is held even if its owner has opted out since.
func (p *Policy) Holds() bool { return p.OptedIn || p.State.Idled() }

// AnswersHTTP reports whether the owner wants nodes to answer some requests themselves, which needs the relay.
func (p *Policy) AnswersHTTP() bool { return p.HealthChecks.Any() || p.WaitingPage }

// TakesPart reports whether the Service has opted in, or is observed.
func (p *Policy) TakesPart() bool { return p.OptedIn || p.Observe }

// Default is the policy of a Service with no annotations.
var Default = &Policy{HoldTimeout: defaultHoldTimeout, Hold: rules.Packet}

// Parse reads a Service's annotations, with what it has inherited. It skips those that this version does not
// know, which may be a later one's. The result must not be changed.
func Parse(annotations map[string]string) *Policy {
	return ParseWith(annotations, InheritedBy(annotations))
}

// ParseWith is Parse with other defaults than those that the Service has stored.
func ParseWith(annotations map[string]string, defaults Defaults) *Policy {
	if len(defaults) == 0 && !Any(annotations) {
		return Default
	}
	p := *Default
	for _, key := range knownKeys {
		value, own := annotations[key]
		inherited, hasDefault := defaults[key]
		if !own && !hasDefault {
			continue
		}
		if !own {
			value = inherited
		}
		err := checkPlace(key, value, !own)
		if err == nil {
			err = p.set(key, trim(value))
		}
		if err != nil && len(p.Errors) < maxErrors {
			p.Errors = append(p.Errors, badValue(describe(key, own), value, err))
		}
	}
	isSet := func(key string) bool {
		_, own := annotations[key]
		_, inherited := defaults[key]
		return own || inherited
	}
	// A window that comes once asks for a Service to be up, and does not say that it may sleep ever after.
	if p.Awake.Repeats() && !isSet(IdleAfter) && !isSet(Unidle) {
		p.OptedIn, p.IdleAfter, p.ScheduleAlone = true, DefaultIdleAfter, true
	}
	if p.Observe {
		// To observe must not end the holding of a Service that relies on it.
		_, ownObserve := annotations[Observe]
		_, ownIdleAfter := annotations[IdleAfter]
		p.OptedIn = p.OptedIn && (p.unidle || ownIdleAfter && !ownObserve)
		if p.IdleAfter == 0 && !p.NeverSleeps {
			p.IdleAfter = DefaultIdleAfter
		}
	}
	if len(p.Errors) > 0 {
		p.IdleAfter = 0
	}
	// A bad annotation may be the one that has the probes.
	p.ReleaseOnProbe = p.AsksForProbing && !p.waitForKubelet && len(p.Errors) == 0
	return &p
}

func describe(key string, own bool) string {
	if own {
		return "annotation " + key
	}
	return "the inherited annotation " + key
}

const maxErrors = 10

func (p *Policy) set(key, value string) (err error) {
	switch key {
	case IdleAfter:
		p.NeverSleeps = is(value, Never)
		if p.NeverSleeps {
			return nil
		}
		p.OptedIn = true // even if the value is bad: a Service that is asleep must still wake
		return duration(&p.IdleAfter, value, minIdleAfter, maxIdleAfter)
	case Unidle:
		p.unidle, err = boolean(value, false)
		p.OptedIn = p.OptedIn || p.unidle
	case HoldTimeout:
		return duration(&p.HoldTimeout, value, time.Second, maxHoldTimeout)
	case Hold, HoldChosen:
		hold, ok := map[string]rules.Hold{"relay": rules.Relay, "packet": rules.Packet}[strings.ToLower(value)]
		if !ok {
			return errors.New("want relay or packet")
		}
		if !p.OwnerChoseHold {
			p.Hold = hold
			p.OwnerChoseHold = key == Hold
		}
	case Release:
		if !is(value, "ready", "probe") {
			return errors.New("want ready or probe")
		}
		p.AsksForProbing = is(value, "probe")
	case ReadinessProbes:
		if p.waitForKubelet = value == WaitForKubelet; !p.waitForKubelet {
			p.Probes, err = parseProbes(value)
		}
	case IgnoreSources:
		return p.setIgnoredSources(value)
	case IgnorePorts:
		p.ignorePorts, err = parsePortChoice(value)
	case Awake:
		p.Awake, err = parseSchedule(value)
		p.BadSchedule = err != nil
	case ProbePaths:
		p.HealthChecks.Paths, err = list(value, parseProbePath)
	case ProbeAgents:
		p.HealthChecks.Agents, err = parseProbeAgents(value)
	case WaitingPage:
		p.WaitingPage, err = boolean(value, false)
	case Observe:
		p.Observe, err = boolean(value, false)
	case Together:
		if p.Together, err = boolean(value, false); p.Together {
			p.PodList = UnitName
		}
	case Inherited:
		_, err = decodeDefaults(value)
	case IgnoreSilent:
		return duration(&p.IgnoreSilent, value, minIdleAfter, maxIdleAfter)
	case Paused:
		p.Paused, err = boolean(value, false)
	case Targets:
		p.NoTargets = is(value, "none")
		if !p.NoTargets {
			p.Targets, err = list(value, parseTarget)
			p.NoTargets = err != nil // the selector might find what the owner meant to spare
		}
	case DependsOn:
		p.DependsOn, err = list(strings.ToLower(value), func(name string) (string, error) {
			if !isLabel(name) {
				return "", fmt.Errorf("%.80q is not the name of a Service in this namespace", name)
			}
			return name, nil
		})
	case Placeholder:
		publish, err := boolean(value, true)
		p.NoPlaceholder, p.WantsPlaceholder = !publish, publish && err == nil
		return err
	case LocalData, CPUThreshold, CronJobs:
		return p.Treatment.set(key, value)
	case PodListKey:
		if !IsPodList(value) {
			return errors.New("want the name of a list of pods")
		}
		p.PodList = value
	case Balance, ResetConnections, Weight: // ParseTraffic reads these
	default:
		return p.State.set(key, value)
	}
	return err
}
