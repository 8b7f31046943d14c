package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/reprobe"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

const (
	// requestTimeout keeps a request that hangs from blocking its object for ever.
	requestTimeout = 30 * time.Second
	// maxPodsRead is enough to say why none is ready.
	maxPodsRead = 100
	// onlyMetadata spares the decoding of a reply that only has to give a resourceVersion.
	onlyMetadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
)

// A Sender sends the requests of one group's decision. It is safe for concurrent use.
type Sender struct {
	Namespace string
	Kinds     workload.Catalog
	// The record is checked once, before the first scaling to zero. Each has a resourceVersion from before that check.
	check    sync.Once
	checkErr error
}

// Send makes one request.
func (s *Sender) Send(ctx context.Context, api *API, action request.Action) request.Result {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	result := request.Result{Action: action}
	switch r := action.Request.(type) {
	case request.Annotate:
		result.Count.Version, result.Err = api.Annotate(ctx, s.Namespace, r.Service.Name, r.Service.ResourceVersion, r.Changes)
	case request.ReadScale:
		result.Count, result.Err = api.scale(ctx, s.Namespace, s.Kinds, r.Workload, nil)
	case request.Scale:
		if r.Record != "" {
			s.check.Do(func() { s.checkErr = api.checkRecord(ctx, s.Namespace, r) })
			result.Err = s.checkErr
		}
		if result.Err == nil {
			result.Count, result.Err = api.scale(ctx, s.Namespace, s.Kinds, r.Workload, &r)
		}
	case request.Tidy:
		result.Err = api.tidy(ctx, s.Namespace, s.Kinds, r)
	case request.ReadPodOwners:
		result.PodOwners, result.Err = api.podOwners(ctx, s.Namespace, r)
	case request.ReadPods:
		list, err := api.CoreV1().Pods(s.Namespace).List(ctx, metav1.ListOptions{LabelSelector: r.Selector.String(), Limit: maxPodsRead})
		if result.Err = err; err == nil {
			result.Pods = workload.OfPods(list.Items)
		}
	case request.FindPod:
		namespace := s.Namespace
		if r.Everywhere {
			namespace = metav1.NamespaceAll
		}
		result.Pod, result.Err = api.FindPod(ctx, namespace, r.IP, r.At)
	case request.Inspect:
		result.Inspection = api.inspect(ctx, s.Namespace, r)
	case request.WriteSlice:
		result.Count.Version, result.Err = api.write(ctx, Slices.Resource, s.Namespace, r.Slice)
	case request.DeleteSlice:
		result.Err = api.delete(ctx, Slices.Resource, s.Namespace, r.Slice)
	case request.WriteRecord:
		// An empty entry turns managedFields off. They would be half of each write, for an object with one writer.
		body := *r.Record
		body.ManagedFields = []metav1.ManagedFieldsEntry{{}}
		result.Count.Version, result.Err = api.write(ctx, record.Resource, s.Namespace, &body)
	case request.DeleteRecord:
		result.Err = api.delete(ctx, record.Resource, s.Namespace, r.Record)
	}
	if result.Err != nil {
		result.Err = fmt.Errorf("%s: %w", action.Request, result.Err)
	}
	return result
}

// receive decodes a reply from JSON, which is all that a custom resource has.
func receive[T any](ctx context.Context, r *rest.Request, accept string, into T) error {
	result := r.SetHeader("Accept", accept).Do(ctx)
	if err := result.Error(); err != nil {
		return err
	}
	body, _ := result.Raw() // its error is the one above
	return json.Unmarshal(body, into)
}

func receiveVersion(ctx context.Context, r *rest.Request) (string, error) {
	var reply struct {
		Metadata struct{ ResourceVersion string }
	}
	err := receive(ctx, r, onlyMetadata, &reply)
	return reply.Metadata.ResourceVersion, err
}

func withJSON[T any](r *rest.Request, contentType string, body T) *rest.Request {
	text, _ := json.Marshal(body) // it has nothing that can fail
	return r.SetHeader("Content-Type", contentType).Body(text)
}

// write creates an object or, if it has a resourceVersion, replaces it.
func (a *API) write(ctx context.Context, resource schema.GroupVersionResource, namespace string, object metav1.Object) (version string, err error) {
	r := a.request(http.MethodPost, resource, namespace)
	if object.GetResourceVersion() != "" {
		r = a.request(http.MethodPut, resource, namespace).Name(object.GetName())
	}
	return receiveVersion(ctx, withJSON(r, runtime.ContentTypeJSON, object))
}

func (a *API) delete(ctx context.Context, resource schema.GroupVersionResource, namespace string, object metav1.Object) error {
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: new(object.GetResourceVersion())}}
	err := withJSON(a.request(http.MethodDelete, resource, namespace).Name(object.GetName()), runtime.ContentTypeJSON, options).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// patch has a resourceVersion as its precondition, unless that is "".
func patch(r *rest.Request, version string, fields workload.Patch) *rest.Request {
	if version != "" {
		fields.With(version, "metadata", "resourceVersion")
	}
	return withJSON(r.Verb(http.MethodPatch), string(types.MergePatchType), fields).Param("fieldManager", workload.FieldManager)
}

// Annotate changes a Service that has a resourceVersion or, for "", any. An empty value removes an annotation.
func (a *API) Annotate(ctx context.Context, namespace, service, version string, changes map[string]string) (newVersion string, err error) {
	fields := workload.Patch{}
	for key, value := range changes {
		fields.WithAnnotation(key, value)
	}
	return receiveVersion(ctx, patch(a.request(http.MethodPatch, Services.Resource, namespace).Name(service), version, fields))
}

// Reprobe raises the count in a pod's annotation, unless the pod has changed since it was seen.
func (a *API) Reprobe(ctx context.Context, pod *reprobe.Pod) error {
	return a.annotatePod(ctx, pod, pod.ResourceVersion, fmt.Sprint(pod.Count+1))
}

// ForgetReprobes removes that annotation.
func (a *API) ForgetReprobes(ctx context.Context, pod *reprobe.Pod) error {
	return a.annotatePod(ctx, pod, "", "")
}

func (a *API) annotatePod(ctx context.Context, pod *reprobe.Pod, version, count string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	r := a.request(http.MethodPatch, Pods.Resource, pod.Namespace).Name(pod.Name)
	_, err := receiveVersion(ctx, patch(r, version, workload.Patch{}.WithAnnotation(annotation.Reprobe, count)))
	return err
}

// checkRecord stands in for a precondition on another object, which a write cannot have.
func (a *API) checkRecord(ctx context.Context, namespace string, r request.Scale) error {
	var live struct{ Spec record.Spec }
	err := receive(ctx, a.request(http.MethodGet, record.Resource, namespace).Name(r.Record), runtime.ContentTypeJSON, &live)
	if apierrors.IsNotFound(err) || err == nil && !live.Spec.Permits(r.Sleep) {
		return apierrors.NewConflict(record.Resource.GroupResource(), r.Record, errors.New("that sleep has ended"))
	}
	return err
}
