package kubeproxy

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/node/kubeproxy/ipvs"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// drainCost is how many times as long as a round of the drain the pause after it is, up to a limit. A round reads all of conntrack.
	drainCost         = 20
	longestRoundPause = 30 * time.Second
	// resetTime is how long the node's own connections get after the deadline to send the packet that has them reset.
	resetTime = time.Minute
)

// An ipvsDrain takes a node over from kube-proxy's IPVS mode. Only one goroutine at a time may use it.
type ipvsDrain struct {
	Agent
	connections prometheus.Gauge
	// ownAddresses is what the sync loop was last told.
	ownAddresses []netip.Addr
	// began is zero unless a drain is under way.
	began, nextRound time.Time
	// resetting is set once the deadline has removed the virtual servers.
	resetting bool
}

func newIPVSDrain(a Agent) *ipvsDrain {
	return &ipvsDrain{Agent: a, connections: promauto.With(a.Registerer).NewGauge(prometheus.GaugeOpts{
		Name: "wakeproxy_ipvs_connections", Help: "Connections that still need what kube-proxy's IPVS mode has left on the node.",
	})}
}

// look reports whether the node has anything of IPVS mode's, and has the rules allow for that.
func (d *ipvsDrain) look() (present bool) {
	present = ipvs.Present()
	var own []netip.Addr
	if present {
		own = slices.DeleteFunc(host.Addresses(), netip.Addr.IsLinkLocalUnicast) // those come and go with pods
	}
	if !slices.Equal(own, d.ownAddresses) {
		d.ownAddresses = own
		settings := d.Config.Settings
		settings.OwnAddresses = own
		d.Loop.SetSettings(settings)
	}
	return present
}

// stop is for when the drain has ended, or kube-proxy runs again.
func (d *ipvsDrain) stop() {
	d.began = time.Time{}
	d.resetting = false
	d.connections.Set(0)
}

// advance makes a round of the drain if one is due, and after the last removes all that is left. kube-proxy's chains stay
// until then: they guard the node's ports at the Services' addresses, and let the connections by a firewall.
func (d *ipvsDrain) advance(ctx context.Context, chains removal) {
	now := time.Now()
	if now.Before(d.nextRound) {
		return
	}
	if d.began.IsZero() {
		d.began = now
		klog.InfoS("Taking over from IPVS, which keeps its connections until they end")
		d.Warn("ModeChanged", errLostWithIPVS)
	}
	left, err := d.round()
	d.nextRound = time.Now().Add(min(drainCost*time.Since(now), longestRoundPause))
	if d.resetting {
		d.nextRound = time.Now().Add(resetTime)
	}
	if err == nil {
		d.connections.Set(float64(left))
	}
	if err == nil && left == 0 {
		err = d.finish(ctx, chains)
	}
	if err != nil && ctx.Err() == nil {
		klog.ErrorS(err, "Could not take over from IPVS", "retryIn", longestRoundPause)
		d.nextRound = time.Now().Add(longestRoundPause)
	}
}

var errLostWithIPVS = errors.New("kube-proxy was in IPVS mode. Services' addresses are now not the node's own, so they answer no ping, " +
	"the node needs a route to them, and its firewall must let their connections be forwarded")

// round returns how many connections are left.
func (d *ipvsDrain) round() (left int, err error) {
	if d.resetting {
		_, err := ipvs.RemoveRoutes()
		return 0, err
	}
	drain := d.drain()
	left, err = drain.RemoveUnused()
	timeout := d.Config.IPVS.DrainTimeout
	if err != nil || left == 0 || timeout == 0 || time.Since(d.began) < timeout {
		return left, err
	}
	klog.InfoS("Warning: breaking the connections that IPVS still has, as --ipvs-drain-timeout has passed", "connections", left)
	err = drain.RemoveServers()
	d.resetting = err == nil
	return left, err
}

func (d *ipvsDrain) drain() ipvs.Drain {
	drain := ipvs.Drain{Others: d.Config.IPVS.Others, Sources: host.IPs(), Served: map[rules.Address]bool{}}
	set := d.Loop.Status().Rules()
	for _, stack := range set.Node.Stacks {
		// That is the Node's primary address, which unlike others does not move from node to node.
		if primary := stack.Unidler.Addr(); rules.Has(d.ownAddresses, primary) {
			drain.Sources[stack.Family] = primary
		}
	}
	for _, s := range set.Services {
		for _, p := range s.Ports {
			for _, f := range p.Frontends {
				drain.Served[f.Address] = true
			}
		}
	}
	return drain
}

func (d *ipvsDrain) finish(ctx context.Context, chains removal) error {
	if err := remove(ctx, chains); err != nil {
		return err
	}
	if err := remove(ctx, kubeProxySets); err != nil {
		klog.ErrorS(err, "Leaving ipsets that another program's rules may name")
	}
	d.stop()
	return remove(ctx, kubeProxyLink)
}

var (
	kubeProxySets = removal{"kube-proxy's ipsets", func(context.Context) (bool, error) { return ipvs.RemoveSets() }}
	kubeProxyLink = removal{"kube-proxy's link " + host.IPVSLink, func(context.Context) (bool, error) { return ipvs.RemoveLink() }}
	ourRoutes     = removal{"wakeproxy's routes", func(context.Context) (bool, error) { return ipvs.RemoveRoutes() }}
)
