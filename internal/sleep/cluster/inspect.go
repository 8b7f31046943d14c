package cluster

import (
	"context"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

var podMetrics = schema.GroupVersionResource{Group: "metrics.k8s.io", Version: "v1beta1", Resource: "pods"}

func (a *API) inspect(ctx context.Context, namespace string, r request.Inspect) (found group.Inspection) {
	pods := Pods
	pods.labels = r.Selector.String()
	_, found.Err = a.List(ctx, pods, namespace, func(o metav1.Object) { found.Pods = append(found.Pods, o.(*group.Pod)) })
	if r.CPU && len(found.Pods) > 0 {
		found.MilliCPU, found.MetricsErr = a.readCPU(ctx, namespace, pods.labels)
	}
	return found
}

// podOwners returns an empty list, and never nil, if no pod has an owner.
func (a *API) podOwners(ctx context.Context, namespace string, r request.ReadPodOwners) ([]workload.Ref, error) {
	isEndpoint := map[string]bool{}
	ofService := sourceOf(discoveryv1.SchemeGroupVersion, Slices.Resource.Resource, whole[*discoveryv1.EndpointSlice])
	ofService.labels = labels.Set{discoveryv1.LabelServiceName: r.Service}.String()
	_, err := a.List(ctx, ofService, namespace, func(o metav1.Object) {
		slice := o.(*discoveryv1.EndpointSlice)
		for _, e := range slice.Endpoints {
			isEndpoint[group.PodOf(e)] = isEndpoint[group.PodOf(e)] || len(slice.Ports) > 0
		}
	})
	if err != nil {
		return nil, err
	}
	owners, pods := []workload.Ref{}, Pods
	pods.labels = r.Selector.String()
	_, err = a.List(ctx, pods, namespace, func(o metav1.Object) {
		if owner := o.(*group.Pod).Owner(); isEndpoint[o.GetName()] && owner != (workload.Ref{}) {
			owners = append(owners, owner)
		}
	})
	return workload.Distinct(owners), err
}

// readCPU returns nil if the cluster has no metrics API.
func (a *API) readCPU(ctx context.Context, namespace, selector string) (map[string]int64, error) {
	var list struct {
		Items []struct {
			Metadata   struct{ Name string }
			Containers []struct{ Usage corev1.ResourceList }
		}
	}
	err := receive(ctx, a.request(http.MethodGet, podMetrics, namespace).Param("labelSelector", selector), runtime.ContentTypeJSON, &list)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	used := map[string]int64{}
	for _, pod := range list.Items {
		for _, c := range pod.Containers {
			used[pod.Metadata.Name] += c.Usage.Cpu().MilliValue()
		}
	}
	return used, nil
}
