package agent

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// A removal deletes rules, and reports whether there were any.
type removal struct {
	what string
	do   func(context.Context) (bool, error)
}

var (
	ourTables = removal{"wakeproxy's nftables tables", removeOurTables}
	ourChains = removal{"wakeproxy's iptables chains", iptables.Remove}
	ourLink   = removal{"wakeproxy's link", func(context.Context) (bool, error) { return unidler.RemoveLink() }}
)

// replacesKubeProxy reports whether kube-proxy's rules are ours to remove.
func (a *agent) replacesKubeProxy() bool { return a.client != nil && !a.config.Settings.SharesNode() }

// takeOver removes the rules that ours replace. It runs only once ours serve. kube-proxy may run for a while
// yet, or again, and its rules go each time that it ends.
func (a *agent) takeOver(ctx context.Context, node rules.Node) error {
	b := a.backend.Load()
	removals := b.others
	if !a.replacesKubeProxy() {
		removePatiently(ctx, removals)
		return nil
	}
	// An agent with kube-proxy's metrics port would only find itself there.
	canAsk := a.config.Metrics.Port() != config.KubeProxyMetrics.Port()
	for due := true; ctx.Err() == nil; pause.For(ctx, lookPeriod) {
		due = a.portFreed.Swap(false) || due
		hasIPVS := a.ipvs.look()
		switch {
		case canAsk && kubeproxy.Runs(ctx):
			due = true // it would be slow to notice that its rules had gone, and the way back needs them
			a.ipvs.stop()
		case ctx.Err() != nil:
		case due && (!hasIPVS || hasOtherModesRules()):
			removals = append(removals, a.kubeProxyRules(b, node)...)
			due = false
		case hasIPVS && (canAsk || a.metricsOpen.Load()): // otherwise kube-proxy still has that port
			a.ipvs.advance(ctx, kubeProxyChains(b))
		}
		removePatiently(ctx, removals)
		removals = nil
	}
	return nil
}

// hasOtherModesRules is for a node with the link of IPVS mode, which kube-proxy leaves behind when it changes mode.
// The rules of its other modes translate, and so must not wait for the drain.
func hasOtherModesRules() bool {
	facts, err := kubeproxy.Look(nil)
	return err == nil && (facts.Mode == config.IPTables || facts.Mode == config.NFTables)
}

func removePatiently(ctx context.Context, removals []removal) {
	for wait := firstRetry; ; wait = min(2*wait, 10*longestRetry) {
		err := remove(ctx, removals...)
		if err == nil || ctx.Err() != nil {
			return
		}
		klog.ErrorS(err, "Could not remove an earlier proxy's rules", "retryIn", wait)
		pause.For(ctx, wait)
	}
}

// kubeProxyRules returns the removals of all but what other programs expect of a kube-proxy in the back end's mode.
func (a *agent) kubeProxyRules(b *backend, node rules.Node) []removal {
	const tables = "kube-proxy's nftables rules"
	chains := kubeProxyChains(b)
	if b.mode == config.IPTables {
		return []removal{{tables, removeKubeProxyTables}, chains}
	}
	return []removal{
		{tables, emptyKubeProxyTables},
		{chains.what, func(ctx context.Context) (bool, error) {
			removed, err := chains.do(ctx)
			if removed {
				a.events.node("ModeChanged", lostWithIPTables(node))
			}
			return removed, err
		}},
	}
}

func kubeProxyChains(b *backend) removal {
	const what = "kube-proxy's iptables chains"
	if ipt, ok := b.kernelBackend.(*iptables.Backend); ok {
		return removal{what, ipt.RemoveKubeProxy}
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
func (a *agent) keepKubeProxyTables() {
	b := a.backend.Load()
	if b.mode != config.NFTables || a.config.Settings.AsIPVS || !process.AsKubeProxy() || !a.replacesKubeProxy() {
		return
	}
	if err := markKubeProxyTables(b.Abilities().Families); err != nil {
		klog.ErrorS(err, "Could not make the table kube-proxy, by which a network plugin may tell the mode")
	}
}

func remove(ctx context.Context, removals ...removal) (failed error) {
	for _, r := range removals {
		removed, err := r.do(ctx)
		failed = errors.Join(failed, err)
		if removed && err == nil {
			klog.InfoS("Removed " + r.what)
		}
	}
	return failed
}
