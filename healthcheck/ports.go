package healthcheck

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/host"
	"github.com/wakeproxy/wakeproxy/internal/httpserver"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Ports keeps a listener open for each Service's health check port, on each NodePort address.
type Ports struct {
	state  func() Proxy
	warn   func(*plan.Plan, plan.Problem)
	server *http.Server

	mu       sync.Mutex
	closed   bool
	node     rules.Node
	ips      []netip.Addr
	services map[rules.Name]*service
}

type service struct {
	plan      *plan.Plan
	listeners map[netip.AddrPort]net.Listener
	// busy is set while a listener is missing.
	busy bool
}

type ownerKey struct{}

// ownedListener lets the one server tell whose port a request came to.
type ownedListener struct {
	net.Listener
	owner  *service
	family rules.Family
}

// NewPorts returns Ports with none open. warn is told of a port that is in use.
func NewPorts(state func() Proxy, warn func(*plan.Plan, plan.Problem)) *Ports {
	p := &Ports{state: state, warn: warn, services: map[rules.Name]*service{}}
	p.server = httpserver.New(http.HandlerFunc(p.answer))
	p.server.BaseContext = func(l net.Listener) context.Context { return context.WithValue(context.Background(), ownerKey{}, l) }
	return p
}

// Committed opens and closes ports, and changes their answers.
func (p *Ports) Committed(c plan.Commit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.node = c.Node
	var changed []*service
	for _, change := range c.Changes {
		s := p.services[change.Name]
		if change.New == nil || change.New.HealthPort == 0 {
			if s != nil {
				s.plan = &plan.Plan{Service: rules.Service{Name: change.Name}}
				changed = append(changed, s)
				delete(p.services, change.Name)
			}
			continue
		} else if s == nil {
			s = &service{listeners: map[netip.AddrPort]net.Listener{}}
			p.services[change.Name] = s
		}
		s.plan = change.New
		changed = append(changed, s)
	}
	if c.Full {
		changed = append(changed, p.findIPs()...)
	}
	p.adjust(changed)
}

// Run tries busy ports again and follows the node's addresses, until ctx ends.
func (p *Ports) Run(ctx context.Context) error {
	tick := time.NewTicker(httpserver.RetryPeriod)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			p.mu.Lock()
			p.closed = true
			p.mu.Unlock()
			return p.server.Close()
		case <-tick.C:
		}
		p.mu.Lock()
		var again []*service
		if len(p.services) > 0 {
			again = p.findIPs()
		}
		for _, s := range p.services {
			if s.busy {
				again = append(again, s)
			}
		}
		p.adjust(again)
		p.mu.Unlock()
	}
}

// findIPs decides which addresses to listen on. If they changed, it returns every Service.
func (p *Ports) findIPs() (affected []*service) {
	var ips []netip.Addr
	local := sync.OnceValue(host.Addresses)
	for _, stack := range p.node.Stacks {
		if len(stack.NodePorts) == 0 {
			ips = append(ips, stack.Family.Unspecified())
			continue
		}
		for _, ip := range local() {
			if rules.Contains(stack.NodePorts, ip) && !ip.IsLinkLocalUnicast() {
				ips = append(ips, ip)
			}
		}
	}
	if !slices.Equal(ips, p.ips) {
		p.ips = ips
		for _, s := range p.services {
			affected = append(affected, s)
		}
	}
	return affected
}

// adjust closes before it opens, as a port may have passed from one Service to another.
func (p *Ports) adjust(services []*service) {
	wanted := func(s *service, at netip.AddrPort) bool {
		return !p.closed && at.Port() == s.plan.HealthPort && s.plan.Health[rules.FamilyOf(at.Addr())].Served && slices.Contains(p.ips, at.Addr())
	}
	for _, s := range services {
		for at, l := range s.listeners {
			if !wanted(s, at) {
				_ = l.Close()
				delete(s.listeners, at)
			}
		}
	}
	for _, s := range services {
		var failure error
		for _, ip := range p.ips {
			if at := netip.AddrPortFrom(ip, s.plan.HealthPort); wanted(s, at) && s.listeners[at] == nil {
				if err := p.open(s, at); err != nil {
					failure = err
				}
			}
		}
		if failure != nil && !s.busy {
			p.warn(s.plan, plan.Problem{Reason: "FailedToStartServiceHealthcheck", Message: fmt.Sprintf("The health check port is not open, and will be tried again: %v", failure)})
		}
		s.busy = failure != nil
	}
}

func (p *Ports) open(s *service, at netip.AddrPort) error {
	family := rules.FamilyOf(at.Addr())
	l, err := net.ListenTCP([...]string{"tcp4", "tcp6"}[family], net.TCPAddrFromAddrPort(at))
	if err != nil {
		return err
	}
	s.listeners[at] = l
	go func() { _ = p.server.Serve(ownedListener{l, s, family}) }() // it ends when l is closed
	return nil
}

func (p *Ports) answer(w http.ResponseWriter, r *http.Request) {
	l := r.Context().Value(ownerKey{}).(ownedListener)
	p.mu.Lock()
	current := l.owner.plan
	p.mu.Unlock()
	body := struct {
		Service             rules.Name `json:"service"`
		LocalEndpoints      int        `json:"localEndpoints"`
		ServiceProxyHealthy bool       `json:"serviceProxyHealthy"`
	}{current.Name, current.Health[l.family].Endpoints, p.state().Live}
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(body.LocalEndpoints))
	if current.HealthPort == 0 {
		w.Header().Set("Connection", "close") // the port may be another Service's by now
	}
	writeHeader(w, body.LocalEndpoints > 0 && body.ServiceProxyHealthy)
	text, _ := json.MarshalIndent(body, "", "\t")
	_, _ = w.Write(text)
}
