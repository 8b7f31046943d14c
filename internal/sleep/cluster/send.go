package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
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
		result.Count, result.Err = api.scale(ctx, s.Namespace, r.Workload, nil)
	case request.Scale:
		if r.Record != "" {
			s.check.Do(func() { s.checkErr = api.checkRecord(ctx, s.Namespace, r) })
			result.Err = s.checkErr
		}
		if result.Err == nil {
			result.Count, result.Err = api.scale(ctx, s.Namespace, r.Workload, &r)
		}
	case request.RemoveMark:
		kind, _ := r.ScaledObject.Ref().Adapter()
		body := patchOf(r.ScaledObject.ResourceVersion, workload.Patch{Annotations: map[string]*string{annotation.PausedForSleep: nil}})
		result.Err = body.asMerge(api.request(http.MethodPatch, kind.Location(), s.Namespace).Name(r.ScaledObject.Name)).Do(ctx).Error()
	case request.ReadPods:
		list, err := api.CoreV1().Pods(s.Namespace).List(ctx, metav1.ListOptions{LabelSelector: r.Selector.String(), Limit: maxPodsRead})
		if result.Err = err; err == nil {
			result.Pods = workload.OfPods(list.Items)
		}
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

// A patch is the body of one. Only a server-side apply needs the type and the name.
type patch struct {
	metav1.TypeMeta
	Metadata struct {
		Name            string             `json:"name,omitempty"`
		ResourceVersion string             `json:"resourceVersion,omitempty"`
		Annotations     map[string]*string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Spec workload.Spec `json:"spec,omitzero"`
}

func patchOf(version string, fields workload.Patch) patch {
	p := patch{Spec: fields.Spec}
	p.Metadata.ResourceVersion, p.Metadata.Annotations = version, fields.Annotations
	return p
}

func (p patch) asMerge(r *rest.Request) *rest.Request {
	return withJSON(r, string(types.MergePatchType), p)
}

// Annotate changes a Service that has a resourceVersion or, for "", any. An empty value removes an annotation.
func (a *API) Annotate(ctx context.Context, namespace, service, version string, changes map[string]string) (newVersion string, err error) {
	annotations := map[string]*string{}
	for key, value := range changes {
		annotations[key] = nil
		if value != "" {
			annotations[key] = &value
		}
	}
	return receiveVersion(ctx, patchOf(version, workload.Patch{Annotations: annotations}).asMerge(a.request(http.MethodPatch, Services.Resource, namespace).Name(service)))
}

// Reprobe raises the count in a pod's annotation, unless the pod has changed since it was seen.
func (a *API) Reprobe(ctx context.Context, pod *reprobe.Pod) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body := patchOf(pod.ResourceVersion, workload.Patch{Annotations: map[string]*string{annotation.Reprobe: new(fmt.Sprint(pod.Count + 1))}})
	_, err := receiveVersion(ctx, body.asMerge(a.request(http.MethodPatch, Pods.Resource, pod.Namespace).Name(pod.Name)))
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

// scale sets a workload's count, or with nil only reads it.
func (a *API) scale(ctx context.Context, namespace string, ref workload.Ref, to *request.Scale) (workload.Count, error) {
	kind, err := a.kindOf(ref)
	if err != nil {
		return workload.Count{}, err
	}
	r := a.request(http.MethodGet, kind.Location(), namespace).Name(ref.Name)
	if to != nil {
		r = scalingRequest(r.Verb(http.MethodPatch), kind, to)
	}
	if kind.Switch != nil {
		object := kind.Example.DeepCopyObject()
		if err := receive(ctx, r, runtime.ContentTypeJSON, object); err != nil {
			return workload.Count{}, err
		}
		return kind.Read(object).Count(), nil
	}
	var scale autoscalingv1.Scale
	err = receive(ctx, r.SubResource("scale"), runtime.ContentTypeJSON, &scale)
	return workload.Count{Replicas: scale.Spec.Replicas, Version: scale.ResourceVersion}, err
}

func scalingRequest(r *rest.Request, kind workload.Kind, to *request.Scale) *rest.Request {
	fields, typeMeta := workload.Patch{Spec: workload.Spec{Replicas: &to.To.Replicas}}, metav1.TypeMeta{APIVersion: "autoscaling/v1", Kind: "Scale"}
	if kind.Switch != nil {
		fields, typeMeta = kind.Switch(to.To.Replicas > 0), metav1.TypeMeta{APIVersion: kind.Location().GroupVersion().String(), Kind: kind.Kind}
	}
	if !to.Fence {
		return patchOf(to.To.Version, fields).asMerge(r)
	}
	if kind.Touch != nil {
		fields = *kind.Touch
	}
	// The API server drops a write that changes nothing. An apply by a new manager changes managedFields, even
	// through the scale subresource, and that entry goes with the next change of the count.
	body := patchOf(to.To.Version, fields)
	body.TypeMeta, body.Metadata.Name = typeMeta, to.Workload.Name
	return withJSON(r, string(types.ApplyPatchType), body).Param("fieldManager", "wakeproxy-fence-"+to.To.Version).Param("force", "true")
}

func (a *API) kindOf(r workload.Ref) (workload.Kind, error) {
	kind, watched := r.Adapter()
	if watched {
		return kind, nil
	}
	mapping, err := a.mapper.RESTMapping(r.Kind)
	if err != nil {
		a.mapper.Reset() // its definition may yet be installed
		return kind, err
	}
	if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		return kind, fmt.Errorf("kind %s is not namespaced", r.Kind)
	}
	kind.Version, kind.Resource = mapping.Resource.Version, mapping.Resource.Resource
	return kind, nil
}
