package lifecycle

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

// Memory is what passes from one decision to the next. Losing it delays a sleep, repeats an Event or
// starts a time-out again, and forgets the counts of workloads whose Service has gone.
type Memory struct {
	memories map[string]*serviceMemory
	attempts map[subject]attempt
	readings map[Ref]reading
	// slept has each workload that sleeps, in case its Service loses the count.
	slept map[Ref]sleptWorkload
}

// A reading is a workload's count as the API server gave it, and when that came.
type reading struct {
	Count
	at time.Time
}

type serviceMemory struct {
	uid types.UID
	// wake is nil unless one is under way.
	wake *wake
	// awakeUntil is the earliest time to sleep, beyond what the nodes report.
	awakeUntil time.Time

	// phase is the one last seen, and sleepFailure is why a sleep cannot get past it.
	phase        annotation.Phase
	sleepFailure error
	// idledAt is the last that was seen, and since is when it first was.
	idledAt, since time.Time
	// wasAtZero is set once its workloads have been seen at zero in this sleep.
	wasAtZero bool
	// scaledDown is when a sleep last took its pods away. It is zero once their endpoints have gone.
	scaledDown time.Time

	// asked is set if the command Wake is for this Service, and givenUp once a command has failed on it.
	asked, givenUp bool

	// warned has the last message for each reason.
	warned map[Reason]string
}

func copyOf[K comparable, V any](m map[K]V) map[K]V {
	copied := make(map[K]V, len(m))
	maps.Copy(copied, m)
	return copied
}

func (m Memory) clone() Memory {
	c := Memory{memories: copyOf(m.memories), attempts: copyOf(m.attempts), readings: copyOf(m.readings), slept: copyOf(m.slept)}
	for name, original := range c.memories {
		s := *original
		s.warned = copyOf(s.warned)
		if s.wake != nil {
			s.wake = new(*s.wake)
			s.wake.scaled = slices.Clone(s.wake.scaled)
		}
		c.memories[name] = &s
	}
	return c
}

// remember gives each Service its memory, and forgets what has gone.
func (d *decider) remember() {
	maps.DeleteFunc(d.memories, func(name string, m *serviceMemory) bool { return d.byName[name] == nil || d.byName[name].UID != m.uid })
	maps.DeleteFunc(d.attempts, func(_ subject, a attempt) bool { return !a.running && d.now.Sub(a.ended) > time.Minute })
	maps.DeleteFunc(d.readings, func(r Ref, _ reading) bool {
		_, sleeps := d.slept[r]
		return len(d.users[r]) == 0 && !sleeps
	})
	for _, s := range d.services {
		m := d.memories[s.Name]
		if m == nil {
			m = &serviceMemory{uid: s.UID, warned: map[Reason]string{}}
			d.memories[s.Name] = m
		}
		s.memory = m
		if s.stored.Idled() && !s.stored.IdledAt.Equal(m.idledAt) {
			m.idledAt = s.stored.IdledAt
			m.since = d.now
			m.wasAtZero = false
		}
		if !s.ready {
			m.scaledDown = time.Time{}
		}
		if s.stored.Phase != m.phase {
			m.phase = s.stored.Phase
			m.sleepFailure = nil
			if m.phase == annotation.Requested && d.command == NoCommand {
				m.wake = nil // a request to sleep overrules the calls that came before it
			}
		}
	}
}

// readSince returns a workload's count if it has been read at or after a time.
func (d *decider) readSince(r Ref, since time.Time) (Count, bool) {
	last, found := d.readings[r]
	return last.Count, found && !last.at.Before(since)
}
