package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/report"
)

const (
	// missedReports is how many intervals may pass before a node counts as silent.
	missedReports = 3
	// joinTime is how soon after a node was made its first report must come, for wakeproxy to
	// count as the only proxy that it has had.
	joinTime = 5 * time.Minute
)

// A NodeReport is a node's latest report, and when it came by this machine's clock.
type NodeReport struct {
	report.Report
	err error
	at  time.Time
	// first is when the node first reported.
	first time.Time
}

// ReportIn reads a Lease. One that was listed, and not seen to change, is as old as it says.
func ReportIn(lease *coordinationv1.Lease, listed bool, now time.Time) *NodeReport {
	r := &NodeReport{at: now, first: lease.CreationTimestamp.Time}
	if renewed := lease.Spec.RenewTime; listed && renewed != nil && renewed.Time.Before(now) {
		r.at = renewed.Time
	}
	r.Report, r.err = report.Decode(lease.Annotations[report.Annotation])
	return r
}

// mustReport reports whether a node can have clients, and runs an agent if it is set up right.
func mustReport(n *corev1.Node) bool {
	os, labelled := n.Labels[corev1.LabelOSStable]
	return (!labelled || os == "linux") && slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// neverUsed reports whether a node has watched a Service ever since it joined, and seen no use.
func (r *NodeReport) neverUsed(node *corev1.Node, entry report.Service) bool {
	began := r.at.Add(-entry.Quiet.Duration())
	return !entry.Used && began.Before(r.first.Add(time.Second)) && r.first.Before(node.CreationTimestamp.Add(joinTime))
}

// A Fleet is the nodes that must report, sorted, and every report there is.
type Fleet struct {
	nodes   []*corev1.Node
	reports map[string]*NodeReport
	// Err is set if they could not be read. Nothing sleeps by itself then, and all else goes on.
	Err error
}

// NewFleet takes every Node, and the reports by the names of their nodes.
func NewFleet(nodes []*corev1.Node, reports map[string]*NodeReport) Fleet {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *corev1.Node) bool { return !mustReport(n) })
	slices.SortFunc(nodes, func(a, b *corev1.Node) int { return strings.Compare(a.Name, b.Name) })
	return Fleet{nodes: nodes, reports: reports}
}

func (f Fleet) longestInterval() (longest time.Duration) {
	for _, r := range f.reports {
		longest = max(longest, min(r.Interval.Duration(), time.Hour))
	}
	return longest
}

// inUse says why a Service cannot be taken for idle, or returns nil.
func (f Fleet) inUse(s *service, now time.Time) error {
	if f.Err != nil {
		return f.Err
	}
	if len(f.nodes) == 0 {
		return errors.New("no node is ready to report its use")
	}
	key := s.key()
	leastQuiet := report.Service{Quiet: report.MillisOf(s.policy.IdleAfter)}
	var where string
	// Nodes that come all the time must not keep everything awake, so one that is new need not have
	// watched for the whole period, if another has.
	newcomers := 0
	for _, n := range f.nodes {
		r := f.reports[n.Name]
		switch {
		case r == nil:
			return fmt.Errorf("node %s has never reported", n.Name)
		case r.err != nil:
			return fmt.Errorf("node %s: %w", n.Name, r.err)
		case now.Sub(r.at) > missedReports*r.Interval.Duration():
			return fmt.Errorf("node %s has stopped reporting", n.Name)
		}
		switch entry, watched := r.Services[key]; {
		case !watched:
			return fmt.Errorf("node %s does not report this Service", n.Name)
		case entry.CannotHold:
			return fmt.Errorf("node %s cannot hold its connections", n.Name)
		case entry.Quiet.Duration() < s.policy.IdleAfter && r.neverUsed(n, entry):
			newcomers++
		case entry.Quiet < leastQuiet.Quiet:
			leastQuiet = entry
			where = n.Name
		}
	}
	if newcomers == len(f.nodes) {
		where = f.nodes[0].Name
	}
	switch {
	case where == "":
		return nil
	case leastQuiet.Used:
		return fmt.Errorf("used on node %s within %v", where, s.policy.IdleAfter)
	}
	return fmt.Errorf("node %s has watched it for less than %v", where, s.policy.IdleAfter)
}

// holds reports whether every node has had the Service's state in its rules for a whole scan.
func (f Fleet) holds(s *service) bool {
	key := s.key()
	return f.Err == nil && !slices.ContainsFunc(f.nodes, func(node *corev1.Node) bool {
		r := f.reports[node.Name]
		return r == nil || r.Services[key].IdledAt != s.stored.IdledAt.Unix()
	})
}

// lastUse returns the latest use that any node has reported, or zero.
func (f Fleet) lastUse(s *service) (last time.Time) {
	key := s.key()
	for _, r := range f.reports {
		if entry := r.Services[key]; entry.Used {
			last = later(last, r.at.Add(-entry.Quiet.Duration()))
		}
	}
	return last
}
