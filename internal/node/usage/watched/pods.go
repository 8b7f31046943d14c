package watched

import (
	"net/netip"
	"sync/atomic"

	"github.com/wakeproxy/wakeproxy/rules"
)

// Pods is the present addresses of some pods, which all the Services that ignore them share. The planner sets them
// while other goroutines read. The zero Pods has none.
type Pods struct{ sorted atomic.Pointer[[]netip.Addr] }

// Set replaces the addresses. The caller must not change them afterwards.
func (p *Pods) Set(sorted []netip.Addr) { p.sorted.Store(&sorted) }

// Has reports whether one of the pods has an address.
func (p *Pods) Has(ip netip.Addr) bool {
	sorted := p.sorted.Load()
	return sorted != nil && rules.Has(*sorted, ip)
}
