package connections

import (
	"errors"
	"fmt"
	"iter"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/wakeproxy/wakeproxy/rules"
)

// service returns one whose only port has a counter for each number, in a family each.
func service(name string, counters ...uint16) *rules.Service {
	s := &rules.Service{Name: rules.Name{Namespace: "shop", Name: name}}
	for _, id := range counters {
		s.Ports = append(s.Ports, rules.Port{Name: "http", Frontends: []rules.Frontend{{Address: rules.Address{Port: id}}}})
	}
	return s
}

func TestATotalNeverFalls(t *testing.T) {
	var kernel map[uint16]uint64
	c := NewCollector(func(iter.Seq[uint16]) (Reading[uint16], error) {
		if kernel == nil {
			return Reading[uint16]{}, errors.New("the kernel cannot be read")
		}
		return Reading[uint16]{New: kernel}, nil
	}, func(_ rules.Name, p *rules.Port) []uint16 { return []uint16{p.Frontends[0].Port} })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	c.Replace(&rules.Set{Node: rules.Node{CountConnections: true}})
	for _, step := range []struct {
		what    string
		changes []rules.Change
		kernel  map[uint16]uint64
		want    string
	}{
		{"no connection yet", []rules.Change{{New: service("web", 1, 2)}}, map[uint16]uint64{1: 0, 2: 0}, "map[]"},
		{"both counters", nil, map[uint16]uint64{1: 5, 2: 10}, "map[web:15]"},
		{"a listing that misses one", nil, map[uint16]uint64{1: 6}, "map[web:16]"},
		{"and then has it again", nil, map[uint16]uint64{1: 6, 2: 11}, "map[web:17]"},
		{"a listing that fails", nil, nil, "map[web:17]"},
		{"a reset", nil, map[uint16]uint64{1: 2, 2: 11}, "map[web:19]"},
		{"a counter passes to another Service", []rules.Change{{New: service("web", 1)}, {New: service("db", 2)}}, map[uint16]uint64{1: 2, 2: 12}, "map[db:1 web:19]"},
		{"a Service goes", []rules.Change{{Old: service("db", 2)}}, map[uint16]uint64{1: 3}, "map[web:20]"},
	} {
		c.Update(step.changes...)
		kernel = step.kernel
		families, err := registry.Gather()
		totals := map[string]float64{}
		for _, family := range families {
			for _, m := range family.GetMetric() {
				totals[m.GetLabel()[2].GetValue()] += m.GetCounter().GetValue()
			}
		}
		if got := fmt.Sprint(totals); got != step.want || err != nil {
			t.Errorf("%s: got %s and %v, want %s", step.what, got, err, step.want)
		}
	}
}

func TestACounterThatIsZeroForAMomentIsNotCountedAgain(t *testing.T) {
	counts := []uint64{1000, 0, 1001, 1002}
	c := NewCollector(func(iter.Seq[int]) (Reading[int], error) {
		defer func() { counts = counts[1:] }()
		return Reading[int]{New: {0: counts[0]}}, nil
	}, func(rules.Name, *rules.Port) []int { return []int{0} })
	web := service("web", 1)
	c.Replace(&rules.Set{Node: rules.Node{CountConnections: true}, Services: map[rules.Name]*rules.Service{web.Name: web}})
	for want := range uint64(3) {
		if err := c.catchUp(); err != nil || c.totals[port{web.Name, "http"}][New] != 1000+want {
			t.Errorf("got %v and %v, want %d", c.totals, err, 1000+want)
		}
	}
}

func TestNothingIsReadUnlessTheRulesCount(t *testing.T) {
	c := NewCollector(func(iter.Seq[int]) (Reading[int], error) {
		t.Error("the kernel was read")
		return Reading[int]{}, nil
	}, func(rules.Name, *rules.Port) []int { return nil })
	c.Replace(&rules.Set{})
	c.Update(rules.Change{New: service("web", 1)})
	c.Collect(nil)
}
