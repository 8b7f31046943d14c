package controller

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

// These are other programs' custom resources, which a cluster may lack.
var (
	scaledObjects       = schema.GroupVersionResource{Group: "keda.sh", Version: "v1alpha1", Resource: "scaledobjects"}
	targetGroupBindings = []schema.GroupVersionResource{
		{Group: "elbv2.k8s.aws", Version: "v1beta1", Resource: "targetgroupbindings"},
		{Group: "eks.amazonaws.com", Version: "v1", Resource: "targetgroupbindings"},
	}
)

// uninstalledPollPeriod is the least time between two lists of a kind that is not installed. An informer backs off further.
const uninstalledPollPeriod = 5 * time.Second

func ofCustom(u *unstructured.Unstructured) metav1.Object {
	if u.GroupVersionKind().Group == scaledObjects.Group {
		return ofScaledObject(u)
	}
	return lifecycle.OfTargetGroupBinding(u)
}

func ofScaledObject(u *unstructured.Unstructured) *lifecycle.Workload {
	var o lifecycle.ScaledObject
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, &o) // KEDA's schema has checked the types
	return lifecycle.OfScaledObject(&o)
}

// everyCustom returns a source that has no objects until its kind is installed.
func (e *executor) everyCustom(resource schema.GroupVersionResource) *cache.ListWatch {
	client := e.dynamic.Resource(resource)
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := client.List(ctx, options)
			if apierrors.IsNotFound(err) {
				return &metav1.List{}, nil
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			changes, err := client.Watch(ctx, options)
			// A watch that stands for a list has to fail, so that the informer lists.
			if !apierrors.IsNotFound(err) || options.SendInitialEvents != nil {
				return changes, err
			}
			// An error would be logged each time. An expired watch only has the informer list again.
			nothing := watch.NewRaceFreeFake()
			time.AfterFunc(uninstalledPollPeriod, func() { nothing.Error(&apierrors.NewResourceExpired(err.Error()).ErrStatus) })
			return nothing, nil
		},
	}
}
