// Package document reads YAML and JSON files as people and their tools save them. It must not know
// what the documents mean.
package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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
	// To YAML a lone carriage return ends a line too.
	data = bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r\n"), newline), []byte("\r"), newline)
	data, err = withoutLogs(data)
	if err != nil {
		return nil, err
	}
	if bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("it is not text in UTF-8, or in UTF-16 with a byte order mark")
	}
	documents, err := splitJSON(data)
	if errors.Is(err, errNotJSON) {
		documents, err = splitYAML(data)
	}
	if err != nil {
		return nil, err
	}
	for _, d := range documents {
		if depth(d.JSON) > maxDepth {
			return nil, fmt.Errorf("the document at line %d is nested more than %d deep", d.Line, maxDepth)
		}
	}
	return documents, nil
}

var newline = []byte("\n")

// withoutLogs blanks the containers' logs that kubectl cluster-info dump prints between its documents.
func withoutLogs(data []byte) ([]byte, error) {
	const start, end = "\n==== START logs for ", "==== END logs for "
	var kept []byte
	for {
		before, rest, found := bytes.Cut(data, []byte(start))
		if !found && kept == nil {
			return data, nil
		}
		kept = append(kept, before...)
		if !found {
			return kept, nil
		}
		whose, _, _ := bytes.Cut(rest, newline)
		// A log need not end with a line break.
		log, after, ended := bytes.Cut(rest, append([]byte(end), whose...))
		if !ended {
			return nil, fmt.Errorf("the log that starts at line %d has no end, so the dump was cut short", bytes.Count(kept, newline)+2)
		}
		kept = append(kept, bytes.Repeat(newline, 1+bytes.Count(log, newline))...)
		data = after
	}
}

var errNotJSON = errors.New("it is not JSON")

// splitJSON reads objects one after the other, as jq prints them.
func splitJSON(data []byte) (documents []Document, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	line := 1
	for counted := 0; ; {
		rest := bytes.TrimSpace(data[decoder.InputOffset():])
		if len(rest) == 0 {
			return documents, nil
		}
		start := int(decoder.InputOffset()) + bytes.IndexByte(data[decoder.InputOffset():], rest[0])
		line += bytes.Count(data[counted:start], newline)
		counted = start
		var value json.RawMessage
		err := decoder.Decode(&value)
		// In YAML, no object follows another without a marker.
		if err != nil && len(documents) > 0 && rest[0] == '{' {
			return nil, fmt.Errorf("the document at line %d: %w", line, err)
		}
		if err != nil {
			return nil, errNotJSON
		}
		documents = append(documents, Document{Line: line, JSON: value})
	}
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
