// Package report is the format in which a node tells the controller how long each Service has gone
// unused, and calls for pods. Every time in it is an age, so the clocks of nodes and controller need not agree.
package report

import (
	"encoding/json"
	"fmt"
	"time"
)

const (
	// Namespace has one Lease for each node, and nothing else: whoever can write Leases beside a
	// leader's can seize it.
	Namespace = "wakeproxy-nodes"
	// Annotation is where a Lease has its report.
	Annotation = "wakeproxy.io/report"
	// NeedPods is the reason of the Event by which a node calls for a wake. It is OpenShift's.
	NeedPods = "NeedPods"
	// MaxSize keeps a report within what the API server allows for annotations.
	MaxSize = 250_000

	version = 1
)

// A Report is one node's view of the Services that have idle-after.
type Report struct {
	Version int `json:"version"`
	// Interval is how often the node reports.
	Interval Millis `json:"intervalMs"`
	// Services is keyed by namespace/name.
	Services map[string]Service `json:"services"`
}

// Service is one node's view of one Service.
type Service struct {
	// Quiet is how long the node has seen no use. It counts at most from when it began to watch.
	Quiet Millis `json:"quietMs"`
	// Used is set if Quiet counts from a use, and not from when the watch began.
	Used bool `json:"used,omitempty"`
	// IdledAt is the Service's idled-at, in Unix time, for which the node had rules in place before
	// it looked for use.
	IdledAt int64 `json:"idledAt,omitempty"`
	// CannotHold is set if the node would refuse connections to the Service once it sleeps.
	CannotHold bool `json:"cannotHold,omitempty"`
}

// Millis is a duration in milliseconds.
type Millis int64

// MillisOf converts a duration.
func MillisOf(d time.Duration) Millis { return Millis(d.Milliseconds()) }

// Duration converts back, and keeps a forged value from overflowing.
func (m Millis) Duration() time.Duration {
	return time.Duration(min(max(m, 0), 1<<40)) * time.Millisecond
}

// Encode returns the annotation's value.
func (r Report) Encode() string {
	r.Version = version
	text, _ := json.Marshal(r) // it has nothing that can fail
	return string(text)
}

// Decode reads the annotation's value.
func Decode(text string) (r Report, err error) {
	if err := json.Unmarshal([]byte(text), &r); err != nil {
		return Report{}, fmt.Errorf("its report is malformed: %w", err)
	}
	if r.Version != version {
		return Report{}, fmt.Errorf("its report has version %d, and this program reads %d", r.Version, version)
	}
	return r, nil
}
