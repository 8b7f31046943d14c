package controller

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	cached "k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/wakeproxy/wakeproxy/internal/annotation"
)

// A Client makes the changes that the controller and the commands share.
type Client struct {
	api    kubernetes.Interface
	scaler scaler
	limits Limits
}

// NewClient returns a Client.
func NewClient(config *rest.Config, limits Limits) (*Client, error) {
	api, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	mapper := restmapper.NewDeferredDiscoveryRESTMapper(cached.NewMemCacheClient(api.Discovery()))
	return &Client{api: api, scaler: scaler{client, mapper}, limits: limits}, nil
}

// annotations are changes to make. An empty value removes the annotation.
type annotations map[string]string

// annotate changes a Service, and s with it. It fails with a conflict if s is stale, so no step is
// ever taken on the strength of an old state.
func (c *Client) annotate(ctx context.Context, s *service, changes annotations) error {
	values := map[string]*string{}
	for key, value := range changes {
		if values[key] = &value; value == "" {
			values[key] = nil
		}
	}
	type metadata struct {
		ResourceVersion string             `json:"resourceVersion,omitempty"`
		Annotations     map[string]*string `json:"annotations"`
	}
	patch, _ := json.Marshal(map[string]metadata{"metadata": {s.ResourceVersion, values}})
	updated, err := c.api.CoreV1().Services(s.Namespace).Patch(ctx, s.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return fmt.Errorf("annotating Service %s: %w", s.key, err)
	}
	s.Service, s.policy = updated, annotation.Parse(updated.Annotations)
	return nil
}

func (c *Client) setPhase(ctx context.Context, s *service, p annotation.Phase) error {
	if s.policy.State.Phase == p {
		return nil
	}
	return c.annotate(ctx, s, annotations{annotation.PhaseKey: string(p)})
}

// clearState marks a Service as awake.
func (c *Client) clearState(ctx context.Context, s *service, awakeUntil string) error {
	return c.annotate(ctx, s, annotations{
		annotation.IdledAt: "", annotation.UnidleTargets: "", annotation.PhaseKey: "", annotation.AwakeUntil: awakeUntil,
		annotation.OpenShiftIdledAt: "", annotation.OpenShiftTargets: "",
	})
}

// A goal is a workload, and the count to wake it with.
type goal struct {
	ref
	replicas int32
}

// goals returns what to scale to wake a Service. An error is a refusal to scale some of it.
func (v *view) goals(s *service) (goals []goal, err error) {
	if s.policy.NoTargets && !s.policy.State.Own { // what we scaled down is ours to restore
		return nil, nil
	}
	for _, t := range s.policy.State.Targets {
		if r, refErr := v.refOf(t); refErr != nil {
			err = refusal{refErr}
		} else if v.workloads[r] != nil || !slices.Contains(builtinKinds, r.kind) {
			goals = append(goals, goal{r, min(max(t.Replicas, 1), v.MaxWakeReplicas)})
		}
	}
	if len(goals) > 0 || err != nil {
		return goals, err
	}
	// Nothing is recorded, or what is has been deleted since.
	switch {
	case s.noTargets != nil:
		return nil, refusal{s.noTargets}
	case len(s.targets) > 1 && len(s.policy.Targets) == 0 && v.atZero(s):
		return nil, refuse("its selector matches %v, and nothing records which to start; name them in %s", s.targets, annotation.Targets)
	case len(s.targets) > 1 && len(s.policy.Targets) == 0:
		return nil, nil // one of them is up already
	}
	for _, r := range s.targets {
		goals = append(goals, goal{r, v.recordedBy(r)})
	}
	return goals, nil
}

// recordedBy returns the count that any Service has recorded for a workload, or 1.
func (v *view) recordedBy(r ref) int32 {
	replicas := int32(1)
	for _, s := range v.users[r] {
		for _, t := range s.recorded {
			if other, err := v.refOf(t); err == nil && other == r {
				replicas = max(replicas, t.Replicas)
			}
		}
	}
	return min(replicas, v.MaxWakeReplicas)
}

// scaleUp scales those of the goals that are at zero, and returns them.
func (c *Client) scaleUp(ctx context.Context, v *view, s *service, goals []goal) (scaled []string, err error) {
	for _, g := range goals {
		changed, scaleErr := c.scaler.raise(ctx, s.Namespace, g, v.workloads[g.ref])
		if err = errors.Join(err, scaleErr); changed {
			scaled = append(scaled, fmt.Sprintf("%s to %d", g.ref, g.replicas))
		}
	}
	return scaled, err
}
