package cluster

import (
	"context"
	"errors"
	"io"
	"time"
)

const (
	// replyWait is a little more than the minute after which an API server gives a list up itself.
	replyWait = 70 * time.Second
	// stallWait is how long a reply that has begun may send nothing. A large list may take any time in all.
	stallWait = 20 * time.Second
)

var errStalled = errors.New("the API server's reply has stalled")

// A watchdog ends a request from which nothing comes, as through a proxy that has lost its server.
type watchdog struct {
	timer *time.Timer
	body  io.Reader
}

func startWatchdog(ctx context.Context) (_ context.Context, _ *watchdog, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	w := &watchdog{timer: time.AfterFunc(replyWait, func() { cancel(errStalled) })}
	return ctx, w, func() {
		w.timer.Stop()
		cancel(nil)
	}
}

func (w *watchdog) Read(p []byte) (int, error) {
	w.timer.Reset(stallWait)
	return w.body.Read(p)
}
