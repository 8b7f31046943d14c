package group

import (
	"fmt"
	"maps"
	"regexp"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
	"github.com/wakeproxy/wakeproxy/internal/sleep/mesh"
)

// ChartDefaults are the chart's namespaceDefaults. Where several entries match a namespace, the later one wins.
type ChartDefaults []ChartDefault

// A ChartDefault has annotations for each namespace that a label selector matches.
type ChartDefault struct {
	Selector labels.Selector
	Defaults annotation.Defaults
}

// ReadChartDefaults returns none if any entry is wrong, since that entry may be the one that exempts a namespace.
// A wrong annotation is no error here: it keeps its namespaces awake, as it would if a Namespace had it.
func ReadChartDefaults(text []byte) (ChartDefaults, error) {
	var entries []struct {
		Selector    string            `json:"selector"`
		Annotations map[string]string `json:"annotations"`
	}
	if err := yaml.UnmarshalStrict(text, &entries); err != nil {
		return nil, fmt.Errorf("want a list such as [{selector: env=preview, annotations: {idle-after: 30m}}]: %w", err)
	}
	var all ChartDefaults
	for i, entry := range entries {
		selector, err := labels.Parse(entry.Selector)
		if err != nil || selector.Empty() {
			return nil, fmt.Errorf("entry %d has the selector %.80q; want a label selector such as env=preview", i+1, entry.Selector)
		}
		defaults := annotation.Defaults{}
		for name, value := range entry.Annotations {
			defaults[annotation.InFull(name)] = value
		}
		if len(defaults) == 0 || len(defaults) < len(entry.Annotations) {
			return nil, fmt.Errorf("entry %d has no annotation, or has one twice; want annotations such as idle-after: 30m", i+1)
		}
		all = append(all, ChartDefault{selector, defaults})
	}
	return all, nil
}

// criticalNames are those that Kubernetes, the distributions and the usual add-ons give to their namespaces.
var criticalNames = regexp.MustCompile(`^((kube|openshift|gke|cattle|calico|cilium|istio|linkerd|knative)(-.*)?|.*-(system|operators?)|` +
	`wakeproxy-nodes|amazon-cloudwatch|argocd|argo-rollouts|cert-manager|external-dns|external-secrets|haproxy-controller|ingress|ingress-nginx|` +
	`karpenter|keda|kyverno|local-path-storage|monitoring|openebs|projectcontour|rook-ceph|traefik|vault|velero)$`)

// IsCritical reports whether a namespace gets nothing from the chart, whatever its labels. A selector such as
// env!=production would match it, and the cluster may need its pods to start any other.
func IsCritical(namespace string) bool { return criticalNames.MatchString(namespace) }

// Settings is what is kept of a Namespace.
type Settings struct {
	metav1.ObjectMeta
	// Defaults has its own annotations, and under them the chart's.
	Defaults annotation.Defaults
	// Selectors has, for each default that is the chart's, the selector that has brought it.
	Selectors map[string]string
	// Unannotated is set if it has no annotation of ours itself.
	Unannotated bool
	// Refusal says why it has no defaults although someone has asked for some, or is zero.
	Refusal Refusal
	// Mesh is what it says of service meshes.
	Mesh mesh.Marks
}

// OfNamespace converts a Namespace.
func OfNamespace(o *corev1.Namespace, chart ChartDefaults) *Settings {
	own := annotation.NamespaceDefaults(o.Annotations)
	s := &Settings{
		ObjectMeta: metav1.ObjectMeta{Name: o.Name, ResourceVersion: o.ResourceVersion, DeletionTimestamp: o.DeletionTimestamp},
		Defaults:   annotation.Defaults{}, Selectors: map[string]string{}, Unannotated: len(own) == 0, Mesh: mesh.MarksOf(&o.ObjectMeta),
	}
	for _, entry := range chart {
		switch {
		case !entry.Selector.Matches(labels.Set(o.Labels)):
		case !IsCritical(o.Name):
			for key, value := range entry.Defaults {
				s.Defaults[key], s.Selectors[key] = value, entry.Selector.String()
			}
		case s.Unannotated && !entry.Selector.Matches(labels.Set{}): // someone has given it a label, and expects a sleep
			s.Refusal = Refusal{
				fmt.Sprintf("the chart's defaults for %s do not apply, because the cluster may depend on a namespace of this name", entry.Selector),
				"if the cluster does not, annotate the Namespace or its Services",
			}
		}
	}
	if !s.Unannotated && o.Name == metav1.NamespaceSystem {
		s.Refusal = Refusal{"the annotations of this Namespace are ignored, because they would put DNS and wakeproxy itself to sleep", "annotate its Services"}
		return s
	}
	for key, value := range own {
		s.Defaults[key] = value
		delete(s.Selectors, key)
	}
	return s
}

// Any reports whether the Namespace or the chart has asked for anything. The Settings may be nil.
func (s *Settings) Any() bool { return s != nil && (len(s.Defaults) > 0 || s.Refusal != Refusal{}) }

func (s *Settings) sameAs(other *Settings) bool {
	return s != nil && other != nil && maps.Equal(s.Defaults, other.Defaults) && maps.Equal(s.Selectors, other.Selectors) && s.Refusal == other.Refusal && s.Mesh == other.Mesh
}

// sourceOf says where a default stands.
func (s *Settings) sourceOf(key string) string {
	if selector, has := s.Selectors[key]; has {
		return "the chart's defaults for " + selector
	}
	return "the Namespace"
}
