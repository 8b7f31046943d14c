package nodes

import (
	"archive/tar"
	"bytes"
	"errors"
	"hash/crc32"
	"io"
	"os"
)

// difference returns a layer with the entries of a tar file that another tar file, the base, lacks or has with other content.
func difference(whole, base string) ([]byte, error) {
	type entry struct {
		name, link string
		checksum   uint32
	}
	entryOf := func(header *tar.Header, content []byte) entry {
		return entry{header.Name, header.Linkname, crc32.ChecksumIEEE(content)}
	}
	inBase := map[entry]bool{}
	err := eachEntry(base, func(header *tar.Header, content []byte) error {
		inBase[entryOf(header, content)] = true
		return nil
	})
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	err = eachEntry(whole, func(header *tar.Header, content []byte) error {
		if header.Typeflag != tar.TypeDir && inBase[entryOf(header, content)] {
			return nil
		}
		if err := w.WriteHeader(header); err != nil {
			return err
		}
		_, err := w.Write(content)
		return err
	})
	err = errors.Join(err, w.Close())
	return layer.Bytes(), err
}

func eachEntry(path string, visit func(*tar.Header, []byte) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	for r := tar.NewReader(file); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		content := make([]byte, header.Size)
		if _, err := io.ReadFull(r, content); err != nil {
			return err
		}
		if err := visit(header, content); err != nil {
			return err
		}
	}
}
