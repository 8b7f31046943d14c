package controller

import (
	"context"
	"errors"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	typedbatchv1 "k8s.io/client-go/kubernetes/typed/batch/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// A scalable reads and sets the counts of one kind, in one namespace.
type scalable interface {
	get(ctx context.Context, name string) (lifecycle.Count, error)
	set(ctx context.Context, name string, to lifecycle.Count) (lifecycle.Count, error)
}

func (e *executor) scalable(namespace string, r lifecycle.Ref) (scalable, error) {
	switch {
	case r.IsCronJob():
		return suspender{e.api.BatchV1().CronJobs(namespace)}, nil
	case r.IsScaledObject():
		return pauser{e.dynamic.Resource(scaledObjects).Namespace(namespace)}, nil
	case r.Watched():
		return subresource{e.dynamic.Resource(appsv1.SchemeGroupVersion.WithResource(strings.ToLower(r.Kind.Kind) + "s")).Namespace(namespace)}, nil
	}
	mapping, err := e.mapper.RESTMapping(r.Kind)
	if err != nil {
		e.mapper.Reset() // its definition may yet be installed
		return nil, err
	}
	if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		return nil, fmt.Errorf("kind %s is not namespaced", r.Kind)
	}
	return subresource{e.dynamic.Resource(mapping.Resource).Namespace(namespace)}, nil
}

func (e *executor) readScale(ctx context.Context, namespace string, r lifecycle.ReadScale) (lifecycle.Count, error) {
	kind, err := e.scalable(namespace, r.Workload)
	if err != nil {
		return lifecycle.Count{}, err
	}
	return kind.get(ctx, r.Workload.Name)
}

func (e *executor) scale(ctx context.Context, namespace string, r lifecycle.Scale) (lifecycle.Count, error) {
	kind, err := e.scalable(namespace, r.Workload)
	if err != nil {
		return lifecycle.Count{}, err
	}
	// A write can have no precondition on another object, so this is the nearest thing.
	if r.Service != "" {
		live, err := e.api.CoreV1().Services(namespace).Get(ctx, r.Service, metav1.GetOptions{})
		if err != nil {
			return lifecycle.Count{}, err
		}
		if live.ResourceVersion != r.ServiceVersion {
			return lifecycle.Count{}, apierrors.NewConflict(corev1.Resource("services"), r.Service, errors.New("it has changed"))
		}
	}
	return kind.set(ctx, r.Workload.Name, r.To)
}

// A subresource scales by /scale.
type subresource struct{ client dynamic.ResourceInterface }

func (s subresource) get(ctx context.Context, name string) (lifecycle.Count, error) {
	return countIn(s.client.Get(ctx, name, metav1.GetOptions{}, "scale"))
}

func (s subresource) set(ctx context.Context, name string, to lifecycle.Count) (lifecycle.Count, error) {
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, to.Version, to.Replicas)
	return countIn(s.client.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}, "scale"))
}

func countIn(scale *unstructured.Unstructured, err error) (lifecycle.Count, error) {
	if err != nil {
		return lifecycle.Count{}, err
	}
	replicas, _, err := unstructured.NestedInt64(scale.Object, "spec", "replicas")
	return lifecycle.Count{Replicas: int32(replicas), Version: scale.GetResourceVersion()}, err
}

// A suspender scales CronJobs.
type suspender struct{ client typedbatchv1.CronJobInterface }

func (s suspender) get(ctx context.Context, name string) (lifecycle.Count, error) {
	return countOfCronJob(s.client.Get(ctx, name, metav1.GetOptions{}))
}

func (s suspender) set(ctx context.Context, name string, to lifecycle.Count) (lifecycle.Count, error) {
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"suspend":%t}}`, to.Version, to.Replicas == 0)
	return countOfCronJob(s.client.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}))
}

func countOfCronJob(o *batchv1.CronJob, err error) (lifecycle.Count, error) {
	if err != nil {
		return lifecycle.Count{}, err
	}
	return lifecycle.OfCronJob(o).Count(), nil
}

// A pauser scales KEDA's ScaledObjects.
type pauser struct{ client dynamic.ResourceInterface }

func (p pauser) get(ctx context.Context, name string) (lifecycle.Count, error) {
	return countOfScaledObject(p.client.Get(ctx, name, metav1.GetOptions{}))
}

func (p pauser) set(ctx context.Context, name string, to lifecycle.Count) (lifecycle.Count, error) {
	changes := map[string]string{lifecycle.PausedReplicas: "", lifecycle.PausedForSleep: ""}
	if to.Replicas == 0 {
		changes = map[string]string{lifecycle.PausedReplicas: "0", lifecycle.PausedForSleep: "true"}
	}
	patch := annotationPatch(to.Version, changes)
	return countOfScaledObject(p.client.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}))
}

func (e *executor) removeMark(ctx context.Context, namespace string, r lifecycle.RemoveMark) error {
	patch := annotationPatch(r.Version, map[string]string{lifecycle.PausedForSleep: ""})
	_, err := e.dynamic.Resource(scaledObjects).Namespace(namespace).Patch(ctx, r.ScaledObject.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

func countOfScaledObject(o *unstructured.Unstructured, err error) (lifecycle.Count, error) {
	if err != nil {
		return lifecycle.Count{}, err
	}
	return ofScaledObject(o).Count(), nil
}
