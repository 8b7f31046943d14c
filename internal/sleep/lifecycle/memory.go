package lifecycle

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
)

// Memory is what passes from one decision to the next. Losing it delays a sleep, repeats an Event or
// starts a time-out or a back-off again. It forgets the counts that no Service has recorded, and when a pause
// or a rollout with no end time in its status ended: the idle time then goes by the nodes' reports alone.
type Memory struct {
	memories map[string]*serviceMemory
	attempts map[subject]attempt
	readings map[Ref]reading
	// slept has each workload that sleeps, in case its Service loses the count.
	slept      map[Ref]sleptWorkload
	lastCounts map[Ref]lastCount
}

// NewMemory returns an empty one that groups can be taken from and put into.
func NewMemory() Memory { return Memory{}.clone() }

// Take removes and returns what it has of a group's members.
func (m Memory) Take(members []Ref) Memory {
	part := NewMemory()
	for _, r := range members {
		if r.IsService() {
			transfer(part.memories, m.memories, r.Name)
		}
		for kind := range subjectKinds {
			transfer(part.attempts, m.attempts, subject{kind, r})
		}
		transfer(part.readings, m.readings, r)
		transfer(part.slept, m.slept, r)
		transfer(part.lastCounts, m.lastCounts, r)
	}
	return part
}

func transfer[K comparable, V any](to, from map[K]V, key K) {
	if value, found := from[key]; found {
		to[key] = value
		delete(from, key)
	}
}

// Put adds the memory of a group.
func (m Memory) Put(part Memory) {
	maps.Copy(m.memories, part.memories)
	maps.Copy(m.attempts, part.attempts)
	maps.Copy(m.readings, part.readings)
	maps.Copy(m.slept, part.slept)
	maps.Copy(m.lastCounts, part.lastCounts)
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
	// timeoutUntold is set from when a wake runs out of time until an Event has said why.
	timeoutUntold bool
	// unwell is set from then, or from a sleep that finds no ready pod, until it is awake with one.
	unwell bool
	pods   podReading
	// noTargetsSince is zero while it has targets.
	noTargetsSince time.Time

	// watchedSince is when it was first seen to have idle-after. idleSince is the start of its idle time,
	// as far as the nodes do not tell it, and stopped is set while that time does not run.
	watchedSince, idleSince time.Time
	stopped                 bool
	// usedOn has the nodes that last said that it is in use. It is replaced, and never changed.
	usedOn []string
	// undone counts the sleeps in a row that something else has soon undone.
	undone int

	// phase is the one last seen, and sleepFailure is why a sleep cannot get past it.
	phase        annotation.Phase
	sleepFailure error
	// idledAt is the last that was seen, and since is when it first was.
	idledAt, since time.Time
	// settlingVersion is the first that was seen of it while this sleep awaits the nodes, or 0.
	settlingVersion report.ServiceVersion
	// templates is a digest of its targets' pod templates when this sleep began.
	templates uint64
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
	c := Memory{copyOf(m.memories), copyOf(m.attempts), copyOf(m.readings), copyOf(m.slept), copyOf(m.lastCounts)}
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
	maps.DeleteFunc(d.lastCounts, func(r Ref, _ lastCount) bool { return d.workloads[r] == nil || len(d.users[r]) == 0 })
	d.noteCounts()
	for _, s := range d.services {
		if d.memories[s.Name] == nil {
			d.memories[s.Name] = &serviceMemory{uid: s.UID, watchedSince: d.now, warned: map[Reason]string{}}
		}
		s.memory = d.memories[s.Name]
		d.noteState(s)
	}
}

// noteState brings a Service's memory up to date with its objects.
func (d *decider) noteState(s *service) {
	m := s.memory
	if s.stored.Idled() && !s.stored.IdledAt.Equal(m.idledAt) {
		m.idledAt = s.stored.IdledAt
		m.since = d.now
		m.wasAtZero = false
		m.settlingVersion = 0
		m.templates = d.templatesOf(s)
	}
	if !s.ready {
		m.scaledDown = time.Time{}
	}
	if s.ready && !s.stored.Idled() {
		m.unwell = false
	}
	if s.stored.Phase != m.phase {
		m.phase = s.stored.Phase
		m.sleepFailure = nil
		m.settlingVersion = 0
		if m.phase == annotation.Requested && d.command == NoCommand {
			m.wake = nil // a request to sleep overrules the calls that came before it
		}
	}
	switch {
	case s.pausedBy != nil:
		m.wake = nil
		m.settlingVersion = 0
	case s.stored.AwaitsNodes() && m.settlingVersion == 0:
		m.settlingVersion = report.ServiceVersionOf(s.ResourceVersion)
	}
	switch {
	case s.noTargets == nil:
		m.noTargetsSince = time.Time{}
	case m.noTargetsSince.IsZero():
		m.noTargetsSince = d.now
	}
}

// readSince returns a workload's count if it has been read at or after a time.
func (d *decider) readSince(r Ref, since time.Time) (Count, bool) {
	last, found := d.readings[r]
	return last.Count, found && !last.at.Before(since)
}
