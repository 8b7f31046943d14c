package kubeproxy

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
)

// A takeover is the Relation of an agent in kube-proxy's place.
type takeover struct {
	*apart
	ipvs *ipvsDrain
}

func newTakeover(a Agent) *takeover { return &takeover{apart: newApart(a), ipvs: newIPVSDrain(a)} }

func (t *takeover) Prepare(ctx context.Context, b Backend) error {
	t.ipvs.look()
	return t.apart.Prepare(ctx, b)
}

func (t *takeover) Committed(c plan.Commit) {
	if c.Full {
		t.keepKubeProxyTables()
	}
	t.apart.Committed(c)
}

// Run removes the rules that ours replace. kube-proxy may run for a while yet, or again, and its rules go each
// time that it ends.
func (t *takeover) Run(ctx context.Context) error {
	node, serving := t.awaitFirstCommit(ctx)
	if !serving {
		return nil
	}
	removals := t.backend.leftovers()
	// An agent with kube-proxy's metrics port would only find itself there.
	canAsk := t.Config.Metrics.Port() != config.KubeProxyMetrics.Port()
	for due := true; ctx.Err() == nil; pause.For(ctx, lookPeriod) {
		due = t.Ports.Freed.Swap(false) || due
		hasIPVS := t.ipvs.look()
		switch {
		case canAsk && kubeProxyRuns(ctx):
			due = true // it would be slow to notice that its rules had gone, and the way back needs them
			t.ipvs.stop()
		case ctx.Err() != nil:
		case due && (!hasIPVS || hasOtherModesRules()):
			removals = append(removals, t.kubeProxyRules(node)...)
			due = false
		case hasIPVS && (canAsk || t.Ports.MetricsOpen.Load()): // otherwise kube-proxy still has that port
			t.ipvs.advance(ctx, t.backend.kubeProxyChains())
		}
		removePatiently(ctx, removals)
		removals = nil
	}
	return nil
}

// HandBack removes our rules if kube-proxy has rules wherever we serve, and runs to keep them current. The
// agent's own servers must have closed.
func (t *takeover) HandBack(ctx context.Context) error {
	status := t.Loop.Status()
	if status.Health().Updated.IsZero() || !kubeProxyRuns(ctx) {
		return nil
	}
	var served []rules.Family
	for _, s := range status.Rules().Services {
		for _, p := range s.Ports {
			served = append(served, p.Family)
		}
	}
	if found, err := look(nil); err == nil && found.covers(served) {
		return RemoveOurRules(ctx)
	}
	return nil
}

// hasOtherModesRules is for a node with the link of IPVS mode, which kube-proxy leaves behind when it changes mode.
// The rules of its other modes translate, and so must not wait for the drain.
func hasOtherModesRules() bool {
	found, err := look(nil)
	return err == nil && (found.mode == config.IPTables || found.mode == config.NFTables)
}

// kubeProxyRules returns the removals of all but what other programs expect of a kube-proxy in the back end's mode.
func (t *takeover) kubeProxyRules(node rules.Node) []removal {
	const tables = "kube-proxy's nftables rules"
	chains := t.backend.kubeProxyChains()
	if t.backend.IPTables != nil {
		return []removal{{tables, removeKubeProxyTables}, chains}
	}
	return []removal{
		{tables, emptyKubeProxyTables},
		{chains.what, func(ctx context.Context) (bool, error) {
			removed, err := chains.do(ctx)
			if removed {
				t.Warn("ModeChanged", lostWithIPTables(node))
			}
			return removed, err
		}},
	}
}

func (b Backend) kubeProxyChains() removal {
	const what = "kube-proxy's iptables chains"
	if b.IPTables != nil {
		return removal{what, b.IPTables.RemoveKubeProxy}
	}
	return removal{what, iptables.RemoveKubeProxy}
}

// lostWithIPTables says what kube-proxy's iptables mode served, and the nftables rules do not.
func lostWithIPTables(node rules.Node) error {
	var lost []string
	stack := node.Stacks[0]
	if !stack.LoopbackRelay.IsValid() {
		lost = append(lost, "NodePorts are not on localhost (--nodeport-addresses=all,localhost)")
	}
	if len(stack.NodePorts) == 1 && stack.NodePorts[0].IsSingleIP() {
		lost = append(lost, "NodePorts are on the node's primary address alone (--nodeport-addresses=all)")
	}
	lost = append(lost, "a FORWARD policy of DROP stops forwarded connections (--proxy-mode=iptables)")
	return fmt.Errorf("kube-proxy was in iptables mode, and in nftables mode %s", strings.Join(lost, "; "))
}

// keepKubeProxyTables gives a cluster that started kube-proxy in nftables mode the tables that it expects.
// It follows each full write, since whatever removed our rules may have removed them too.
func (t *takeover) keepKubeProxyTables() {
	if t.backend.IPTables != nil || t.Config.Settings.AsIPVS || !process.AsKubeProxy() {
		return
	}
	if err := markKubeProxyTables(t.backend.Families); err != nil {
		klog.ErrorS(err, "Could not make the table kube-proxy, by which a network plugin may tell the mode")
	}
}
