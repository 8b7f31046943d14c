// Package localhost serves TCP NodePorts on 127.0.0.1 and ::1 where the rules alone cannot: the kernel sends no
// packet from a loopback address off the node. It accepts such a connection, and makes it again from the node's
// own address, which the rules then translate. It must not choose an endpoint.
package localhost

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// maxConnections bounds the descriptors that these relays take, which are two each.
	maxConnections = 4096
	// acceptPause is the wait for a descriptor, when there is none.
	acceptPause = 100 * time.Millisecond
)

// NodePorts keeps a listener open for each TCP NodePort.
type NodePorts struct {
	warn        func(*plan.Plan, error)
	listeners   *prometheus.GaugeVec
	failures    *prometheus.CounterVec
	copier      *relay.Copier
	connections chan struct{}
	notify      chan struct{}

	mu   sync.Mutex
	node rules.Node
	// owners has every TCP NodePort, whether or not it is relayed.
	owners map[rules.Address]*plan.Plan
}

// New returns NodePorts with none open. warn is told once of a port that is in use, which is then tried again.
func New(registerer prometheus.Registerer, warn func(*plan.Plan, error)) *NodePorts {
	factory := promauto.With(registerer)
	return &NodePorts{
		warn: warn,
		listeners: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "kubeproxy_nftables_localhost_nodeport_listeners", Help: "NodePorts that are open on localhost, in nftables mode.",
		}, []string{"ip_family"}),
		failures: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kubeproxy_nftables_localhost_nodeport_listener_creation_failures_total", Help: "Attempts to open a NodePort on localhost that failed.",
		}, []string{"ip_family"}),
		copier:      relay.NewCopier(),
		connections: make(chan struct{}, maxConnections),
		notify:      make(chan struct{}, 1),
		owners:      map[rules.Address]*plan.Plan{},
	}
}

func eachNodePort(p *plan.Plan, do func(rules.Address)) {
	if p == nil {
		return
	}
	for _, port := range p.Ports {
		for _, f := range port.Frontends {
			if f.IsNodePort() && f.Protocol == rules.TCP {
				do(f.Address)
			}
		}
	}
}

// Committed notes which NodePorts there are.
func (n *NodePorts) Committed(c plan.Commit) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.node = c.Node
	affected := c.Full
	// A port can pass from one Service to another, so all that were go before all that are.
	for _, change := range c.Changes {
		eachNodePort(change.Old, func(a rules.Address) {
			delete(n.owners, a)
			affected = affected || n.source(a).IsValid()
		})
	}
	for _, change := range c.Changes {
		eachNodePort(change.New, func(a rules.Address) {
			n.owners[a] = change.New
			affected = affected || n.source(a).IsValid()
		})
	}
	if affected {
		select {
		case n.notify <- struct{}{}:
		default:
		}
	}
}

// source returns the address from which a NodePort is relayed, which is invalid if it is not.
func (n *NodePorts) source(a rules.Address) netip.Addr {
	stack := n.node.Stack(rules.FamilyOf(a.IP))
	if stack == nil {
		return netip.Addr{}
	}
	return stack.LoopbackRelay
}

// wanted returns the addresses to listen on.
func (n *NodePorts) wanted() map[netip.AddrPort]*plan.Plan {
	n.mu.Lock()
	defer n.mu.Unlock()
	wanted := map[netip.AddrPort]*plan.Plan{}
	for a, owner := range n.owners {
		if n.source(a).IsValid() {
			wanted[netip.AddrPortFrom(rules.FamilyOf(a.IP).Localhost(), a.Port)] = owner
		}
	}
	return wanted
}

// Run opens and closes the listeners until ctx ends, and then ends their connections too.
func (n *NodePorts) Run(ctx context.Context) error {
	var serving sync.WaitGroup
	defer serving.Wait()
	open := map[netip.AddrPort]*net.TCPListener{}
	defer n.closeUnwanted(open, nil)
	var busy map[netip.AddrPort]bool
	for {
		var retry <-chan time.Time
		if len(busy) > 0 {
			retry = time.After(httpserver.RetryPeriod)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-n.notify:
		case <-retry:
		}
		wanted := n.wanted()
		n.closeUnwanted(open, wanted)
		wasBusy := busy
		busy = map[netip.AddrPort]bool{}
		for at, owner := range wanted {
			if open[at] != nil {
				continue
			}
			l, err := n.listen(ctx, at)
			if err == nil {
				open[at] = l
				serving.Go(func() { n.accept(ctx, l, at, &serving) })
				continue
			}
			busy[at] = true
			if !wasBusy[at] {
				n.warn(owner, err)
			}
		}
	}
}

func (n *NodePorts) listen(ctx context.Context, at netip.AddrPort) (*net.TCPListener, error) {
	family := rules.FamilyOf(at.Addr()).String()
	l, err := httpserver.Listen(ctx, at.String(), func(err error) error { return err })
	if err != nil {
		n.failures.WithLabelValues(family).Inc()
		return nil, err
	}
	n.listeners.WithLabelValues(family).Inc()
	return l.(*net.TCPListener), nil
}

func (n *NodePorts) closeUnwanted(open map[netip.AddrPort]*net.TCPListener, wanted map[netip.AddrPort]*plan.Plan) {
	for at, l := range open {
		if wanted[at] == nil {
			_ = l.Close()
			delete(open, at)
			n.listeners.WithLabelValues(rules.FamilyOf(at.Addr()).String()).Dec()
		}
	}
}

func (n *NodePorts) accept(ctx context.Context, l *net.TCPListener, at netip.AddrPort, serving *sync.WaitGroup) {
	for {
		client, err := l.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause)
			continue
		}
		serving.Go(func() {
			relay.ResetOnClose(client)
			if err := n.forward(ctx, client, at); err != nil {
				klog.V(2).InfoS("Could not relay a connection to a NodePort on localhost", "address", at, "err", err)
				_ = client.Close()
			}
		})
	}
}

func (n *NodePorts) forward(ctx context.Context, client *net.TCPConn, at netip.AddrPort) error {
	// This is how the relay's own connection comes back, while the rules lack the port.
	if !client.RemoteAddr().(*net.TCPAddr).IP.IsLoopback() {
		return errors.New("the rules did not translate it")
	}
	select {
	case n.connections <- struct{}{}:
		defer func() { <-n.connections }()
	default:
		return errors.New("too many connections are open")
	}
	n.mu.Lock()
	source := n.source(rules.AddressOf(rules.TCP, at))
	n.mu.Unlock()
	if !source.IsValid() {
		return errors.New("the node has no address")
	}
	var dialer net.Dialer
	server, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(source, 0), at)
	if err != nil {
		return err
	}
	relay.ResetOnClose(server)
	n.copier.Run(ctx, client, server)
	return nil
}
