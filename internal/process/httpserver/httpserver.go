// Package httpserver makes HTTP servers that slow or idle clients cannot exhaust, and answers that no
// browser takes for a page. It must not know what they serve.
package httpserver

import (
	"container/list"
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
)

// maxConnections is the most that one server keeps open.
const maxConnections = 256

// New returns a server with timeouts and limits. At the limit it closes the connection that has
// been quiet longest: refusing newcomers would let idle clients shut out a load balancer's probes.
func New(handler http.Handler) *http.Server {
	var mu sync.Mutex
	var byAge list.List
	open := map[net.Conn]*list.Element{}
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       10 * time.Second,
		WriteTimeout:      30 * time.Second,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    16 << 10,
		ConnState: func(c net.Conn, state http.ConnState) {
			mu.Lock()
			defer mu.Unlock()
			switch e := open[c]; {
			case state == http.StateNew:
				if len(open) >= maxConnections {
					oldest := byAge.Remove(byAge.Front()).(net.Conn)
					delete(open, oldest)
					_ = oldest.Close()
				}
				open[c] = byAge.PushBack(c)
			case e == nil:
			case state == http.StateClosed || state == http.StateHijacked:
				byAge.Remove(e)
				delete(open, c)
			default:
				byAge.MoveToBack(e)
			}
		},
	}
}

// RetryPeriod is how often a port that is in use is tried again.
const RetryPeriod = time.Second

// Listen opens a TCP port, trying again for as long as busy returns nil.
func Listen(ctx context.Context, address string, busy func(error) error) (net.Listener, error) {
	// By default Go would take Multipath TCP, whose sockets lack options that the unidler needs. Such a client falls back.
	var plain net.ListenConfig
	plain.SetMultipathTCP(false)
	for {
		l, err := plain.Listen(ctx, "tcp", address)
		if err == nil {
			return l, nil
		}
		if err := busy(err); err != nil {
			return nil, err
		}
		if !pause.For(ctx, RetryPeriod) {
			return nil, ctx.Err()
		}
	}
}

// Run serves on an address until ctx ends. busy is as for Listen.
func Run(ctx context.Context, address string, handler http.Handler, busy func(error) error) error {
	l, err := Listen(ctx, address, busy)
	if err == nil {
		return Serve(ctx, l, handler)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// Serve serves on a listener until ctx ends.
func Serve(ctx context.Context, l net.Listener, handler http.Handler) error {
	server := New(handler)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	err := server.Serve(l)
	if ctx.Err() != nil || errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}
