package kernel

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// large returns a Service with ports from 80 on, and external IPs and endpoints that begin at an offset.
func large(ports, externalIPs, endpoints, offset int) lab.Service {
	s := lab.Service{Name: "large", IP: "10.96.1.1", Only: corev1.IPv4Protocol}
	for i := range ports {
		s.Ports = append(s.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Protocol: corev1.ProtocolTCP, Port: int32(80 + i)})
	}
	for i := range endpoints {
		s.Endpoints = append(s.Endpoints, fmt.Sprint(lab.Bulk(lab.BulkCIDR, 1+offset+i), " on=elsewhere slice=s", i/1000))
	}
	s.Edit = func(o *corev1.Service) {
		for i := range externalIPs {
			o.Spec.ExternalIPs = append(o.Spec.ExternalIPs, lab.Bulk("198.18.0.0/15", 1+offset+i))
		}
	}
	return s
}

// changeInSteps checks after each step that the Service leads to an endpoint that it had or will have.
func (d *driver) changeInSteps(t *testing.T, s lab.Service) plan.Change {
	t.Helper()
	d.planner.Apply(d.become(t, s))
	c := d.planner.Plan(time.Now())[0]
	steps := d.backend.(rules.Stepper).Steps(rules.Change{Old: c.Old.Rules(), New: c.New.Rules()})
	if len(steps) == 0 {
		t.Fatal("the change is not in steps")
	}
	for _, step := range steps {
		lab.Must(t, step(context.Background()))
		for range 20 {
			r := network().Pod().Patient().Try(lab.TCP, lab.At("10.96.1.1:80"))
			if !rules.InPool(c.Old.Ports[0].Cluster, r.Server) && !rules.InPool(c.New.Ports[0].Cluster, r.Server) {
				t.Fatalf("the connection was %s", r)
			}
		}
	}
	return c
}

var stepping = []lab.Proxy{lab.NFTables, lab.IPTables}

func TestSerialStepsServeThroughoutAndEndAsAFreshStartDoes(t *testing.T) {
	local := large(1, 8, 1500, 0)
	local.ExternalLocal = true
	onThese(t, stepping, func(t *testing.T, p lab.Proxy) {
		d := newDriver(t, p)
		defer func() { _ = d.backend.Close() }()
		d.sync(t, time.Now(), large(1, 1, 1, 0))
		for _, s := range []lab.Service{large(1, 8, 3100, 0), local, large(1, 8, 2100, 1), large(1100, 1, 6, 0), large(2, 1500, 2, 3)} {
			c := d.changeInSteps(t, s)
			port := c.New.Ports[len(c.New.Ports)-1]
			last := port.Frontends[len(port.Frontends)-1]
			lab.Must(t, network().Pod().Patient().Try(lab.TCP, lab.At(fmt.Sprint(last.IP, ":", last.Port))).Is(lab.Answered))
		}
		got := p.Listing(t, lab.Self())
		lab.Must(t, lab.Same("the rules, against a fresh start's", freshListing(t, p, d.objects), got))
	})
}

func TestSerialASharedTableOfSlotsIsWrittenInSteps(t *testing.T) {
	hashed := func(ports, endpoints, offset int) lab.Service {
		return large(ports, 3, endpoints, offset).Annotated(annotation.Balance, "flow-hash")
	}
	onThese(t, []lab.Proxy{lab.NFTables}, func(t *testing.T, p lab.Proxy) {
		d := newDriver(t, p)
		defer d.backend.Close()
		d.sync(t, time.Now(), large(2, 3, 2, 0))
		for _, s := range []lab.Service{hashed(2, 1100, 0), hashed(2, 600, 900), hashed(1, 600, 900), large(2, 3, 3000, 0), hashed(3, 5, 0)} {
			d.changeInSteps(t, s)
		}
		got := p.Listing(t, lab.Self())
		lab.Must(t, lab.Equal("the number of slots for 3 ports on 4 addresses", len(regexp.MustCompile(`(?m)^\t\t\d+ \. \d+ \. \d+ : `).FindAllString(got, -1)), 1024))
		lab.Must(t, lab.Same("the rules, against a fresh start's", freshListing(t, p, d.objects), got))
	})
}

// The last page of this pool is half as large as the others.
func TestSerialEveryPageOfALargePoolGetsItsShare(t *testing.T) {
	onEach(t, func(t *testing.T, p lab.Proxy) {
		const connections = 2000
		d := newDriver(t, p)
		defer d.backend.Close()
		d.sync(t, time.Now(), large(1, 0, 2560, 0))
		pool := d.planner.Plans()[0].Ports[0].Cluster
		var fifths [5]int
		for range connections {
			fifths[slices.Index(pool, network().Pod().Patient().Try(lab.TCP, lab.At("10.96.1.1:80")).Server)/512]++
		}
		// That is over six standard deviations.
		if slices.Min(fifths[:]) < connections/5-110 || slices.Max(fifths[:]) > connections/5+110 {
			t.Errorf("the fifths of the pool got %v", fifths)
		}
	})
}

// A paced back end makes each step of a large change only when it is given the result to add.
type paced struct {
	rules.Backend
	results chan error
}

func (b paced) Steps(c rules.Change) []func(context.Context) error {
	steps := b.Backend.(rules.Stepper).Steps(c)
	for i, step := range steps {
		steps[i] = func(ctx context.Context) error {
			select {
			case err := <-b.results:
				return errors.Join(step(ctx), err)
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
	return steps
}

// A history is the commits of a loop, as the names that they changed and those that they left unwritten.
type history struct {
	mu      sync.Mutex
	commits []string
}

func (h *history) Committing(plan.Commit) {}

func (h *history) Committed(c plan.Commit) {
	var changed, unwritten []string
	for _, change := range c.Changes {
		changed = append(changed, change.Name.Name)
	}
	for _, p := range c.Unwritten {
		unwritten = append(unwritten, p.Name.Name)
	}
	slices.Sort(changed)
	slices.Sort(unwritten)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.commits = append(h.commits, fmt.Sprint(changed, unwritten, c.Full))
}

// next lets steps be made until there is another commit, and returns it.
func (h *history) next(t *testing.T, b paced) (commit string) {
	t.Helper()
	lab.Eventually(t, func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		if len(h.commits) > 0 {
			commit, h.commits = h.commits[0], h.commits[1:]
			return nil
		}
		select {
		case b.results <- nil:
		default:
		}
		return errors.New("there is no commit")
	})
	return commit
}

func TestOtherChangesGoBetweenTheStepsOfALargeOne(t *testing.T) {
	onThese(t, stepping, func(t *testing.T, p lab.Proxy) {
		h, backend := &history{}, paced{open(t, p), make(chan error)}
		f, _, stop := run(t, proxier.Config{Settings: settings(), Observer: h}, backend)
		expect := func(want string) {
			t.Helper()
			lab.Must(t, lab.Equal("the commit", h.next(t, backend), want))
		}
		// begin returns once the first step of a change is being made.
		begin := func(services ...lab.Service) {
			f.put(t, services...)
			select {
			case backend.results <- nil:
			case <-time.After(lab.Patience):
				t.Fatal("no step is made")
			}
		}
		small, big := numbered(0).With("10.244.1.10"), large(4, 1000, 8, 0)
		f.put(t, small)
		expect("[s0] [] true")

		begin(small, big)
		small = small.With("10.244.1.11")
		f.put(t, small, big)
		expect("[s0] [large] false")
		expect("[large] [] false")

		// An edit that changes no rule is no commit.
		big.Labels = map[string]string{"a": "b"}
		f.put(t, small, big.Annotated("note", "text"))

		// An address passes to another Service only once the first has given it up.
		begin(small)
		small.ExternalIP = "198.18.0.255"
		f.put(t, small)
		expect("[large] [s0] false")
		expect("[s0] [] false")

		// So does a cluster IP, whatever the ports.
		small.ExternalIP = ""
		begin(small, big)
		expect("[s0] [large] false")
		expect("[large] [] false")
		heir := lab.Service{Name: "heir", IP: big.IP, Only: corev1.IPv4Protocol, Ports: lab.TCPOn(9)}
		begin(small, heir)
		expect("[large] [heir] false")
		expect("[heir] [] false")
		small.ExternalIP = "198.18.0.255"
		f.put(t, small)
		expect("[heir s0] [] false")

		// A large change waits for the address that it takes.
		begin(small, big)
		expect("[s0] [large] false")

		// A failed step has everything written, with what came meanwhile.
		f.put(t, small, large(4, 1000, 0, 1).Annotated(annotation.Unidle, "true"))
		backend.results <- errors.New("injected")
		lab.Eventually(t, func() error { return lab.Has(h.next(t, backend), "[large", "] [] true") })
		stop()
		got := p.Listing(t, lab.Self())
		lab.Must(t, lab.Same("the rules, against a fresh start's", freshListing(t, p, f.objects), got))
	})
}
