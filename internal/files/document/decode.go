package document

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	kjson "sigs.k8s.io/json"
)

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
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("got a %s, want %s", wrong.Value, wrong.Type)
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
