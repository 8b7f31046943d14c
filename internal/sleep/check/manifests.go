package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-helpers/auth/rbac/validation"
	"sigs.k8s.io/yaml"

	"github.com/wakeproxy/wakeproxy/deploy"
	"github.com/wakeproxy/wakeproxy/internal/api/record"
	"github.com/wakeproxy/wakeproxy/internal/sleep/workload"
)

// Manifests are the objects that must be upgraded together with the image.
type Manifests struct {
	Role       Read[*rbacv1.ClusterRole]
	Definition Read[*unstructured.Unstructured]
	// HasAdmissionPolicy is set if the policy that narrows the role is bound.
	HasAdmissionPolicy Read[bool]
}

// ControllerName is that of the controller's Deployment, role and admission policy.
const ControllerName = "wakeproxy-controller"

func (r *Report) checkManifests(m *Manifests, catalog workload.Catalog) {
	if r.couldRead(m.Role.Err, "the controller's role") {
		if missing := missingRights(m.Role.Value, catalog); len(missing) > 0 {
			r.add(Problem, "Role", "the ClusterRole "+ControllerName+" does not allow: "+some(missing), reinstall)
		} else {
			r.add(OK, "Role", "the controller's role is current", "")
		}
	}
	if r.couldRead(m.HasAdmissionPolicy.Err, "the controller's admission policy") && !m.HasAdmissionPolicy.Value {
		r.add(Problem, "AdmissionPolicy", "the admission policy "+ControllerName+" is not bound, so nothing narrows what the controller may patch", reinstall)
	}
	if !r.couldRead(m.Definition.Err, "the SleepGroup definition") {
		return
	}
	if m.Definition.Value == nil {
		r.add(Problem, "Definition", "the SleepGroup definition is missing, so nothing sleeps", reinstall)
	} else if missing := missingFields(schemaOf(m.Definition.Value), schemaOf(shipped(deploy.Definition, "CustomResourceDefinition")), ""); len(missing) > 0 {
		r.add(Problem, "Definition", "the SleepGroup definition lacks "+some(missing), reinstall)
	} else {
		r.add(OK, "Definition", "the SleepGroup definition is current", "")
	}
}

// shipped returns the first object of a kind in one of this release's manifests.
func shipped(manifest, kind string) *unstructured.Unstructured {
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		if o := (&unstructured.Unstructured{}); yaml.Unmarshal([]byte(document), o) == nil && o.GetKind() == kind {
			return o
		}
	}
	panic("the manifest has no " + kind)
}

// missingRights goes by the shipped role. The chart's values may have added operators' kinds to that, and taken others away.
func missingRights(role *rbacv1.ClusterRole, catalog workload.Catalog) (missing []string) {
	var wanted rbacv1.ClusterRole
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(shipped(deploy.ControllerRBAC, "ClusterRole").Object, &wanted); err != nil {
		panic(err)
	}
	shippedKinds, _ := workload.ReadCatalog(workload.ShippedKinds) // a test reads it too
	wanted.Rules = slices.DeleteFunc(wanted.Rules, func(rule rbacv1.PolicyRule) bool {
		resource, _, _ := strings.Cut(rule.Resources[0], "/")
		isOfRule := func(k workload.Kind) bool { return k.Group == rule.APIGroups[0] && k.Resource == resource }
		return slices.ContainsFunc(shippedKinds.Defined, isOfRule) && !slices.ContainsFunc(catalog.Defined, isOfRule)
	})
	for _, kind := range catalog.Defined {
		wanted.Rules = append(wanted.Rules, rbacv1.PolicyRule{APIGroups: []string{kind.Group}, Resources: []string{kind.Resource}, Verbs: []string{"list", "watch"}})
	}
	if role == nil {
		role = &rbacv1.ClusterRole{}
	}
	_, uncovered := validation.Covers(role.Rules, wanted.Rules)
	for _, rule := range uncovered {
		if right := strings.TrimSuffix(fmt.Sprintf("%s %s.%s", rule.Verbs[0], rule.Resources[0], rule.APIGroups[0]), "."); !slices.Contains(missing, right) {
			missing = append(missing, right)
		}
	}
	return missing
}

// A schema is the part of an OpenAPI schema that says which fields the API server keeps.
type schema struct {
	Properties map[string]*schema `json:"properties"`
	Items      *schema            `json:"items"`
}

func schemaOf(definition *unstructured.Unstructured) *schema {
	var parts struct {
		Spec struct {
			Versions []struct {
				Name   string `json:"name"`
				Schema struct {
					Root *schema `json:"openAPIV3Schema"`
				} `json:"schema"`
			} `json:"versions"`
		} `json:"spec"`
	}
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(definition.Object, &parts) // what cannot be read counts as missing
	for _, v := range parts.Spec.Versions {
		if v.Name == record.Resource.Version {
			return v.Schema.Root
		}
	}
	return nil
}

func missingFields(have, want *schema, path string) (missing []string) {
	if have == nil {
		return []string{cmp.Or(strings.TrimPrefix(path, "."), "the version "+record.Resource.Version)}
	}
	if want.Items != nil {
		return missingFields(have.Items, want.Items, path)
	}
	for _, name := range slices.Sorted(maps.Keys(want.Properties)) {
		missing = append(missing, missingFields(have.Properties[name], want.Properties[name], path+"."+name)...)
	}
	return missing
}
