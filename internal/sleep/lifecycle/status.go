package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

// A PastEvent is one that a controller has written. A request that failed leaves no other trace.
type PastEvent struct {
	Event
	At time.Time
}

// recall gives each Service the last failures that a controller has told of.
func (d *decider) recall(events []PastEvent) {
	for _, e := range slices.SortedFunc(slices.Values(events), func(a, b PastEvent) int { return a.At.Compare(b.At) }) {
		s := d.byName[e.Service]
		if s == nil || s.UID != e.UID {
			continue
		}
		switch e.Reason {
		case WakeFailed, WakeRefused:
			if !e.At.Before(s.stored.IdledAt) {
				s.lastWakeFailure = oneLine(e.Message)
			}
		case SleepRefused, FrontEndCannotWake:
			s.lastSleepFailure = oneLine(e.Message)
		default:
		}
	}
}

// oneLine makes text safe for a terminal. Anyone in the namespace can write an Event, and any node a report.
func oneLine(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }), " ")
}

// failedToWake reports whether a Service is asleep although it was called for.
func (s *service) failedToWake() bool { return s.state() == Asleep && s.lastWakeFailure != "" }

// A Status describes one Service.
type Status struct {
	Name, Version string
	State         State
	// Reason says why it is still awake, settling or waking, or why it could not be woken. Only the command
	// Describe gives it.
	Reason string
	// Held is set if its connections are held whenever it has no endpoints.
	Held bool
	// Paused is set if its workloads are to be left as they are, and Requested if a sleep by hand waits for the controller.
	Paused, Requested bool
	// NeedsWake is set if some workload of it is down, or is about to be, or it still has a placeholder.
	NeedsWake bool
	IdledAt   time.Time
	LastUse   reports.Use
	Targets   []Ref
	// KeptRunning has, for a whole unit, the workloads that its sleep leaves to their operators.
	KeptRunning []Operated
	// InUnit is set for a member of one, and Observed if its sleeps are only recorded.
	InUnit, Observed bool
	// Window is the one that is open, or else the next. It is zero if there is no schedule.
	Window annotation.Window
	// Frees is what does not run while it sleeps. A workload counts for one of its Services.
	Frees Resources
	// Saving is set while that is so or, if it is observed, would be.
	Saving bool
	// TimeAsleep and Wakes are those of all its sleeps, real or observed.
	TimeAsleep time.Duration
	Wakes      int64
	// Progress is that of the command Wake.
	Progress Progress
}

func (d *decider) describe() {
	counted := map[Ref]bool{}
	for _, s := range d.services {
		// A Service inherits nothing if it has only an operator's workload, and its owner should learn why.
		leftOut := d.command == Describe && s.keptByOperator != nil && annotation.ParseWith(nil, d.defaults).TakesPart()
		if !s.annotated() && s.progress == NotAsked && !leftOut {
			continue
		}
		awaitsPods := len(s.placeholders) > 0 && !s.policy.NoTargets
		status := Status{
			Name: s.Name, Version: s.ResourceVersion, State: s.state(), Held: s.policy.Holds(),
			Paused: s.pausedBy != nil, Requested: s.stored.Phase == annotation.Requested,
			NeedsWake: s.hasSleepState() || awaitsPods || s.policy.OptedIn && s.atZero && !s.inUnit(),
			IdledAt:   s.stored.IdledAt, LastUse: d.evidence(s).Last, Targets: s.targets, Progress: s.progress,
			InUnit: s.inUnit(), Observed: s.savings().Observed, Window: s.policy.Awake.Next(d.now),
			Saving: s.state() == Asleep && s.memory.wasAtZero || s.wouldSleep(), TimeAsleep: d.timeAsleep(s), Wakes: s.savings().Wakes,
		}
		if s.policy.Holds() || s.policy.Observe {
			status.Frees = d.frees(s, counted)
		}
		if d.command == Describe {
			status.Reason = oneLine(d.reason(s))
		}
		s.status = status
		d.out.Services = append(d.out.Services, status)
	}
	if d.command == Describe {
		d.out.Unit = d.describeUnit()
	}
}

func (d *decider) reason(s *service) string {
	if s.pausedBy != nil {
		return s.whyPaused().Error()
	}
	switch s.state() {
	case Awake:
		reason := "idle, and waiting for the controller"
		if s.whyAwake != nil {
			reason = s.whyAwake.Error()
		} else if s.wouldSleep() {
			reason = "it is only observed, and would have been asleep since " + s.savings().AsleepSince.Format(time.RFC3339)
		} else if s.lastSleepFailure != "" {
			reason += ", whose last refusal was: " + s.lastSleepFailure
		}
		if !s.ready && len(s.targets) > 0 {
			pods, _ := d.podsOf(s)
			return pods.withTrouble("no endpoint is ready") + "; " + reason
		}
		return reason
	case Settling:
		if s.stored.Phase == annotation.Requested {
			return "it was asked to sleep, and is waiting for the controller"
		}
		return "waiting for every node to hold its connections"
	case Waking:
		pods, _ := d.podsOf(s)
		return pods.withTrouble(d.whyWaking(s).Error())
	case Asleep, Down:
	}
	if s.failedToWake() {
		return "its last wake failed: " + s.lastWakeFailure
	}
	if s.stored.WakeFailed {
		return "it had no ready pod when it was last up, so its probes get 503"
	}
	if err := s.behindFrontEnd(); err != nil {
		return err.Error()
	}
	return ""
}

func (d *decider) whyWaking(s *service) error {
	goals, refused := d.goals(s)
	for _, g := range goals {
		if d.knownAtZero(g.Ref) {
			return fmt.Errorf("%s has not been scaled up to %d", g.Ref, g.replicas)
		}
	}
	switch {
	case refused != nil:
		return refused
	case !s.ready:
		return errors.New("no endpoint is ready yet")
	}
	return errors.New("it is waking")
}
