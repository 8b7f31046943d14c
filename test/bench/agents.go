package main

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/node/usage"
	"github.com/wakeproxy/wakeproxy/internal/process"
	"github.com/wakeproxy/wakeproxy/test/internal/lab"
)

// agents stands in for those of a fleet. Each composes and writes its reports with the agent's own code and
// rights, at a time of its own in the interval. They share one watch of the Services, and have no rules.
type agents struct {
	fleet
	all []*simulatedAgent
	// numbers has each Service's place in the slices below, by namespace/name.
	numbers map[string]int

	mu       sync.Mutex
	states   []annotation.State
	findings []usage.Finding
	// lastUse is zero while the use goes on.
	lastUse time.Time
}

type simulatedAgent struct {
	hosts    []int
	composer *usage.Composer
	write    func(context.Context, report.Report) error
	// A report that cannot be written while the last one is counts as lost.
	writing, lost atomic.Bool
}

func startAgents(t *lab.Script, c *lab.Cluster, f fleet) *agents {
	ctx, stop := context.WithCancel(context.Background())
	t.Cleanup(stop)
	config, err := process.DaemonConfig(c.Kubeconfig(t, c.Config.Host, c.Token), "")
	lab.Must(t, err)
	config.QPS = -1
	config.WarningHandler = rest.NoWarnings{}
	client := kubernetes.NewForConfigOrDie(config)
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	lab.Must(t, err)

	a := &agents{fleet: f, numbers: map[string]int{}, states: make([]annotation.State, f.services)}
	byName := map[string]*simulatedAgent{}
	for _, n := range nodes.Items {
		uid := n.UID
		byName[n.Name] = &simulatedAgent{composer: usage.NewComposer(), write: usage.LeaseWriter(client.CoordinationV1(), n.Name, func() types.UID { return uid })}
		a.all = append(a.all, byName[n.Name])
	}
	for i := range f.services {
		name := fmt.Sprint(f.namespace(i), "/s", i)
		a.numbers[name] = i
		seen := report.Service{Used: true, Client: netip.MustParseAddr(lab.Bulk(lab.BulkCIDR, 1<<20+i))}
		a.findings = append(a.findings, usage.Finding{Service: seen, Name: name, IdleAfter: fleetIdleAfter})
		for j := range fleetReplicas {
			byName[f.nodeOf(i, j)].hosts = append(byName[f.nodeOf(i, j)].hosts, i)
		}
	}
	informer := lab.Informer(client.CoreV1().RESTClient(), "services", &corev1.Service{})
	_, err = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, s any) { a.serviceChanged(s.(*corev1.Service)) }})
	lab.Must(t, err)
	go informer.RunWithContext(ctx)
	go a.run(ctx)
	// Their heartbeats are spread evenly once each has written.
	time.Sleep(min(report.HeartbeatIntervals, time.Duration(f.nodes/100)) * fleetInterval)
	return a
}

func (a *agents) serviceChanged(s *corev1.Service) {
	i, sleeps := a.numbers[s.Namespace+"/"+s.Name]
	if !sleeps {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.states[i] = annotation.Parse(s.Annotations).State
	a.findings[i].Settling = 0
	if a.states[i].AwaitsNodes() {
		a.findings[i].Settling = report.ServiceVersionOf(s.ResourceVersion)
	}
}

func (a *agents) run(ctx context.Context) {
	start := time.Now()
	for turn := 0; ctx.Err() == nil; turn++ {
		time.Sleep(time.Until(start.Add(time.Duration(turn) * fleetInterval / time.Duration(a.nodes))))
		// Agents have not all started within one interval.
		if number := turn % a.nodes; turn/a.nodes >= number%report.HeartbeatIntervals {
			a.report(ctx, a.all[number])
		}
	}
}

func (a *agents) report(ctx context.Context, agent *simulatedAgent) {
	now := time.Now()
	if agent.lost.Swap(false) {
		agent.composer.Lost()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	quiet := report.MillisOf(now.Sub(cmp.Or(a.lastUse, now)))
	for i := range a.findings {
		a.findings[i].Quiet = quiet
		a.findings[i].Hosted = false
	}
	for _, i := range agent.hosts {
		a.findings[i].Hosted = !a.states[i].Asleep()
	}
	node := report.Report{Interval: report.MillisOf(fleetInterval), Watched: report.MillisOf(24 * time.Hour)}
	r, due := agent.composer.Compose(node, a.findings, now)
	if !due {
		return
	}
	if !agent.writing.CompareAndSwap(false, true) {
		agent.lost.Store(true)
		return
	}
	go func() {
		defer agent.writing.Store(false)
		if agent.write(ctx, r) != nil {
			agent.lost.Store(true)
		}
	}()
}

func (a *agents) stopUse() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lastUse = time.Now()
}

func (a *agents) count(matches func(annotation.State) bool) (count int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, state := range a.states {
		if matches(state) {
			count++
		}
	}
	return count
}
