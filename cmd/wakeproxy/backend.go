package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/internal/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/dryrun"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

var syntaxes = map[plan.Mode]dryrun.Syntax{
	plan.NFTables: {Set: nftables.Render, Service: nftables.RenderService},
	plan.IPTables: {Set: iptables.Render, Service: iptables.RenderService},
}

// opened is a back end, and what was learnt in opening it.
type opened struct {
	rules.Backend
	mode     plan.Mode
	families []rules.Family
	canQueue bool
	// others remove wakeproxy's rules from everywhere else that an earlier agent may have put them.
	others []removal
}

// A removal deletes rules, and reports whether there were any.
type removal struct {
	what string
	do   func(context.Context) (bool, error)
}

var (
	ourTables       = removal{"wakeproxy's nftables tables", func(context.Context) (bool, error) { return nftables.Remove() }}
	ourChains       = removal{"wakeproxy's iptables chains", iptables.Remove}
	kubeProxyTables = removal{"kube-proxy's nftables tables", func(context.Context) (bool, error) { return nftables.RemoveTables("kube-proxy") }}
	kubeProxyChains = removal{"kube-proxy's iptables chains", iptables.RemoveKubeProxy}
)

const firstRetry, longestRetry = 250 * time.Millisecond, 30 * time.Second

// openBackend opens the back end of a mode, or chooses one and sets the mode.
func openBackend(ctx context.Context, s *plan.Settings) (*opened, error) {
	var nftErr error
	if s.Mode == "" {
		s.Mode = plan.NFTables
		b, err := openInSomeFamilies(ctx, s)
		if err == nil || errors.Is(err, nftables.ErrNoCapability) {
			return b, err
		}
		klog.InfoS("Using iptables, as nftables does not work here", "cause", err.Error())
		s.Mode, nftErr = plan.IPTables, err
	}
	for wait := firstRetry; ; wait = min(2*wait, longestRetry) {
		b, err := openInSomeFamilies(ctx, s)
		if err == nil {
			return b, nil
		} else if errors.Is(err, rules.ErrUnusable) || nftErr != nil && errors.Is(err, iptables.ErrNotInstalled) {
			return nil, errors.Join(nftErr, err)
		}
		klog.ErrorS(err, "Cannot write rules yet", "retryIn", wait)
		if !pause(ctx, wait) {
			return nil, ctx.Err()
		}
	}
}

func openInSomeFamilies(ctx context.Context, s *plan.Settings) (*opened, error) {
	families := host.Families()
	b, err := openIn(ctx, s, families)
	if (errors.Is(err, rules.ErrUnusable) || errors.Is(err, iptables.ErrNotInstalled)) && len(families) > 1 {
		if b, v4Err := openIn(ctx, s, families[:1]); v4Err == nil {
			klog.InfoS("Warning: serving IPv4 only", "cause", err.Error())
			return b, nil
		}
	}
	return b, err
}

func openIn(ctx context.Context, s *plan.Settings, families []rules.Family) (*opened, error) {
	if s.Mode == plan.NFTables {
		b, err := nftables.New(families)
		if err != nil {
			return nil, err
		}
		return &opened{b, s.Mode, families, b.CanQueue(), []removal{ourChains}}, nil
	}
	b, err := iptables.New(ctx, families, s.Unidle != plan.UnidleOff)
	if err != nil {
		return nil, err
	}
	return &opened{b, s.Mode, families, b.CanQueue(), []removal{ourTables, {"wakeproxy's chains in the other variant of iptables", b.RemoveOtherVariant}}}, nil
}

func thisHost(families []rules.Family, canQueue bool) plan.Host {
	return plan.Host{Families: families, IPs: host.IPs(), CanQueue: canQueue, LiberalConntrack: conntrack.Liberal()}
}

// takeOver removes the rules that ours replace. It runs only once ours serve.
func takeOver(ctx context.Context, b *opened, fromKubeProxy bool) error {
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
		if failed = errors.Join(failed, err); removed && err == nil {
			klog.InfoS("Removed " + r.what)
		}
	}
	return failed
}

func cleanUp(ctx context.Context) error {
	lock, err := host.TryLock()
	if err != nil {
		return err // that agent would put its rules back
	}
	defer lock.Close()
	// Without the capability for the first, the second would only fail in more words.
	if err := remove(ctx, ourTables); err != nil {
		return err
	}
	return remove(ctx, ourChains)
}

func initialize(c *config.Config) error {
	tuneHost(c)
	// With no Node to go by, primary counts as every address; it is never a loopback one.
	s := c.Settings
	s.Host.Families = []rules.Family{rules.IPv4}
	if plan.New(s).NodeRules().Stacks[0].LoopbackNodePorts && !s.PrimaryNodePorts {
		return iptables.PrepareLoopback()
	}
	return nil
}
