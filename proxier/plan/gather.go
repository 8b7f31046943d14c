package plan

import (
	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A supply is what a slice's endpoints get from it: a weight, and those of its ports that the Service has.
type supply struct {
	weight uint16
	ports  []suppliedPort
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
	supplies := make([]supply, len(e.slices))
	total := 0
	for i, s := range e.slices {
		from := &supplies[i]
		from.weight = s.weight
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
	}
	for i := range ports {
		ports[i].candidates = make([]candidate, 0, ports[i].count)
	}
	for _, l := range e.listings() {
		from := &supplies[l.slice]
		for _, port := range from.ports {
			c := candidate{l.endpoint, port.port, from.weight}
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
