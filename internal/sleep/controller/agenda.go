package controller

import (
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

const (
	// maxRoutineActions bounds those of all namespaces together. More would only queue at the rate limit,
	// where each blocks its object for a wake too.
	maxRoutineActions = 4 * lifecycle.MaxRoutineActions
	// Reports are gathered for reportDelay before they lead to a decision or, if a namespace's decisions are
	// slow, for reportCost times what the last one took.
	reportDelay = 100 * time.Millisecond
	reportCost  = 30
	// Decisions that can wait are put off to the next multiple of batchPeriod. Waking up for each by itself
	// would cost more than the decision.
	batchPeriod = 200 * time.Millisecond
)

// A member is a Service or a workload. It stands for its whole group.
type member struct {
	namespace string
	lifecycle.Ref
}

// A priority picks the queue. Each has its own workers.
type priority int

const (
	// urgent is for what a held connection may be waiting for.
	urgent priority = iota
	routine
)

// An agenda has which groups are to be decided, when, and with what news.
type agenda struct {
	queues [2]workqueue.TypedDelayingInterface[member]

	mu sync.Mutex
	// namespaces has those with something that concerns the lifecycle, and crowded those with a group
	// that waits for room.
	namespaces, crowded map[string]*namespace
	// running counts the routine actions.
	running int
}

// A namespace is its part of the agenda, whose lock guards all but the workspace.
type namespace struct {
	name      string
	workspace workspace

	// due has the time of each member's next decision. One for any member does for the whole group.
	due map[lifecycle.Ref]time.Time
	// changed has those that the index has yet to read again.
	changed map[lifecycle.Ref]bool
	calls   map[lifecycle.Ref]lifecycle.Call
	results map[lifecycle.Ref][]lifecycle.Result
	// settling has the Services that were, at their last decision.
	settling map[lifecycle.Ref]bool
	lastTook time.Duration

	running int
	// toFinish and toBegin have, oldest first, groups with routine actions that had no room. Sleeps that
	// have begun go first, or in a crowd they would all run out of time together. waiting has both.
	toFinish, toBegin []lifecycle.Ref
	waiting           map[lifecycle.Ref]bool
}

func newAgenda() *agenda {
	a := &agenda{namespaces: map[string]*namespace{}, crowded: map[string]*namespace{}}
	for i := range a.queues {
		a.queues[i] = workqueue.NewTypedDelayingQueue[member]()
	}
	return a
}

// open needs the lock.
func (a *agenda) open(name string) *namespace {
	if a.namespaces[name] == nil {
		a.namespaces[name] = &namespace{
			name:     name,
			due:      map[lifecycle.Ref]time.Time{},
			changed:  map[lifecycle.Ref]bool{},
			calls:    map[lifecycle.Ref]lifecycle.Call{},
			results:  map[lifecycle.Ref][]lifecycle.Result{},
			settling: map[lifecycle.Ref]bool{},
			waiting:  map[lifecycle.Ref]bool{},
		}
	}
	return a.namespaces[name]
}

// find returns nil if nothing in the namespace concerns the lifecycle.
func (a *agenda) find(name string) *namespace {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.namespaces[name]
}

// put needs the lock.
func (a *agenda) put(n *namespace, r lifecycle.Ref, p priority, delay time.Duration) {
	at := time.Now().Add(delay)
	if delay >= reportDelay {
		at = at.Add(batchPeriod - time.Duration(at.UnixNano())%batchPeriod)
	}
	if due, found := n.due[r]; !found || at.Before(due) {
		n.due[r] = at
	}
	a.queues[p].AddAfter(member{n.name, r}, time.Until(at))
}

// schedule has a group decided, unless nothing in its namespace concerns the lifecycle.
func (a *agenda) schedule(m member, p priority) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if n := a.namespaces[m.namespace]; n != nil {
		a.put(n, m.Ref, p, 0)
	}
}

// noteChange is for an object of a member. concerns is set if that alone gives the lifecycle work.
func (a *agenda) noteChange(m member, concerns bool, p priority) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if concerns || a.namespaces[m.namespace] != nil {
		n := a.open(m.namespace)
		n.changed[m.Ref] = true
		a.put(n, m.Ref, p, 0)
	}
}

func (a *agenda) noteReport(services []member) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, m := range services {
		if n := a.namespaces[m.namespace]; n != nil {
			a.put(n, m.Ref, routine, max(reportDelay, reportCost*n.lastTook))
		}
	}
}

// scheduleAll has every group of a namespace decided or, for "", of all. It returns their number.
func (a *agenda) scheduleAll(namespace string, onlySettling bool) (count int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for name, n := range a.namespaces {
		if namespace != "" && name != namespace {
			continue
		}
		members := maps.Keys(n.due)
		if onlySettling {
			members = maps.Keys(n.settling)
		}
		for r := range members {
			a.put(n, r, routine, 0)
			count++
		}
	}
	return count
}

func (a *agenda) addCall(namespace string, call lifecycle.Call) {
	a.mu.Lock()
	defer a.mu.Unlock()
	n := a.open(namespace)
	r := lifecycle.ServiceRef(call.Service)
	if earlier, found := n.calls[r]; !found || !call.Listed || earlier.Listed && earlier.At.Before(call.At) {
		n.calls[r] = call
	}
	a.put(n, r, urgent, 0)
}

func (a *agenda) addResult(n *namespace, result lifecycle.Result) {
	a.mu.Lock()
	defer a.mu.Unlock()
	r := result.Action.Member()
	n.results[r] = append(n.results[r], result)
	if result.Action.ForWake {
		a.put(n, r, urgent, 0)
		return
	}
	a.running--
	n.running--
	a.put(n, r, routine, 0)
	a.admit()
}

// begin reports whether a member is due, and if so returns what has changed in its namespace.
func (a *agenda) begin(n *namespace, r lifecycle.Ref) (changed []lifecycle.Ref, due bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	at, found := n.due[r]
	if !found {
		return nil, false
	}
	if wait := time.Until(at); wait > 0 {
		a.queues[routine].AddAfter(member{n.name, r}, wait)
		return nil, false
	}
	changed = slices.Collect(maps.Keys(n.changed))
	if len(changed) > 0 { // a new map, because one that has held every member stays slow to walk
		n.changed = map[lifecycle.Ref]bool{}
	}
	return changed, true
}

// take returns a group's news, as the start of its decision's input.
func (a *agenda) take(n *namespace, members []lifecycle.Ref) (in lifecycle.Input) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, r := range members {
		if !n.changed[r] { // one that changed after begin needs another decision
			delete(n.due, r)
		}
		if call, found := n.calls[r]; found {
			in.Calls = append(in.Calls, call)
		}
		in.Results = append(in.Results, n.results[r]...)
		delete(n.calls, r)
		delete(n.results, r)
	}
	in.Running = lifecycle.MaxRoutineActions - a.room(n)
	return in
}

// room needs the lock.
func (a *agenda) room(n *namespace) int {
	return min(lifecycle.MaxRoutineActions-n.running, maxRoutineActions-a.running)
}

// end takes in a group's decision, before its actions start.
func (a *agenda) end(n *namespace, members []lifecycle.Ref, d lifecycle.Decision, took time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	n.lastTook = took
	for _, action := range d.Actions {
		if !action.ForWake {
			a.running++
			n.running++
		}
	}
	for _, r := range members {
		delete(n.settling, r)
	}
	line := &n.toBegin
	for _, s := range d.Services {
		if s.State == lifecycle.Settling {
			n.settling[lifecycle.ServiceRef(s.Name)] = true
			line = &n.toFinish
		}
	}
	first := members[0]
	if d.Deferred && !slices.ContainsFunc(members, func(r lifecycle.Ref) bool { return n.waiting[r] }) {
		n.waiting[first] = true
		*line = append(*line, first)
		a.crowded[n.name] = n
	}
	if !d.Again.IsZero() {
		a.put(n, first, routine, time.Until(d.Again))
	}
	a.admit()
	if len(n.due) == 0 {
		delete(a.namespaces, n.name)
		delete(a.crowded, n.name)
	}
}

// admit gives one group that waits its turn, if there is room. Its decision's end admits the next. It
// needs the lock.
func (a *agenda) admit() {
	var next *namespace
	for _, n := range a.crowded {
		if a.room(n) > 0 && (next == nil || len(n.toFinish) > 0) {
			next = n
		}
		if next != nil && len(next.toFinish) > 0 {
			break
		}
	}
	if next == nil {
		return
	}
	line := &next.toFinish
	if len(*line) == 0 {
		line = &next.toBegin
	}
	r := (*line)[0]
	*line = (*line)[1:]
	delete(next.waiting, r)
	if len(next.waiting) == 0 {
		delete(a.crowded, next.name)
	}
	a.put(next, r, routine, 0)
}
