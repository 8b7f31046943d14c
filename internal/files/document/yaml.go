package document

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"unicode/utf8"

	yamlv2 "go.yaml.in/yaml/v2"
	yamlv3 "go.yaml.in/yaml/v3"
	"sigs.k8s.io/yaml"
)

// aliasAllowance is how much more than its own size a file's aliases may add to it. A few kilobytes of them can stand
// for gigabytes, and converting takes up to thirty times that.
const aliasAllowance = 1 << 20

// The parsers know only YAML 1.1, in which a document that follows an end marker needs a start marker too.
var (
	versionDirective = regexp.MustCompile(`(?m)^%YAML .*`)
	endMarker        = regexp.MustCompile(`(?m)^\.\.\.(\s|$)`)
)

// splitYAML parses the whole stream first, and then has each document converted as Kubernetes does it.
// apimachinery's own readers would not do for the first part: they drop whatever follows a document's end without
// a marker, count no lines, and expand aliases before anything can be measured.
func splitYAML(data []byte) (documents []Document, err error) {
	data = endMarker.ReplaceAll(versionDirective.ReplaceAll(data, nil), []byte("---$1"))
	outline, err := outlineYAML(data)
	if err != nil {
		return nil, err
	}
	line := 1
	for i, d := range outline {
		length := len(data)
		if i+1 < len(outline) {
			length = lengthOfLines(data, outline[i+1].Line-line)
			line = outline[i+1].Line
		}
		d.JSON, err = yaml.YAMLToJSON(data[:length])
		if err != nil {
			return nil, fmt.Errorf("the document at line %d: %w", d.Line, err)
		}
		data = data[length:]
		if string(d.JSON) != "null" {
			documents = append(documents, d)
		}
	}
	return documents, nil
}

// outlineYAML returns every document without its content.
func outlineYAML(data []byte) (documents []Document, err error) {
	decoder := yamlv3.NewDecoder(bytes.NewReader(data))
	m := measurer{sizes: map[*yamlv3.Node]int{}, limit: len(data) + aliasAllowance}
	for {
		var root yamlv3.Node
		err := decoder.Decode(&root)
		if errors.Is(err, io.EOF) {
			return documents, nil
		}
		if err != nil {
			return nil, cmp.Or(syntaxError(data), err)
		}
		m.repeated = nil
		m.measure(&root)
		if m.aliased > m.limit {
			return nil, fmt.Errorf("its YAML aliases, up to the document at line %d, stand for over %d MiB more than the file's own size", root.Line, aliasAllowance>>20)
		}
		documents = append(documents, Document{Line: root.Line, Repeated: m.repeated})
	}
}

// syntaxError asks the parser that kubectl has, which names the line of the fault and not the one before its block.
func syntaxError(data []byte) error {
	decoder := yamlv2.NewDecoder(bytes.NewReader(data))
	for {
		err := decoder.Decode(&unread{})
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// unread takes any document, and expands nothing.
type unread struct{}

func (*unread) UnmarshalYAML(func(any) error) error { return nil }

// A measurer walks documents without expanding their aliases.
type measurer struct {
	// sizes has those of the nodes that have an anchor, and aliased the sum for all aliases so far.
	sizes   map[*yamlv3.Node]int
	aliased int
	limit   int
	// repeated is the first key that a mapping has twice.
	repeated error
}

// measure returns about how many bytes a node takes once it is expanded.
func (m *measurer) measure(n *yamlv3.Node) int {
	const overhead = 8
	if m.aliased > m.limit {
		return 0
	}
	if n.Kind == yamlv3.AliasNode {
		m.aliased += m.sizes[n.Alias]
		return m.sizes[n.Alias]
	}
	if n.Kind == yamlv3.MappingNode && m.repeated == nil {
		m.repeated = repeatedKey(n)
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

func repeatedKey(mapping *yamlv3.Node) error {
	seen := map[string]bool{}
	for i := 0; i < len(mapping.Content); i += 2 {
		key := mapping.Content[i]
		if key.Kind != yamlv3.ScalarNode || key.Tag == "!!merge" {
			continue
		}
		if seen[key.Value] {
			return fmt.Errorf("line %d: key %.80q already set", key.Line, key.Value)
		}
		seen[key.Value] = true
	}
	return nil
}

// lengthOfLines returns how many bytes the first lines take, by YAML's line breaks.
func lengthOfLines(data []byte, lines int) (length int) {
	for range lines {
		at := bytes.IndexAny(data[length:], "\n\u0085\u2028\u2029")
		if at < 0 {
			return len(data)
		}
		_, size := utf8.DecodeRune(data[length+at:])
		length += at + size
	}
	return length
}
