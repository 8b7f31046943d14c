package cluster

import (
	"context"
	"net/http"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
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

// FindPod returns the pod that had an address at a time, as namespace/name, or "" if that is not certain. The API
// server knows a pod only by its first address, and goes through all pods of the namespace or, for "", of the cluster.
func (a *API) FindPod(ctx context.Context, namespace string, ip netip.Addr, at time.Time) (string, error) {
	const slack = 2 * time.Second // these times are in whole seconds, and of different clocks
	options := metav1.ListOptions{FieldSelector: fields.Set{"status.podIP": ip.String()}.String(), ResourceVersion: "0"}
	list, err := a.CoreV1().Pods(namespace).List(ctx, options)
	if err != nil {
		return "", err
	}
	// A pod that has ended keeps its address in its status.
	pods := slices.DeleteFunc(list.Items, func(o corev1.Pod) bool {
		pod := group.OfPod(&o)
		return o.Spec.HostNetwork || o.CreationTimestamp.After(at.Add(slack)) || pod.Ended && pod.EndedAt.Before(at.Add(-slack))
	})
	if len(pods) != 1 {
		return "", nil
	}
	return pods[0].Namespace + "/" + pods[0].Name, nil
}

// podOwners returns an empty list, and never nil, if no pod has an owner.
func (a *API) podOwners(ctx context.Context, namespace string, r request.ReadPodOwners) ([]workload.Ref, error) {
	isEndpoint := map[string]bool{}
	ofService := Whole[discoveryv1.EndpointSlice](Slices.Resource)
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
