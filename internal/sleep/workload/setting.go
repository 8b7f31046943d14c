package workload

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/wakeproxy/wakeproxy/internal/api/annotation"
)

// A Patch is a JSON merge patch. A field that is nil is removed.
type Patch map[string]any

// With sets a field.
func (p Patch) With(value any, path ...string) Patch {
	if last := len(path) - 1; last > 0 {
		inner, _ := p[path[0]].(Patch)
		if inner == nil {
			inner = Patch{}
		}
		value = inner.With(value, path[1:]...)
	}
	p[path[0]] = value
	return p
}

// WithAnnotation sets an annotation or, for "", removes it.
func (p Patch) WithAnnotation(key, value string) Patch {
	if value == "" {
		return p.With(nil, "metadata", "annotations", key)
	}
	return p.With(value, "metadata", "annotations", key)
}

// A fieldPath names a field of an object, as in spec.replicas.
type fieldPath string

func (f fieldPath) parts() []string { return strings.Split(string(f), ".") }

// textIn returns "" for a field that is missing or empty.
func (f fieldPath) textIn(o *unstructured.Unstructured) string {
	value, _, _ := unstructured.NestedFieldNoCopy(o.Object, f.parts()...)
	if list, isList := value.([]any); value == nil || isList && len(list) == 0 {
		return ""
	}
	return fmt.Sprint(value)
}

// countIn returns 1 for a field that is missing, as Kubernetes and most operators do.
func (f fieldPath) countIn(o *unstructured.Unstructured) int32 {
	count, found, _ := unstructured.NestedInt64(o.Object, f.parts()...)
	if !found {
		return 1
	}
	return int32(min(max(count, 0), 1<<31-1))
}

// decodeIn reads what it can. A definition's schema may admit values that the Go type does not.
func decodeIn[T any](f fieldPath, o *unstructured.Unstructured) (into T, found bool) {
	value, _, _ := unstructured.NestedFieldNoCopy(o.Object, f.parts()...)
	text, _ := json.Marshal(value) // it has come from JSON
	_ = json.Unmarshal(text, &into)
	return into, value != nil
}

// A Setting is a value that wakeproxy gives, for a time, to a field or an annotation of someone else's object. The same
// write puts the old value into the annotation Previous.
type Setting struct {
	Annotation string    `json:"annotation,omitempty"`
	Field      fieldPath `json:"field,omitempty"`
	// Value is a JSON string, number or boolean.
	Value json.RawMessage `json:"value,omitempty"`
}

func (s Setting) name() string { return s.Annotation + string(s.Field) }

func (s Setting) path() []string {
	if s.Annotation != "" {
		return []string{"metadata", "annotations", s.Annotation}
	}
	return s.Field.parts()
}

func (s Setting) valueIn(o *unstructured.Unstructured) json.RawMessage {
	value, _, _ := unstructured.NestedFieldNoCopy(o.Object, s.path()...)
	text, _ := json.Marshal(value) // it has come from JSON
	return text
}

func (s Setting) isSetIn(o *unstructured.Unstructured) bool {
	return string(s.valueIn(o)) == string(s.Value)
}

// previousIn returns the old value, which is null if there was none. It returns nil unless wakeproxy has changed it.
func (s Setting) previousIn(o metav1.Object) json.RawMessage {
	var previous map[string]json.RawMessage
	_ = json.Unmarshal([]byte(o.GetAnnotations()[annotation.Previous]), &previous) // a bad value is a stale mark
	if old := previous[s.name()]; string(old) == "null" || old != nil && typeOf(old) == typeOf(s.Value) {
		return old
	}
	return nil
}

func typeOf(text json.RawMessage) reflect.Type {
	var value any
	_ = json.Unmarshal(text, &value) // it has come from JSON
	return reflect.TypeOf(value)
}

// isOursIn reports whether an object has the value, and from wakeproxy.
func (s Setting) isOursIn(o *unstructured.Unstructured) bool {
	return s.previousIn(o) != nil && s.isSetIn(o)
}

// applyTo adds the setting to a patch that Undo has returned.
func (s Setting) applyTo(p Patch, o *unstructured.Unstructured) {
	old := s.valueIn(o)
	if s.isOursIn(o) {
		old = s.previousIn(o)
	}
	previous, _ := json.Marshal(map[string]json.RawMessage{s.name(): old}) // both have come from JSON
	p.With(s.Value, s.path()...).WithAnnotation(annotation.Previous, string(previous))
}

// Undo returns the patch that gives some settings their old values back, unless someone has changed them since.
// It also removes wakeproxy's marks.
func Undo(o *unstructured.Unstructured, settings ...Setting) Patch {
	p := Patch{}
	for _, s := range settings {
		if s.isOursIn(o) {
			p.With(s.previousIn(o), s.path()...)
		}
	}
	if isPausedForSleep(o) {
		p.WithAnnotation(PausedReplicas, "")
	}
	for _, mark := range []string{annotation.Previous, annotation.PausedForSleep, annotation.Fence} {
		if _, has := o.GetAnnotations()[mark]; has {
			p.WithAnnotation(mark, "")
		}
	}
	return p
}
