package kubeproxy

import (
	"context"
	"errors"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/unidler"
)

var removalBackoff = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Cap: 5 * time.Minute, Steps: math.MaxInt}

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

// leftovers returns the removals of wakeproxy's rules from everywhere else that an earlier agent may have put them.
func (b Backend) leftovers() []removal {
	if b.IPTables == nil {
		return []removal{ourChains}
	}
	return []removal{ourTables, {"wakeproxy's chains in the other variant of iptables", b.IPTables.RemoveOtherVariant}}
}

// RemoveOurRules removes all of wakeproxy's rules from this node, which leaves the node to kube-proxy.
func RemoveOurRules(ctx context.Context) error {
	// Without the capability for the first, the second would only fail in more words.
	if err := remove(ctx, ourTables); err != nil {
		return err
	}
	return remove(ctx, ourChains, ourLink, ourRoutes)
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

func removePatiently(ctx context.Context, removals []removal) {
	for backoff := removalBackoff; ; {
		err := remove(ctx, removals...)
		if err == nil || ctx.Err() != nil {
			return
		}
		delay := backoff.Step()
		klog.ErrorS(err, "Could not remove an earlier proxy's rules", "retryIn", delay)
		pause.For(ctx, delay)
	}
}
