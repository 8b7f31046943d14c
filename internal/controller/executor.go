package controller

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	cached "k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/wakeproxy/wakeproxy/internal/lifecycle"
)

// actionTimeout keeps a request that hangs from blocking its object for ever.
const actionTimeout = 30 * time.Second

// maxPodsRead is enough to say why none is ready.
const maxPodsRead = 100

// An executor carries actions out, for the controller and the command line alike. It decides nothing.
type executor struct {
	api     kubernetes.Interface
	dynamic dynamic.Interface
	mapper  meta.ResettableRESTMapper
}

// newExecutor returns one with a rate limit of its own.
func newExecutor(config *rest.Config) (*executor, error) {
	api, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return &executor{api, client, restmapper.NewDeferredDiscoveryRESTMapper(cached.NewMemCacheClient(api.Discovery()))}, nil
}

func (e *executor) do(ctx context.Context, namespace string, a lifecycle.Action) lifecycle.Result {
	ctx, cancel := context.WithTimeout(ctx, actionTimeout)
	defer cancel()
	result := lifecycle.Result{Action: a}
	var doing string
	switch r := a.Request.(type) {
	case lifecycle.Annotate:
		doing = "annotating Service " + r.Service
		result.Version, result.Err = e.annotate(ctx, namespace, r)
	case lifecycle.ReadScale:
		doing = "reading the scale of " + r.Workload.String()
		result.Count, result.Err = e.readScale(ctx, namespace, r)
	case lifecycle.Scale:
		doing = "scaling " + r.Workload.String()
		result.Count, result.Err = e.scale(ctx, namespace, r)
	case lifecycle.ReadPods:
		doing = "listing the pods of Service " + r.Service
		result.Pods, result.Err = e.readPods(ctx, namespace, r)
	case lifecycle.WritePlaceholder:
		doing = "writing the placeholder " + r.Slice.Name
		result.Err = e.writePlaceholder(ctx, namespace, r)
	case lifecycle.DeletePlaceholder:
		doing = "deleting the placeholder " + r.Slice.Name
		result.Err = e.deletePlaceholder(ctx, namespace, r)
	}
	if result.Err != nil {
		result.Err = fmt.Errorf("%s: %w", doing, result.Err)
	}
	return result
}

func (e *executor) annotate(ctx context.Context, namespace string, r lifecycle.Annotate) (version string, err error) {
	var patch struct {
		Metadata struct {
			ResourceVersion string             `json:"resourceVersion"`
			Annotations     map[string]*string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.ResourceVersion = r.Version
	patch.Metadata.Annotations = map[string]*string{}
	for key, value := range r.Changes {
		patch.Metadata.Annotations[key] = nil
		if value != "" {
			patch.Metadata.Annotations[key] = &value
		}
	}
	text, _ := json.Marshal(patch) // it has nothing that can fail
	updated, err := e.api.CoreV1().Services(namespace).Patch(ctx, r.Service, types.MergePatchType, text, metav1.PatchOptions{})
	if err != nil {
		return "", err
	}
	return updated.ResourceVersion, nil
}

func (e *executor) resource(namespace string, r lifecycle.Ref) (dynamic.ResourceInterface, error) {
	if r.Watched() {
		return e.dynamic.Resource(appsv1.SchemeGroupVersion.WithResource(strings.ToLower(r.Kind.Kind) + "s")).Namespace(namespace), nil
	}
	mapping, err := e.mapper.RESTMapping(r.Kind)
	if err != nil {
		e.mapper.Reset() // its definition may yet be installed
		return nil, err
	}
	if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		return nil, fmt.Errorf("kind %s is not namespaced", r.Kind)
	}
	return e.dynamic.Resource(mapping.Resource).Namespace(namespace), nil
}

func countIn(scale *unstructured.Unstructured, err error) (lifecycle.Count, error) {
	if err != nil {
		return lifecycle.Count{}, err
	}
	replicas, _, err := unstructured.NestedInt64(scale.Object, "spec", "replicas")
	return lifecycle.Count{Replicas: int32(replicas), Version: scale.GetResourceVersion()}, err
}

func (e *executor) readScale(ctx context.Context, namespace string, r lifecycle.ReadScale) (lifecycle.Count, error) {
	resource, err := e.resource(namespace, r.Workload)
	if err != nil {
		return lifecycle.Count{}, err
	}
	return countIn(resource.Get(ctx, r.Workload.Name, metav1.GetOptions{}, "scale"))
}

func (e *executor) scale(ctx context.Context, namespace string, r lifecycle.Scale) (lifecycle.Count, error) {
	resource, err := e.resource(namespace, r.Workload)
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
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q},"spec":{"replicas":%d}}`, r.To.Version, r.To.Replicas)
	return countIn(resource.Patch(ctx, r.Workload.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "scale"))
}

func (e *executor) readPods(ctx context.Context, namespace string, r lifecycle.ReadPods) (lifecycle.Pods, error) {
	list, err := e.api.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: r.Selector.String(), Limit: maxPodsRead})
	if err != nil {
		return lifecycle.Pods{}, err
	}
	return lifecycle.OfPods(list.Items), nil
}

func (e *executor) writePlaceholder(ctx context.Context, namespace string, r lifecycle.WritePlaceholder) (err error) {
	slices := e.api.DiscoveryV1().EndpointSlices(namespace)
	if r.Slice.ResourceVersion == "" {
		_, err = slices.Create(ctx, r.Slice, metav1.CreateOptions{})
	} else {
		_, err = slices.Update(ctx, r.Slice, metav1.UpdateOptions{})
	}
	return err
}

func (e *executor) deletePlaceholder(ctx context.Context, namespace string, r lifecycle.DeletePlaceholder) error {
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &r.Slice.ResourceVersion}}
	if err := e.api.DiscoveryV1().EndpointSlices(namespace).Delete(ctx, r.Slice.Name, options); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
