package agent

import (
	"context"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/rules"
)

// handBackTimeout keeps the end of an agent within the usual grace period of its pod.
const handBackTimeout = 5 * time.Second

// CleanUp removes all of wakeproxy's rules from this node.
func CleanUp(ctx context.Context) error {
	lock, err := host.TryLock()
	if err != nil {
		return err // that agent would put its rules back
	}
	defer lock.Close()
	return removeOurs(ctx)
}

func removeOurs(ctx context.Context) error {
	// Without the capability for the first, the second would only fail in more words.
	if err := remove(ctx, ourTables); err != nil {
		return err
	}
	return remove(ctx, ourChains, ourLink, ourRoutes)
}

// handBack removes the rules of an agent that has ended, if kube-proxy serves the node. Those of a Service that
// sleeps go too: they would keep its clients from it, once another node has woken it.
func (a *agent) handBack() error {
	ctx, cancel := context.WithTimeout(context.Background(), handBackTimeout)
	defer cancel()
	if a.follower != nil && a.follower.begun.Load() || a.replacesKubeProxy() && a.kubeProxyIsBack(ctx) {
		return removeOurs(ctx)
	}
	return nil
}

// kubeProxyIsBack reports whether kube-proxy has rules wherever we serve, and runs to keep them current. The
// agent's own servers must have closed.
func (a *agent) kubeProxyIsBack(ctx context.Context) bool {
	if a.health().Updated.IsZero() || !kubeproxy.Runs(ctx) {
		return false
	}
	var served []rules.Family
	for _, s := range a.loop.Status().Rules().Services {
		for _, p := range s.Ports {
			served = append(served, p.Family)
		}
	}
	facts, err := kubeproxy.Look(nil)
	return err == nil && facts.Covers(served)
}
