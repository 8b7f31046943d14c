// Package connections turns the kernel's counters of connections into metrics for each Service port. It must not
// know how a back end counts.
package connections

import (
	"iter"
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/rules"
)

// A Kind is what a counter counts.
type Kind uint8

// The kinds.
const (
	New Kind = iota
	Refused
)

var (
	labels       = []string{"namespace", "service", "port"}
	descriptions = [...]*prometheus.Desc{
		New: prometheus.NewDesc("wakeproxy_service_connections_total",
			"New connections to a Service port on this node, whatever became of them.", labels, nil),
		Refused: prometheus.NewDesc("wakeproxy_service_connections_refused_total",
			"Those of them that were refused or dropped for want of an endpoint.", labels, nil),
	}
)

// A Reading has, for each Kind, what the kernel's counters show, by the back end's names for them.
type Reading[ID comparable] [len(descriptions)]map[ID]uint64

// NewReading returns an empty Reading.
func NewReading[ID comparable]() Reading[ID] { return Reading[ID]{New: {}, Refused: {}} }

func (r Reading[ID]) anyBelow(earlier Reading[ID]) bool {
	for kind := range r {
		for id, count := range r[kind] {
			if count < earlier[kind][id] {
				return true
			}
		}
	}
	return false
}

// counts has a number for each Kind.
type counts [len(descriptions)]uint64

// A Collector reads the counters at each scrape. It adds up how far each has risen, so a port's total does not
// fall when one of its counters goes or is reset.
type Collector[ID comparable] struct {
	read       func(wanted iter.Seq[ID]) (Reading[ID], error)
	countersOf func(rules.Name, *rules.Port) []ID

	mu sync.Mutex
	// services is nil while the rules count nothing.
	services map[rules.Name]*rules.Service

	// scraping guards the rest. No commit waits for it.
	scraping sync.Mutex
	last     Reading[ID]
	totals   map[port]counts
}

// A port is one in both families.
type port struct {
	service rules.Name
	name    string
}

// NewCollector returns a Collector that has no Services yet. A Reading may have more counters than are wanted.
func NewCollector[ID comparable](read func(wanted iter.Seq[ID]) (Reading[ID], error), countersOf func(rules.Name, *rules.Port) []ID) *Collector[ID] {
	return &Collector[ID]{read: read, countersOf: countersOf}
}

// Replace tells it of a whole rule set.
func (c *Collector[ID]) Replace(set *rules.Set) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.services = nil
	if set.Node.CountConnections {
		c.services = map[rules.Name]*rules.Service{}
		maps.Copy(c.services, set.Services)
	}
}

// Update tells it of changes.
func (c *Collector[ID]) Update(changes ...rules.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.services == nil {
		return
	}
	for _, change := range changes {
		if change.New != nil {
			c.services[change.New.Name] = change.New
		} else if change.Old != nil {
			delete(c.services, change.Old.Name)
		}
	}
}

// Describe implements prometheus.Collector.
func (c *Collector[ID]) Describe(to chan<- *prometheus.Desc) {
	for _, d := range descriptions {
		to <- d
	}
}

// Collect implements prometheus.Collector. A port that has had no connection is left out, as most are on most nodes.
func (c *Collector[ID]) Collect(to chan<- prometheus.Metric) {
	c.scraping.Lock()
	defer c.scraping.Unlock()
	if err := c.catchUp(); err != nil {
		klog.ErrorS(err, "Could not read the counters of connections, so the metrics are those of the last scrape")
	}
	for p, total := range c.totals {
		for kind, count := range total {
			to <- prometheus.MustNewConstMetric(descriptions[kind], prometheus.CounterValue, float64(count), p.service.Namespace, p.service.Name, p.name)
		}
	}
}

func (c *Collector[ID]) catchUp() error {
	c.mu.Lock()
	services := slices.Collect(maps.Values(c.services))
	c.mu.Unlock()
	if len(services) == 0 {
		c.totals = nil
		return nil
	}
	wanted := c.countersOfAll(services)
	reading, err := c.read(wanted)
	// Each commit of legacy iptables zeroes every counter, and then adds its count back. To take that for a reset would count it twice.
	if err == nil && reading.anyBelow(c.last) {
		reading, err = c.read(wanted)
	}
	if err != nil {
		return err
	}
	last := NewReading[ID]()
	totals := map[port]counts{}
	for _, s := range services {
		for i := range s.Ports {
			p := port{s.Name, s.Ports[i].Name}
			total, begun := totals[p]
			if !begun {
				total = c.totals[p]
			}
			for _, id := range c.countersOf(s.Name, &s.Ports[i]) {
				for kind := range total {
					before := c.last[kind][id]
					now, listed := reading[kind][id]
					if !listed { // a listing skips some while the kernel resizes their set
						now = before
					}
					total[kind] += rise(before, now)
					last[kind][id] = now
				}
			}
			if total != (counts{}) {
				totals[p] = total
			}
		}
	}
	c.last = last
	c.totals = totals
	return nil
}

func (c *Collector[ID]) countersOfAll(services []*rules.Service) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		for _, s := range services {
			for i := range s.Ports {
				for _, id := range c.countersOf(s.Name, &s.Ports[i]) {
					if !yield(id) {
						return
					}
				}
			}
		}
	}
}

func rise(before, now uint64) uint64 {
	if now < before {
		return now // something has reset the counter
	}
	return now - before
}
