package healthcheck

import (
	"context"
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A Service is what one health check port answers.
type Service struct {
	Name rules.Name
	// UID is only passed back, for an Event.
	UID types.UID
	// Port is 0 if the Service has none, or has gone.
	Port uint16
	// Endpoints has the weight to report, for each family in which the port is to be open.
	Endpoints map[rules.Family]int
}

// Ports keeps a listener open for each Service's health check port, on each NodePort address.
type Ports struct {
	state  func() Proxy
	warn   func(Service, error)
	server *http.Server

	mu       sync.Mutex
	closed   bool
	stacks   []rules.Stack
	ips      []netip.Addr
	services map[rules.Name]*service
}

type service struct {
	Service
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
	// redirected is set for a connection that was made to another program's listener.
	redirected bool
}

// NewPorts returns Ports with none open. warn is told once of a port that is in use, which is then tried again.
func NewPorts(state func() Proxy, warn func(Service, error)) *Ports {
	p := &Ports{state: state, warn: warn, services: map[rules.Name]*service{}}
	p.server = httpserver.New(http.HandlerFunc(p.answer))
	p.server.BaseContext = func(l net.Listener) context.Context { return context.WithValue(context.Background(), ownerKey{}, l) }
	return p
}

// SetStacks says on which of the node's addresses the ports are open: those that serve NodePorts. Until it
// is called there are none.
func (p *Ports) SetStacks(stacks []rules.Stack) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stacks = stacks
	p.adjust(p.findIPs())
}

// Update opens and closes the ports of the Services that have changed, and changes their answers.
func (p *Ports) Update(changed ...Service) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var affected []*service
	for _, now := range changed {
		s := p.services[now.Name]
		if s == nil {
			s = &service{listeners: map[netip.AddrPort]net.Listener{}}
			p.services[now.Name] = s
		}
		s.Service = now
		affected = append(affected, s)
		if now.Port == 0 {
			delete(p.services, now.Name)
		}
	}
	p.adjust(affected)
}

// Run tries busy ports again and follows the node's addresses. When ctx ends it closes every port.
func (p *Ports) Run(ctx context.Context) error {
	tick := time.NewTicker(httpserver.RetryPeriod)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return p.closeAll()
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

func (p *Ports) closeAll() error {
	err := p.server.Close()
	// The server does not know of a listener that it has yet to serve.
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.adjust(slices.Collect(maps.Values(p.services)))
	return err
}

// findIPs decides which addresses to listen on. If they changed, it returns every Service.
func (p *Ports) findIPs() (affected []*service) {
	var ips []netip.Addr
	local := sync.OnceValue(host.Addresses)
	for _, stack := range p.stacks {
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
		_, served := s.Endpoints[rules.FamilyOf(at.Addr())]
		return !p.closed && s.Port != 0 && at.Port() == s.Port && served && slices.Contains(p.ips, at.Addr())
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
			if at := netip.AddrPortFrom(ip, s.Port); wanted(s, at) && s.listeners[at] == nil {
				if err := p.open(s, at); err != nil {
					failure = err
				}
			}
		}
		if failure != nil && !s.busy {
			p.warn(s.Service, failure)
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
	go func() { _ = p.server.Serve(ownedListener{Listener: l, owner: s, family: family}) }() // it ends when l is closed
	return nil
}

func (p *Ports) answer(w http.ResponseWriter, r *http.Request) {
	l := r.Context().Value(ownerKey{}).(ownedListener)
	p.mu.Lock()
	current := l.owner.Service
	p.mu.Unlock()
	body := struct {
		Service             rules.Name `json:"service"`
		LocalEndpoints      int        `json:"localEndpoints"`
		ServiceProxyHealthy bool       `json:"serviceProxyHealthy"`
	}{current.Name, current.Endpoints[l.family], p.state().Live}
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(body.LocalEndpoints))
	if current.Port == 0 || l.redirected {
		w.Header().Set("Connection", "close") // the port may be another's by the next request
	}
	writeHeader(w, body.LocalEndpoints > 0 && body.ServiceProxyHealthy)
	text, _ := json.MarshalIndent(body, "", "\t")
	_, _ = w.Write(text)
}
