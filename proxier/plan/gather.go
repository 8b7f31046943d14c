package plan

import (
	"slices"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

// scratch is memory for gathering one Service's endpoints, which the next Service's then take.
type scratch struct {
	byID       map[portID]int
	counts     []int
	supplies   []supply
	ports      []suppliedPort
	candidates []candidate
	byPort     [][]candidate
}

// largestScratch is the most candidates, or ports, whose memory is kept.
const largestScratch = 1 << 15

// A supply is what a slice's endpoints get from it: a weight, and those of its ports that the Service has.
type supply struct {
	weight uint16
	ports  []suppliedPort
}

type suppliedPort struct {
	slicePort
	// index is among the Service's ports.
	index int
}

// sized returns a slice of so many zero values, in the given one's memory if that is enough.
func sized[T any](s []T, size int) []T { return append(s[:0], make([]T, size)...) }

// gather returns the endpoints of each of the Service's ports in order of IP, or false if they are too many. They
// are valid until the next call with the same scratch.
func (p *place) gather(e *entry, family rules.Family, in *scratch) ([][]candidate, bool) {
	if in.byID == nil || len(in.byID) > 8 || len(in.candidates) > largestScratch || len(in.ports) > largestScratch {
		*in = scratch{byID: map[portID]int{}}
	}
	total := p.findSupplies(e, family, in)
	if total > maxEntries {
		return nil, false
	}
	in.candidates = slices.Grow(in.candidates[:0], total)[:total]
	in.byPort = sized(in.byPort, len(e.service.ports))
	rest := in.candidates
	for i, count := range in.counts {
		in.byPort[i], rest = rest[:0:count], rest[count:]
	}
	for _, l := range e.listings() {
		from := &in.supplies[l.slice]
		for _, port := range from.ports {
			c := candidate{l.endpoint, port.port, from.weight}
			if e.passes(port.protocol, c) {
				c.endpoint = new(*c.endpoint)
				c.ready = true
			}
			in.byPort[port.index] = append(in.byPort[port.index], c)
		}
	}
	for i, port := range e.service.ports {
		in.byPort[i] = in.byPort[in.byID[port.portID]] // a manifest can give two ports one name
	}
	return in.byPort, true
}

// findSupplies fills in what each slice supplies, and how many candidates each port gets. It returns their sum, or
// stops early with one that is past the limit.
func (p *place) findSupplies(e *entry, family rules.Family, in *scratch) (total int) {
	clear(in.byID)
	for i, port := range e.service.ports {
		in.byID[port.portID] = i
	}
	in.counts = sized(in.counts, len(e.service.ports))
	in.supplies = sized(in.supplies, len(e.slices))
	in.ports = in.ports[:0]
	for i, s := range e.slices {
		first := len(in.ports)
		for _, port := range s.ports {
			if index, wanted := in.byID[port.portID]; wanted && s.Family == family {
				in.ports = append(in.ports, suppliedPort{port, index})
				in.counts[index] += len(s.endpoints)
				total += len(s.endpoints)
			}
		}
		in.supplies[i] = supply{s.weight, in.ports[first:]}
		if p.BesideKubeProxy { // a Service that has just woken is served as kube-proxy will serve it
			in.supplies[i].weight = annotation.DefaultWeight
		}
		if total > maxEntries {
			break
		}
	}
	return total
}
