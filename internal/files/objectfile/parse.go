// Package objectfile reads the planner's objects from manifests, in place of an API server. So it also checks what
// the server would have checked. It must not interpret the objects.
package objectfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/wakeproxy/wakeproxy/internal/files/document"
)

type v1Endpoints = corev1.Endpoints //nolint:staticcheck // deprecated, but people's manifests have them

// A File is the objects of one file that wakeproxy reads.
type File struct {
	Name         string
	Warnings     []string
	services     []*corev1.Service
	slices       []*discoveryv1.EndpointSlice
	endpoints    []*v1Endpoints
	nodes        []*corev1.Node
	serviceCIDRs []*networkingv1.ServiceCIDR
}

// Parse reads a file's content. An error names the file, the object and the field.
func Parse(name string, data []byte) (*File, error) {
	f := &File{Name: name}
	documents, err := document.Split(data)
	for _, d := range documents {
		// A repeated key is most often two objects with no --- between them.
		err = cmp.Or(d.Repeated, f.add(d.JSON, metav1.TypeMeta{}, d.Line))
		if err != nil {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	f.Warnings = slices.Compact(f.Warnings)
	return f, nil
}

// A header is what is needed to tell what a document is.
type header struct {
	metav1.TypeMeta `json:",inline"`
	// Name is at the top in a Helm chart, whose apiVersion can be v1 too.
	Name     json.RawMessage                           `json:"name"`
	Spec     json.RawMessage                           `json:"spec"`
	Metadata struct{ Name, Namespace json.RawMessage } `json:"metadata"`
	Items    json.RawMessage                           `json:"items"`
}

func (h *header) String() string {
	name := strings.Trim(string(h.Metadata.Name), `"`)
	if len(h.Metadata.Namespace) > 0 {
		name = strings.Trim(string(h.Metadata.Namespace), `"`) + "/" + name
	}
	return fmt.Sprintf("%.80s %.320q", h.Kind, name)
}

// resemblesObject tells a manifest that has lost its kind from a kustomization, a chart's values and the like.
func (h *header) resemblesObject() bool {
	return h.Spec != nil || h.Items != nil || h.Metadata.Name != nil || isRead(h.APIVersion) && h.Name == nil
}

func isRead(apiVersion string) bool {
	return slices.Contains(slices.Collect(maps.Values(versions)), apiVersion)
}

// add reads one object, or each in a list. The items of a typed list have no type of their own.
func (f *File) add(text []byte, implied metav1.TypeMeta, line int) error {
	var h header
	if text[0] == '[' {
		h.Kind = "List"
		h.Items = text
	} else if err := json.Unmarshal(text, &h); err != nil || text[0] != '{' {
		return fmt.Errorf("the document at line %d is not a Kubernetes object", line)
	}
	h.Kind = cmp.Or(h.Kind, implied.Kind)
	h.APIVersion = cmp.Or(h.APIVersion, implied.APIVersion)
	if itemKind, isList := strings.CutSuffix(h.Kind, "List"); isList && h.Items != nil {
		var items []json.RawMessage
		if err := json.Unmarshal(h.Items, &items); err != nil {
			return fmt.Errorf("%s at line %d: items: want a list", h.Kind, line)
		}
		for _, item := range items {
			if err := f.add(item, metav1.TypeMeta{Kind: itemKind, APIVersion: h.APIVersion}, line); err != nil {
				return err
			}
		}
		return nil
	}
	if h.Kind == "" && !h.resemblesObject() {
		f.Warnings = append(f.Warnings, fmt.Sprintf("%s: the document at line %d is skipped, as it is no Kubernetes object", f.Name, line))
		return nil
	}
	if h.Kind == "" {
		return fmt.Errorf("the document at line %d has no kind", line)
	}
	if err := f.addObject(&h, text); err != nil {
		return fmt.Errorf("%s: %w", &h, err)
	}
	return nil
}

// versions has the API version of each kind that is read.
var versions = map[string]string{
	"Service": "v1", "Endpoints": "v1", "Node": "v1",
	"EndpointSlice": "discovery.k8s.io/v1", "ServiceCIDR": "networking.k8s.io/v1",
}

func group(apiVersion string) string {
	if g, _, ok := strings.Cut(apiVersion, "/"); ok {
		return g
	}
	return ""
}

func (f *File) addObject(h *header, text []byte) error {
	for kind, want := range versions {
		switch {
		case !strings.EqualFold(h.Kind, kind):
		case group(h.APIVersion) != group(want) && group(h.APIVersion) != "" && strings.Contains(h.APIVersion, "."):
			return nil // another project's kind of the same name, such as Knative's Service
		case h.Kind != kind:
			return fmt.Errorf("kind: want %s", kind)
		case kind == "Service" && strings.HasPrefix(h.APIVersion, "v1beta"):
			return fmt.Errorf("apiVersion: %s was removed; use v1, in which portalIP became spec.clusterIP, publicIPs became "+
				"spec.externalIPs, and createExternalLoadBalancer became spec.type: LoadBalancer", h.APIVersion)
		case h.APIVersion != want:
			return fmt.Errorf("apiVersion: %.80q was removed or never existed; use %s", h.APIVersion, want)
		}
	}
	switch h.Kind {
	case "Service":
		return decode(f, h, text, &f.services, checkService)
	case "EndpointSlice":
		return decode(f, h, text, &f.slices, checkSlice)
	case "Endpoints":
		return decode(f, h, text, &f.endpoints, checkEndpoints)
	case "Node":
		return decode(f, h, text, &f.nodes, checkNode)
	case "ServiceCIDR":
		return decode(f, h, text, &f.serviceCIDRs, checkServiceCIDR)
	}
	if isRead(h.APIVersion) && !scheme.Scheme.Recognizes(h.GroupVersionKind()) {
		f.Warnings = append(f.Warnings, fmt.Sprintf("%s: %s is skipped, as %s has no such kind", f.Name, h, h.APIVersion))
	}
	return nil
}

func decode[T any](f *File, h *header, text []byte, into *[]*T, check func(*checker, *T)) error {
	object := new(T)
	warnings, err := document.Decode(text, object)
	if err != nil {
		return err
	}
	c := &checker{warnings: warnings}
	check(c, object)
	for _, w := range c.warnings {
		f.Warnings = append(f.Warnings, fmt.Sprintf("%s: %s: %v", f.Name, h, w))
	}
	if len(c.errors) > 0 {
		// A misspelt field is often the cause of a missing value.
		return errors.Join(append([]error{c.errors[0]}, c.warnings...)...)
	}
	*into = append(*into, object)
	return nil
}

// A checker collects what is wrong with one object.
type checker struct {
	errors   field.ErrorList
	warnings []error
}
