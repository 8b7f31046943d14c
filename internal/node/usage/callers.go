package usage

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// maxCallers fits the reserve of a report.
	maxCallers = 16
	// callerMemory leaves time for a report, and for another if that is lost.
	callerMemory = 2 * time.Minute
)

// Callers has the clients for a report's field of that name. Its zero value is ready for use.
type Callers struct {
	mu    sync.Mutex
	calls map[rules.Name]call
}

type call struct {
	client netip.Addr
	at     time.Time
}

// Add notes a call for pods. It makes room by forgetting the oldest.
func (c *Callers) Add(service rules.Name, client netip.Addr, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls == nil {
		c.calls = map[rules.Name]call{}
	}
	if c.calls[service] = (call{client, now}); len(c.calls) > maxCallers {
		delete(c.calls, slices.MinFunc(slices.Collect(maps.Keys(c.calls)), func(a, b rules.Name) int { return c.calls[a].at.Compare(c.calls[b].at) }))
	}
}

// recent returns none for nil.
func (c *Callers) recent(now time.Time) map[string]netip.Addr {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.calls, func(_ rules.Name, made call) bool { return now.Sub(made.at) > callerMemory })
	clients := map[string]netip.Addr{}
	for service, made := range c.calls {
		clients[service.String()] = made.client
	}
	return clients
}
