package cluster

import (
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wakeproxy/wakeproxy/internal/sleep/group"
)

// OtherPolicyKinds has, by API group, the resources beside NetworkPolicy that can keep a client from a pod. The
// controller's role in the chart must allow each to be listed and watched.
var OtherPolicyKinds = map[string][]string{
	"policy.networking.k8s.io": {"adminnetworkpolicies", "baselineadminnetworkpolicies", "clusternetworkpolicies"},
	"crd.projectcalico.org":    {"networkpolicies", "globalnetworkpolicies"},
	"projectcalico.org":        {"networkpolicies", "globalnetworkpolicies"},
	"cilium.io":                {"ciliumnetworkpolicies", "ciliumclusterwidenetworkpolicies"},
	"crd.antrea.io":            {"networkpolicies", "clusternetworkpolicies"},
	"networking.k8s.aws":       {"applicationnetworkpolicies", "clusternetworkpolicies"},
	"vpcresources.k8s.aws":     {"securitygrouppolicies"},
}

// InstalledPolicyKinds returns those of OtherPolicyKinds that the cluster has, each in the best version that it serves.
// With fixed versions, a kind that has moved on to another would pass for one that is not installed.
func (a *API) InstalledPolicyKinds(ctx context.Context) (installed []schema.GroupVersionResource, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var groups metav1.APIGroupList
	if err := receive(ctx, a.CoreV1().RESTClient().Get().AbsPath("/apis"), runtime.ContentTypeJSON, &groups); err != nil {
		return nil, err
	}
	for _, g := range groups.Groups {
		sought := slices.Clone(OtherPolicyKinds[g.Name])
		for i := 0; i < len(g.Versions) && len(sought) > 0; i++ {
			var served metav1.APIResourceList
			version := schema.GroupVersion{Group: g.Name, Version: g.Versions[i].Version}
			if err := receive(ctx, a.CoreV1().RESTClient().Get().AbsPath("/apis", version.String()), runtime.ContentTypeJSON, &served); err != nil {
				return nil, err
			}
			for _, r := range served.APIResources {
				if at := slices.Index(sought, r.Name); at >= 0 {
					installed, sought = append(installed, version.WithResource(r.Name)), slices.Delete(sought, at, at+1)
				}
			}
		}
	}
	return installed, nil
}

// OtherPolicies returns the source of an installed kind. It keeps no resourceVersion, as only a policy's coming and
// going matter, and an informer then tells of nothing else.
func OtherPolicies(r schema.GroupVersionResource) Source {
	return sourceOf(r.GroupVersion(), r.Resource, func(o *unstructured.Unstructured) *group.OtherPolicy {
		return &group.OtherPolicy{
			ObjectMeta: metav1.ObjectMeta{Namespace: o.GetNamespace(), Name: o.GetName(), UID: o.GetUID()},
			Kind:       o.GroupVersionKind().GroupKind().String(),
		}
	})
}
