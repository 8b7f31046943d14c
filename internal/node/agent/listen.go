package agent

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"sync"

	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
)

// portIsBusy returns what to do about a port that is in use: tell of it once, and try again.
func (n *notifier) portIsBusy(reason string, fatal bool) func(error) error {
	var once sync.Once
	return func(err error) error {
		if fatal {
			return err
		}
		once.Do(func() { n.node(reason, fmt.Errorf("%w; trying again", err)) })
		return nil
	}
}

func (a *agent) serve(at netip.AddrPort, reason string, handler http.Handler) func(context.Context) error {
	return func(ctx context.Context) error {
		if !at.IsValid() {
			return nil
		}
		busy := a.events.portIsBusy(reason, a.config.HardFail)
		waited := false
		l, err := httpserver.Listen(ctx, at.String(), func(err error) error {
			waited = true
			return busy(err)
		})
		if err != nil {
			return err
		}
		if waited {
			a.ports.Freed.Store(true)
		}
		if at == a.config.Metrics {
			a.ports.MetricsOpen.Store(true)
		}
		return httpserver.Serve(ctx, l, handler)
	}
}
