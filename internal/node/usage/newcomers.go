package usage

import (
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

const (
	// listingTime is how long a unit's new pod may take to be listed as one. A Job's pod has often ended by then.
	listingTime = 10 * time.Second
	// maxNewcomers bounds those of one Service. With more, it is surely in use.
	maxNewcomers = 64
)

// newcomers are the recent clients of a unit's member. Each may yet turn out to be one of the unit's own pods.
type newcomers map[netip.Addr]visit

type visit struct{ first, last time.Time }

// note takes in the clients of a scan, and forgets those that are now ignored or have long gone.
func (n newcomers) note(clients []netip.Addr, isIgnored func(netip.Addr) bool, now time.Time) {
	for _, client := range clients {
		v, known := n[client]
		if !known {
			v.first = now
		}
		v.last = now
		n[client] = v
	}
	for client, v := range n {
		if isIgnored(client) || now.Sub(v.last) > 3*listingTime {
			delete(n, client)
		}
	}
}

// lastUse returns the latest by a client that came before a time. The client is invalid if there is none.
func (n newcomers) lastUse(cameBefore time.Time) (client netip.Addr, at time.Time) {
	for c, v := range n {
		if !v.first.After(cameBefore) && v.last.After(at) {
			client = c
			at = v.last
		}
	}
	return client, at
}

// noteUse takes in what a scan has seen of a Service. A use of a unit's member is believed only after
// listingTime. That is safe, because it is believed at once when the Service settles.
func (s *service) noteUse(sc *scan, p *plan.Plan, ended time.Time) {
	clients := sc.clients[p]
	if client, used := sc.used[p]; used && (!p.Sleep.Watch.Together || len(clients) == maxNewcomers) {
		s.quietSince = ended
		s.client = client
	}
	if !p.Sleep.Watch.Together {
		return
	}
	if s.newcomers == nil {
		s.newcomers = newcomers{}
	}
	s.newcomers.note(clients, p.Sleep.Watch.Ignores, ended)
	cameBefore := ended.Add(-listingTime)
	if p.Sleep.Watch.SettlingVersion != "" {
		cameBefore = ended
	}
	if client, at := s.newcomers.lastUse(cameBefore); at.After(s.quietSince) {
		s.quietSince = at
		s.client = client
	}
}
