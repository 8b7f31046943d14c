package cluster

import (
	"context"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
	"github.com/wakeproxy/wakeproxy/internal/sleep/request"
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
