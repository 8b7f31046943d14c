package usage

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	applycoordination "k8s.io/client-go/applyconfigurations/coordination/v1"
	applymeta "k8s.io/client-go/applyconfigurations/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/report"
)

// LeaseWriter returns a function that writes a report to the node's Lease, and logs the first of a
// run of failures.
func LeaseWriter(client coordinationv1.LeasesGetter, node string, nodeUID func() types.UID) func(context.Context, report.Report) {
	failing := false
	return func(ctx context.Context, r report.Report) {
		lease := applycoordination.Lease(node, report.Namespace).
			WithAnnotations(map[string]string{report.Annotation: r.Encode()}).
			WithSpec(applycoordination.LeaseSpec().WithHolderIdentity(node).WithRenewTime(metav1.NewMicroTime(time.Now())))
		if uid := nodeUID(); uid != "" { // the Lease goes with the Node
			lease.WithOwnerReferences(applymeta.OwnerReference().WithAPIVersion("v1").WithKind("Node").WithName(node).WithUID(uid))
		}
		_, err := client.Leases(report.Namespace).Apply(ctx, lease, metav1.ApplyOptions{FieldManager: "wakeproxy", Force: true})
		if err != nil && !failing {
			message := "Could not report use, so no Service will sleep by itself"
			if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
				message += "; the agent needs the right to create and patch Leases"
			}
			klog.ErrorS(err, message, "namespace", report.Namespace)
		}
		failing = err != nil
	}
}
