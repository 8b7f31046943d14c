package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/rules"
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
	asleep := false
	err := c.change(ctx, name, func(v *view, s *service) error {
		if asleep = s.asleep(); asleep {
			return nil
		} else if err := v.unfit(s); err != nil {
			return fmt.Errorf("Service %s cannot sleep: %w", name, err)
		}
		return c.setPhase(ctx, s, annotation.Requested)
	})
	if err != nil || asleep {
		return err
	}
	if err = c.awaitSleep(ctx, name); ctx.Err() == nil {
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

// awaitSleep looks more often than forcedWait, as a Service in use is awake again a moment later.
func (c *Client) awaitSleep(ctx context.Context, name rules.Name) error {
	taken := false
	return wait.PollUntilContextCancel(ctx, pollPeriod/4, true, func(ctx context.Context) (bool, error) {
		s, err := c.api.CoreV1().Services(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		state := annotation.Parse(s.Annotations).State
		switch taken = taken || state.Idled(); {
		case state.Phase == annotation.Requested || state.Phase == annotation.Forced:
			return false, nil
		case !taken:
			return false, fmt.Errorf("the controller refused; see the Events of Service %s", name)
		}
		return true, nil
	})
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

// AwaitWake waits until a Service has a ready endpoint, and clears its state if no controller has.
func (c *Client) AwaitWake(ctx context.Context, name rules.Name) error {
	err := wait.PollUntilContextCancel(ctx, pollPeriod, true, func(ctx context.Context) (awake bool, err error) {
		err = c.change(ctx, name, func(_ *view, s *service) error {
			if awake = s.ready; awake && s.policy.State.Phase == annotation.Waking {
				if err := c.clearState(ctx, s, ""); err != nil {
					return err
				}
				return c.syncPlaceholders(ctx, s)
			}
			return nil
		})
		return awake, err
	})
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("Service %s has no ready endpoint yet", name)
	}
	return err
}
