package usage

import (
	"context"
	"encoding/json"
	"errors"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/api/report"
)

// LeaseWriter returns a function that writes a report to the node's Lease, and logs the first of a
// run of failures.
func LeaseWriter(client coordinationclient.LeasesGetter, node string, nodeUID func() types.UID) func(context.Context, report.Report) error {
	failing := false
	return func(ctx context.Context, r report.Report) error {
		err := writeLease(ctx, client.Leases(report.Namespace), leaseOf(node, nodeUID(), r))
		if err != nil && !failing && !errors.Is(err, context.Canceled) {
			message := "Could not report use, so no Service will sleep by itself"
			if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
				message += "; the agent needs the right to create and patch Leases"
			}
			klog.ErrorS(err, message, "namespace", report.Namespace)
		}
		failing = err != nil
		return err
	}
}

func leaseOf(node string, uid types.UID, r report.Report) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name:        node,
			Annotations: map[string]string{report.Annotation: r.Encode()},
			// One empty entry has the API server keep none, which halves the object and the cost of a write.
			ManagedFields: []metav1.ManagedFieldsEntry{{}},
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: &node, RenewTime: new(metav1.NowMicro())},
	}
	if uid != "" { // the Lease goes with the Node
		lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node, UID: uid}}
	}
	return lease
}

func writeLease(ctx context.Context, leases coordinationclient.LeaseInterface, lease *coordinationv1.Lease) error {
	patch, _ := json.Marshal(lease) // it has nothing that can fail
	_, err := leases.Patch(ctx, lease.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if apierrors.IsNotFound(err) {
		_, err = leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	return err
}
