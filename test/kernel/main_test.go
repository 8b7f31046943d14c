// Package kernel runs wakeproxy's packages inside the test process, against the real kernel. The process's own
// namespace is the first node, so the tests take turns.
//
// A test whose name begins with TestSerial drives a back end from one goroutine, where the race detector would only
// triple its time. The race detector watches all the others.
package kernel

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/api/apiaddr"
	"github.com/wakeproxy/wakeproxy/internal/files/objectfile"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/iptables"
	"github.com/wakeproxy/wakeproxy/rules/nftables"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var network = sync.OnceValue(func() *lab.Network { return lab.NewNetworkAround(&lab.Script{}, lab.Self()) })

func settings() plan.Settings {
	s := plan.Settings{NodeName: "node1", MasqueradeBit: 14, Unidle: plan.UnidleAnnotated, UnidlerPort: 10276}
	for _, text := range lab.Both(lab.ClusterCIDR) {
		cidr, _ := apiaddr.ParseCIDR(text)
		s.ClusterCIDRs = append(s.ClusterCIDRs, cidr)
	}
	return s
}

type fataler interface{ Fatal(...any) }

func must(t fataler, err error) {
	if err != nil {
		t.Fatal(err)
	}
}

func open(t fataler, p lab.Proxy) rules.Backend {
	if p.Mode == "nftables" {
		b, err := nftables.New(rules.Families[:])
		must(t, err)
		return b
	}
	b, err := iptables.New(context.Background(), rules.Families[:], true)
	must(t, err)
	return b
}

func removeRules(t fataler) {
	_, err := nftables.Remove()
	must(t, err)
	_, err = iptables.Remove(context.Background())
	must(t, err)
}

// freshListing removes the rules, and returns those that a new back end then writes for some objects.
func freshListing(t *testing.T, p lab.Proxy, objects plan.Update) string {
	removeRules(t)
	fresh := newDriver(t, p)
	defer fresh.backend.Close()
	fresh.planner.Apply(objects)
	fresh.commit(t, time.Now())
	return p.Listing(t, lab.Self())
}

func onEach(t *testing.T, test func(*testing.T, lab.Proxy)) { onThese(t, lab.Backends, test) }

func onThese(t *testing.T, proxies []lab.Proxy, test func(*testing.T, lab.Proxy)) {
	network()
	for _, p := range proxies {
		t.Run(p.Name, func(t *testing.T) {
			p.Hint(t, lab.Self())
			defer removeRules(t)
			test(t, p)
		})
	}
}

// A world remembers objects, so that it can say what differs from one set of Services to the next.
type world struct{ objects plan.Update }

func objectsOf(t fataler, services ...lab.Service) plan.Update {
	text := lab.JSON(lab.NodeObject(1))
	for _, s := range services {
		text += s.Manifest()
	}
	file, err := objectfile.Parse("test", []byte(text))
	must(t, err)
	objects, _ := objectfile.Merge([]*objectfile.File{file}, "node1", false)
	return objects
}

func (w *world) become(t fataler, services ...lab.Service) plan.Update {
	old := w.objects
	w.objects = objectsOf(t, services...)
	return objectfile.Difference(old, w.objects)
}

// A driver plans and commits by hand, as the sync loop would.
type driver struct {
	world
	planner *plan.Planner
	backend rules.Backend
	started bool
}

func newDriver(t fataler, p lab.Proxy) *driver {
	backend := open(t, p)
	return &driver{planner: plan.New(settings(), backend.Abilities()), backend: backend}
}

func (d *driver) sync(t fataler, now time.Time, services ...lab.Service) {
	d.planner.Apply(d.become(t, services...))
	d.commit(t, now)
}

func (d *driver) commit(t fataler, now time.Time) []plan.Change {
	planned := d.planner.Plan(now)
	var changes []rules.Change
	for _, c := range planned {
		changes = append(changes, rules.Change{Old: c.Old.Rules(), New: c.New.Rules()})
	}
	if d.started {
		must(t, d.backend.(rules.PodSetWriter).UpdatePodSets(context.Background(), d.planner.PodSetChanges()))
		must(t, d.backend.Update(context.Background(), changes))
	} else {
		must(t, d.backend.Replace(context.Background(), d.planner.Rules()))
	}
	d.started = true
	return planned
}
