package lifecycle

import (
	"encoding/json"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A State is where a Service stands. It follows from the objects alone, so that the controller and the
// command line agree on it.
type State string

// The states.
const (
	Awake State = "awake"
	// Settling is a Service that is to sleep, once every node holds its connections.
	Settling State = "settling"
	Asleep   State = "asleep"
	// Waking is a Service whose connections are held until it has a ready endpoint.
	Waking State = "waking"
	// Down is a Service that something else has scaled to zero. A connection wakes it.
	Down State = "down"
)

func (s *service) state() State {
	switch stored := s.stored; {
	case stored.Asleep():
		return Asleep
	case stored.Idled() && stored.Phase == annotation.Waking:
		return Waking
	case stored.Phase != annotation.NoPhase && stored.Phase != annotation.Waking:
		return Settling
	case s.atZero:
		return Down
	}
	return Awake
}

// owesReplicas reports whether a wake has let the connections go, and has yet to scale some workload up.
func (s *service) owesReplicas() bool {
	return !s.stored.Idled() && s.stored.Phase == annotation.Waking
}

// hasSleepState reports whether anything of a sleep has yet to be undone.
func (s *service) hasSleepState() bool { return s.stored.Idled() || s.owesReplicas() }

// A transition is a change to what is stored on a Service.
type transition map[string]string

// toPhase changes only the phase.
func toPhase(phase annotation.Phase) transition {
	return transition{annotation.PhaseKey: string(phase)}
}

// withoutRequest takes back a request to sleep. With no phase, what it interrupted would never be finished.
func (s *service) withoutRequest() transition {
	if s.stored.Idled() || len(s.stored.Targets) > 0 && !s.atZero {
		return toPhase(annotation.Waking)
	}
	return toPhase(annotation.NoPhase)
}

// toSettling begins a sleep. From here on every node holds new connections.
func toSettling(phase annotation.Phase, at time.Time, counts []annotation.Target) transition {
	t := toPhase(phase).withCounts(counts)
	t[annotation.AwakeUntil] = ""
	t[annotation.IdledAt] = at.UTC().Format(time.RFC3339)
	return t
}

// toAwake ends a sleep. The counts that are still owed stay, with the phase waking.
func (d *decider) toAwake(s *service, owed []annotation.Target) transition {
	t := toPhase(annotation.NoPhase)
	if len(owed) > 0 {
		t = toPhase(annotation.Waking)
	}
	t[annotation.IdledAt] = ""
	t[annotation.OpenShiftIdledAt] = ""
	t[annotation.OpenShiftTargets] = ""
	return s.withFailure(t.withCounts(owed).withSavings(d.savingsAtWake(s)))
}

func (t transition) withCounts(counts []annotation.Target) transition {
	t[annotation.UnidleTargets] = ""
	if len(counts) > 0 {
		text, _ := json.Marshal(counts) // it has nothing that can fail
		t[annotation.UnidleTargets] = string(text)
	}
	return t
}

// move is the one way to change a Service. It reports whether the Service is there already.
func (d *decider) move(s *service, t transition, a Action) (arrived bool) {
	changes := map[string]string{}
	for key, value := range t {
		if old, has := s.Annotations[key]; old != value || has && value == "" {
			changes[key] = value
		}
	}
	if len(changes) == 0 {
		return true
	}
	a.service = s.Name
	a.Request = Annotate{Service: s.Name, Version: s.ResourceVersion, Changes: changes}
	d.do(a)
	return false
}
