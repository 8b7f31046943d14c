// Package check says whether a cluster or a namespace is fit to sleep, from objects that someone else has read. It does
// no I/O, and it must not have reasons of its own for a group to stay awake that the controller could know.
package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/api/record"
)

// A Report is about a cluster, or else about a namespace.
type Report struct {
	Cluster   *Fit      `json:"cluster,omitempty"`
	Namespace *Forecast `json:"namespace,omitempty"`
	// Findings has the problems first.
	Findings []Finding `json:"findings"`
}

// A Level says how much a finding matters.
type Level string

// The levels.
const (
	Problem Level = "problem"
	// Unknown is for a check that could not be made.
	Unknown Level = "unknown"
	Note    Level = "note"
	OK      Level = "ok"
)

// A Finding has a Remedy unless it is OK.
type Finding struct {
	Level Level `json:"level"`
	// Reason names its kind. For a blocker it is the same as in a SleepGroup.
	Reason  record.Reason `json:"reason"`
	Message string        `json:"message"`
	Remedy  string        `json:"remedy,omitempty"`
}

// Count returns the number of findings at a level.
func (r *Report) Count(level Level) (count int) {
	for _, f := range r.Findings {
		if f.Level == level {
			count++
		}
	}
	return count
}

// add takes text that may come from any object.
func (r *Report) add(level Level, reason record.Reason, message, remedy string) {
	r.Findings = append(r.Findings, Finding{level, record.Reason(record.Line(string(reason))), record.Line(message), record.Line(remedy)})
}

// finish puts the findings in order, and keeps one of each.
func (r *Report) finish() *Report {
	seen, order := map[Finding]bool{}, []Level{Problem, Unknown, Note, OK}
	r.Findings = slices.DeleteFunc(append([]Finding{}, r.Findings...), func(f Finding) (repeated bool) {
		repeated, seen[f] = seen[f], true
		return repeated
	})
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return slices.Index(order, a.Level) - slices.Index(order, b.Level) })
	return r
}

// A Read is the answer to one request. An object that does not exist has the zero Value, and no Err.
type Read[T any] struct {
	Value T
	Err   error
}

// couldRead notes what a failed request leaves unknown. It takes what completes "could not check".
func (r *Report) couldRead(err error, what string) bool {
	if err != nil {
		r.add(Unknown, "NotRead", fmt.Sprintf("could not check %s: %v", what, err), "run this with an administrator's rights")
	}
	return err == nil
}

// maxNamed bounds the names in one finding.
const maxNamed = 5

func some(names []string) string {
	if len(names) <= maxNamed {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNamed], ", "), len(names)-maxNamed)
}
