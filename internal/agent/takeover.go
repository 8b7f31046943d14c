package agent

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/internal/resend"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

// A removal deletes rules, and reports whether there were any.
type removal struct {
	what string
	do   func(context.Context) (bool, error)
}

var (
	ourTables       = removal{"wakeproxy's nftables tables", func(context.Context) (bool, error) { return nftables.Remove() }}
	ourChains       = removal{"wakeproxy's iptables chains", iptables.Remove}
	ourLink         = removal{"wakeproxy's link", func(context.Context) (bool, error) { return resend.Remove() }}
	kubeProxyTables = removal{"kube-proxy's nftables tables", func(context.Context) (bool, error) { return nftables.RemoveKubeProxy() }}
	kubeProxyChains = removal{"kube-proxy's iptables chains", iptables.RemoveKubeProxy}
)

// takeOver removes the rules that ours replace. It runs only once ours serve.
func takeOver(ctx context.Context, b *backend, fromKubeProxy bool) error {
	removals := b.others
	if fromKubeProxy {
		removals = append(removals, kubeProxyTables, kubeProxyChains)
	}
	for wait := firstRetry; ; wait = min(2*wait, 10*longestRetry) {
		err := remove(ctx, removals...)
		if err == nil || ctx.Err() != nil {
			return nil
		}
		klog.ErrorS(err, "Could not remove an earlier proxy's rules", "retryIn", wait)
		pause(ctx, wait)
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

// CleanUp removes all of wakeproxy's rules from this node.
func CleanUp(ctx context.Context) error {
	lock, err := host.TryLock()
	if err != nil {
		return err // that agent would put its rules back
	}
	defer lock.Close()
	// Without the capability for the first, the second would only fail in more words.
	if err := remove(ctx, ourTables); err != nil {
		return err
	}
	return remove(ctx, ourChains, ourLink)
}
