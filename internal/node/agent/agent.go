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
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/localhost"
	"github.com/wakeproxy/wakeproxy/internal/node/prober"
	"github.com/wakeproxy/wakeproxy/internal/node/usage"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/proxier/manifest"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/dryrun"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// nodeWait is how long the agent waits for its Node before it serves without it.
const nodeWait = 30 * time.Second

type agent struct {
	config   *config.Config
	registry *prometheus.Registry
	// client and usage are nil when there is no cluster.
	client kubernetes.Interface
	usage  *usage.Watcher

	loop    *proxier.Loop
	events  *notifier
	unidler *unidler.Unidler
	prober  *prober.Prober
	cleaner *conntrack.Cleaner
	ports   *healthcheck.Ports
	local   *localhost.NodePorts
	// follower is nil unless the agent runs beside kube-proxy.
	follower *follower
	// ipvs is nil unless the agent replaces kube-proxy.
	ipvs *ipvsDrain

	// run starts a part. If one fails, all end.
	run          func(part func(context.Context) error)
	takeOverOnce sync.Once
	// portFreed is set when a port that was in use has been opened, which is a sign that kube-proxy has ended.
	portFreed atomic.Bool
	// metricsOpen is set once the agent has its metrics port.
	metricsOpen atomic.Bool
	// backend is set once it is open. unbound counts what the unidler has yet to bind.
	backend atomic.Pointer[backend]
	unbound atomic.Int32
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
	syntax := Syntaxes[c.PreferredMode()]
	syntax.Abilities.Families = host.Families()
	loop.Open = func(context.Context) (rules.Backend, error) { return &dryrun.Backend{Syntax: syntax, Out: out}, nil }
	loop.Observer = newNotifier(ctx, nil, c.Settings.NodeName)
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
	defer a.unidler.Close()
	defer a.prober.Close()
	klog.InfoS("Starting", "version", process.ThisBuild().Version)
	a.run = func(part func(context.Context) error) { group.Go(func() error { return part(ctx) }) }
	a.start()

	reason := a.awaitStop(ctx, stop)
	a.drain(ctx)
	end()
	failure := ignoringShutdown(running, group.Wait())
	return errors.Join(cmp.Or(failure, reason), a.handBack())
}

// drain waits until nothing is held or relayed, and kube-proxy can serve what has woken. A wake can come meanwhile.
func (a *agent) drain(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, a.config.Hold.Drain+catchUpTime)
	defer cancel()
	draining, cancel := context.WithTimeout(ctx, a.config.Hold.Drain)
	defer cancel()
	left := a.unidler.Drain(draining)
	for a.follower.untilCaughtUp() > 0 && pause.For(ctx, a.follower.untilCaughtUp()) {
		left = a.unidler.Drain(draining)
	}
	if left > 0 {
		klog.InfoS("Ending connections that are still held or relayed")
	}
}

func newAgent(ctx context.Context, c *config.Config) (*agent, error) {
	loop, api, err := loopConfig(c)
	if err != nil {
		return nil, err
	}
	hold, err := holdBounds(c.Hold)
	if err != nil {
		return nil, err
	}
	a := &agent{config: c, registry: prometheus.NewRegistry()}
	loop.Open = a.open
	loop.Observer = a
	loop.Registerer = a.registry
	a.loop = proxier.New(loop)
	if source, inCluster := loop.Source.(*cluster.Source); inCluster {
		a.client, err = kubernetes.NewForConfig(process.Unthrottled(api))
		if err != nil {
			return nil, err
		}
		a.registry.MustRegister(source.Collectors()...)
		hold.Call = callByEvent(a.client.CoreV1(), c.Settings.NodeName, source)
		a.usage = usage.NewWatcher(usage.Config{
			Interval:  c.Hold.ReportInterval,
			ProxyName: c.Settings.ProxyName,
			Write:     usage.LeaseWriter(a.client.CoordinationV1(), c.Settings.NodeName, a.loop.Status().NodeUID),
			CanHold:   func() bool { return c.Settings.Unidle != plan.UnidleOff && a.unbound.Load() == 0 },
			Obstacle:  func() string { return a.follower.currentObstacle() },
		})
	}
	a.events = newNotifier(ctx, a.client, c.Settings.NodeName)
	a.cleaner = conntrack.NewCleaner(a.registry)
	a.ports = healthcheck.NewPorts(a.health, a.events.healthPortIsBusy)
	a.local = localhost.New(a.registry, a.events.localhostPortIsBusy)
	if c.Settings.BesideKubeProxy {
		a.follower = a.newFollower()
		hold.Stray = a.ports.Answer
	}
	if a.replacesKubeProxy() {
		a.ipvs = a.newIPVSDrain()
	}
	hold.Registerer = a.registry
	hold.Blocked = func(service rules.Name, uid types.UID, client netip.Addr) {
		a.events.portIsBlocked(service, uid, client, c.Settings.UnidlerPort)
	}
	hold.Refresh = a.cleaner.Refresh
	hold.Stick = func(s rules.Name, p *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error) {
		return a.backend.Load().Stick(s, p, client, candidate)
	}
	a.unidler = unidler.New(hold)
	a.prober = prober.New(prober.Config{Waits: a.unidler.Waits, Passed: a.loop.SetPassed})
	return a, nil
}

func (a *agent) health() healthcheck.Proxy { return healthcheck.Proxy(a.loop.Status().Health()) }

func (a *agent) start() {
	if a.usage != nil {
		a.run(a.usage.Run)
	}
	a.run(a.cleaner.Run)
	a.run(a.ports.Run)
	a.run(a.local.Run)
	health := healthcheck.Handler(a.health, a.registry)
	a.run(a.serve(a.config.Healthz, "FailedToStartProxierHealthcheck", health))
	a.run(a.serve(a.config.Metrics, "FailedToStartMetricsServer", a.pages(health)))
	a.run(a.loop.Run)
}

// open readies the back end for the loop, and starts what depends on it.
func (a *agent) open(ctx context.Context) (rules.Backend, error) {
	b, err := openBackend(ctx, a.config)
	if err != nil {
		return nil, err
	}
	a.backend.Store(b)
	a.registry.MustRegister(b.Collectors()...)
	if a.follower != nil {
		if err := a.follower.begin(ctx, b); err != nil {
			return nil, errors.Join(err, b.Close())
		}
		a.run(a.follower.run)
	}
	if a.ipvs != nil {
		a.ipvs.look()
	}
	if balance := a.config.Settings.Balance; a.follower == nil && !b.Abilities().Balances(balance) {
		a.events.node("CannotBalance", fmt.Errorf("the node's rules cannot balance by %s, which is its default, so Services get the nearest that they can do", balance))
	}
	tuneHost(a.config)
	if a.config.Settings.Unidle != plan.UnidleOff {
		a.unbound.Add(2)
		a.run(a.holdConnections)
		a.run(a.holdPackets)
		a.run(a.followAttempts)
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
