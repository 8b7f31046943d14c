package iptables

import (
	"net/netip"
	"os"
	"strings"

	"github.com/wakeproxy/wakeproxy/rules"
)

// recentListSize returns how many clients an endpoint's list keeps.
func recentListSize() string {
	size, err := os.ReadFile("/sys/module/xt_recent/parameters/ip_list_tot")
	if err != nil {
		return "100" // the module is not loaded yet, and this is its default
	}
	return strings.TrimSpace(string(size))
}

// Stick returns the endpoint that a client of a port with affinity is bound to, binding it to candidate
// if it has none. It may be called from any goroutine.
func (b *Backend) Stick(service rules.Name, port *rules.Port, client netip.Addr, candidate netip.AddrPort) (netip.AddrPort, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	list := func(e netip.AddrPort) string {
		return "/proc/thread-self/net/xt_recent/" + endpointName(service, port, e)
	}
	for _, endpoint := range port.Endpoints() {
		clients, _ := os.ReadFile(list(endpoint)) // a list that is missing has no clients
		if strings.Contains(string(clients), "src="+client.StringExpanded()+" ") {
			return endpoint, nil
		}
	}
	return candidate, os.WriteFile(list(candidate), []byte("+"+client.String()+"\n"), 0)
}
