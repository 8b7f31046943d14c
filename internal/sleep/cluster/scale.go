package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// A target is one workload in the API.
type target struct {
	api             *API
	kind            workload.Kind
	namespace, name string
}

func (a *API) targetOf(namespace string, kinds workload.Catalog, r workload.Ref) (target, error) {
	kind, watched := kinds.KindOf(r)
	if !watched {
		mapping, err := a.mapper.RESTMapping(r.Kind)
		if err != nil {
			a.mapper.Reset() // its definition may yet be installed
			return target{}, err
		}
		if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
			return target{}, fmt.Errorf("kind %s is not namespaced", r.Kind)
		}
		kind.Version, kind.Resource = mapping.Resource.Version, mapping.Resource.Resource
	}
	return target{a, kind, namespace, r.Name}, nil
}

func (t target) get() *rest.Request {
	return t.api.request(http.MethodGet, t.kind.Location(), t.namespace).Name(t.name)
}

// getAt fails with a conflict unless the object has a resourceVersion.
func (t target) getAt(ctx context.Context, version string) (*unstructured.Unstructured, error) {
	o := &unstructured.Unstructured{}
	err := receive(ctx, t.get(), runtime.ContentTypeJSON, o)
	if err == nil && o.GetResourceVersion() != version {
		err = apierrors.NewConflict(t.kind.Location().GroupResource(), t.name, errors.New("it has changed"))
	}
	return o, err
}

// scale sets a workload's count, or with nil only reads it.
func (a *API) scale(ctx context.Context, namespace string, kinds workload.Catalog, ref workload.Ref, to *request.Scale) (workload.Count, error) {
	t, err := a.targetOf(namespace, kinds, ref)
	if err != nil {
		return workload.Count{}, err
	}
	if t.kind.Switch != nil {
		return t.switchTo(ctx, to)
	}
	if to != nil && to.WhileAtZero {
		// A test that fails gives no conflict, and cannot be told from a refusal. The usual request then shows which it is.
		if count, err := t.scaleFromZero(ctx, to.To.Replicas); !apierrors.IsInvalid(err) {
			return count, err
		}
	}
	r := t.get().SubResource("scale")
	if to != nil && to.Fence {
		r = t.fence(r, to.To)
	} else if to != nil {
		r = patch(r, to.To.Version, workload.Patch{}.With(to.To.Replicas, "spec", "replicas"))
	}
	return receiveCount(ctx, r)
}

func receiveCount(ctx context.Context, r *rest.Request) (workload.Count, error) {
	var scale autoscalingv1.Scale
	err := receive(ctx, r, runtime.ContentTypeJSON, &scale)
	return workload.Count{Replicas: scale.Spec.Replicas, Version: scale.ResourceVersion}, err
}

// scaleFromZero tests for an empty spec, since a Scale leaves out a count of zero.
func (t target) scaleFromZero(ctx context.Context, replicas int32) (workload.Count, error) {
	body := json.RawMessage(fmt.Sprintf(`[{"op":"test","path":"/spec","value":{}},{"op":"add","path":"/spec/replicas","value":%d}]`, replicas))
	r := t.get().SubResource("scale").Verb(http.MethodPatch).Param("fieldManager", workload.FieldManager)
	return receiveCount(ctx, withJSON(r, string(types.JSONPatchType), body))
}

// fence applies a count that the workload has. The API server drops a write that changes nothing, but an apply by
// a new manager changes managedFields, even through the scale subresource.
func (t target) fence(r *rest.Request, count workload.Count) *rest.Request {
	body := autoscalingv1.Scale{
		TypeMeta:   metav1.TypeMeta{APIVersion: "autoscaling/v1", Kind: "Scale"},
		ObjectMeta: metav1.ObjectMeta{Name: t.name, ResourceVersion: count.Version},
		Spec:       autoscalingv1.ScaleSpec{Replicas: count.Replicas},
	}
	return withJSON(r.Verb(http.MethodPatch), string(types.ApplyPatchType), body).Param("fieldManager", workload.FenceManager+count.Version).Param("force", "true")
}

func (t target) switchTo(ctx context.Context, to *request.Scale) (workload.Count, error) {
	r := t.get()
	if to != nil && to.Fence {
		r = patch(r, to.To.Version, workload.Patch{}.WithAnnotation(annotation.Fence, to.To.Version))
	} else if to != nil {
		o, err := t.getAt(ctx, to.To.Version)
		if err != nil {
			return workload.Count{}, err
		}
		r = patch(r, to.To.Version, t.kind.Switch(o, to.To.Replicas))
	}
	object := t.kind.Example.DeepCopyObject()
	if err := receive(ctx, r, runtime.ContentTypeJSON, object); err != nil {
		return workload.Count{}, err
	}
	return workload.Count{Replicas: t.kind.Read(object).Replicas, Version: object.(metav1.Object).GetResourceVersion()}, nil
}

// tidy takes one write, because the API server names no manager for a field that is removed. A field that gets
// an old value back takes a second.
func (a *API) tidy(ctx context.Context, namespace string, kinds workload.Catalog, r request.Tidy) error {
	t, err := a.targetOf(namespace, kinds, r.Workload.Ref())
	if err != nil {
		return err
	}
	o, err := t.getAt(ctx, r.Workload.ResourceVersion)
	if err != nil {
		return err
	}
	fields := workload.Patch{}
	if r.Undo || r.Workload.Leftovers.Marks {
		fields = workload.Undo(o, t.kind.Settings...)
	} else if r.Workload.Leftovers.Fence {
		fields.WithAnnotation(annotation.Fence, "")
	}
	if r.Workload.Leftovers.ManagedFields {
		others := workload.OthersFields(o.GetManagedFields())
		if len(others) == 0 { // an empty list would be ignored
			others = []metav1.ManagedFieldsEntry{{}}
		}
		fields.With(others, "metadata", "managedFields")
	}
	_, err = receiveVersion(ctx, patch(t.get(), o.GetResourceVersion(), fields))
	return err
}
