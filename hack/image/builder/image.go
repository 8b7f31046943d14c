// Package builder assembles container images with no container engine: wakeproxy's own, and those
// that the tests run. It is not part of the wakeproxy binary.
package builder

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io"
	"os"
	"path"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Packages are what wakeproxy's image has beyond Debian's essential ones. The Dockerfile says why.
var Packages = []string{"ca-certificates", "iptables"}

// ProgramDir is where an image has its own programs.
const ProgramDir = "/usr/local/bin"

// Wakeproxy returns the image of a wakeproxy binary, for the architecture that it was compiled for.
// Debian's layer is kept in dir, and taken from there if it can be.
func Wakeproxy(binary, dir string) (v1.Image, error) {
	arch, err := architectureOf(binary)
	if err != nil {
		return nil, err
	}
	debian, err := Debian(dir, arch, Packages...)
	if err != nil {
		return nil, err
	}
	base, err := tarball.LayerFromFile(debian, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	files, err := Program(binary, "wakeproxy", "kube-proxy")
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil }
	program, err := tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	return Assemble(arch, []string{path.Join(ProgramDir, "wakeproxy")}, base, program)
}

func architectureOf(binary string) (string, error) {
	info, err := buildinfo.ReadFile(binary)
	if err != nil {
		return "", err
	}
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	arch := settings["GOARCH"]
	if settings["GOOS"] != "linux" || arch != "amd64" && arch != "arm64" {
		return "", fmt.Errorf("%s is for %s/%s; want linux/amd64 or linux/arm64", binary, settings["GOOS"], arch)
	}
	return arch, nil
}

// Program returns a tar file that has a program in ProgramDir, under a name and any aliases.
func Program(file, name string, aliases ...string) ([]byte, error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	dir := ProgramDir[1:]
	if err := w.WriteHeader(&tar.Header{Name: path.Join(dir, name), Mode: 0o755, Size: int64(len(content))}); err != nil {
		return nil, err
	}
	if _, err := w.Write(content); err != nil {
		return nil, err
	}
	for _, alias := range aliases {
		if err := w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: path.Join(dir, alias), Linkname: name, Mode: 0o777}); err != nil {
			return nil, err
		}
	}
	err = w.Close()
	return layer.Bytes(), err
}

// Assemble returns an image for Linux.
func Assemble(arch string, entrypoint []string, layers ...v1.Layer) (v1.Image, error) {
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS:           "linux",
		Architecture: arch,
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: entrypoint,
			Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layers...)
}
