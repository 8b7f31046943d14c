// Package agent is the program on each node. It opens a back end, runs the sync loop and the parts that
// follow its commits, takes over from an earlier proxy, and stops them all in order. It must not decide
// anything about a Service.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/proxier/manifest"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/dryrun"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
)

const (
	// nodeWait is how long the agent waits for its Node before it serves without it.
	nodeWait = 30 * time.Second
	// handBackTimeout keeps the end of an agent within the usual grace period of its pod.
	handBackTimeout = 5 * time.Second
)

type agent struct {
	config   *config.Config
	registry *prometheus.Registry
	loop     *proxier.Loop
	parts    parts

	// These are among the parts. The agent also needs them as it starts and stops.
	events    *notifier
	holder    *holder
	cleaner   *conntrack.Cleaner
	kubeProxy kubeproxy.Relation

	ports kubeproxy.Ports
	// backend is set once it is open.
	backend atomic.Pointer[backend]
	// run starts a task. If one fails, all end.
	run func(task func(context.Context) error)
}

// loopConfig returns the sync loop's configuration, and the API server's if there is one.
func loopConfig(c *config.Config) (loop proxier.Config, api *rest.Config, err error) {
	loop = proxier.Config{Settings: c.Settings, Host: thisHost, SyncPeriod: c.SyncPeriod, MinSyncPeriod: c.MinSyncPeriod}
	if c.Manifests != "" {
		loop.Source, err = manifest.Open(c.Manifests, c.Settings.NodeName)
		return loop, nil, err
	}
	api, err = process.DaemonConfig(c.Kubeconfig, c.Master)
	if err != nil {
		return loop, nil, err
	}
	api.QPS = c.QPS
	api.Burst = c.Burst
	loop.NodeWait = nodeWait
	loop.Source, err = cluster.New(api, c.Settings.NodeName, c.Settings.ProxyName)
	return loop, api, err
}

// DryRun prints the rules, and then each change to them, until ctx ends.
func DryRun(ctx context.Context, c *config.Config, out io.Writer) error {
	loop, _, err := loopConfig(c)
	if err != nil {
		return err
	}
	loop.Host = func() plan.Host {
		tuned := thisHost()
		tuned.LiberalConntrack = tuned.LiberalConntrack || c.Conntrack.BeLiberal // an agent would have set it
		return tuned
	}
	syntax := Syntaxes[c.PreferredMode()]
	syntax.Abilities.Families = host.Families()
	loop.Open = func(context.Context) (rules.Backend, error) { return &dryrun.Backend{Syntax: syntax, Out: out}, nil }
	loop.Observer = parts{newNotifier(ctx, nil, c.Settings.NodeName)}
	return proxier.New(loop).Run(ctx)
}

// Run is the agent. When stop ends it goes on syncing until the unidler has drained.
func Run(stop context.Context, c *config.Config) error {
	running, end := context.WithCancel(context.Background())
	defer end()
	group, ctx := errgroup.WithContext(running)
	a, err := newAgent(ctx, c)
	if err != nil {
		return err
	}
	lock, err := host.Lock(stop)
	if err != nil {
		return ignoringShutdown(stop, err)
	}
	defer lock.Close()
	defer a.holder.Close()
	klog.InfoS("Starting", "version", process.ThisBuild().Version)
	a.run = func(task func(context.Context) error) { group.Go(func() error { return task(ctx) }) }
	health := healthcheck.Handler(a.health, a.registry)
	a.run(a.serve(c.Healthz, "FailedToStartProxierHealthcheck", health))
	a.run(a.serve(c.Metrics, "FailedToStartMetricsServer", a.pages(health)))
	a.run(a.loop.Run)

	reason := a.awaitStop(ctx, stop)
	a.drain(ctx)
	parting, cancel := context.WithTimeout(ctx, handBackTimeout)
	defer cancel()
	a.kubeProxy.Part(parting)
	end()
	failure := ignoringShutdown(running, group.Wait())
	handingBack, cancel := context.WithTimeout(context.Background(), handBackTimeout)
	defer cancel()
	return errors.Join(cmp.Or(failure, reason), a.kubeProxy.HandBack(handingBack))
}

// drain waits until nothing is held or relayed, and kube-proxy can serve what has woken. A wake can come meanwhile.
func (a *agent) drain(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, a.config.Hold.Drain+kubeproxy.MaxCatchUpTime)
	defer cancel()
	draining, cancel := context.WithTimeout(ctx, a.config.Hold.Drain)
	defer cancel()
	left := a.holder.Drain(draining)
	for a.kubeProxy.CatchUpTime() > 0 && pause.For(ctx, a.kubeProxy.CatchUpTime()) {
		left = a.holder.Drain(draining)
	}
	if left > 0 {
		klog.InfoS("Ending connections that are still held or relayed")
	}
}

func (a *agent) health() healthcheck.Proxy { return healthcheck.Proxy(a.loop.Status().Health()) }

// open readies the back end for the loop, and starts the parts.
func (a *agent) open(ctx context.Context) (rules.Backend, error) {
	b, err := openBackend(ctx, a.config)
	if err != nil {
		return nil, err
	}
	a.backend.Store(b)
	if nft, ok := b.kernelBackend.(*nftables.Backend); ok {
		a.cleaner.PickedSince = nft.PickedSince
	}
	a.registry.MustRegister(b.Collectors()...)
	if err := a.kubeProxy.Prepare(ctx, b.forKubeProxy()); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	if b.noHandshakes != nil {
		a.events.node("CannotFinishHandshakes", fmt.Errorf("%w, so a client's connect timeout runs while its connection waits for a wake", b.noHandshakes))
	}
	if s := a.config.Settings; !s.BesideKubeProxy && !b.Abilities().Balances(s.Balance) {
		a.events.node("CannotBalance", fmt.Errorf("the node's rules cannot balance by %s, which is its default, so Services get the nearest that they can do", s.Balance))
	}
	tuneHost(a.config)
	for _, p := range a.parts {
		a.run(p.Run)
	}
	return b, nil
}

// awaitStop returns when a part has failed, a signal has come or the configuration has changed.
func (a *agent) awaitStop(ctx, stop context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(stop, cancel)()
	if a.config.File != "" {
		if err := config.Watch(ctx, a.config.File); err != nil {
			return err
		}
	}
	<-ctx.Done()
	return nil
}

// ignoringShutdown hides the errors that ending a context causes.
func ignoringShutdown(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}
