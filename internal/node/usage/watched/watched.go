// Package watched has what the planner tells a node's watch for use. It is apart from both so that it is no
// part of the planner's promised API.
package watched

import (
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Service says how to find its use, and what to report.
type Service struct {
	Report Reporting
	// CannotHold is set if this node would not hold some port.
	CannotHold bool
	// SettlingVersion is the Service's resourceVersion while a sleep waits for this node's word, and otherwise "".
	SettlingVersion string
	IdleAfter       time.Duration

	// Endpoints has all that the slices list, ready or not, if the Service sleeps by itself. Ignored ports are left out.
	Endpoints []rules.Address
	// Here has the endpoints on this node, sorted, if the Service sleeps by itself.
	Here []netip.Addr
	// Hosted is set if such a Service has an endpoint that is on this node, or names no node.
	Hosted bool

	// IgnoredSources, and the ports with the names in IgnoredPorts, are neither use nor a reason to wake.
	IgnoredSources []netip.Prefix
	IgnoredPorts   []string
	// IgnoredPods are ignored like IgnoredSources. They follow the pods, with no new plan.
	IgnoredPods []*Pods
	// IgnoreSilent, unless it is 0, is how long an open connection counts as use after its last packet.
	IgnoreSilent time.Duration

	// Together is set for a member of a unit. The unit's pods are among IgnoredPods, though a new one comes late.
	Together bool
	// Headless has the unit's endpoints on this node that a headless Service leads to. Their use is every member's.
	Headless []rules.Address

	// HealthChecksAreNotUse is set if each pod's node tells its health checks from use. Tapped has the endpoints on this one.
	HealthChecksAreNotUse bool
	Tapped                []netip.AddrPort
}

// Ignores reports whether a client's connections are not use.
func (s *Service) Ignores(client netip.Addr) bool {
	return rules.Contains(s.IgnoredSources, client) || slices.ContainsFunc(s.IgnoredPods, func(p *Pods) bool { return p.Has(client) })
}

// Reporting says whether a Service is in a node's reports.
type Reporting int

// The kinds of reporting.
const (
	// NeverReport is for a Service that does not sleep by itself.
	NeverReport Reporting = iota
	// ReportLater is for one that is asleep, and will be reported again once it wakes.
	ReportLater
	ReportRegularly
	// ReportAtOnce is for one that is put to sleep by hand, whose clients wait for this node's word.
	ReportAtOnce
)
