package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
	"github.com/wakeproxy/wakeproxy/internal/election"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Leader returns the name of the controller that is at work, or "".
func (c *Client) Leader(ctx context.Context) (string, error) {
	return election.Leader(ctx, c.api.CoordinationV1())
}

// AbandonWakes stops waiting for Services whose pods have not come. It removes their placeholders,
// which another proxy would take for endpoints. The state goes too, unless it has the only record of
// a count that could not be restored.
func (c *Client) AbandonWakes(ctx context.Context, names []rules.Name) (failed error) {
	for _, name := range names {
		failed = errors.Join(failed, c.change(ctx, name, func(v *view, s *service) error {
			if s.policy.State.Phase == annotation.Waking && len(v.stillDown(s)) == 0 {
				if err := c.clearState(ctx, s, ""); err != nil {
					return err
				}
			}
			return c.removePlaceholders(ctx, s)
		}))
	}
	return failed
}

// RemoveState removes all that a controller has written, from every Service. An error names each
// count that is lost with it.
func (c *Client) RemoveState(ctx context.Context) (failed error) {
	views, err := c.views(ctx, metav1.NamespaceAll)
	if err != nil {
		return err
	}
	removal := annotations{}
	for _, key := range annotation.StateKeys {
		removal[key] = ""
	}
	for _, namespace := range slices.Sorted(maps.Keys(views)) {
		v := views[namespace]
		for _, s := range v.services {
			failed = errors.Join(failed, c.removePlaceholders(ctx, s))
			if !slices.ContainsFunc(annotation.StateKeys, func(key string) bool { return metav1.HasAnnotation(s.ObjectMeta, key) }) {
				continue
			}
			for _, t := range v.stillDown(s) {
				failed = errors.Join(failed, fmt.Errorf("%s %s/%s may not be up; it had %d replicas, so scale it to that yourself", t.Kind, namespace, t.Name, t.Replicas))
			}
			s.ResourceVersion = "" // whatever has changed since, all of it is to go
			failed = errors.Join(failed, c.annotate(ctx, s, removal))
		}
	}
	return failed
}

// stillDown returns the recorded targets that are not known to be up, or gone.
func (v *view) stillDown(s *service) (down []annotation.Target) {
	for _, t := range s.recorded {
		r, err := v.refOf(t)
		w := v.workloads[r]
		if err != nil || w != nil && w.replicas == 0 || !slices.Contains(builtinKinds, r.kind) && !s.ready {
			down = append(down, t)
		}
	}
	return down
}
