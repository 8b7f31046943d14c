package request

import (
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wakeproxy/wakeproxy/internal/clock"
)

const (
	// cacheWait is how long the objects may take to show a write, before it is made again.
	cacheWait = time.Second

	// The pause after a failure doubles up to usualRetry. It then grows with the time for which the request has failed.
	firstRetry       = 5 * time.Millisecond
	usualRetry       = 5 * time.Second
	longestWakeRetry = 15 * time.Second
	longestRetry     = 5 * time.Minute

	// A write that is needed again within undoTime has been undone. After undoLimit such writes it is left undone
	// for firstTruce, and each further time for twice as long.
	undoTime     = time.Minute
	undoLimit    = 3
	firstTruce   = time.Minute
	longestTruce = time.Hour
)

// A Tracker paces the requests of one group. Each decision offers it all that are wanted, and it admits those
// that are due. So it owns every retry. Its zero value is ready for use.
type Tracker struct{ attempts map[subject]*attempt }

// An attempt is the last request about a subject that has ended.
type attempt struct {
	version  string
	content  digest
	priority Priority
	running  bool
	ended    time.Time
	// failures counts those in a row, since failingSince. err is the last, unless that was only outdated.
	failures     int
	failingSince time.Time
	err          error
	// written is the content of the last write that succeeded, and repeats counts how often that was written in a row.
	written   digest
	writtenAt time.Time
	repeats   int
	// truce is the length of the last pause in a fight, and fight says which write was undone.
	truce     time.Duration
	truceEnds time.Time
	fight     error
}

// Admit reports whether to send an action now. If not, the clock or a result brings another decision.
func (t *Tracker) Admit(a Action, c *clock.Clock) bool {
	id := a.identity()
	last := t.attempts[id.subject]
	if last == nil {
		last = &attempt{}
		if t.attempts == nil {
			t.attempts = map[subject]*attempt{}
		}
		t.attempts[id.subject] = last
	}
	if last.running || c.Before(last.retryAt(id, a.Priority)) {
		return false
	}
	if id.restorative && id.content == last.written && last.repeats >= undoLimit && c.Now.Sub(last.writtenAt) < undoTime {
		last.repeats = 0
		last.truce = min(max(2*last.truce, firstTruce), longestTruce)
		last.truceEnds = c.Now.Add(last.truce)
		last.fight = fmt.Errorf("%s is undone again and again", a.Request)
	}
	// A wake must be able to take back what a sleep has written.
	last.running = id.content != last.written || !c.Before(last.truceEnds)
	return last.running
}

func (a *attempt) retryAt(next identity, priority Priority) time.Time {
	switch {
	case a.err != nil && (next.content != a.content || priority < a.priority):
		return a.ended
	case a.err != nil && priority > ForWake && IsRejection(a.err):
		return a.ended.Add(a.longestPause())
	case a.err != nil || a.failures > 0 && next.version == a.version:
		return a.ended.Add(min(firstRetry<<min(a.failures-1, 20), a.longestPause()))
	case next.version == a.version && next.content == a.content && !next.subject.read:
		return a.ended.Add(cacheWait)
	}
	return a.ended
}

func (a *attempt) longestPause() time.Duration {
	pause := max(usualRetry, a.ended.Sub(a.failingSince)/2)
	if a.priority <= ForWake {
		return min(pause, longestWakeRetry)
	}
	return min(pause, longestRetry)
}

// IsRejection reports whether the API server will give the same answer until a person changes something.
func IsRejection(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err) || apierrors.IsNotFound(err)
}

// Ended takes the result of an action that was admitted.
func (t *Tracker) Ended(r Result, now time.Time) {
	id := r.identity()
	a := t.attempts[id.subject]
	if a == nil {
		return
	}
	a.running = false
	if errors.Is(r.Err, ErrWithdrawn) {
		return
	}
	a.version, a.content, a.priority, a.ended, a.err = id.version, id.content, r.Priority, now, nil
	if r.Failed() {
		a.err = r.Err
	}
	if r.Err != nil {
		if a.failures++; a.failures == 1 {
			a.failingSince = now
		}
		return
	}
	if id.content != a.written || now.Sub(a.writtenAt) >= undoTime {
		a.repeats = 0
	}
	a.failures, a.written, a.writtenAt = 0, id.content, now
	if id.restorative {
		a.repeats++
	}
}

// Failure returns the error of the last request with this one's subject and content, if that has ended since a time.
func (t *Tracker) Failure(r Request, since time.Time) error {
	id := r.identity()
	if a := t.attempts[id.subject]; a != nil && a.content == id.content && !a.ended.Before(since) {
		return a.err
	}
	return nil
}

// Running reports whether a request with this one's subject has yet to end.
func (t *Tracker) Running(r Request) bool {
	a := t.attempts[r.identity().subject]
	return a != nil && a.running
}

// Review forgets old attempts. It says which write is being left undone, or returns nil.
func (t *Tracker) Review(c *clock.Clock) (fight error) {
	for about, a := range t.attempts {
		if c.Before(a.truceEnds) && (fight == nil || a.fight.Error() < fight.Error()) {
			fight = a.fight
		}
		keep := undoTime
		if a.failures > 0 || a.truce > 0 {
			keep = 2*longestRetry + a.truce
		}
		if !a.running && c.Now.Sub(clock.Later(a.ended, a.truceEnds)) > keep {
			delete(t.attempts, about)
		}
	}
	return fight
}
