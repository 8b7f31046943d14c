package lab

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// The options that nobody here needs.
var (
	Get    metav1.GetOptions
	Create metav1.CreateOptions
	Update metav1.UpdateOptions
	Delete metav1.DeleteOptions
)

type writer[O any] interface {
	Create(context.Context, O, metav1.CreateOptions) (O, error)
	Get(context.Context, string, metav1.GetOptions) (O, error)
	Update(context.Context, O, metav1.UpdateOptions) (O, error)
}

// put creates an object, or replaces the one that exists.
func put[O metav1.Object](t T, api writer[O], object O) (stored O) {
	t.Helper()
	ctx := context.Background()
	Must(t, retry.RetryOnConflict(retry.DefaultRetry, func() error {
		old, err := api.Get(ctx, object.GetName(), Get)
		if apierrors.IsNotFound(err) {
			stored, err = api.Create(ctx, object, Create)
		} else if err == nil {
			object.SetResourceVersion(old.GetResourceVersion())
			stored, err = api.Update(ctx, object, Update)
		}
		return err
	}))
	return stored
}

// PutNode creates or replaces a Node, with its status.
func (c *Cluster) PutNode(t T, n *corev1.Node) {
	t.Helper()
	stored := put(t, c.CoreV1().Nodes(), n)
	stored.Status = n.Status
	_, err := c.CoreV1().Nodes().UpdateStatus(context.Background(), stored, Update)
	Must(t, err)
}

// Put implements Store.
func (c *Cluster) Put(t T, services ...Service) {
	t.Helper()
	for _, s := range services {
		c.PutService(t, s.Object())
		c.PutSlices(t, s)
	}
}

// PutService creates or replaces a Service, with its status.
func (c *Cluster) PutService(t T, s *corev1.Service) {
	t.Helper()
	api := c.CoreV1().Services(s.Namespace)
	if stored := put(t, api, s); len(stored.Status.LoadBalancer.Ingress)+len(s.Status.LoadBalancer.Ingress) > 0 {
		stored.Status = s.Status
		_, err := api.UpdateStatus(context.Background(), stored, Update)
		Must(t, err)
	}
}

// PutSlices makes a Service's slices those that are described.
func (c *Cluster) PutSlices(t T, s Service) {
	t.Helper()
	api, wanted := c.DiscoveryV1().EndpointSlices(s.Object().Namespace), s.Slices()
	for _, slice := range wanted {
		put(t, api, slice)
	}
	list, err := api.List(context.Background(), metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + s.Name})
	Must(t, err)
	for _, old := range list.Items {
		if !slices.ContainsFunc(wanted, func(s *discoveryv1.EndpointSlice) bool { return s.Name == old.Name }) {
			// A controller may delete its placeholder first.
			if err := api.Delete(context.Background(), old.Name, Delete); !apierrors.IsNotFound(err) {
				Must(t, err)
			}
		}
	}
}

// Delete implements Store.
func (c *Cluster) Delete(t T, s Service) {
	t.Helper()
	Must(t, c.CoreV1().Services(s.Object().Namespace).Delete(context.Background(), s.Name, Delete))
	c.PutSlices(t, s.With())
}

// Events returns those with a reason about an object, in any namespace if that is "".
func (c *Cluster) Events(t T, namespace, object, reason string) []corev1.Event {
	t.Helper()
	list, err := c.CoreV1().Events(namespace).List(context.Background(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + object + ",reason=" + reason})
	Must(t, err)
	return list.Items
}

// AwaitEvent waits for an Event whose message has every part.
func (c *Cluster) AwaitEvent(t T, namespace, object, reason string, parts ...string) {
	t.Helper()
	Eventually(t, func() error {
		err := fmt.Errorf("there is no %s Event about %s", reason, object)
		for _, e := range c.Events(t, namespace, object, reason) {
			if err = Has(e.Message, parts...); err == nil {
				break
			}
		}
		return err
	})
}
