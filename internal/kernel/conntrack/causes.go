package conntrack

import (
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/rules"
)

// This file decides whether a change can have left a stale flow. To look for one, the kernel walks its whole table,
// which even when that is empty costs ten times as much as the change itself.
//
// Most changes take an endpoint from a TCP port. That makes only unanswered connections stale, and there can be none unless
// the last walk saw one, or the node has picked the endpoint since.

const (
	// maxSuspects is about how many endpoints can be asked after in the time of one walk.
	maxSuspects = 500
	// maxUnanswered bounds what is remembered of a walk. With more, nothing is.
	maxUnanswered = 10_000
	// confirmTime is the longest that a SYN takes from the rules into the table.
	confirmTime = time.Second
)

// causes are the reasons for the next sweep.
type causes struct {
	// scopes must be walked in any case.
	scopes map[scope]bool
	// suspects are the IPs to which an unanswered TCP connection would be stale.
	suspects map[netip.Addr]bool
	// urgent is set unless only TCP clients wait, which are in no hurry before their next try.
	urgent bool
}

func (c *causes) mustWalk(s scope) {
	if c.scopes == nil {
		c.scopes = map[scope]bool{}
	}
	c.scopes[s] = true
}

func (c *causes) suspect(ip netip.Addr) {
	if c.suspects == nil {
		c.suspects = map[netip.Addr]bool{}
	}
	if len(c.suspects) < maxSuspects {
		c.suspects[ip] = true
	} else {
		c.mustWalk(unansweredTCP(ip))
	}
}

func unansweredTCP(ip netip.Addr) scope {
	return scope{family: rules.FamilyOf(ip), protocol: rules.TCP}
}

func scopeOf(a rules.Address, state address) scope {
	return scope{family: rules.FamilyOf(a.IP), protocol: a.Protocol, answered: state.resets != nil}
}

// A tcpWalk is what one walk has found of a family's TCP connections.
type tcpWalk struct {
	began time.Time
	// unanswered has the servers of those that had no answer.
	unanswered map[netip.Addr]bool
}

func (w *tcpWalk) see(f Flow) {
	if f.Address.Protocol == rules.TCP && !f.Answered && len(w.unanswered) < maxUnanswered {
		w.unanswered[f.Server.Addr()] = true
	}
}

func (w *tcpWalk) isComplete() bool { return w != nil && len(w.unanswered) < maxUnanswered }

// The methods whose names begin with note need the Cleaner's lock.

// noteRewrite is for a commit that wrote everything. While the rules were missing, any flow may have gone by untranslated.
func (c *Cleaner) noteRewrite() {
	c.lastFull = c.commits
	c.allDue = true
	c.causes.urgent = true
	clear(c.lastWalks[:])
	for a, state := range c.known {
		c.causes.mustWalk(scopeOf(a, state))
	}
}

// noteArrival is for a new address, to which flows may have gone untranslated. Those to a ServiceCIDR have been
// dropped instead, for as long as the rules have been there.
func (c *Cleaner) noteArrival(a rules.Address, now address) {
	c.due[a] = c.commits
	c.causes.urgent = true
	stack := c.node.Stack(rules.FamilyOf(a.IP))
	if a.Protocol == rules.TCP && now.resets == nil && stack != nil && rules.Contains(stack.ServiceCIDRs, a.IP) {
		c.causes.suspect(a.IP)
	} else {
		c.causes.mustWalk(scopeOf(a, now))
	}
}

func (c *Cleaner) noteChange(a rules.Address, before, now address) {
	if before.resetsSome(now) {
		c.due[a] = c.commits
		c.causes.mustWalk(scopeOf(a, now))
	}
	for _, endpoint := range departed(before.serving, now.serving) {
		c.noteLoss(a, endpoint)
	}
}

// noteDeparture is for an address that is no longer served. It must await a sweep even if it had no endpoint, to be forgotten then.
func (c *Cleaner) noteDeparture(a rules.Address, before address) {
	c.due[a] = c.commits
	for _, endpoint := range before.serving {
		c.noteLoss(a, endpoint)
	}
}

func (c *Cleaner) noteLoss(a rules.Address, endpoint netip.AddrPort) {
	c.due[a] = c.commits
	// A connection to an address that is its own endpoint does not count as translated.
	mayBeItself := endpoint.Port() == a.Port && (a.IsNodePort() || endpoint.Addr() == a.IP)
	if a.Protocol == rules.TCP && !mayBeItself {
		c.causes.suspect(endpoint.Addr())
		return
	}
	c.causes.mustWalk(scopeOf(a, address{}))
	c.causes.urgent = c.causes.urgent || a.Protocol != rules.TCP
}

// dueScopes takes the causes. It returns the parts of the table that may have stale flows, and the number of the latest commit.
func (c *Cleaner) dueScopes() (scopes []scope, upTo int) {
	c.mu.Lock()
	taken := c.causes
	c.causes = causes{}
	lastWalks := c.lastWalks
	upTo = c.commits
	c.mu.Unlock()

	for ip := range taken.suspects {
		s := unansweredTCP(ip)
		if !taken.scopes[s] && c.mayBeAwaited(ip, lastWalks[s.family]) {
			taken.mustWalk(s)
		}
	}
	for s := range taken.scopes {
		wider := scope{s.family, s.protocol, true}
		if s == wider || !taken.scopes[wider] {
			scopes = append(scopes, s)
		}
	}
	return scopes, upTo
}

// mayBeAwaited reports whether the table may have an unanswered TCP connection to an IP. It needs no lock.
func (c *Cleaner) mayBeAwaited(ip netip.Addr, last *tcpWalk) bool {
	return c.PickedSince == nil || !last.isComplete() || last.unanswered[ip] || c.PickedSince(ip, last.began.Add(-confirmTime))
}
