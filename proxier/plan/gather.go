package plan

import (
	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A supply is a slice, with those of its ports that the Service has.
type supply struct {
	endpoints []endpoint
	weight    uint16
	ports     []suppliedPort
}

type suppliedPort struct {
	slicePort
	into *gathered
}

type gathered struct {
	count      int
	candidates []candidate
}

// gather returns the endpoints of each of the Service's ports in order of IP, or false if they are too many.
func (p *place) gather(e *entry, family rules.Family) (map[portID][]candidate, bool) {
	ports := make([]gathered, len(e.service.ports))
	byID := make(map[portID]*gathered, len(ports))
	for i, port := range e.service.ports {
		byID[port.portID] = &ports[i]
	}
	supplies := make([]supply, 0, len(e.slices))
	total := 0
	for _, s := range e.slices {
		from := supply{endpoints: s.endpoints, weight: s.weight}
		if p.BesideKubeProxy { // a Service that has just woken is served as kube-proxy will serve it
			from.weight = annotation.DefaultWeight
		}
		for _, port := range s.ports {
			if into := byID[port.portID]; into != nil && s.Family == family {
				from.ports = append(from.ports, suppliedPort{port, into})
				into.count += len(s.endpoints)
				total += len(s.endpoints)
			}
		}
		if total > maxEntries {
			return nil, false
		}
		if len(from.ports) > 0 {
			supplies = append(supplies, from)
		}
	}
	for i := range ports {
		ports[i].candidates = make([]candidate, 0, ports[i].count)
	}
	for _, l := range inOrder(supplies) {
		for _, port := range l.from.ports {
			c := candidate{l.endpoint, port.port, l.from.weight}
			if e.passes(port.protocol, c) {
				c.endpoint = new(*c.endpoint)
				c.ready = true
			}
			port.into.candidates = append(port.into.candidates, c)
		}
	}
	byPort := make(map[portID][]candidate, len(byID))
	for id, port := range byID {
		byPort[id] = port.candidates
	}
	return byPort, true
}

type listing struct {
	*endpoint
	from *supply
}

// inOrder merges the slices, each of which is sorted, once for all ports. Sorting each port's endpoints would be
// most of what a change in a large pool costs. Of two with one IP, that of the earlier slice comes first.
func inOrder(supplies []supply) []listing {
	switch len(supplies) {
	case 0:
		return nil
	case 1:
		from := &supplies[0]
		all := make([]listing, len(from.endpoints))
		for i := range all {
			all[i] = listing{&from.endpoints[i], from}
		}
		return all
	}
	earlier := inOrder(supplies[:len(supplies)/2])
	later := inOrder(supplies[len(supplies)/2:])
	all := make([]listing, 0, len(earlier)+len(later))
	for len(earlier) > 0 && len(later) > 0 {
		if later[0].ip.Less(earlier[0].ip) {
			all = append(all, later[0])
			later = later[1:]
		} else {
			all = append(all, earlier[0])
			earlier = earlier[1:]
		}
	}
	all = append(all, earlier...)
	return append(all, later...)
}
