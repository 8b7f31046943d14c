package proxier_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/wakeproxy/wakeproxy/proxier"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A slowWatcher is a back end whose Watch takes a second to end.
type slowWatcher struct {
	backend
	closed chan struct{}
}

func (b slowWatcher) Watch(ctx context.Context, _ func(string)) error {
	<-ctx.Done()
	select {
	case <-b.closed:
		return errors.New("closed while it was watching")
	case <-time.After(time.Second):
		return nil
	}
}

func (b slowWatcher) Close() error {
	close(b.closed)
	return nil
}

func TestTheBackEndIsClosedOnceItsWatchHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		watcher := slowWatcher{closed: make(chan struct{})}
		loop := proxier.New(proxier.Config{
			Source: make(source),
			Open:   func(context.Context) (rules.Backend, error) { return watcher, nil },
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := loop.Run(ctx); err != nil {
			t.Error(err)
		}
		select {
		case <-watcher.closed:
		default:
			t.Error("the back end was left open")
		}
	})
}
