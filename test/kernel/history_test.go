package kernel

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// drawService draws from few addresses, so that Services share endpoints and contest addresses.
func drawService(t *rapid.T, i int) lab.Service {
	one := func(label string, choices ...string) string { return rapid.SampledFrom(choices).Draw(t, label) }
	s := lab.Service{
		Name: fmt.Sprint("s", i), IP: fmt.Sprint("10.96.0.", 10+i), NodePort: rapid.SampledFrom([]int32{0, 30080, 30081}).Draw(t, "nodePort"),
		ExternalIP: one("external", "", "198.51.100.1", "10.96.0.10"), Balancer: one("balancer", "", "198.51.100.1", "198.51.100.2"),
		Ranges:        strings.Fields(one("ranges", "", "203.0.113.0/28", "192.168.10.0/24 203.0.113.0/28")),
		InternalLocal: rapid.Bool().Draw(t, "internalLocal"), ExternalLocal: rapid.Bool().Draw(t, "externalLocal"),
		Affinity: rapid.SampledFrom([]int32{0, 0, 60, 600}).Draw(t, "affinity"), HealthPort: int32(32000 + i),
	}
	for range rapid.IntRange(0, 4).Draw(t, "endpoints") {
		s.Endpoints = append(s.Endpoints, one("ip", "10.244.1.10", "10.244.1.11", "10.244.2.10", "10.244.2.11")+" "+
			one("state", "", "", "unready", "terminating", "port=8081", "slice=b", "zone=a", "weight=0", "weight=300"))
	}
	s = s.Annotated(strings.Fields(one("traffic", "", "", "", annotation.Balance+" round-robin", annotation.Balance+" round-robin "+annotation.ResetConnections+" true",
		annotation.Balance+" source-hash", annotation.ResetConnections+" true"))...)
	s = s.Annotated(annotation.IgnoreSources, one("ignored", "10.0.0.0/8", "namespace/default", "service/default/s0, service/default/s1", "service/default/s1, 10.1.0.0/16"))
	return s.Annotated(strings.Fields(one("annotations", "", "", annotation.Unidle+" true",
		annotation.Unidle+" true "+annotation.Hold+" relay", annotation.IdledAt+" 2026-01-01T00:00:00Z"))...)
}

// Whatever events and restarts came before, the rules are those of a fresh start.
func TestSerialRulesDependOnlyOnThePresent(t *testing.T) {
	// A short seeded run, unless flags such as -rapid.checks=1000 -rapid.seed=0 ask for another.
	set := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { set[f.Name] = true })
	for name, value := range map[string]string{"rapid.checks": "12", "rapid.steps": "12", "rapid.seed": "1", "rapid.nofailfile": "true"} {
		if !set[name] {
			lab.Must(t, flag.Set(name, value))
		}
	}
	onEach(t, func(outer *testing.T, p lab.Proxy) {
		rapid.Check(outer, func(t *rapid.T) {
			services, now, d := map[int]lab.Service{}, time.Now(), newDriver(t, p)
			defer func() { _ = d.backend.Close() }()
			sync := func(t *rapid.T) { d.sync(t, now, slices.Collect(maps.Values(services))...) }
			restart := func(t *rapid.T) {
				must(t, d.backend.Close())
				d = newDriver(t, p)
			}
			change := func(t *rapid.T) {
				for range rapid.IntRange(1, 3).Draw(t, "count") {
					i := rapid.IntRange(0, 3).Draw(t, "service")
					if services[i] = drawService(t, i); rapid.IntRange(0, 4).Draw(t, "delete") == 4 {
						delete(services, i)
					}
				}
				sync(t)
			}
			sync(t)
			t.Repeat(map[string]func(*rapid.T){
				"change": change, "change again": change,
				"restart": func(t *rapid.T) { restart(t); change(t) },
				"wait":    func(t *rapid.T) { now = now.Add(40 * time.Second); d.commit(t, now) },
			})
			for range 2 { // a hold after idled-at has gone, and then the grace after that
				now = now.Add(time.Hour)
				d.commit(t, now)
			}
			got := p.Listing(outer, lab.Self())
			removeRules(t)
			restart(t)
			sync(t)
			must(t, lab.Same("the rules, against a fresh start's", p.Listing(outer, lab.Self()), got))
		})
	})
}
