package e2e

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/wakeproxy/wakeproxy/internal/node/agent"
	"github.com/wakeproxy/wakeproxy/internal/node/config"
	"github.com/wakeproxy/wakeproxy/proxier/cluster"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// A stage is several proxies that watch one API server, each in a network of its own.
type stage struct {
	cluster  *lab.Cluster
	networks map[lab.Proxy]*lab.Network
	flags    []string
	present  []lab.Service
	beats    int
}

func newStage(t *testing.T, c *lab.Cluster, proxies []lab.Proxy, flags []string) *stage {
	s := &stage{cluster: c, networks: map[lab.Proxy]*lab.Network{}, flags: flags}
	for _, p := range proxies {
		n := lab.NewNetwork(t)
		s.networks[p] = n
		if p.Reference { // it does not follow addresses that come later
			n.Nodes[0].AddSecondAddress(t)
		}
		if p.Start(t, n.Nodes[0].Host, c, flags...); !p.Reference {
			n.Nodes[0].AddSecondAddress(t)
		}
	}
	// As it starts, kube-proxy 1.34 can miss its node's zone, and then learns of it only when it changes.
	if slices.ContainsFunc(proxies, func(p lab.Proxy) bool { return p.Reference }) {
		moved := lab.NodeObject(1)
		moved.Labels[corev1.LabelTopologyZone] = "elsewhere"
		c.PutNode(t, moved)
		c.PutNode(t, lab.NodeObject(1))
	}
	return s
}

func (s *stage) remove(t *testing.T, except []lab.Service) {
	for _, old := range s.present {
		if !slices.ContainsFunc(except, func(now lab.Service) bool { return now.Name == old.Name }) {
			s.cluster.Delete(t, old)
		}
	}
	s.present = except
}

// marker is a Service that changes after all others, in both its address and its endpoint. Watches
// keep their order, so a proxy that serves it has seen the rest.
func (s *stage) marker() lab.Service {
	m := lab.Service{Name: "marker", IP: "10.96.9.9", Ports: lab.TCPOn(int32(1000 + s.beats))}.With(fmt.Sprint("10.244.1.", 100+s.beats%100))
	if slices.Contains(s.flags, "--service-proxy-name=wakeproxy") {
		m.Labels = ours
	}
	return m
}

// set makes these the Services, and waits until every proxy has them.
func (s *stage) set(t *testing.T, services []lab.Service) {
	s.remove(t, services)
	s.cluster.Put(t, services...)
	// The marker can answer in the middle of a sync. When it has changed again, that sync has ended.
	for range 2 {
		s.beats++
		s.cluster.Put(t, s.marker())
		for _, n := range s.networks {
			awaitAnswer(t, n.Pod().Waiting(100*time.Millisecond), fmt.Sprint("10.96.9.9:", 1000+s.beats), s.marker().Endpoints[0])
		}
	}
}

// planner plans as the agent of a stage does.
func (s *stage) planner(t *testing.T, p lab.Proxy) *plan.Planner {
	flags, fs := config.NewFlags(), pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.AddRuleFlags(fs)
	lab.Must(t, fs.Parse(append(p.RuleFlags(s.networks[p].Nodes[0].Host), s.flags...)))
	c, err := flags.Resolve(fs)
	lab.Must(t, err)
	source, err := cluster.New(s.cluster.Config, c.Settings.NodeName, c.Settings.ProxyName)
	lab.Must(t, err)
	objects, err := source.Snapshot(context.Background())
	lab.Must(t, err)
	planner := plan.New(c.Settings, agent.Syntaxes[c.PreferredMode()].Abilities)
	planner.Apply(objects)
	planner.Plan(time.Now())
	return planner
}

// pastOneRetry is the time that an ICMP error can take to refuse TCP: one that comes back within
// the client's own system call counts only when the SYN is sent again.
const pastOneRetry = 2500 * time.Millisecond

// compare fails unless every probe meets its fate. It tries again, since a sample can miss an
// endpoint by chance, or meet a conntrack entry from an earlier step.
func compare(t *testing.T, p lab.Proxy, n *lab.Network, want map[probe]fate) {
	var wg sync.WaitGroup
	slots := make(chan struct{}, 12)
	for probe, wanted := range want {
		wg.Go(func() {
			timeout := 500 * time.Millisecond
			if wanted.outcome != lab.Dropped {
				timeout = pastOneRetry
				slots <- struct{}{}
				defer func() { <-slots }()
			}
			var got fate
			for range 4 {
				if got = observe(n, probe, len(wanted.endpoints), timeout); got.String() == wanted.String() {
					return
				}
			}
			t.Errorf("%s: %s: got %s, want %s", p.Name, probe, got, wanted)
		})
	}
	wg.Wait()
}

func TestScenarios(t *testing.T) {
	playAll(t, slices.DeleteFunc(slices.Clone(scenarios), func(sc scenario) bool { return !strings.Contains(sc.name, *scenarioName) }))
}

// proxies returns those that a scenario is for.
func (sc scenario) proxies() []lab.Proxy {
	proxies := slices.Clone(lab.Backends)
	if *parity && !sc.beyond {
		proxies = append(proxies, lab.KubeProxies...)
	}
	if *inVM { // each command of iptables takes an emulator a second
		proxies = []lab.Proxy{lab.NFTables}
	}
	return slices.DeleteFunc(proxies, func(p lab.Proxy) bool { return sc.mode != "" && sc.mode != p.Mode })
}

// playAll starts proxies once for all the scenarios that need the same ones, with the same flags. Each such
// cast is a subtest, named after its first scenario.
func playAll(t *testing.T, scenarios []scenario) {
	t.Parallel()
	var casts [][]scenario
	for _, sc := range scenarios {
		i := slices.IndexFunc(casts, func(cast []scenario) bool {
			return slices.Equal(cast[0].flags, sc.flags) && slices.Equal(cast[0].proxies(), sc.proxies())
		})
		if i >= 0 {
			casts[i] = append(casts[i], sc)
		} else if len(sc.proxies()) > 0 {
			casts = append(casts, []scenario{sc})
		}
	}
	for _, cast := range casts {
		t.Run(cast[0].name+" and the like", func(t *testing.T) {
			t.Parallel()
			s := newStage(t, lab.BorrowCluster(t), cast[0].proxies(), cast[0].flags)
			for _, sc := range cast {
				t.Run(strings.TrimSpace(sc.name+" "+sc.mode), func(t *testing.T) { s.play(t, sc) })
			}
		})
	}
}

func (s *stage) play(t *testing.T, sc scenario) {
	s.remove(t, nil)
	for _, step := range sc.steps {
		s.set(t, step.services)
		var wg sync.WaitGroup
		for p, n := range s.networks {
			wg.Go(func() { compare(t, p, n, parseExpectations(p, n, step.want)) })
		}
		wg.Wait()
		for p, n := range s.networks {
			if !p.Reference {
				s.checkExplain(t, p, parseExpectations(p, n, step.want))
				s.checkRender(t, p)
			}
		}
	}
}

// checkExplain holds explain's answers against what the packets have just shown.
func (s *stage) checkExplain(t *testing.T, p lab.Proxy, shown map[probe]fate) {
	planner, n := s.planner(t, p), s.networks[p]
	for probe, want := range shown {
		got := explained(planner, n, probe)
		// Explain knows only the Node's primary address, and not what listens on the node.
		if probe.to.Port() == 30080 && got.outcome == lab.Untouched && (want.outcome == lab.Refused || probe.to.Addr() != n.Node().Address(probe.to)) {
			continue
		}
		if got.String() != want.String() {
			t.Errorf("%s: %s: explain says %s, and packets %s", p.Name, probe, got, want)
		}
	}
}

// checkRender shows that render prints what the agent has installed, and that the host's tools can
// load their own listing of it again.
func (s *stage) checkRender(t *testing.T, p lab.Proxy) {
	node := s.networks[p].Nodes[0].Host
	loaded := p.LoadRendered(t, slices.Concat([]string{"--kubeconfig", s.cluster.Admin}, p.RuleFlags(node), s.flags)...)
	want := p.Listing(t, loaded)
	// With iptables the marker answers once nat is written, ahead of the other tables.
	lab.Eventually(t, func() error { return lab.Same(p.Name+"'s rules, against render's", want, p.Listing(t, node)) })
	if p.Mode == "nftables" {
		again := lab.NewHost(t, "scratch")
		again.Feed(t, node.Run(t, "nft", "list", "ruleset"), "nft", "-f", "-")
		lab.Must(t, lab.Same("the listing, loaded again", want, p.Listing(t, again)))
	}
}

func TestGeneratedServicesAgreeWithKubeProxy(t *testing.T) {
	if !*parity {
		t.Skip("make parity runs this")
	}
	t.Parallel()
	s := newStage(t, lab.BorrowCluster(t), slices.Concat(lab.Backends, lab.KubeProxies), nil)
	for seed := range *seeds {
		services, probes := generate(seed)
		s.set(t, services)
		for _, reference := range lab.KubeProxies {
			want := map[probe]fate{}
			var mu sync.Mutex
			var wg sync.WaitGroup
			for _, p := range probes {
				wg.Go(func() {
					f := observe(s.networks[reference], p, 12, pastOneRetry)
					mu.Lock()
					defer mu.Unlock()
					if f.outcome == lab.Untouched && p.client == "node" && reference.Mode == "iptables" {
						f.outcome = lab.Refused // see refusedEverywhere
					}
					want[p] = f
				})
			}
			wg.Wait()
			outcomes := map[lab.Outcome]int{}
			for f := range maps.Values(want) {
				outcomes[f.outcome]++
			}
			t.Logf("seed %d, %s: %v", seed, reference.Name, outcomes)
			for _, p := range lab.Backends {
				if p.Mode == reference.Mode {
					compare(t, p, s.networks[p], want)
				}
			}
		}
		if t.Failed() {
			t.Fatalf("seed %d: %+v", seed, services)
		}
	}
}
