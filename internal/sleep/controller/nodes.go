package controller

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reports"
)

// The nodes are summed up every sumPeriod, and less often in a large cluster: the pause grows by sumCost times
// what the sum took, and by pausePerDecision for each decision that it led to.
const (
	sumCost          = 200
	sumPeriod        = 250 * time.Millisecond
	longestSumPause  = 2 * time.Second
	pausePerDecision = time.Millisecond
)

var errNotListed = errors.New("the controller cannot list the Nodes, the TargetGroupBindings, or the Leases in " + report.Namespace)

// nodes keeps the aggregator of the nodes' reports, and puts on the agenda the Services that it has news for.
type nodes struct {
	agenda *agenda

	mu         sync.Mutex
	aggregator *reports.Aggregator
	listed     bool
}

func newNodes(a *agenda) *nodes { return &nodes{agenda: a, aggregator: reports.NewAggregator()} }

func (n *nodes) nodeChanged(object metav1.Object, how change) {
	node := object.(*reports.Node)
	if how == deleted {
		node = nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.aggregator.SetNode(object.GetName(), node, time.Now())
}

func (n *nodes) leaseChanged(object metav1.Object, how change) {
	now := time.Now()
	var r *reports.Report
	if how != deleted {
		r = reports.ReportIn(object.(*coordinationv1.Lease), how == listed, now)
	}
	n.mu.Lock()
	keys := n.aggregator.SetReport(object.GetName(), r, now)
	n.mu.Unlock()
	services := make([]member, len(keys))
	for i, key := range keys {
		namespace, name, _ := strings.Cut(key, "/")
		services[i] = member{namespace, lifecycle.ServiceRef(name)}
	}
	n.agenda.noteReport(services)
}

// sum is called once the Nodes and their reports have been listed, and works until ctx ends.
func (n *nodes) sum(ctx context.Context) {
	for {
		n.mu.Lock()
		began := time.Now()
		news := n.aggregator.Sum(began)
		rest := min(sumPeriod+sumCost*time.Since(began), longestSumPause)
		if !n.listed {
			n.listed = true
			news = reports.ForAll
		}
		n.mu.Unlock()
		decisions := 0
		if news != reports.ForNone {
			decisions = n.agenda.scheduleAll(metav1.NamespaceAll, news == reports.ForSettling)
		}
		if !pause.For(ctx, rest+time.Duration(decisions)*pausePerDecision) {
			return
		}
	}
}

func (n *nodes) view(services []*corev1.Service) reports.View {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.listed {
		return reports.View{Err: errNotListed}
	}
	return n.aggregator.View(keysOf(services), time.Now())
}

// keysOf returns the names by which reports know some Services.
func keysOf(services []*corev1.Service) (keys []string) {
	for _, s := range services {
		keys = append(keys, s.Namespace+"/"+s.Name)
	}
	return keys
}
