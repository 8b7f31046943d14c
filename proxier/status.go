package proxier

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/proxier/plan"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Status is what the loop has committed, and how it is doing.
type Status struct {
	inbox      *inbox
	stuckAfter time.Duration

	mu sync.Mutex
	// behindSince is when the oldest change that the loop took and has not committed came.
	behindSince, updated time.Time
	self                 *plan.Node
	node                 rules.Node
	plans                map[rules.Name]*plan.Plan
	podSets              map[rules.Name]*rules.PodSet
	failure              Failure
}

// A Failure is the last sync that failed.
type Failure struct {
	Error string    `json:"error,omitempty"`
	At    time.Time `json:"at,omitzero"`
	// Current is set until a later sync succeeds.
	Current bool `json:"current"`
}

// takeNews empties the inbox, in such a way that Health never sees the news in neither place.
func (s *Status) takeNews() news {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.inbox.take()
	s.behindSince = cmp.Or(s.behindSince, n.since)
	return n
}

func (s *Status) setNode(n *plan.Node) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.self = n
}

func (s *Status) failed(err error, start time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.behindSince = cmp.Or(s.behindSince, start)
	s.failure = Failure{err.Error(), time.Now(), true}
}

// progressed notes a step of a large change, which shows that the loop is not stuck.
func (s *Status) progressed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.behindSince = time.Time{}
}

func (s *Status) committed(c plan.Commit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.behindSince = time.Time{}
	s.updated = time.Now()
	s.node = c.Node
	s.failure.Current = false
	for _, change := range c.Changes {
		s.plans[change.Name] = change.New
		if change.New == nil {
			delete(s.plans, change.Name)
		}
	}
}

func (s *Status) podSetsCommitted(changes []rules.PodSetChange) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		s.podSets[nameOf(c)] = c.New
		if c.New == nil {
			delete(s.podSets, nameOf(c))
		}
	}
}

// Health is how the loop is doing.
type Health struct {
	// Updated is when the rules were last known to be right, or zero before the first commit.
	Updated time.Time
	// Live is false once a change has waited too long.
	Live bool
	// NodeEligible is set if load balancers should use this node.
	NodeEligible bool
	Families     []rules.Family
}

// Health returns how the loop is doing now.
func (s *Status) Health() Health {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := Health{Updated: s.updated, Live: s.lag() < s.stuckAfter, NodeEligible: s.self.Eligible()}
	for _, stack := range s.node.Stacks {
		h.Families = append(h.Families, stack.Family)
	}
	return h
}

// lag returns how long the oldest change or repair that is not in the kernel has waited. The caller has the lock.
func (s *Status) lag() time.Duration {
	waiting := cmp.Or(s.behindSince, s.inbox.waitingSince())
	if waiting.IsZero() {
		return 0
	}
	return time.Since(waiting)
}

func (s *Status) lagSeconds() float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lag().Seconds()
}

// NodeUID returns the UID of this node's object, or "".
func (s *Status) NodeUID() types.UID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.self.UID()
}

// LastFailure returns the last sync that failed, which is zero if none has.
func (s *Status) LastFailure() Failure {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// Rules returns the rule set as last committed.
func (s *Status) Rules() *rules.Set {
	s.mu.Lock()
	defer s.mu.Unlock()
	set := &rules.Set{Node: s.node, Services: make(map[rules.Name]*rules.Service, len(s.plans)), PodSets: maps.Clone(s.podSets)}
	for name, p := range s.plans {
		if r := p.Rules(); r != nil {
			set.Services[name] = r
		}
	}
	return set
}
