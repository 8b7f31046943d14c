package agent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"

	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/httpserver"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
)

// busy returns what to do about a port that is in use: tell of it once, and try again.
func (a *agent) busy(reason string, fatal bool) func(error) error {
	var once sync.Once
	return func(err error) error {
		if fatal {
			return err
		}
		once.Do(func() { a.events.node(reason, fmt.Errorf("%w; trying again", err)) })
		return nil
	}
}

func (a *agent) serve(at netip.AddrPort, reason string, handler http.Handler) func(context.Context) error {
	return func(ctx context.Context) error {
		if !at.IsValid() {
			return nil
		}
		busy := a.busy(reason, a.config.HardFail)
		waited := false
		l, err := httpserver.Listen(ctx, at.String(), func(err error) error {
			waited = true
			return busy(err)
		})
		if err != nil {
			return err
		}
		if waited {
			a.portFreed.Store(true)
		}
		if at == a.config.Metrics {
			a.metricsOpen.Store(true)
		}
		return httpserver.Serve(ctx, l, handler)
	}
}

func (a *agent) holdConnections(ctx context.Context) error {
	l, err := httpserver.Listen(ctx, fmt.Sprint(":", a.config.Settings.UnidlerPort), a.busy("FailedToStartUnidler", false))
	if err != nil {
		return err
	}
	a.unbound.Add(-1)
	a.unidler.ServePort(ctx, l.(*net.TCPListener))
	return nil
}

func (a *agent) holdPackets(ctx context.Context) error {
	if !a.backend.Load().Abilities().Queue {
		klog.InfoS("Warning: this kernel has neither nftables' queue nor the NFQUEUE target, so UDP, SCTP and hold: packet cannot be held")
		a.unbound.Add(-1)
		return nil
	}
	busy := a.busy("FailedToStartUnidler", false)
	for ctx.Err() == nil {
		queue, err := a.unidler.OpenQueue(a.config.Settings.UnidlerPort)
		if err == nil {
			a.unbound.Add(-1)
			<-ctx.Done()
			queue.Close()
			break
		}
		_ = busy(err)
		pause.For(ctx, httpserver.RetryPeriod)
	}
	return nil
}

func (a *agent) followAttempts(ctx context.Context) error {
	if !a.backend.Load().Abilities().Log {
		klog.InfoS("Warning: this kernel cannot log packets to a group, so a connection that cannot reach the unidler's port wakes nothing")
		return nil
	}
	busy := a.busy("FailedToStartUnidler", false)
	for ctx.Err() == nil {
		if err := a.unidler.ServeLog(ctx, a.config.Settings.UnidlerPort); err != nil {
			_ = busy(err)
			pause.For(ctx, httpserver.RetryPeriod)
		}
	}
	return nil
}
