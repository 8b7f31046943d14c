package plan

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

// moveGrace is how long an endpoint may be in no slice before it counts as gone. One that moves from slice to
// slice can leave the first before it comes to the second.
const moveGrace = time.Second

// resets reports whether the Service's connections are reset once their endpoint has gone.
func (d *draft) resets() bool { return d.entry.service.traffic.Resets && !d.BesideKubeProxy }

// decidePresent lists the endpoints that have not gone, whatever their state and their ports.
func (d *draft) decidePresent() {
	e := d.entry
	if !d.resets() {
		e.missing = nil
		return
	}
	var listed []netip.Addr
	for _, s := range e.slices {
		for _, endpoint := range s.endpoints {
			listed = append(listed, endpoint.ip)
		}
	}
	listed = distinctIPs(listed)
	var before []netip.Addr
	if e.plan != nil {
		before = e.plan.Present
	}
	missing := map[netip.Addr]time.Time{}
	for _, ip := range before {
		if rules.Has(listed, ip) {
			continue
		}
		since, noted := e.missing[ip]
		if !noted {
			since = d.Now
		}
		if d.Before(since.Add(moveGrace)) {
			missing[ip] = since
		}
	}
	e.missing = missing
	d.out.Present = distinctIPs(slices.AppendSeq(listed, maps.Keys(missing)))
}
