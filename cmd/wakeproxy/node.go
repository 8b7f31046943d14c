package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/config"
	"github.com/wakeproxy/wakeproxy/internal/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/internal/httpserver"
	"github.com/wakeproxy/wakeproxy/internal/usage"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// A node is the parts of a running agent.
type node struct {
	*config.Config
	group   *errgroup.Group
	loop    *proxier.Loop
	events  *notifier
	unidler *unidler.Unidler
	cleaner *conntrack.Cleaner
	// client is nil when there is no cluster.
	client kubernetes.Interface

	// opened is set once there is a back end. unbound counts what the unidler has yet to bind.
	opened  atomic.Pointer[opened]
	unbound atomic.Int32
}

// runNode is the agent. When stop ends it goes on syncing until the unidler has drained.
func runNode(stop context.Context, c *config.Config) error {
	loop, api, err := loopConfig(c)
	if err != nil {
		return err
	}
	bounds, err := holdBounds(c.Hold)
	if err != nil {
		return err
	}
	n := &node{Config: c, loop: proxier.New(loop), cleaner: conntrack.NewCleaner()}
	if api != nil {
		if n.client, err = kubernetes.NewForConfig(hurried(api)); err != nil {
			return err
		}
		bounds.Signal = unidler.EventSignal(n.client.CoreV1(), c.Settings.NodeName)
	}
	bounds.Clock, bounds.Refresh = clock.RealClock{}, n.cleaner.Refresh
	bounds.Stick = func(s rules.Name, p *rules.Port, client netip.Addr, e netip.AddrPort) (netip.AddrPort, error) {
		return n.opened.Load().Stick(s, p, client, e)
	}
	lock, err := host.Lock(stop)
	if err != nil {
		return ignoringShutdown(stop, err)
	}
	defer lock.Close()
	klog.InfoS("Starting", "version", thisBuild().Version)

	running, end := context.WithCancel(context.Background())
	defer end()
	var ctx context.Context
	n.group, ctx = errgroup.WithContext(running)
	n.events, n.unidler = newNotifier(ctx, n.client, c.Settings.NodeName), unidler.New(bounds)
	defer n.unidler.Close()
	n.start(ctx)

	reason := n.awaitStop(ctx, stop)
	drain, cancel := context.WithTimeout(ctx, c.Hold.Drain)
	defer cancel()
	if left := n.unidler.Drain(drain); left > 0 {
		klog.InfoS("Ending connections that are still held or relayed")
	}
	end()
	if err := ignoringShutdown(running, n.group.Wait()); err != nil {
		return err
	}
	return reason
}

// awaitStop returns when a part has failed, a signal has come or the configuration has changed.
func (n *node) awaitStop(ctx, stop context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(stop, cancel)()
	if n.File != "" {
		if err := config.Watch(ctx, n.File); err != nil {
			return err
		}
	}
	<-ctx.Done()
	return nil
}

func (n *node) start(ctx context.Context) {
	run := func(part func(context.Context) error) { n.group.Go(func() error { return part(ctx) }) }
	status := n.loop.Status()
	ports := healthcheck.NewPorts(status.Health, n.events.service)
	takeOverOnce := sync.OnceFunc(func() {
		run(func(ctx context.Context) error {
			return takeOver(ctx, n.opened.Load(), n.client != nil && n.Settings.ProxyName == "")
		})
	})
	n.loop.Before = append(n.loop.Before, n.unidler.Expect)
	// The cleaner must know what is stale before the unidler releases anything.
	n.loop.After = append(n.loop.After, n.cleaner.Committed, n.unidler.Committed, ports.Committed, onProblems(n.events.service), func(plan.Commit) { takeOverOnce() })
	if n.client != nil {
		write := usage.LeaseWriter(n.client.CoordinationV1(), n.Settings.NodeName, status.NodeUID)
		watcher := usage.NewWatcher(n.Hold.ReportInterval, write, func() bool { return n.unbound.Load() == 0 })
		n.loop.After = append(n.loop.After, watcher.Committed)
		run(watcher.Run)
	}
	run(n.cleaner.Run)
	run(ports.Run)
	run(n.serve(n.Healthz, "FailedToStartProxierHealthcheck", healthcheck.Handler(status.Health)))
	run(n.serve(n.Metrics, "FailedToStartMetricsServer", n.metricsHandler()))
	run(func(ctx context.Context) error {
		return n.loop.Run(ctx, func(ctx context.Context, s *plan.Settings) (rules.Backend, error) {
			backend, err := openBackend(ctx, s)
			if err != nil {
				return nil, err
			}
			n.opened.Store(backend)
			tuneHost(n.Config)
			if s.Host = thisHost(backend.families, backend.canQueue); s.Unidle != plan.UnidleOff {
				n.unbound.Add(2)
				run(n.holdConnections)
				run(n.holdPackets)
			}
			return backend, nil
		})
	})
}

// busy returns what to do about a port that is in use: tell of it once, and try again.
func (n *node) busy(reason string, fatal bool) func(error) error {
	var once sync.Once
	return func(err error) error {
		if fatal {
			return err
		}
		once.Do(func() { n.events.node(reason, fmt.Errorf("%w; trying again", err)) })
		return nil
	}
}

func (n *node) serve(at netip.AddrPort, reason string, handler http.Handler) func(context.Context) error {
	return func(ctx context.Context) error {
		if !at.IsValid() {
			return nil
		}
		return httpserver.Run(ctx, at.String(), handler, n.busy(reason, n.HardFail))
	}
}

func (n *node) holdConnections(ctx context.Context) error {
	l, err := httpserver.Listen(ctx, fmt.Sprint(":", n.Settings.UnidlerPort), n.busy("FailedToStartUnidler", false))
	if err == nil {
		n.unbound.Add(-1)
		n.unidler.ServePort(ctx, l.(*net.TCPListener))
	}
	return err
}

func (n *node) holdPackets(ctx context.Context) error {
	if !n.opened.Load().canQueue {
		klog.InfoS("Warning: this kernel has neither nftables' queue nor the NFQUEUE target, so UDP, SCTP and hold: packet cannot be held")
		n.unbound.Add(-1)
		return nil
	}
	for busy := n.busy("FailedToStartUnidler", false); ctx.Err() == nil; {
		queue, err := n.unidler.OpenQueue(n.Settings.UnidlerPort)
		if err == nil {
			n.unbound.Add(-1)
			<-ctx.Done()
			queue.Close()
			break
		}
		_ = busy(err)
		pause(ctx, httpserver.RetryPeriod)
	}
	return nil
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
