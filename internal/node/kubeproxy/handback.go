package kubeproxy

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

// This file has what becomes of the rules when an agent beside kube-proxy ends. The agent cannot tell whether another will follow it.

const (
	// MaxCatchUpTime is how long kube-proxy gets to learn of a wake, before an agent that ends leaves the Service to it.
	MaxCatchUpTime = 5 * time.Second
	// afterlife is how long rules act without an agent. That is enough for the next one to start. If none does, the rules must
	// not go on keeping clients from a Service that another node has woken.
	afterlife = 2 * time.Minute
)

func (b *beside) Committed(c plan.Commit) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, change := range c.Changes {
		delete(b.ahead, change.Name)
		if change.New.Rules() != nil {
			b.ahead[change.Name] = change.New.BeyondKubeProxy
			b.lastChange = time.Now()
		}
	}
	if !c.Node.Expires.IsZero() && !b.rulesExpire() {
		close(b.expiring)
	}
	b.apart.Committed(c)
}

func (b *beside) rulesExpire() bool {
	select {
	case <-b.expiring:
		return true
	default:
		return false
	}
}

func (b *beside) CatchUpTime() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	return time.Until(b.lastChange.Add(MaxCatchUpTime))
}

// Part has the rules expire, if kube-proxy would refuse connections without them.
func (b *beside) Part(ctx context.Context) {
	b.mu.Lock()
	beyond := slices.Collect(maps.Values(b.ahead))
	b.mu.Unlock()
	if len(beyond) == 0 || !b.backend.Expiry || !slices.Contains(beyond, true) && kubeProxyIsCurrent(ctx) {
		return
	}
	b.changeSettings(func(s *plan.Settings) { s.RulesExpire = time.Now().Add(afterlife).Truncate(time.Second) })
	select {
	case <-ctx.Done():
	case <-b.expiring:
		klog.InfoS("Leaving the rules for the next agent", "expireIn", afterlife)
	}
}

func (b *beside) HandBack(ctx context.Context) error {
	if !b.prepared.Load() || b.rulesExpire() {
		return nil
	}
	return RemoveOurRules(ctx)
}
