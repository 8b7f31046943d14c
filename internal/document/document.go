// Package document reads YAML and JSON files as people and their tools save them. It must not know
// what the documents mean.
package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// The limits of one file.
const (
	MaxSize  = 128 << 20
	maxDepth = 100
)

// A Document is one document of a file, as JSON.
type Document struct {
	// Line is where it starts.
	Line int
	JSON []byte
	// Repeated is set if its YAML has a key twice. The last one has won.
	Repeated error
}

// Read returns the bytes of a file, up to the limit.
func Read(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if len(data) > MaxSize {
		return nil, fmt.Errorf("it is larger than %d MiB; split it", MaxSize>>20)
	}
	return data, err
}

// Split returns a file's documents, without the empty ones.
func Split(data []byte) ([]Document, error) {
	// Windows PowerShell's redirection writes UTF-16 with a byte order mark.
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	if bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("it is not text in UTF-8, or in UTF-16 with a byte order mark")
	}
	documents, isJSON := splitJSON(data)
	if !isJSON {
		documents, err = splitYAML(data)
		if err != nil {
			return nil, err
		}
	}
	for _, d := range documents {
		if depth(d.JSON) > maxDepth {
			return nil, fmt.Errorf("the document at line %d is nested more than %d deep", d.Line, maxDepth)
		}
	}
	return documents, nil
}

// splitJSON reads objects one after the other, as jq prints them.
func splitJSON(data []byte) (documents []Document, ok bool) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	for line, counted := 1, 0; ; {
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return documents, errors.Is(err, io.EOF)
		}
		start := int(decoder.InputOffset()) - len(value)
		line += bytes.Count(data[counted:start], []byte("\n"))
		counted = start
		documents = append(documents, Document{Line: line, JSON: value})
	}
}

var (
	marker     = regexp.MustCompile(`^(---|\.\.\.)(\s|$)`)
	lineNumber = regexp.MustCompile(`line \d+`)
)

func splitYAML(data []byte) (documents []Document, err error) {
	var text []byte
	start := 1
	line := 0
	located := func(err error) error {
		return errors.New(lineNumber.ReplaceAllStringFunc(strings.Join(strings.Fields(err.Error()), " "), func(s string) string {
			n, _ := strconv.Atoi(s[len("line "):])
			return "line " + strconv.Itoa(start+n-1)
		}))
	}
	finish := func() (err error) {
		d := Document{Line: start}
		d.JSON, err = yaml.YAMLToJSONStrict(text)
		if err != nil {
			d.Repeated = located(err)
			d.JSON, err = yaml.YAMLToJSON(text)
			if err != nil {
				return located(err)
			}
		}
		if string(d.JSON) != "null" {
			documents = append(documents, d)
		}
		return nil
	}
	// To YAML a lone carriage return ends a line too, and so can come before a marker.
	data = bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	for l := range bytes.Lines(data) {
		line++
		if len(text) == 0 && bytes.HasPrefix(l, []byte("%YAML")) {
			start++
			continue
		}
		if marker.Match(l) {
			if err := finish(); err != nil {
				return nil, err
			}
			text = nil
			start = line
			l = bytes.TrimLeft(l[len("---"):], " \t")
		}
		text = append(text, l...)
	}
	if err := finish(); err != nil {
		return nil, err
	}
	return documents, nil
}

func depth(text []byte) (deepest int) {
	level := 0
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case !quoted && (c == '{' || c == '['):
			level++
			deepest = max(deepest, level)
		case !quoted && (c == '}' || c == ']'):
			level--
		}
	}
	return deepest
}

var typeError = regexp.MustCompile(`cannot unmarshal (.+) into Go .* of type (\S+)`)

// Decode fills a value as the API server would. Unknown and repeated fields are warnings. An error
// names the field.
func Decode[T any](text []byte, into *T) (warnings []error, err error) {
	warnings, err = kjson.UnmarshalStrict(text, into)
	if err == nil {
		return warnings, nil
	}
	path, value := blame(text, func(part []byte) bool {
		partErr := kjson.UnmarshalCaseSensitivePreserveInts(part, new(T))
		return partErr != nil && partErr.Error() == err.Error()
	})
	if m := typeError.FindStringSubmatch(err.Error()); m != nil {
		err = fmt.Errorf("got a %s, want %s", m[1], m[2])
	}
	if path == "" {
		return nil, err
	}
	return nil, fmt.Errorf("%s is %.80s: %w", strings.TrimPrefix(path, "."), value, err)
}

// blame finds the innermost value that fails on its own. The decoder does not say which field a
// bad time or duration was in, nor which item of a list.
func blame(text []byte, fails func([]byte) bool) (path string, value []byte) {
	descend := func(step string, child []byte, before, after string) bool {
		wrap := func(inner []byte) bool { return fails([]byte(before + string(inner) + after)) }
		if !wrap(child) {
			return false
		}
		path, value = blame(child, wrap)
		path = step + path
		return true
	}
	var fields map[string]json.RawMessage
	var items []json.RawMessage
	if json.Unmarshal(text, &fields) == nil && !fails([]byte("{}")) {
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			if quoted, _ := json.Marshal(key); descend("."+key, fields[key], "{"+string(quoted)+":", "}") {
				return path, value
			}
		}
	} else if json.Unmarshal(text, &items) == nil && !fails([]byte("[]")) {
		for i, item := range items {
			if descend(fmt.Sprintf("[%d]", i), item, "[", "]") {
				return path, value
			}
		}
	}
	return "", text
}
