package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
	"github.com/wakeproxy/wakeproxy/rules"
)

// withdrawTimeout is for taking a request back, after the command's own time has run out.
const withdrawTimeout = 10 * time.Second

// Idle has the controller put a Service to sleep, used or not, and waits for that until ctx ends.
func (c *Client) Idle(ctx context.Context, name rules.Name) error {
	var found lifecycle.Status
	err := c.run(ctx, name.Namespace, lifecycle.RequestSleep, []string{name.Name}, func(r round) bool {
		if i := slices.IndexFunc(r.Services, func(s lifecycle.Status) bool { return s.Name == name.Name }); i >= 0 {
			found = r.Services[i]
		}
		if len(r.results) == 1 && r.results[0].Err == nil {
			found.Version = r.results[0].Version
			return true
		}
		return finished(r)
	})
	if err != nil || found.State == lifecycle.Asleep {
		return err
	}
	err = c.awaitSleep(ctx, name, found.Version)
	if ctx.Err() == nil {
		return err
	}
	// Otherwise it would sleep whenever a controller does come.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawTimeout)
	defer cancel()
	return errors.Join(fmt.Errorf("Service %s did not go to sleep in time; is wakeproxy controller running?", name),
		c.run(ctx, name.Namespace, lifecycle.WithdrawSleep, []string{name.Name}, finished))
}

// awaitSleep sees every later version of the Service, as one in use is awake again a moment after.
func (c *Client) awaitSleep(ctx context.Context, name rules.Name, version string) error {
	versions := &cache.ListWatch{WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
		o.FieldSelector = fields.OneTermEqualSelector("metadata.name", name.Name).String()
		return c.api.CoreV1().Services(name.Namespace).Watch(ctx, o)
	}}
	_, err := watchtools.Until(ctx, version, versions, func(e watch.Event) (bool, error) {
		if e.Type == watch.Deleted {
			return false, fmt.Errorf("Service %s was deleted", name)
		}
		service, ok := e.Object.(*corev1.Service)
		if !ok {
			return false, fmt.Errorf("could not follow Service %s: %w", name, apierrors.FromObject(e.Object))
		}
		state := annotation.Parse(service.Annotations).State
		if state.Asleep() || state.Phase == annotation.Requested || state.Phase == annotation.Forced {
			return state.Asleep(), nil
		}
		return false, fmt.Errorf("the controller refused; see the Events of Service %s", name)
	})
	return err
}

// inEachNamespace does something for the Services of each namespace, all at once.
func inEachNamespace(names []rules.Name, do func(namespace string, names []string) error) error {
	grouped := map[string][]string{}
	for _, n := range names {
		grouped[n.Namespace] = append(grouped[n.Namespace], n.Name)
	}
	failures := make([]error, len(grouped))
	var wg sync.WaitGroup
	for i, namespace := range slices.Sorted(maps.Keys(grouped)) {
		wg.Go(func() { failures[i] = do(namespace, grouped[namespace]) })
	}
	wg.Wait()
	return errors.Join(appendNew(nil, slices.DeleteFunc(failures, func(err error) bool { return err == nil }))...)
}

// Wake wakes Services, and all that wake with them, until each has got as far as Starting or Woken. It
// calls reached, one at a time, as each takes one of those steps.
func (c *Client) Wake(ctx context.Context, names []rules.Name, until lifecycle.Progress, reached func(rules.Name, lifecycle.Progress)) error {
	var mu sync.Mutex
	progress := map[rules.Name]lifecycle.Progress{}
	err := inEachNamespace(names, func(namespace string, names []string) error {
		return c.run(ctx, namespace, lifecycle.Wake, names, func(r round) bool {
			mu.Lock()
			defer mu.Unlock()
			done := len(r.Actions) == 0
			for _, s := range r.Services {
				name := rules.Name{Namespace: namespace, Name: s.Name}
				for step := lifecycle.Starting; step <= min(s.Progress, until) && s.Progress != lifecycle.Failed; step++ {
					if step > progress[name] {
						reached(name, step)
					}
				}
				progress[name] = max(progress[name], s.Progress)
				done = done && (s.Progress == lifecycle.NotAsked || s.Progress >= until)
			}
			return done
		})
	})
	maps.DeleteFunc(progress, func(_ rules.Name, p lifecycle.Progress) bool { return p == lifecycle.NotAsked || p >= until })
	if errors.Is(err, errGaveUp) && len(progress) > 0 {
		late := slices.SortedFunc(maps.Keys(progress), rules.Name.Compare)
		return fmt.Errorf("%w: no endpoint is ready yet for the Services %v", err, late)
	}
	return err
}

// AbandonWakes stops waiting for Services whose pods have not come, and removes their placeholders.
func (c *Client) AbandonWakes(ctx context.Context, names []rules.Name) error {
	return inEachNamespace(names, func(namespace string, names []string) error {
		err := c.run(ctx, namespace, lifecycle.AbandonWake, names, finished)
		return errors.Join(err, c.run(ctx, namespace, lifecycle.RemovePlaceholders, names, finished))
	})
}

// RemoveState removes all that a controller has written, in every namespace. lost names each count
// that went with it.
func (c *Client) RemoveState(ctx context.Context) (lost, failed error) {
	all, err := c.list(ctx, metav1.NamespaceAll)
	if err != nil {
		return nil, err
	}
	var counts []error
	for _, namespace := range slices.Sorted(maps.Keys(all)) {
		o := all[namespace]
		if !slices.ContainsFunc(o.Services, lifecycle.Concerns) && !slices.ContainsFunc(o.Slices, lifecycle.IsPlaceholder) {
			continue
		}
		failed = errors.Join(failed, c.run(ctx, namespace, lifecycle.Leave, nil, func(r round) bool {
			counts = appendNew(counts, r.LostCounts)
			return finished(r)
		}))
	}
	return errors.Join(counts...), failed
}
