// Package clock gives a decision its time, and learns from the decision's questions when the next one is due.
package clock

import "time"

// A Clock stands still for one decision.
type Clock struct {
	Now time.Time
	// Again is the earliest time that the decision waits for, or zero.
	Again time.Time
}

// Before reports whether it is earlier than a time, and if so has the next decision made by then.
func (c *Clock) Before(t time.Time) bool {
	if !c.Now.Before(t) {
		return false
	}
	if c.Again.IsZero() || t.Before(c.Again) {
		c.Again = t
	}
	return true
}

// Within is Before, for the end of a period that began at a time.
func (c *Clock) Within(period time.Duration, since time.Time) bool {
	return c.Before(since.Add(period))
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
