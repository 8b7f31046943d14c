package objectfile

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/wakeproxy/wakeproxy/internal/files/document"
)

// Load reads files, the manifests in directories, and for "-" standard input.
func Load(paths []string, stdin io.Reader) (files []*File, err error) {
	return load(paths, stdin, ManifestsIn)
}

// LoadRecursively also reads the directories below those that are given.
func LoadRecursively(paths []string, stdin io.Reader) ([]*File, error) {
	return load(paths, stdin, manifestsBelow)
}

func load(paths []string, stdin io.Reader, list func(dir string) ([]string, error)) (files []*File, err error) {
	for _, path := range paths {
		names := []string{path}
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			names, err = list(path)
			if err != nil {
				return nil, err
			}
			if len(names) == 0 {
				return nil, fmt.Errorf("%s has no .yaml, .yml or .json file", path)
			}
		}
		for _, name := range names {
			var f *File
			if name == "-" {
				f, err = parseFrom("standard input", stdin)
			} else {
				f, err = ParseFile(name)
			}
			if err != nil {
				return nil, err
			}
			files = append(files, f)
		}
	}
	return files, nil
}

// ManifestsIn lists a directory in order of name.
func ManifestsIn(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() && !isHidden(e) && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(e.Name()))) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths, err
}

// manifestsBelow follows no link to a directory, which could lead in a circle.
func manifestsBelow(dir string) ([]string, error) {
	paths, err := ManifestsIn(dir)
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() || isHidden(e) {
			continue
		}
		more, err := manifestsBelow(filepath.Join(dir, e.Name()))
		if err != nil {
			return nil, err
		}
		paths = append(paths, more...)
	}
	return paths, err
}

// isHidden leaves out what belongs to editors, git and kubelet.
func isHidden(e os.DirEntry) bool { return strings.HasPrefix(e.Name(), ".") }

// ParseFile is Parse for the file at a path.
func ParseFile(path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return parseFrom(path, file)
}

func parseFrom(name string, r io.Reader) (*File, error) {
	data, err := document.Read(r)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return Parse(name, data)
}
