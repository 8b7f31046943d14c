// Command image is make image: it writes a container image for each wakeproxy binary that it is
// given, and can push them under one name.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/wakeproxy/wakeproxy/hack/image/builder"
)

// localName is the name in a tarball that is not pushed, and the one that deploy/ has at first.
const localName = "wakeproxy:dev"

type options struct {
	out, push, cache string
	binaries         []string
}

func main() {
	var o options
	flag.StringVar(&o.out, "out", "dist", "the `folder` for the tarballs")
	flag.StringVar(&o.push, "push", "", "push the images under this `name`, with the credentials of docker login")
	flag.StringVar(&o.cache, "cache", "", "keep Debian's packages in this `folder`; by default the latest are fetched each time")
	flag.Parse()
	o.binaries = flag.Args()
	if err := build(o, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func build(o options, log io.Writer) error {
	if len(o.binaries) == 0 {
		return errors.New("give a wakeproxy binary for each architecture")
	}
	tag, err := name.NewTag(cmp.Or(o.push, localName))
	if err != nil {
		return fmt.Errorf("cannot push to %q; want REGISTRY/NAME:TAG: %w", o.push, err)
	}
	if o.cache == "" {
		o.cache, err = os.MkdirTemp("", "image")
		if err != nil {
			return err
		}
		defer os.RemoveAll(o.cache)
	}
	if err := os.MkdirAll(o.out, 0o755); err != nil {
		return err
	}
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, binary := range o.binaries {
		built, err := builder.Wakeproxy(binary, o.cache)
		if err != nil {
			return err
		}
		config, err := built.ConfigFile()
		if err != nil {
			return err
		}
		file := filepath.Join(o.out, "wakeproxy-image-"+config.Architecture+".tar")
		if err := tarball.WriteToFile(file, tag, built); err != nil {
			return err
		}
		fmt.Fprintln(log, "Wrote", file, "with the name", tag)
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: built, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	if o.push == "" {
		return nil
	}
	if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return fmt.Errorf("pushing %s: %w", tag, err)
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	fmt.Fprintf(log, "Pushed %s@%s\n", tag, digest)
	return nil
}
