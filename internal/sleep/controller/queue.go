package controller

import (
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/wakeproxy/wakeproxy/internal/clock"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// After a decision, a component rests for a multiple of the time that it took. The number of decisions in a
	// sleep or a wake then does not grow with the component, as its number of changes does.
	urgentRest, routineRest = 8, 30
	// longestDecision is the most that counts towards a rest. A decision that took longer was kept from the CPU.
	longestDecision = 100 * time.Millisecond
	// Reports are gathered for reportDelay before they lead to a decision.
	reportDelay = 100 * time.Millisecond
	// Decisions that can wait are put off to the next multiple of batchPeriod. Waking up for each by itself
	// would cost more than the decision.
	batchPeriod = 200 * time.Millisecond
)

// A key names a Service, a workload or a record. It stands for its whole component.
type key struct {
	namespace string
	workload.Ref
}

// A workQueue has which components are to be decided, when, and with what news.
type workQueue struct {
	// urgent has those that a client waits for. Each queue has its own workers.
	urgent, routine workqueue.TypedDelayingInterface[key]

	mu sync.Mutex
	// namespaces has those in which something has to do with sleep.
	namespaces map[string]*namespaceState
}

// A namespaceState is a namespace's part of the workQueue, whose lock guards all but the decisions.
type namespaceState struct {
	name      string
	decisions decisions

	// due has the time of each name's next decision. One for any name does for the whole component.
	due map[workload.Ref]time.Time
	// changed has the objects that the index has yet to read again.
	changed map[workload.Ref]bool
	calls   map[workload.Ref]lifecycle.Call
	results map[string][]request.Result
	last    map[workload.Ref]*lastDecision
}

// A lastDecision is shared by the names of a component.
type lastDecision struct {
	refs  []workload.Ref
	ended time.Time
	took  time.Duration
	// forClient is set while a client waits, and settling while the nodes' confirmation is awaited.
	forClient, settling bool
}

func (d *lastDecision) restsUntil(multiple time.Duration) time.Time {
	return d.ended.Add(multiple * min(d.took, longestDecision))
}

func (n *namespaceState) forget(d *lastDecision) {
	for _, r := range d.refs {
		if n.last[r] == d {
			delete(n.last, r)
		}
	}
}

func newWorkQueue() *workQueue {
	return &workQueue{urgent: workqueue.NewTypedDelayingQueue[key](), routine: workqueue.NewTypedDelayingQueue[key](), namespaces: map[string]*namespaceState{}}
}

// open needs the lock.
func (q *workQueue) open(name string) *namespaceState {
	if q.namespaces[name] == nil {
		q.namespaces[name] = &namespaceState{
			name: name, due: map[workload.Ref]time.Time{}, changed: map[workload.Ref]bool{}, calls: map[workload.Ref]lifecycle.Call{},
			results: map[string][]request.Result{}, last: map[workload.Ref]*lastDecision{},
		}
	}
	return q.namespaces[name]
}

// put needs the lock.
func (q *workQueue) put(n *namespaceState, r workload.Ref, delay time.Duration) {
	now := time.Now()
	at := now.Add(delay)
	if delay >= reportDelay {
		at = at.Add(batchPeriod - time.Duration(at.UnixNano())%batchPeriod)
	}
	queue := q.queueOf(n, r)
	switch last := n.last[r]; {
	case last == nil:
	case last.forClient:
		at = clock.Later(at, last.restsUntil(urgentRest))
	case queue == q.routine: // the first call never waits
		at = clock.Later(at, last.restsUntil(routineRest))
	}
	if due, found := n.due[r]; !found || at.Before(due) {
		n.due[r] = at
	}
	queue.AddAfter(key{n.name, r}, at.Sub(now))
}

// queueOf needs the lock.
func (q *workQueue) queueOf(n *namespaceState, r workload.Ref) workqueue.TypedDelayingInterface[key] {
	if _, called := n.calls[r]; called || n.last[r] != nil && n.last[r].forClient {
		return q.urgent
	}
	return q.routine
}

// schedule has components decided, in the namespaces where something has to do with sleep.
func (q *workQueue) schedule(delay time.Duration, keys ...key) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, k := range keys {
		if n := q.namespaces[k.namespace]; n != nil {
			q.put(n, k.Ref, delay)
		}
	}
}

// noteChange is for an object. concerns is set if that alone may give the lifecycle work.
func (q *workQueue) noteChange(k key, concerns bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if concerns || q.namespaces[k.namespace] != nil {
		n := q.open(k.namespace)
		n.changed[k.Ref] = true
		q.put(n, k.Ref, 0)
	}
}

// scheduleAll has every component of a namespace decided or, for "", of all. It returns their number.
func (q *workQueue) scheduleAll(namespace string, onlySettling bool) (count int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for name, n := range q.namespaces {
		for r := range n.due {
			if (namespace == "" || name == namespace) && (!onlySettling || n.last[r] != nil && n.last[r].settling) {
				q.put(n, r, 0)
				count++
			}
		}
	}
	return count
}

func (q *workQueue) addCall(namespace string, call lifecycle.Call) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := q.open(namespace)
	r := group.ServiceRef(call.Service)
	if earlier, found := n.calls[r]; !found || !call.Listed || earlier.Listed && earlier.At.Before(call.At) {
		n.calls[r] = call
	}
	q.put(n, r, 0)
}

func (q *workQueue) addResult(namespace, name string, result request.Result) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := q.open(namespace)
	n.results[name] = append(n.results[name], result)
	q.put(n, group.ServiceRef(name), 0)
}

// find returns nil if nothing in the namespace has to do with sleep.
func (q *workQueue) find(name string) *namespaceState {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.namespaces[name]
}

// begin reports whether a name is due, and if so returns what has changed in its namespace.
func (q *workQueue) begin(n *namespaceState, r workload.Ref) (changed []workload.Ref, due bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	at, found := n.due[r]
	if !found {
		return nil, false
	}
	if wait := time.Until(at); wait > 0 {
		q.queueOf(n, r).AddAfter(key{n.name, r}, wait)
		return nil, false
	}
	changed = slices.Collect(maps.Keys(n.changed))
	if len(changed) > 0 { // a new map, because one that has held every name stays slow to walk
		n.changed = map[workload.Ref]bool{}
	}
	return changed, true
}

// take returns a component's news, as the start of its decision's input.
func (q *workQueue) take(n *namespaceState, refs []workload.Ref) (in lifecycle.Input) {
	q.mu.Lock()
	defer q.mu.Unlock()
	in.Results = map[string][]request.Result{}
	for _, r := range refs {
		if !n.changed[r] { // one that changed after begin needs another decision
			delete(n.due, r)
		}
		if call, found := n.calls[r]; found {
			in.Calls = append(in.Calls, call)
			delete(n.calls, r)
		}
		if r.Kind == group.ServiceKind && n.results[r.Name] != nil {
			in.Results[r.Name] = n.results[r.Name]
			delete(n.results, r.Name)
		}
	}
	return in
}

// end takes in a component's decision. Unless again is zero, the next is made then, under the name of one of its
// groups. Any other name may be that of an object which has gone.
func (q *workQueue) end(n *namespaceState, last *lastDecision, name string, again time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range last.refs {
		if earlier := n.last[r]; earlier != nil {
			n.forget(earlier)
		}
	}
	for _, r := range last.refs {
		if !again.IsZero() {
			n.last[r] = last
		}
		// What has come during the decision waits for the rest too.
		if _, due := n.due[r]; due {
			delete(n.due, r)
			q.put(n, r, 0)
		}
	}
	if !again.IsZero() {
		q.put(n, group.ServiceRef(name), time.Until(again))
	}
	if len(n.due) == 0 {
		delete(q.namespaces, n.name)
	}
}
