package unidler

import (
	"context"
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/rules"
)

// headTime is how long a client gets to show that it is a health check. One that waits for its server wakes it then.
const headTime = time.Second

// mayFilterHealthChecks reports whether a new connection is to be looked at before it calls for pods, and takes room for that.
func (u *Unidler) mayFilterHealthChecks(k *socket) bool {
	s := k.service
	answers := k.answers()
	if answers == nil || !answers.HealthChecks.Any() || s.filtering >= u.config.PerService || !u.hasRoom(s, socketCost) {
		return false
	}
	s.filtering++
	u.take(s, socketCost)
	return true
}

// filterHealthChecks answers a connection's health checks, and holds it from its first request that is none.
func (u *Unidler) filterHealthChecks(k *socket) {
	isReal := u.answerHealthChecks(k)
	u.mu.Lock()
	defer u.mu.Unlock()
	k.service.filtering--
	u.take(k.service, socketCost.negated())
	if isReal {
		u.admitSocket(k)
	} else {
		relay.CloseCleanly(k.conn)
	}
}

func (u *Unidler) answerHealthChecks(k *socket) (isReal bool) {
	for first := true; first || u.awaitNextRequest(k); first = false {
		if !u.lacksPods(k) {
			return true
		}
		g := peekUntil(k.conn, time.Now().Add(headTime), func(g peekResult) bool { return !g.mayBecomeRequest })
		if g.closed && g.length == 0 || g.reset {
			u.countHealthCheck(k.service) // it is a TCP check
			return false
		}
		a, isHealthCheck := u.answerToHealthCheck(k, g)
		if !isHealthCheck {
			return true
		}
		u.countHealthCheck(k.service)
		if a.send(k.conn, g) != nil || a.last {
			return false
		}
	}
	return false
}

// awaitNextRequest reports whether one has begun to come. An agent that ends does not wait for it.
func (u *Unidler) awaitNextRequest(k *socket) bool {
	defer context.AfterFunc(u.staying, k.interrupt)()
	return peekUntil(k.conn, time.Now().Add(plainhttp.KeepAliveTime), func(g peekResult) bool { return g.length > 0 || u.staying.Err() != nil }).length > 0
}

func (u *Unidler) lacksPods(k *socket) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return k.service.lacksPodsAt(k.address)
}

func (s *service) lacksPodsAt(address rules.Address) bool {
	t, exists := s.targets[address]
	return exists && s.lacksPods(t)
}

func (u *Unidler) countHealthCheck(s *service) {
	u.mu.Lock()
	defer u.mu.Unlock()
	s.metrics.count(healthCheck)
}

// answerToHealthCheck reports false if the client has sent anything but one health check.
func (u *Unidler) answerToHealthCheck(k *socket, g peekResult) (a answer, isHealthCheck bool) {
	u.mu.Lock()
	answers := k.answers()
	if !k.service.lacksPodsAt(k.address) { // it has woken meanwhile
		answers = nil
	}
	overdue := k.service.waitedInVain || u.wantedFor(k.service) > k.service.HoldTimeout
	u.mu.Unlock()
	if g.request == nil || !g.alone || answers == nil || !answers.HealthChecks.Match(g.request) {
		return answer{}, false
	}
	a = answer{status: http.StatusOK, state: "waking", header: http.Header{"Content-Type": {"text/plain; charset=utf-8"}}}
	switch {
	case answers.WakeFailed || overdue:
		a.status = http.StatusServiceUnavailable
		a.state = "failed"
	case answers.Stage == plainhttp.Unavailable:
		a.status = http.StatusServiceUnavailable
		a.state = "unavailable"
	case answers.Stage == plainhttp.Asleep:
		a.state = "asleep"
	}
	a.body = []byte(a.state + "\n")
	a.last = g.request.Close || !g.request.ProtoAtLeast(1, 1) || u.staying.Err() != nil
	return a, true
}
