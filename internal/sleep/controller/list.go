package controller

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

var everything metav1.ListOptions

// list returns the objects of one namespace or, for "", of each that has any.
func (c *Client) list(ctx context.Context, namespace string) (map[string]*lifecycle.Objects, error) {
	services, err := c.api.CoreV1().Services(namespace).List(ctx, everything)
	if err != nil {
		return nil, err
	}
	endpoints, err1 := c.api.DiscoveryV1().EndpointSlices(namespace).List(ctx, everything)
	defaults, err2 := c.listDefaults(ctx, namespace)
	workloads, err3 := c.listWorkloads(ctx, namespace)
	companions, err4 := c.listCompanions(ctx, namespace, services.Items, defaults)
	bindings, err5 := c.listBindings(ctx, namespace)
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil {
		return nil, err
	}
	all := map[string]*lifecycle.Objects{}
	in := func(namespace string) *lifecycle.Objects {
		if all[namespace] == nil {
			all[namespace] = &lifecycle.Objects{Namespace: namespace, Defaults: defaults[namespace], DefaultsUnknown: defaults == nil, Unit: &lifecycle.UnitObjects{}}
		}
		return all[namespace]
	}
	if namespace != metav1.NamespaceAll {
		in(namespace)
	}
	for _, s := range services.Items {
		in(s.Namespace).Services = append(in(s.Namespace).Services, &s)
	}
	for _, slice := range convertAll(endpoints.Items, lifecycle.OfSlice) {
		o := in(slice.Namespace)
		o.Slices = append(o.Slices, slice)
		if slice.Service == annotation.UnitName {
			o.Unit.Slices = append(o.Unit.Slices, slice)
		}
	}
	for _, w := range slices.Concat(workloads, companions) {
		in(w.Namespace).Workloads = append(in(w.Namespace).Workloads, w)
	}
	for _, binding := range bindings {
		in(binding.Namespace).Bindings = append(in(binding.Namespace).Bindings, binding)
	}
	return all, nil
}

// listBindings leaves out those that the user may not list. The controller's Events tell that user of them.
func (c *Client) listBindings(ctx context.Context, namespace string) (bindings []*lifecycle.TargetGroupBinding, _ error) {
	for _, resource := range targetGroupBindings {
		list, err := c.dynamic.Resource(resource).Namespace(namespace).List(ctx, everything)
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
			continue
		}
		if err != nil {
			return nil, err
		}
		bindings = append(bindings, convertAll(list.Items, lifecycle.OfTargetGroupBinding)...)
	}
	return bindings, nil
}

// listDefaults returns nil to one who may not read Namespaces, and must go by what the controller has written.
func (c *Client) listDefaults(ctx context.Context, namespace string) (map[string]annotation.Defaults, error) {
	namespaces, err := c.listNamespaces(ctx, namespace)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return nil, nil
	}
	defaults := map[string]annotation.Defaults{}
	for _, n := range convertAll(namespaces, lifecycle.OfNamespace) {
		defaults[n.Name] = n.Defaults
	}
	return defaults, err
}

// listNamespaces gets a single one by name, which its own users may.
func (c *Client) listNamespaces(ctx context.Context, name string) ([]corev1.Namespace, error) {
	if name != metav1.NamespaceAll {
		one, err := c.api.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		return []corev1.Namespace{*one}, nil
	}
	list, err := c.api.CoreV1().Namespaces().List(ctx, everything)
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func (c *Client) listWorkloads(ctx context.Context, namespace string) ([]*lifecycle.Workload, error) {
	deployments, err1 := c.api.AppsV1().Deployments(namespace).List(ctx, everything)
	statefulSets, err2 := c.api.AppsV1().StatefulSets(namespace).List(ctx, everything)
	replicaSets, err3 := c.api.AppsV1().ReplicaSets(namespace).List(ctx, everything)
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	return slices.Concat(
		convertAll(deployments.Items, lifecycle.OfDeployment),
		convertAll(statefulSets.Items, lifecycle.OfStatefulSet),
		convertAll(replicaSets.Items, lifecycle.OfReplicaSet),
	), nil
}

// listCompanions needs the right to list a kind only if some Service has to do with it.
func (c *Client) listCompanions(ctx context.Context, namespace string, services []corev1.Service, defaults map[string]annotation.Defaults) (found []*lifecycle.Workload, err error) {
	var named []lifecycle.Ref
	var anyUnit bool
	for _, s := range services {
		named = append(named, c.settings.NamedBy(&s)...)
		anyUnit = anyUnit || defaults[s.Namespace].Together() || annotation.InheritedBy(s.Annotations).Together()
	}
	if anyUnit || slices.ContainsFunc(named, lifecycle.Ref.IsCronJob) {
		cronJobs, err1 := c.api.BatchV1().CronJobs(namespace).List(ctx, everything)
		jobs, err2 := c.api.BatchV1().Jobs(namespace).List(ctx, everything)
		if err := errors.Join(err1, err2); err != nil {
			return nil, err
		}
		found = slices.Concat(convertAll(cronJobs.Items, lifecycle.OfCronJob), convertAll(jobs.Items, lifecycle.OfJob))
	}
	scalers, err := c.dynamic.Resource(scaledObjects).Namespace(namespace).List(ctx, everything)
	if err == nil {
		return append(found, convertAll(scalers.Items, ofScaledObject)...), nil
	}
	if slices.ContainsFunc(named, lifecycle.Ref.IsScaledObject) && !apierrors.IsNotFound(err) {
		return nil, err
	}
	return found, nil
}

func convertAll[A, B any](items []A, convert func(*A) B) (converted []B) {
	for i := range items {
		converted = append(converted, convert(&items[i]))
	}
	return converted
}
