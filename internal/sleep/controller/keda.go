package controller

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

var scaledObjects = schema.GroupVersionResource{Group: "keda.sh", Version: "v1alpha1", Resource: "scaledobjects"}

func ofScaledObject(u *unstructured.Unstructured) *lifecycle.Workload {
	var o lifecycle.ScaledObject
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, &o) // KEDA's schema has checked the types
	return lifecycle.OfScaledObject(&o)
}

func (e *executor) everyScaledObject() *cache.ListWatch {
	client := e.dynamic.Resource(scaledObjects)
	list := func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return client.List(ctx, options)
	}
	return &cache.ListWatch{ListWithContextFunc: list, WatchFuncWithContext: client.Watch}
}
