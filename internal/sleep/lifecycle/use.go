package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// othersWatch is the longest that a node with no pod of a Service must have watched. It is only a second
// witness, and in a large cluster some agent has always restarted lately.
const othersWatch = 10 * time.Minute

func (d *decider) evidence(s *service) reports.Evidence { return d.fleet.Services[s.key()] }

func (s *service) isUsedBy(w reports.NodeUsage) bool {
	return w.Used && w.Quiet.Duration() < s.policy.IdleAfter
}

// noteUse keeps the start of the idle time. It remembers a use though its node goes.
func (d *decider) noteUse(s *service) {
	m := s.memory
	if s.policy.IdleAfter == 0 {
		m.watchedSince = d.now
		return
	}
	evidence := d.evidence(s)
	m.idleSince = later(m.idleSince, evidence.Last.At)

	// A node does not repeat that the Service is in use. If it leaves off without saying that it is idle,
	// the use may have gone on until now.
	for _, node := range m.usedOn {
		if !isWitness(evidence, node) && s.state() == Awake {
			m.idleSince = d.now
		}
	}
	m.usedOn = nil
	for _, w := range evidence.Usage {
		if s.isUsedBy(w) {
			m.usedOn = append(m.usedOn, w.Node)
		}
	}

	rollout, _ := d.rolloutOf(s)
	m.idleSince = later(m.idleSince, rollout.Ended)
	stopped := s.state() == Down || s.pausedBy != nil || rollout.Phase >= RollingOut || d.blindNode(s) != ""
	if stopped || m.stopped {
		m.idleSince = d.now
	}
	m.stopped = stopped
}

func isWitness(e reports.Evidence, node string) bool {
	return slices.ContainsFunc(e.Usage, func(w reports.NodeUsage) bool { return w.Node == node })
}

// blindNode returns a node where a Service has a pod and no agent is expected, or "".
func (d *decider) blindNode(s *service) string {
	if d.fleet.Err != nil {
		return ""
	}
	for _, node := range s.nodes {
		if !d.fleet.MustReport(node) && !isWitness(d.evidence(s), node) {
			return node
		}
	}
	return ""
}

// inUse says why a Service cannot be taken for idle, or returns nil.
func (d *decider) inUse(s *service) error {
	if d.fleet.Err != nil {
		return d.fleet.Err
	}
	if err := d.fleet.Problem(s.Labels[plan.ProxyNameLabel]); err != nil {
		return err
	}
	if err := d.unseen(s); err != nil {
		return err
	}
	if err := d.objection(s); err != nil {
		return err
	}
	if err := d.watchedTooBriefly(s); err != nil {
		return err
	}
	if d.before(s.memory.idleSince.Add(s.policy.IdleAfter)) {
		return fmt.Errorf("it woke, was used or was rolled out within %v", s.policy.IdleAfter)
	}
	return nil
}

// unseen says where a Service could be in use with nobody to tell.
func (d *decider) unseen(s *service) error {
	evidence := d.evidence(s)
	if node := d.blindNode(s); node != "" {
		return fmt.Errorf("it has a pod on node %s, where no agent sees its use", node)
	}
	if s.state() == Settling {
		return nil // each node's confirmation is awaited, and its pod may just have gone
	}
	for _, node := range s.nodes {
		if !isWitness(evidence, node) {
			return fmt.Errorf("node %s has a pod of it, and has not reported it yet", node)
		}
	}
	return nil
}

func (d *decider) objection(s *service) error {
	evidence := d.evidence(s)
	usedOn := ""
	for _, w := range evidence.Usage {
		if w.CannotHold {
			return fmt.Errorf("node %s cannot hold its connections", w.Node)
		}
		if s.isUsedBy(w) {
			usedOn = w.Node
		}
	}
	if d.before(evidence.Last.At.Add(s.policy.IdleAfter)) {
		usedOn = evidence.Last.Node
	}
	if usedOn != "" {
		return fmt.Errorf("used on node %s within %v", usedOn, s.policy.IdleAfter)
	}
	return nil
}

func (d *decider) watchedTooBriefly(s *service) error {
	period := s.policy.IdleAfter
	tooBrief := func(node string, least time.Duration) error {
		return fmt.Errorf("node %s has watched it for less than %v", node, least)
	}
	// Nodes that come all the time must not keep everything awake, so one that is new need not have
	// watched for the whole period, if another has.
	witnesses := d.evidence(s).Usage
	watched := false
	for _, w := range witnesses {
		long := w.Quiet.Duration() >= period
		if !long && !w.Newcomer {
			return tooBrief(w.Node, period)
		}
		watched = watched || long
	}
	if least := min(period, othersWatch); d.before(d.fleet.WatchedSince.Add(least)) {
		return tooBrief(d.fleet.LatestWatcher, least)
	}
	switch {
	case watched || s.state() == Settling:
	case len(witnesses) > 0:
		return tooBrief(witnesses[0].Node, period)
	case d.before(s.memory.watchedSince.Add(period)):
		return errors.New("no node has a pod of it, so the controller counts its idle time")
	}
	return nil
}

// held reports whether every node has had the Service's state in its rules for a whole scan.
func (d *decider) held(s *service) bool {
	return d.fleet.Holds(s.stored.IdledAt, s.memory.settlingVersion)
}
