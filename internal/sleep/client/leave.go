package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/check"
	"github.com/wakeproxy/wakeproxy/internal/sleep/cluster"
	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reprobe"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// StopController scales the controller's Deployment to zero, if there is one. It returns once no controller
// leads, and none is left that could take over.
func (c *Client) StopController(ctx context.Context) error {
	deployments := c.api.AppsV1().Deployments(metav1.NamespaceSystem)
	_, err := deployments.Patch(ctx, check.ControllerName, types.MergePatchType, []byte(`{"spec":{"replicas":0}}`), metav1.PatchOptions{}, "scale")
	if apierrors.IsNotFound(err) {
		return nil
	}
	for err == nil {
		var stopped bool
		stopped, err = c.controllerHasStopped(ctx)
		if stopped {
			return nil
		}
		if !pause.For(ctx, pollPeriod) {
			err = errGaveUp
		}
	}
	return fmt.Errorf("stopping the controller: %w", unlessEnded(ctx, err))
}

// controllerHasStopped does not wait for the pods to go, which on a node that is down they never do. One that is
// ending has been told to, and does not try to lead.
func (c *Client) controllerHasStopped(ctx context.Context) (bool, error) {
	scale, err := c.api.AppsV1().Deployments(metav1.NamespaceSystem).GetScale(ctx, check.ControllerName, metav1.GetOptions{})
	if err != nil || scale.Status.Replicas > 0 {
		return false, err
	}
	leader, err := c.Leader(ctx)
	return err == nil && leader == "", err
}

// RemoveState removes all that a controller has written, in every namespace. lost names each count that went with it.
func (c *Client) RemoveState(ctx context.Context) (lost, failed error) {
	err := c.eachGroup(ctx, metav1.NamespaceAll, func(namespace string, g *group.Group) {
		lost = errors.Join(lost, c.lostCounts(ctx, namespace, g))
		requests := request.ForSlices(g.PodSlices(), nil)
		for _, s := range g.Services {
			requests = append(requests, request.ForSlices(s.Placeholders, nil)...)
			removal := map[string]string{}
			for _, key := range annotation.StateKeys {
				if _, has := s.Annotations[key]; has {
					removal[key] = ""
				}
			}
			if len(removal) > 0 {
				_, err := c.api.Annotate(ctx, namespace, s.Name, "", removal)
				failed = errors.Join(failed, err)
			}
		}
		for _, r := range g.Records {
			requests = append(requests, request.DeleteRecord{Record: r})
		}
		sender := c.sender(namespace)
		for _, r := range requests {
			failed = errors.Join(failed, sender.Send(ctx, c.api, request.Action{Request: r}).Err)
		}
	})
	return lost, errors.Join(err, failed)
}

// Tidy removes what a controller has left on workloads, autoscalers and pods. It goes on past an object that it cannot change.
func (c *Client) Tidy(ctx context.Context) (failed error) {
	// A field that gets its old value back is ours once more, and a request can meet a conflict.
	const rounds = 5
	type object struct {
		namespace string
		workload.Ref
	}
	givenUp := map[object]bool{}
	for round, again := 1, true; again; round++ {
		all, err := c.list(ctx, metav1.NamespaceAll)
		failed, again = errors.Join(failed, err), false
		for namespace, objects := range all {
			resolved, _ := group.Resolve(*objects, c.limits)
			for _, r := range lifecycle.Tidying(resolved, true) {
				o := object{namespace, r.Workload.Ref()}
				if givenUp[o] {
					continue
				}
				result := c.sender(namespace).Send(ctx, c.api, request.Action{Request: r})
				if givenUp[o], again = result.Failed() || round == rounds, true; givenUp[o] && result.Err != nil {
					failed = errors.Join(failed, fmt.Errorf("namespace %s: %w", namespace, result.Err))
				}
			}
		}
		again = again && round < rounds
	}
	return errors.Join(failed, c.tidyPods(ctx))
}

func (c *Client) tidyPods(ctx context.Context) (failed error) {
	_, err := c.api.List(ctx, cluster.StartingPods(nil), metav1.NamespaceAll, func(o metav1.Object) {
		if pod := o.(*reprobe.Pod); pod.Count > 0 {
			if err := c.api.ForgetReprobes(ctx, pod); !apierrors.IsNotFound(err) {
				failed = errors.Join(failed, err)
			}
		}
	})
	return errors.Join(err, failed)
}

// BeginLeaving has every later command ignore the annotation Paused.
func (c *Client) BeginLeaving() { c.leaving = true }

// unpause changes an object that has just been listed.
func unpause(object metav1.Object) {
	switch o := object.(type) {
	case *group.Settings:
		delete(o.Defaults, annotation.Paused)
	case *corev1.Service:
		delete(o.Annotations, annotation.Paused)
	}
}

// lostCounts names each workload that has a stored count, and is not seen to be up or gone.
func (c *Client) lostCounts(ctx context.Context, namespace string, g *group.Group) (lost error) {
	counts := workload.Counts{}
	for _, r := range g.Records {
		maps.Copy(counts, g.CountsOf(slices.Concat(r.Spec.Restore, r.Spec.ScaledDownByOthers)))
	}
	for _, s := range g.Services {
		maps.Copy(counts, g.CountsOf(s.State.Targets))
	}
	for _, r := range counts.Refs() {
		if g.Allows(r) == nil {
			live := c.sender(namespace).Send(ctx, c.api, request.Action{Request: request.ReadScale{Workload: r}})
			if live.Count.Replicas > 0 || apierrors.IsNotFound(live.Err) {
				continue
			}
		}
		if kind, _ := g.KindOf(r); kind.Switch != nil {
			lost = errors.Join(lost, fmt.Errorf("%s %s/%s is still paused, so resume it yourself", r.Kind.Kind, namespace, r.Name))
		} else {
			lost = errors.Join(lost, fmt.Errorf("%s %s/%s may not be up; it had %d replicas, so scale it to that yourself", r.Kind.Kind, namespace, r.Name, counts[r]))
		}
	}
	return lost
}
