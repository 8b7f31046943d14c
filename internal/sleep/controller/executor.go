package controller

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	cached "k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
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
	case lifecycle.RemoveMark:
		doing = "annotating " + r.ScaledObject.String()
		result.Err = e.removeMark(ctx, namespace, r)
	case lifecycle.ReadPods:
		doing = "listing the pods of Service " + r.Service
		result.Pods, result.Err = e.readPods(ctx, namespace, r)
	case lifecycle.WritePlaceholder:
		doing = "writing the slice " + r.Slice.Name
		result.Err = e.writePlaceholder(ctx, namespace, r)
	case lifecycle.DeletePlaceholder:
		doing = "deleting the slice " + r.Slice.Name
		result.Err = e.deletePlaceholder(ctx, namespace, r)
	}
	if result.Err != nil {
		result.Err = fmt.Errorf("%s: %w", doing, result.Err)
	}
	return result
}

// annotationPatch removes those with an empty value.
func annotationPatch(version string, changes map[string]string) []byte {
	var patch struct {
		Metadata struct {
			ResourceVersion string             `json:"resourceVersion"`
			Annotations     map[string]*string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.ResourceVersion = version
	patch.Metadata.Annotations = map[string]*string{}
	for key, value := range changes {
		patch.Metadata.Annotations[key] = nil
		if value != "" {
			patch.Metadata.Annotations[key] = &value
		}
	}
	text, _ := json.Marshal(patch) // it has nothing that can fail
	return text
}

func (e *executor) annotate(ctx context.Context, namespace string, r lifecycle.Annotate) (version string, err error) {
	patch := annotationPatch(r.Version, r.Changes)
	updated, err := e.api.CoreV1().Services(namespace).Patch(ctx, r.Service, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return "", err
	}
	return updated.ResourceVersion, nil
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
