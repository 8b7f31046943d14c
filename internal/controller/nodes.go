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

	"github.com/wakeproxy/wakeproxy/internal/fleet"
	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/report"
)

// The nodes are summed up every sumPeriod. After a sum that has led to many decisions, the next waits
// pausePerDecision longer for each.
const (
	sumPeriod        = 250 * time.Millisecond
	pausePerDecision = time.Millisecond
)

var errNotListed = errors.New("the controller cannot list the Nodes, or the Leases in " + report.Namespace)

// nodes keeps the fleet's tally, and puts on the agenda the Services that it has news for.
type nodes struct {
	agenda *agenda

	mu     sync.Mutex
	tally  *fleet.Tally
	listed bool
}

func newNodes(a *agenda) *nodes { return &nodes{agenda: a, tally: fleet.NewTally()} }

func (n *nodes) nodeChanged(object metav1.Object, how change) {
	node := object.(*fleet.Node)
	if how == deleted {
		node = nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.tally.SetNode(object.GetName(), node, time.Now())
}

func (n *nodes) leaseChanged(object metav1.Object, how change) {
	now := time.Now()
	var r *fleet.Report
	if how != deleted {
		r = fleet.ReportIn(object.(*coordinationv1.Lease), how == listed, now)
	}
	n.mu.Lock()
	keys := n.tally.SetReport(object.GetName(), r, now)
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
		news := n.tally.Sum(time.Now())
		if !n.listed {
			n.listed = true
			news = fleet.ForAll
		}
		n.mu.Unlock()
		decisions := 0
		if news != fleet.ForNone {
			decisions = n.agenda.scheduleAll(metav1.NamespaceAll, news == fleet.ForSettling)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(sumPeriod + time.Duration(decisions)*pausePerDecision):
		}
	}
}

func (n *nodes) view(services []*corev1.Service) fleet.View {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.listed {
		return fleet.View{Err: errNotListed}
	}
	return n.tally.View(keysOf(services), time.Now())
}

// keysOf returns the names by which reports know some Services.
func keysOf(services []*corev1.Service) (keys []string) {
	for _, s := range services {
		keys = append(keys, s.Namespace+"/"+s.Name)
	}
	return keys
}
