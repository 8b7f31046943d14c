package agent

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/wakeproxy/wakeproxy/healthcheck"
	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/internal/node/dataplane"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy"
	"github.com/wakeproxy/wakeproxy/internal/node/localhost"
	"github.com/wakeproxy/wakeproxy/internal/node/prober"
	"github.com/wakeproxy/wakeproxy/internal/node/usage"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/unidler"
)

// newAgent makes the sync loop and the parts, and starts none of them.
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
	loop.Observer = &a.parts
	loop.Registerer = a.registry
	a.loop = proxier.New(loop)

	var client kubernetes.Interface
	callers := &usage.Callers{}
	source, inCluster := loop.Source.(*cluster.Source)
	if inCluster {
		client, err = kubernetes.NewForConfig(process.Unthrottled(api))
		if err != nil {
			return nil, err
		}
		a.registry.MustRegister(source.Collectors()...)
		hold.Call = callByEvent(client.CoreV1(), c.Settings.NodeName, source, callers)
	}
	a.events = newNotifier(ctx, client, c.Settings.NodeName)
	a.kubeProxy = kubeproxy.New(kubeproxy.Agent{Config: c, InCluster: inCluster, Loop: a.loop, Ports: &a.ports, Registerer: a.registry, Warn: a.events.node})
	a.cleaner = conntrack.NewCleaner(a.registry)
	healthPorts := healthcheck.NewPorts(a.health, a.events.healthPortIsBusy)
	a.holder = a.newHolder(hold, healthPorts)
	dataPlanes := dataplane.NewWatcher()
	obstacle := func() string { return cmp.Or(dataPlanes.Cause(), a.kubeProxy.Obstacle()) }
	a.measureObstacle(obstacle)

	a.parts = parts{
		// A packet that the unidler releases asks the cleaner whether its flow is stale, so the cleaner must know first.
		cleanerPart{a.cleaner},
		a.holder,
		prober.New(prober.Config{Waits: a.holder.Waits, Passed: a.loop.SetPassed}),
		healthPortsPart{healthPorts, !c.Settings.BesideKubeProxy},
		localhost.New(a.registry, a.events.localhostPortIsBusy),
		a.events,
		dataPlanes,
		a.kubeProxy,
	}
	if inCluster {
		a.parts = append(a.parts, usage.NewWatcher(usage.Config{
			Interval:       c.Hold.ReportInterval,
			ProxyName:      c.Settings.ProxyName,
			Write:          usage.LeaseWriter(client.CoordinationV1(), c.Settings.NodeName, a.loop.Status().NodeUID),
			CanHold:        a.holder.canHold,
			Obstacle:       obstacle,
			Callers:        callers,
			Release:        process.ThisBuild().Version,
			SawWindowScale: a.holder.NoteWindowScale,
		}))
	}
	return a, nil
}

// newHolder takes the unidler's bounds, and its way to call for pods.
func (a *agent) newHolder(hold unidler.Config, healthPorts *healthcheck.Ports) *holder {
	settings := a.config.Settings
	hold.Registerer = a.registry
	hold.Refresh = a.cleaner.Refresh
	hold.Waiters = a.loop.SetWaiters
	hold.Blocked = func(service rules.Name, uid types.UID, client netip.Addr) {
		a.events.portIsBlocked(service, uid, client, settings.UnidlerPort)
	}
	hold.Stick = func(s rules.Name, p *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error) {
		return a.backend.Load().Stick(s, p, client, candidate)
	}
	if settings.BesideKubeProxy {
		hold.Stray = healthPorts.Answer
	}
	h := &holder{Unidler: unidler.New(hold), settings: settings, events: a.events, backend: &a.backend}
	h.firstAttempts.Add(2)
	return h
}

func (a *agent) measureObstacle(obstacle func() string) {
	options := prometheus.GaugeOpts{Name: "wakeproxy_obstructed", Help: "1 while the node's network plugin or other proxy keeps it from holding connections."}
	promauto.With(a.registry).NewGaugeFunc(options, func() float64 {
		if obstacle() != "" {
			return 1
		}
		return 0
	})
}
