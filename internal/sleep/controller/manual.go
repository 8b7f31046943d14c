package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/rules"
)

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
		return c.run(ctx, namespace, &order{command: lifecycle.Wake, names: names}, func(r round) bool {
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

// KeepAwake keeps Services from sleeping by themselves until a time.
func (c *Client) KeepAwake(ctx context.Context, names []rules.Name, until time.Time) error {
	return inEachNamespace(names, func(namespace string, names []string) error {
		return c.run(ctx, namespace, &order{command: lifecycle.KeepAwake, names: names, until: until}, finished)
	})
}

// AbandonWakes stops waiting for Services whose pods have not come, and removes their placeholders.
func (c *Client) AbandonWakes(ctx context.Context, names []rules.Name) error {
	return inEachNamespace(names, func(namespace string, names []string) error {
		err := c.run(ctx, namespace, &order{command: lifecycle.AbandonWake, names: names}, finished)
		return errors.Join(err, c.run(ctx, namespace, &order{command: lifecycle.RemovePlaceholders, names: names}, finished))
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
		hasPlaceholder := slices.ContainsFunc(o.Slices, func(s *lifecycle.Slice) bool { return s.Placeholder != nil })
		if !slices.ContainsFunc(o.Services, lifecycle.Concerns) && !hasPlaceholder {
			continue
		}
		failed = errors.Join(failed, c.run(ctx, namespace, &order{command: lifecycle.Leave}, func(r round) bool {
			counts = appendNew(counts, r.LostCounts)
			return finished(r)
		}))
	}
	return errors.Join(counts...), failed
}
