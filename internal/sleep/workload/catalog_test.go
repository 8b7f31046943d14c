package workload

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

func TestEveryShippedKindCanBeEnabled(t *testing.T) {
	all := bytes.ReplaceAll(ShippedKinds, []byte("enabled: false"), []byte("enabled: true"))
	c, err := ReadCatalog(all)
	if want := bytes.Count(all, []byte("enabled: true")); err != nil || len(c.Defined) != want {
		t.Errorf("got %d kinds, want %d (%v)", len(c.Defined), want, err)
	}
}

func TestAWrongDefinitionRefusesOnlyItsKind(t *testing.T) {
	const start = "enabled: true, version: v1, resource: queues, "
	for definition, want := range map[string]string{
		"enabled: true":                     "a version and a resource",
		start + "sotp: {}":                  `unknown field "sotp"`,
		start:                               "want one of stop.scale",
		start + "stop: {field: spec.off}":   "want 0, a boolean or a string",
		start + "stop: {scale: status.now}": "at most two levels below spec",
		start + "job: {}":                   "want needs",
		start + "stop: {annotation: example.test/off, value: on}":           "want a string",
		start + "stop: {scale: spec.replicas}, down: {field: status.phase}": "either is or isNot",
	} {
		c, err := ReadCatalog(fmt.Appendf(nil, "%s\nQueue.example.test: {%s}", ShippedKinds, definition))
		if err == nil || !strings.Contains(err.Error(), "kind Queue.example.test: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", definition, err, want)
		}
		if c.Refused[schema.GroupKind{Group: "example.test", Kind: "Queue"}] == nil || len(c.Defined) == 0 {
			t.Errorf("%s: %d kinds are defined, and these are refused: %v", definition, len(c.Defined), c.Refused)
		}
	}
}
