package unidler

import (
	"fmt"
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/unidler/internal/waitpage"
)

const (
	// pageTime is how long a browser waits before it gets the page.
	pageTime = time.Second
	// wantedGap is how long nothing must have waited, for the next connection to begin another wait for pods.
	wantedGap = 10 * time.Second
)

// noteWanted is told of each connection that begins to wait.
func (u *Unidler) noteWanted(w *waiter) {
	s := w.service
	if !s.lacksPods(s.targets[w.address]) || w.mayBeHealthCheck {
		return
	}
	if u.wantedFor(s) == 0 {
		s.wantedSince = u.config.Clock.Now()
	}
	s.lastWanted = u.config.Clock.Now()
}

// wantedFor returns how long clients have waited for a Service's pods, one after the other, or 0 if none does.
func (u *Unidler) wantedFor(s *service) time.Duration {
	if s.wantedSince.IsZero() || s.waiting.Len() == 0 && u.config.Clock.Since(s.lastWanted) > wantedGap {
		return 0
	}
	return max(1, u.config.Clock.Since(s.wantedSince))
}

// offerPage gives a browser the waiting page in place of its hold, and reports whether it has.
func (u *Unidler) offerPage(k *socket) bool {
	k.pageAt = time.Time{}
	g := peekNow(k.conn)
	if g.mayBecomeRequest && !g.closed { // browsers connect ahead of need
		k.pageAt = time.Now().Add(pageTime)
	}
	if g.request == nil || !g.alone || !plainhttp.IsPageLoad(g.request) {
		return false
	}
	u.mu.Lock()
	s := k.service
	answers := k.answers()
	if k.place == nil || answers == nil || len(s.destinations(k.address)) > 0 {
		u.mu.Unlock()
		return false
	}
	progress := waitpage.Progress{Stage: answers.Stage, Waited: u.wantedFor(s), Usual: answers.UsualWake}
	// One that sleeps again after a failure gets another try.
	progress.Failed = progress.Waited > s.HoldTimeout || answers.WakeFailed && s.IdledAt.IsZero()
	u.finish(&k.waiter, page)
	u.mu.Unlock()

	_ = pageAnswer(progress).send(k.conn, g) // the connection ends either way
	relay.CloseCleanly(k.conn)
	return true
}

func pageAnswer(progress waitpage.Progress) answer {
	a := answer{
		status: http.StatusServiceUnavailable, state: "waking", last: true,
		header: http.Header{"Content-Type": {"text/html; charset=utf-8"}}, body: waitpage.Render(progress),
	}
	if progress.Failed {
		a.state = "failed"
		a.header.Set("Retry-After", "60")
		return a
	}
	a.header.Set("Retry-After", fmt.Sprint(waitpage.Period.Seconds()))
	a.header.Set("Refresh", fmt.Sprint(waitpage.ScriptlessPeriod.Seconds()))
	return a
}
