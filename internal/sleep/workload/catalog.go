package workload

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"
)

// ShippedKinds is the catalog of a cluster that has none of its own. The chart has a copy, to which it adds its values.
//
//go:embed kinds.yaml
var ShippedKinds []byte

// A Catalog has the operators' kinds, as an administrator has defined them.
type Catalog struct {
	// Defined has those that are enabled.
	Defined []Kind
	// Refused has those that must never be stopped.
	Refused map[schema.GroupKind]*Hazard
}

// ReadCatalog takes definitions by Kind.group. A kind whose definition is wrong is refused, and the error names it.
func ReadCatalog(text []byte) (c Catalog, err error) {
	var entries map[string]json.RawMessage
	if err := yaml.Unmarshal(text, &entries); err != nil {
		return c, fmt.Errorf("want a definition for each Kind.group: %w", err)
	}
	c.Refused = map[schema.GroupKind]*Hazard{}
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		kind, d := schema.ParseGroupKind(name), &definition{}
		fault := yaml.UnmarshalStrict(entries[name], d)
		if fault == nil && d.Enabled && d.Refused == "" {
			fault = d.check(kind)
		}
		switch {
		case isBuiltIn(kind):
			err = errors.Join(err, fmt.Errorf("kind %s is built in", name))
		case fault != nil:
			err = errors.Join(err, fmt.Errorf("kind %s: %w", name, fault))
			c.Refused[kind] = &Hazard{"go by a wrong definition (" + fault.Error() + ")", "correct the chart's controller.kinds"}
		case d.Refused != "":
			c.Refused[kind] = &Hazard{d.Refused, "wakeproxy never stops the kind " + name}
		case d.Enabled:
			c.Defined = append(c.Defined, d.kind(kind))
		}
	}
	return c, err
}
