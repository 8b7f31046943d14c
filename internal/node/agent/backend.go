package agent

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"os/exec"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/dryrun"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// Syntaxes has what each mode can do on a host that has everything, and how its rules read as text.
var Syntaxes = map[config.Mode]dryrun.Syntax{
	config.NFTables: {Name: string(config.NFTables), Abilities: nftables.Abilities(), Set: nftables.Render, Service: nftables.RenderService, PodSet: nftables.RenderPodSet},
	config.IPTables: {Name: string(config.IPTables), Abilities: iptables.Abilities(), Set: iptables.Render, Service: iptables.RenderService, PodSet: iptables.RenderPodSet},
}

var openBackoff = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Cap: 30 * time.Second, Steps: math.MaxInt}

// A kernelBackend is what both real back ends have.
type kernelBackend interface {
	rules.Backend
	rules.Stepper
	rules.PodSetWriter
	Stick(service rules.Name, port *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error)
	InstalledIPs(context.Context) ([]netip.Addr, error)
	Collectors() []prometheus.Collector
}

// A backend is one that has been opened.
type backend struct {
	kernelBackend
	mode config.Mode
	// noHandshakes says why a node that holds packets cannot finish their handshakes, or is nil.
	noHandshakes error
}

func newBackend(b kernelBackend, mode config.Mode, mayQueue bool) *backend {
	opened := &backend{kernelBackend: b, mode: mode}
	switch can := b.Abilities(); {
	case !mayQueue || !can.Queue:
	case !can.Handshakes:
		opened.noHandshakes = errors.New("the kernel lacks conntrack's zones or labels, or the rules for them")
	default:
		opened.noHandshakes = unidler.ObstacleToHandshakes()
	}
	return opened
}

// Abilities leaves out the rules for which the unidler would have no use.
func (b *backend) Abilities() rules.Abilities {
	can := b.kernelBackend.Abilities()
	can.Handshakes = can.Handshakes && b.noHandshakes == nil
	return can
}

func (b *backend) forKubeProxy() kubeproxy.Backend {
	ours, _ := b.kernelBackend.(*iptables.Backend)
	return kubeproxy.Backend{Families: b.Abilities().Families, Expiry: b.Abilities().Expiry, InstalledIPs: b.InstalledIPs, IPTables: ours}
}

// openBackend opens the back end of the configured mode. With none, it falls back from nftables to iptables.
func openBackend(ctx context.Context, c *config.Config) (*backend, error) {
	mode := c.Mode
	mayQueue := c.Settings.Unidle != plan.UnidleOff
	var nftErr error
	if mode == "" {
		b, err := openInSomeFamilies(ctx, config.NFTables, mayQueue)
		if err == nil || errors.Is(err, netfilter.ErrNoCapability) {
			return b, err
		}
		klog.InfoS("Using iptables, as nftables does not work here", "cause", err.Error())
		mode = config.IPTables
		nftErr = err
	}
	for backoff := openBackoff; ; {
		b, err := openInSomeFamilies(ctx, mode, mayQueue)
		if err == nil {
			return b, nil
		}
		if errors.Is(err, rules.ErrUnusable) || nftErr != nil && errors.Is(err, exec.ErrNotFound) {
			return nil, errors.Join(nftErr, err)
		}
		delay := backoff.Step()
		klog.ErrorS(err, "Cannot write rules yet", "retryIn", delay)
		if !pause.For(ctx, delay) {
			return nil, ctx.Err()
		}
	}
}

func openInSomeFamilies(ctx context.Context, mode config.Mode, mayQueue bool) (*backend, error) {
	families := host.Families()
	b, err := openIn(ctx, mode, families, mayQueue)
	if (errors.Is(err, rules.ErrUnusable) || errors.Is(err, exec.ErrNotFound)) && len(families) > 1 {
		if b, v4Err := openIn(ctx, mode, families[:1], mayQueue); v4Err == nil {
			klog.InfoS("Warning: serving IPv4 only", "cause", err.Error())
			return b, nil
		}
	}
	return b, err
}

func openIn(ctx context.Context, mode config.Mode, families []rules.Family, mayQueue bool) (*backend, error) {
	if mode == config.NFTables {
		b, err := nftables.New(families)
		if err != nil {
			return nil, err
		}
		return newBackend(b, mode, mayQueue), nil
	}
	b, err := iptables.New(ctx, families, mayQueue)
	if err != nil {
		return nil, err
	}
	return newBackend(b, mode, mayQueue), nil
}
