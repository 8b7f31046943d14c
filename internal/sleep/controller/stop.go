package controller

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
)

const deploymentName = "wakeproxy-controller"

// StopController scales the controller's Deployment to zero, if there is one. It returns once no controller
// leads, and none is left that could take over.
func (c *Client) StopController(ctx context.Context) error {
	deployments := c.api.AppsV1().Deployments(metav1.NamespaceSystem)
	_, err := deployments.Patch(ctx, deploymentName, types.MergePatchType, []byte(`{"spec":{"replicas":0}}`), metav1.PatchOptions{}, "scale")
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
	scale, err := c.api.AppsV1().Deployments(metav1.NamespaceSystem).GetScale(ctx, deploymentName, metav1.GetOptions{})
	if err != nil || scale.Status.Replicas > 0 {
		return false, err
	}
	leader, err := c.Leader(ctx)
	return err == nil && leader == "", err
}
