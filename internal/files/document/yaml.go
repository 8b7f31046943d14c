package document

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"

	yamltree "go.yaml.in/yaml/v3"
	"sigs.k8s.io/yaml"
)

// aliasAllowance is how much more than its own size a file's aliases may add to it. A few kilobytes of them can stand
// for gigabytes, and converting takes up to thirty times that.
const aliasAllowance = 1 << 20

// The parsers know only YAML 1.1, in which a document that follows an end marker needs a start marker too.
var (
	versionDirective = regexp.MustCompile(`(?m)^%YAML .*`)
	endMarker        = regexp.MustCompile(`(?m)^\.\.\.(\s|$)`)
	startMarker      = regexp.MustCompile(`(?m)^---(\s|$)`)
)

var errSecondDocument = errors.New("a second document begins without a line ---")

// splitYAML has each document converted by Kubernetes' own library, so that it means what it does to kubectl. That
// library drops whatever follows a document's end without a marker, and expands aliases before anything can be
// measured. So each document is first parsed into a tree, which only the other library can do.
func splitYAML(data []byte) (documents []Document, err error) {
	data = endMarker.ReplaceAll(versionDirective.ReplaceAll(data, nil), []byte("---$1"))
	m := measurer{sizes: map[*yamltree.Node]int{}, limit: len(data) + aliasAllowance}
	from := 0
	for _, marker := range append(startMarker.FindAllIndex(data, -1), []int{len(data)}) {
		text := data[from:marker[0]]
		d, err := m.convert(text)
		if err != nil {
			return nil, err
		}
		if d.JSON != nil && string(d.JSON) != "null" {
			documents = append(documents, d)
		}
		from = marker[0]
		m.linesBefore += bytes.Count(text, newline)
	}
	return documents, nil
}

// convert takes the text from one start marker to the next. It returns no JSON for one that has no document.
func (m *measurer) convert(text []byte) (Document, error) {
	decoder := yamltree.NewDecoder(bytes.NewReader(text))
	var root yamltree.Node
	if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
		return Document{}, nil
	} else if err != nil {
		// Kubernetes' library names the line of the fault, and not the one before its block.
		_, precise := yaml.YAMLToJSON(append(bytes.Repeat(newline, m.linesBefore), text...))
		return Document{}, cmp.Or(precise, err)
	}
	line := m.linesBefore + root.Line
	if err := decoder.Decode(new(yamltree.Node)); !errors.Is(err, io.EOF) {
		return Document{}, fmt.Errorf("the document at line %d is followed by more text: %w", line, cmp.Or(err, errSecondDocument))
	}
	m.repeated = nil
	if m.measure(&root); m.aliased > m.limit {
		return Document{}, fmt.Errorf("its YAML aliases, up to the document at line %d, stand for over %d MiB more than the file's own size", line, aliasAllowance>>20)
	}
	converted, err := yaml.YAMLToJSON(text)
	if err != nil {
		return Document{}, fmt.Errorf("the document at line %d: %w", line, err)
	}
	return Document{Line: line, JSON: converted, Repeated: m.repeated}, nil
}

// A measurer walks documents without expanding their aliases.
type measurer struct {
	// sizes has those of the nodes that have an anchor, and aliased the sum for all aliases so far.
	sizes   map[*yamltree.Node]int
	aliased int
	limit   int
	// linesBefore counts those of the file that come before the present document.
	linesBefore int
	// repeated is the first key that a mapping has twice.
	repeated error
}

// measure returns about how many bytes a node takes once it is expanded.
func (m *measurer) measure(n *yamltree.Node) int {
	const overhead = 8
	if m.aliased > m.limit {
		return 0
	}
	if n.Kind == yamltree.AliasNode {
		m.aliased += m.sizes[n.Alias]
		return m.sizes[n.Alias]
	}
	if n.Kind == yamltree.MappingNode && m.repeated == nil {
		m.repeated = m.repeatedKey(n)
	}
	size := overhead + len(n.Value)
	for _, child := range n.Content {
		size += m.measure(child)
	}
	if n.Anchor != "" {
		m.sizes[n] = size
	}
	return size
}

func (m *measurer) repeatedKey(mapping *yamltree.Node) error {
	seen := map[string]bool{}
	for i := 0; i < len(mapping.Content); i += 2 {
		key := mapping.Content[i]
		if key.Kind != yamltree.ScalarNode || key.Tag == "!!merge" {
			continue
		}
		if seen[key.Value] {
			return fmt.Errorf("line %d: key %.80q already set", m.linesBefore+key.Line, key.Value)
		}
		seen[key.Value] = true
	}
	return nil
}
