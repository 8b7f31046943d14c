package agent

import (
	"context"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// A part is one of the things that the agent runs around its sync loop. newAgent lists them all.
type part interface {
	// Committed is told of each commit. The sync loop waits for it.
	Committed(plan.Commit)
	// Run works from when the back end is open until ctx ends. An error ends the agent.
	Run(ctx context.Context) error
}

// An earlyPart must also hear of a commit before it is made, as packets meet the new rules at once.
type earlyPart interface {
	Committing(plan.Commit)
}

// parts is the sync loop's observer. It tells the parts of a commit in their order.
type parts []part

func (all parts) Committing(c plan.Commit) {
	for _, p := range all {
		if early, ok := p.(earlyPart); ok {
			early.Committing(c)
		}
	}
}

func (all parts) Committed(c plan.Commit) {
	for _, p := range all {
		p.Committed(c)
	}
}

// cleanerPart deletes the conntrack entries that a commit has made stale.
type cleanerPart struct{ *conntrack.Cleaner }

func (p cleanerPart) Committing(c plan.Commit) { p.Cleaner.Committing(ForCleaner(c)) }
func (p cleanerPart) Committed(c plan.Commit)  { p.Cleaner.Committed(ForCleaner(c)) }

// healthPortsPart answers load balancers on each Service's health check port.
type healthPortsPart struct {
	*healthcheck.Ports
	// listens is false beside kube-proxy, which opens those ports itself.
	listens bool
}

func (p healthPortsPart) Committed(c plan.Commit) {
	if c.Full && p.listens {
		p.SetStacks(c.Node.Stacks)
	}
	p.Update(forHealthPorts(c)...)
}

// ForUnidler returns what holding needs of a commit.
func ForUnidler(c plan.Commit) unidler.Changes {
	changes := make(unidler.Changes, len(c.Changes))
	for _, change := range c.Changes {
		changes[change.Name] = nil
		if p := change.New; p != nil && p.Sleep != nil {
			changes[change.Name] = &unidler.Service{
				UID: p.UID, Ports: p.Ports, Present: p.Present, HoldTimeout: p.Sleep.HoldTimeout, IdledAt: p.Sleep.IdledAt, ReleaseDelay: p.Sleep.ReleaseDelay,
				HTTP: p.Sleep.HTTP,
			}
		}
	}
	return changes
}

// ForCleaner returns the addresses of a commit, and the endpoints behind them.
func ForCleaner(c plan.Commit) conntrack.Commit {
	convert := func(p *plan.Plan) conntrack.Service {
		if p.Rules() == nil {
			return conntrack.Service{}
		}
		return conntrack.Service{Ports: p.Ports, Serving: p.Serving, Present: p.Present}
	}
	changes := make([]conntrack.Change, len(c.Changes))
	for i, change := range c.Changes {
		changes[i] = conntrack.Change{Old: convert(change.Old), New: convert(change.New)}
	}
	return conntrack.Commit{Node: c.Node, Changes: changes, Full: c.Full}
}

func forHealthPorts(c plan.Commit) (changed []healthcheck.Service) {
	for _, change := range c.Changes {
		switch p := change.New; {
		case p != nil && p.HealthPort != 0:
			s := healthcheck.Service{Name: change.Name, UID: p.UID, Port: p.HealthPort, Endpoints: map[rules.Family]int{}}
			for _, f := range rules.Families {
				if p.Health[f].Served {
					s.Endpoints[f] = p.Health[f].Endpoints
				}
			}
			changed = append(changed, s)
		case change.Old != nil && change.Old.HealthPort != 0:
			changed = append(changed, healthcheck.Service{Name: change.Name})
		}
	}
	return changed
}
