package controller

import (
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

// A nodeReport is a node's latest report, and when it came by this machine's clock.
type nodeReport struct {
	report.Report
	err error
	at  time.Time
	// first is when the node first reported.
	first time.Time
}

// reportIn reads a Lease. One that was listed, and not seen to change, is as old as it says.
func reportIn(lease *coordinationv1.Lease, listed bool, now time.Time) *nodeReport {
	r := &nodeReport{at: now, first: lease.CreationTimestamp.Time}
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

func reporters(all []*corev1.Node) []*corev1.Node {
	nodes := slices.DeleteFunc(all, func(n *corev1.Node) bool { return !mustReport(n) })
	slices.SortFunc(nodes, func(a, b *corev1.Node) int { return strings.Compare(a.Name, b.Name) })
	return nodes
}

// neverUsed reports whether a node has watched a Service ever since it joined, and seen no use.
func (r *nodeReport) neverUsed(node *corev1.Node, entry report.Service) bool {
	began := r.at.Add(-entry.Quiet.Duration())
	return !entry.Used && began.Before(r.first.Add(time.Second)) && r.first.Before(node.CreationTimestamp.Add(joinTime))
}

// A fleet is the nodes that must report, sorted, and every report there is.
type fleet struct {
	nodes   []*corev1.Node
	reports map[string]*nodeReport
	// err is set if they could not be read.
	err error
}

// inUse says why a Service cannot be taken for idle, or returns nil.
func (f fleet) inUse(s *service, now time.Time) error {
	if f.err != nil {
		return f.err
	} else if len(f.nodes) == 0 {
		return fmt.Errorf("no node is ready to report its use")
	}
	key, quiet := s.key.String(), report.Service{Quiet: report.MillisOf(s.policy.IdleAfter)}
	var where string
	// Nodes that come all the time must not keep everything awake, so one that is new need not have
	// watched for the whole period, if another has.
	newcomers := 0
	for _, n := range f.nodes {
		node, r := n.Name, f.reports[n.Name]
		switch {
		case r == nil:
			return fmt.Errorf("node %s has never reported", node)
		case r.err != nil:
			return fmt.Errorf("node %s: %w", node, r.err)
		case now.Sub(r.at) > missedReports*r.Interval.Duration():
			return fmt.Errorf("node %s has stopped reporting", node)
		}
		entry, watched := r.Services[key]
		if !watched {
			return fmt.Errorf("node %s does not report this Service", node)
		} else if entry.CannotHold {
			return fmt.Errorf("node %s cannot hold its connections", node)
		} else if entry.Quiet.Duration() < s.policy.IdleAfter && r.neverUsed(n, entry) {
			newcomers++
		} else if entry.Quiet < quiet.Quiet {
			quiet, where = entry, node
		}
	}
	if newcomers == len(f.nodes) {
		where = f.nodes[0].Name
	}
	if where == "" {
		return nil
	} else if quiet.Used {
		return fmt.Errorf("used on node %s within %v", where, s.policy.IdleAfter)
	}
	return fmt.Errorf("node %s has watched it for less than %v", where, s.policy.IdleAfter)
}

// holds reports whether every node has had the Service's state in its rules for a whole scan.
func (f fleet) holds(s *service) bool {
	key := s.key.String()
	return !slices.ContainsFunc(f.nodes, func(node *corev1.Node) bool {
		r := f.reports[node.Name]
		return r == nil || r.Services[key].IdledAt != s.policy.State.IdledAt.Unix()
	})
}

// lastUse returns the latest use that any node has reported, or zero.
func (f fleet) lastUse(s *service) (last time.Time) {
	key := s.key.String()
	for _, r := range f.reports {
		if entry := r.Services[key]; entry.Used {
			if at := r.at.Add(-entry.Quiet.Duration()); at.After(last) {
				last = at
			}
		}
	}
	return last
}
