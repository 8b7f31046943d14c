// Package fleet folds the Nodes and their reports together, so that what they say of one Service can be
// had without going through them all. It does no I/O and reads no clock, and it must not decide whether a
// Service sleeps.
package fleet

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/report"
)

// useMemory is how long a use is kept after a node last told of it. Whoever judges a Service looks far more often.
const useMemory = 10 * time.Minute

// A Tally is the present word of every node. Bad news is in the next View, and good news about the nodes
// as a whole after the next Sum. It is not safe for concurrent use.
type Tally struct {
	nodes   map[string]*Node
	reports map[string]*Report
	// witnesses has the nodes that list each Service, apart from those in listingAll.
	witnesses  map[string]map[string]*Report
	listingAll map[string]*Report
	lastUses   map[string]toldUse

	summary Summary
	// summed is the summary as of the last Sum, as are ready and balanced. nodesChanged is set if those are out of date.
	summed          Summary
	ready, balanced []string
	nodesChanged    bool
}

type toldUse struct {
	Use
	told time.Time
}

// NewTally returns an empty one.
func NewTally() *Tally {
	return &Tally{
		nodes: map[string]*Node{}, reports: map[string]*Report{},
		witnesses: map[string]map[string]*Report{}, listingAll: map[string]*Report{}, lastUses: map[string]toldUse{},
	}
}

// SetNode takes nil for a Node that has gone.
func (t *Tally) SetNode(name string, n *Node, now time.Time) {
	old := t.nodes[name]
	t.nodesChanged = t.nodesChanged || old == nil || n == nil || old.mustReport != n.mustReport || old.balanced != n.balanced
	delete(t.nodes, name)
	if n != nil {
		t.nodes[name] = n
	}
	t.summary.add(n, t.reports[name], now)
}

// SetReport takes nil for a report that has gone. It returns the Services that the node was or is a witness of.
func (t *Tally) SetReport(node string, r *Report, now time.Time) (services []string) {
	if old := t.reports[node]; old != nil {
		t.remove(node, old)
		services = slices.Collect(maps.Keys(old.Services))
	}
	if r != nil {
		t.add(node, r, now)
		services = slices.AppendSeq(services, maps.Keys(r.Services))
		// One that has gone waits for the next Sum, by when its Node has most likely gone too.
		t.summary.add(t.nodes[node], r, now)
	}
	return services
}

func (t *Tally) remove(node string, r *Report) {
	delete(t.reports, node)
	delete(t.listingAll, node)
	for key := range r.Services {
		delete(t.witnesses[key], node)
		if len(t.witnesses[key]) == 0 {
			delete(t.witnesses, key)
		}
	}
}

func (t *Tally) add(node string, r *Report, now time.Time) {
	for _, entries := range []map[string]report.Service{r.Services, r.AlsoUsed} {
		for key, entry := range entries {
			if entry.Used {
				t.noteUse(key, Use{r.at.Add(-entry.Quiet.Duration()), node, entry.Client}, now)
			}
		}
	}
	kept := *r
	kept.AlsoUsed = nil
	t.reports[node] = &kept
	if r.ListsAll() {
		t.listingAll[node] = &kept
		return
	}
	for key := range r.Services {
		if t.witnesses[key] == nil {
			t.witnesses[key] = map[string]*Report{}
		}
		t.witnesses[key][node] = &kept
	}
}

func (t *Tally) noteUse(key string, use Use, now time.Time) {
	last := t.lastUses[key]
	last.told = now
	if use.At.After(last.At) {
		last.Use = use
	}
	t.lastUses[key] = last
}

// A Change says which Services a Sum may have news for.
type Change int

// Each includes those before it.
const (
	ForNone Change = iota
	ForSettling
	ForAll
)

// Sum goes through every node. It also finds those that have fallen silent, so it must be called now and then.
func (t *Tally) Sum(now time.Time) Change {
	was := t.summed
	is := emptySummary()
	for name, n := range t.nodes {
		is.add(n, t.reports[name], now)
	}
	t.summary = is
	t.summed = is
	maps.DeleteFunc(t.lastUses, func(_ string, u toldUse) bool { return now.Sub(u.told) > useMemory })
	nodesChanged := t.nodesChanged
	if nodesChanged {
		t.listNodes()
	}
	switch {
	case nodesChanged || is.fault != was.fault || is.reporting != was.reporting:
		return ForAll
	case is.confirmed != was.confirmed || !is.awaitedSince.Equal(was.awaitedSince):
		return ForSettling
	}
	return ForNone
}

func (t *Tally) listNodes() {
	t.nodesChanged = false
	t.ready = nil
	t.balanced = nil
	for _, name := range slices.Sorted(maps.Keys(t.nodes)) {
		n := t.nodes[name]
		if n.mustReport {
			t.ready = append(t.ready, name)
		}
		if n.mustReport && n.balanced {
			t.balanced = append(t.balanced, name)
		}
	}
}

// View takes the Services as namespace/name.
func (t *Tally) View(services []string, now time.Time) View {
	v := View{Summary: t.summary, Services: make(map[string]Evidence, len(services)), ready: t.ready, balanced: t.balanced}
	for _, key := range services {
		v.Services[key] = t.evidence(key, now)
	}
	return v
}

func (t *Tally) evidence(key string, now time.Time) Evidence {
	e := Evidence{Last: t.lastUses[key].Use}
	for _, reports := range []map[string]*Report{t.witnesses[key], t.listingAll} {
		for name, r := range reports {
			node := t.nodes[name]
			mustReport := node != nil && node.mustReport
			entry, listed := r.Services[key]
			switch {
			case !mustReport && r.overdue(now):
			case listed:
				e.Witnesses = append(e.Witnesses, Witness{
					Service: entry, Node: name, Newcomer: !entry.Used && r.sinceJoining(node, entry.Quiet), confirmsByTime: mustReport && r.ListsAll(),
				})
			case mustReport && (e.Omits == "" || name < e.Omits):
				e.Omits = name
			}
		}
	}
	slices.SortFunc(e.Witnesses, func(a, b Witness) int { return strings.Compare(a.Node, b.Node) })
	return e
}
