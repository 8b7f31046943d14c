package agent

import (
	"context"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// Committing implements proxier.Observer.
func (a *agent) Committing(c plan.Commit) {
	a.cleaner.Committing(ForCleaner(c))
	a.unidler.Committing(ForUnidler(c))
}

// Committed implements proxier.Observer, by giving each part the little that it needs of a commit.
func (a *agent) Committed(c plan.Commit) {
	// A packet that the unidler releases asks the cleaner whether its flow is stale, so that must know first.
	a.cleaner.Committed(ForCleaner(c))
	a.unidler.Committed(ForUnidler(c))
	a.prober.Committed(c)
	if a.follower != nil {
		a.follower.committed(c)
	} else if c.Full { // beside kube-proxy, the health check ports are its to open
		a.ports.SetStacks(c.Node.Stacks)
	}
	a.ports.Update(forHealthPorts(c)...)
	a.local.Committed(c)
	a.events.Committed(c)
	if a.usage != nil {
		a.usage.Committed(c)
	}
	if c.Full {
		a.keepKubeProxyTables()
	}
	a.takeOverOnce.Do(func() {
		node := c.Node // the take-over outlasts this commit, which has every Service's first plan
		a.run(func(ctx context.Context) error { return a.takeOver(ctx, node) })
	})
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
