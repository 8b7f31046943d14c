package lab

import (
	"encoding/json"
	"os"
	"path/filepath"
)

// A Store is where an agent gets its objects: a directory, or an API server.
type Store interface {
	// Flags returns what tells an agent on a node of the store.
	Flags(t T, node *Host) []string
	// Put creates or replaces Services and their slices.
	Put(t T, services ...Service)
	Delete(t T, service Service)
}

// Manifests is a directory with the two Nodes, and a file for each Service.
type Manifests string

// NewManifests returns a directory with some Services.
func NewManifests(t T, services ...Service) Manifests {
	m := Manifests(t.TempDir())
	m.Write(t, "nodes.json", JSON(NodeObject(1))+JSON(NodeObject(2)))
	m.Put(t, services...)
	return m
}

// JSON returns a value as a line of JSON.
func JSON[V any](value V) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text) + "\n"
}

// Manifest returns a Service and its slices as text.
func (s Service) Manifest() string {
	text := JSON(s.Object())
	for _, slice := range s.Slices() {
		text += JSON(slice)
	}
	return text
}

// Write replaces a file in one step.
func (m Manifests) Write(t T, name, text string) {
	t.Helper()
	hidden := filepath.Join(string(m), "."+name)
	Must(t, os.WriteFile(hidden, []byte(text), 0o644))
	Must(t, os.Rename(hidden, filepath.Join(string(m), name)))
}

// Flags implements Store, as do the methods that follow.
func (m Manifests) Flags(T, *Host) []string { return []string{"--manifests=" + string(m)} }

func (m Manifests) Put(t T, services ...Service) {
	for _, s := range services {
		m.Write(t, s.Name+".json", s.Manifest())
	}
}

func (m Manifests) Delete(t T, s Service) {
	Must(t, os.Remove(filepath.Join(string(m), s.Name+".json")))
}
