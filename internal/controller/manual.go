package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	"k8s.io/client-go/util/retry"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/rules"
)

const pollPeriod = 200 * time.Millisecond

func (c *Client) find(ctx context.Context, name rules.Name) (*view, *service, error) {
	views, err := c.views(ctx, name.Namespace)
	if err != nil {
		return nil, nil, err
	}
	if v := views[name.Namespace]; v != nil && v.byName[name.Name] != nil {
		return v, v.byName[name.Name], nil
	}
	return nil, nil, fmt.Errorf("there is no Service %s", name)
}

// change applies a step to a Service as it is now, and again if it changes meanwhile.
func (c *Client) change(ctx context.Context, name rules.Name, do func(*view, *service) error) error {
	return retry.OnError(retry.DefaultBackoff, apierrors.IsConflict, func() error {
		v, s, err := c.find(ctx, name)
		if err != nil {
			return err
		}
		return do(v, s)
	})
}

// Idle has the controller put a Service to sleep, used or not, and waits for that until ctx ends.
// Only the controller scales down, so that a sleep and a wake can never cross.
func (c *Client) Idle(ctx context.Context, name rules.Name) error {
	var found *service
	err := c.change(ctx, name, func(v *view, s *service) error {
		if found = s; s.asleep() {
			return nil
		} else if err := v.unfit(s); err != nil {
			return fmt.Errorf("Service %s cannot sleep: %w", name, err)
		}
		return c.setPhase(ctx, s, annotation.Requested)
	})
	if err != nil || found.asleep() {
		return err
	}
	if err = c.awaitSleep(ctx, found); ctx.Err() == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return errors.Join(fmt.Errorf("Service %s did not go to sleep in time; is wakeproxy controller running?", name),
		c.change(ctx, name, func(_ *view, s *service) error {
			if s.policy.State.Phase != annotation.Requested {
				return nil
			}
			return c.setPhase(ctx, s, "") // or it would sleep whenever a controller does come
		}))
}

// awaitSleep sees every version of the Service, as one in use is awake again a moment later.
func (c *Client) awaitSleep(ctx context.Context, s *service) error {
	only := fields.OneTermEqualSelector("metadata.name", s.Name).String()
	versions := &cache.ListWatch{WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
		o.FieldSelector = only
		return c.api.CoreV1().Services(s.Namespace).Watch(ctx, o)
	}}
	_, err := watchtools.Until(ctx, s.ResourceVersion, versions, func(e watch.Event) (bool, error) {
		now, ok := e.Object.(*corev1.Service)
		if e.Type == watch.Deleted {
			return false, fmt.Errorf("Service %s was deleted", s.key)
		} else if !ok {
			return false, fmt.Errorf("could not follow Service %s: %w", s.key, apierrors.FromObject(e.Object))
		}
		state := annotation.Parse(now.Annotations).State
		if state.Asleep() || state.Phase == annotation.Requested || state.Phase == annotation.Forced {
			return state.Asleep(), nil
		}
		return false, fmt.Errorf("the controller refused; see the Events of Service %s", s.key)
	})
	return err
}

// Sleepers returns the Services that are asleep or at zero, in one namespace or, for "", in all.
func (c *Client) Sleepers(ctx context.Context, namespace string) (names []rules.Name, err error) {
	views, err := c.views(ctx, namespace)
	for _, ns := range slices.Sorted(maps.Keys(views)) {
		for _, s := range views[ns].services {
			if s.policy.State.Idled() || s.policy.OptedIn && views[ns].atZero(s) {
				names = append(names, s.key)
			}
		}
	}
	return names, err
}

// Wake scales up a Service and all that wake with it, and returns their names. It needs no
// controller.
func (c *Client) Wake(ctx context.Context, name rules.Name) (woken []rules.Name, err error) {
	err = c.change(ctx, name, func(v *view, first *service) (failed error) {
		if !first.policy.Holds() {
			return fmt.Errorf("Service %s has not opted in, and is not asleep", name)
		}
		woken = nil
		for _, s := range v.wakesWith(first) {
			if s.policy.State.Idled() {
				// Without this, the controller would take the scaling for another tool's.
				if err := c.setPhase(ctx, s, annotation.Waking); err != nil {
					return err
				}
			}
			goals, refused := v.goals(s)
			_, err := c.scaleUp(ctx, v, s, goals)
			if err = errors.Join(refused, err); err != nil {
				failed = errors.Join(failed, fmt.Errorf("Service %s: %w", s.key, err))
			}
			woken = append(woken, s.key)
		}
		return failed
	})
	return woken, err
}

// AwaitWakes waits until each Service has a ready endpoint, and then calls awake. It clears the
// state of one if no controller has.
func (c *Client) AwaitWakes(ctx context.Context, names []rules.Name, awake func(rules.Name)) (failed error) {
	names = slices.Clone(names)
	err := wait.PollUntilContextCancel(ctx, pollPeriod, true, func(ctx context.Context) (bool, error) {
		views := map[string]*view{}
		names = slices.DeleteFunc(names, func(name rules.Name) bool {
			done, err := c.checkWake(ctx, name, views)
			if done && err == nil {
				awake(name)
			} else if ctx.Err() != nil || err == nil || outdated(err) {
				return false
			}
			failed = errors.Join(failed, err)
			return true
		})
		return len(names) == 0, nil
	})
	if err != nil {
		failed = errors.Join(failed, fmt.Errorf("no endpoint is ready yet for the Services %v", names))
	}
	return failed
}

// checkWake lists the Service's namespace, unless views has it.
func (c *Client) checkWake(ctx context.Context, name rules.Name, views map[string]*view) (done bool, err error) {
	if views[name.Namespace] == nil {
		if views[name.Namespace], _, err = c.find(ctx, name); err != nil {
			return false, err
		}
	}
	s := views[name.Namespace].byName[name.Name]
	if s == nil {
		return false, fmt.Errorf("Service %s was deleted", name)
	} else if !s.ready || s.policy.State.Phase != annotation.Waking {
		return s.ready, nil
	} else if err := c.clearState(ctx, s, ""); err != nil {
		return false, err
	}
	return true, c.syncPlaceholders(ctx, s)
}
