package group

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wakeproxy/wakeproxy/internal/sleep/mesh"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// An OtherPolicy is what is kept of a network policy that is no NetworkPolicy, such as one of Calico's. Each kind has
// its own language for selectors, so a policy is taken to guard all pods of its namespace or, if it has none, of the cluster.
type OtherPolicy struct {
	metav1.ObjectMeta
	// Kind has the group too, as in GlobalNetworkPolicy.crd.projectcalico.org.
	Kind string
}

// guardOf says what a connection from a node would bypass on its way to a Service's pods, or why that is not
// known. It returns nil only if nothing guards the pods.
func (n *Namespace) guardOf(s *Service) error {
	if p := firstByName(n.objects.OtherPolicies); p != nil {
		return fmt.Errorf("a relay would bypass the %s %s", p.Kind, p.Name)
	}
	templates, doubt := n.templatesOf(s)
	for _, w := range templates {
		if p := n.networkPolicyOf(s, w); p != nil {
			return fmt.Errorf("a relay would bypass the NetworkPolicy %s", p.Name)
		}
		if name := n.meshOf(w); name != "" {
			return fmt.Errorf("a relay would bypass %s", name)
		}
	}
	if doubt = cmp.Or(doubt, n.objects.PolicyDoubt); doubt != nil {
		return fmt.Errorf("a policy or a mesh may guard its pods (%w)", doubt)
	}
	return nil
}

// templatesOf returns the workloads whose pods are a Service's endpoints. It fails if some endpoints may be of a
// template that the controller cannot see, or if the Namespace, which can add sidecars to them, is unknown.
func (n *Namespace) templatesOf(s *Service) (templates []*workload.Workload, err error) {
	if n.objects.Settings == nil {
		return nil, errors.New("the controller has not read its Namespace")
	}
	for _, r := range s.Uses {
		known := slices.DeleteFunc(slices.Clone(n.Parts(r)), func(w *workload.Workload) bool { return !w.HasTemplate })
		if w := n.Workloads[r]; len(known) == 0 && (w == nil || w.IsOperators) {
			return nil, fmt.Errorf("the controller cannot read the pod template of %s", r)
		}
		for _, w := range known {
			if len(s.templates) == 0 || w.MayBeSelectedBy(s.Spec.Selector) {
				templates = append(templates, w)
			}
		}
	}
	if len(templates) == 0 {
		return nil, errors.New("the controller knows no pod template of its pods")
	}
	return templates, nil
}

// meshOf takes a workload that templatesOf has returned.
func (n *Namespace) meshOf(w *workload.Workload) string {
	return mesh.Of(n.objects.Settings.Mesh, w.Mesh)
}

// firstByName returns nil for no objects. A cache has them in any order, and a message must not change with that.
func firstByName[T metav1.Object](objects []T) (first T) {
	if len(objects) == 0 {
		return first
	}
	return slices.MinFunc(objects, func(a, b T) int {
		return cmp.Or(strings.Compare(a.GetName(), b.GetName()), strings.Compare(string(a.GetUID()), string(b.GetUID())))
	})
}
