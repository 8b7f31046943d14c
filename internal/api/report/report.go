// Package report is the format in which a node tells the controller how long Services have gone
// unused, and calls for pods. Every time in it is an age, so the clocks of nodes and controller need not agree.
package report

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strconv"
	"time"
)

const (
	// Namespace has one Lease for each node, and nothing else: whoever can write Leases beside a
	// leader's can seize it.
	Namespace = "wakeproxy-nodes"
	// Annotation is where a Lease has its report.
	Annotation = "wakeproxy.io/report"
	// MaxSize keeps a report within what the API server allows for annotations.
	MaxSize = 250_000
	// HeartbeatIntervals is how many intervals a node lets pass between reports while it has no news.
	HeartbeatIntervals = 5

	// NeedPods is the reason of the Event by which a node calls for a wake. It is OpenShift's.
	NeedPods = "NeedPods"
	// Such an Event has in these annotations the address of the client that it is for, that client's pod as
	// namespace/name, and the port that the client dialled, as 80/tcp.
	ClientAnnotation = "wakeproxy.io/client"
	PodAnnotation    = "wakeproxy.io/client-pod"
	PortAnnotation   = "wakeproxy.io/port"

	// version is the only one that is written and read. A report is a heartbeat, and never stored for long.
	version = 2
)

// A Report is one node's view of the Services that have idle-after.
type Report struct {
	Version int `json:"version"`
	// Release is the agent's own version.
	Release string `json:"release,omitempty"`
	// Interval is how often the node reports if it has news.
	Interval Millis `json:"intervalMs"`
	// Watched is how long the node has looked for use without a break.
	Watched Millis `json:"watchedMs,omitempty"`
	// ProxyName is the node's --service-proxy-name. It knows nothing of the other proxies' Services.
	ProxyName string `json:"proxyName,omitempty"`
	// CannotHold is set if the node would refuse connections to any Service once it sleeps.
	CannotHold bool `json:"cannotHold,omitempty"`
	// Obstacle says why, if that is the node's network plugin or its kube-proxy.
	Obstacle string `json:"obstacle,omitempty"`
	// Confirms answers for every Service that settles at this version or an earlier one. The node had
	// rules to hold it before it last looked for use, and has nothing against the sleep but what Services says.
	Confirms ServiceVersion `json:"confirms,omitempty"`

	// Services has those with a pod on the node, and those whose sleep it objects to, by namespace/name.
	// The node reports again as soon as one of them falls idle or comes into use.
	Services map[string]Service `json:"services,omitempty"`
	// AlsoUsed has a few of the others, in turn. It only spares the start of a sleep that the node would object to.
	AlsoUsed map[string]Service `json:"alsoUsed,omitempty"`
	// Callers has, by Service, a client for which the node has lately called for pods, and whose own pod it does not know.
	// The Event says the same, but any tenant can write one.
	Callers map[string]netip.Addr `json:"callers,omitempty"`
}

// Service is one node's view of one Service.
type Service struct {
	// Quiet is how long the node has seen no use. It counts at most from when it began to watch.
	Quiet Millis `json:"quietMs"`
	// Used is set if Quiet counts from a use, and not from when the watch began.
	Used bool `json:"used,omitempty"`
	// Client is the source of that use.
	Client netip.Addr `json:"client,omitzero"`
	// CannotHold is set if the node would refuse connections to the Service once it sleeps.
	CannotHold bool `json:"cannotHold,omitempty"`
}

// A ServiceVersion is a Service's resourceVersion. Those of one kind of object are ordered, and a watch
// delivers them in that order: a node that has one Service at a version has all earlier changes to Services.
type ServiceVersion uint64

// ServiceVersionOf returns 0 for one that is not a number, which nothing confirms.
func ServiceVersionOf(resourceVersion string) ServiceVersion {
	number, err := strconv.ParseUint(resourceVersion, 10, 64)
	if err != nil {
		return 0
	}
	return ServiceVersion(number)
}

// Millis is a duration in milliseconds.
type Millis int64

// MillisOf converts a duration.
func MillisOf(d time.Duration) Millis { return Millis(d.Milliseconds()) }

// Duration converts back, and keeps a forged value from overflowing.
func (m Millis) Duration() time.Duration {
	return time.Duration(min(max(m, 0), 1<<39)) * time.Millisecond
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
		return Report{}, fmt.Errorf("its report has version %d, and this program reads version %d; run the same release on every node", r.Version, version)
	}
	return r, nil
}
