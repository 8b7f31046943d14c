package cluster

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// The chart writes the operators' kinds into this ConfigMap in kube-system, where no tenant can change them.
const kindsConfigMap, kindsKey = "wakeproxy-kinds", "kinds.yaml"

// Kinds returns the text of the cluster's catalog, or the shipped one if there is none that the caller may read.
func (a *API) Kinds(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	own, err := a.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, kindsConfigMap, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return workload.ShippedKinds, nil
	}
	if err != nil {
		return nil, err
	}
	return []byte(own.Data[kindsKey]), nil
}
