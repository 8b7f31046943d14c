package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/wakeproxy/wakeproxy/test/internal/nodes"
)

// loadImages puts what docker save has written into the cluster's registry, to which the nodes go for any image.
func loadImages(file string) error {
	open := func() (io.ReadCloser, error) { return os.Open(file) }
	manifest, err := tarball.LoadManifest(open)
	if err != nil {
		return fmt.Errorf("%s is not the output of docker save: %w", file, err)
	}
	for _, entry := range manifest {
		if len(entry.RepoTags) == 0 {
			return errors.New(file + " has an image with no tag; save it by its name")
		}
		for _, text := range entry.RepoTags {
			tag, err := name.NewTag(text)
			if err != nil {
				return err
			}
			image, err := tarball.Image(open, &tag)
			if err != nil {
				return err
			}
			local, err := name.NewTag(fmt.Sprintf("%s/%s:%s", nodes.Registry, tag.RepositoryStr(), tag.TagStr()))
			if err == nil {
				err = remote.Write(local, image)
			}
			if err != nil {
				return err
			}
			fmt.Println("Loaded", text)
		}
	}
	return nil
}
