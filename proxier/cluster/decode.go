package cluster

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxObject is well above the largest object that etcd stores.
const maxObject = 32 << 20

// decodeList reads a list in Kubernetes' protobuf encoding, and passes on each item as it arrives.
// client-go would hold the whole reply and every decoded object at once, which in a large cluster
// is several times all else that the agent keeps.
func decodeList(body io.Reader, meta *metav1.ListMeta, item func([]byte) error) error {
	const (
		magic            = "k8s\x00"
		envelopeRaw      = 2
		listMeta, anItem = 1, 2
	)
	r := &countingReader{Reader: bufio.NewReaderSize(body, 64<<10)}
	if start, err := r.take(uint64(len(magic))); err != nil || string(start) != magic {
		return errors.Join(errors.New("the API server's reply is not in protobuf"), err)
	}
	for {
		field, size, err := r.header()
		if err != nil {
			return err
		}
		if field != envelopeRaw {
			if _, err := r.take(size); err != nil {
				return err
			}
			continue
		}
		// A reply that is cut short must fail, or its missing Services would be deleted.
		for start := r.read; r.read-start < size; {
			field, size, err := r.header()
			var value []byte
			if err == nil {
				value, err = r.take(size)
			}
			if err == nil && field == listMeta {
				err = meta.Unmarshal(value)
			} else if err == nil && field == anItem {
				err = item(value)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
}

type countingReader struct {
	*bufio.Reader
	read uint64
	buf  []byte
}

func (r *countingReader) ReadByte() (byte, error) {
	r.read++
	return r.Reader.ReadByte()
}

// header reads the start of a field that has a length, as all of these have.
func (r *countingReader) header() (field, size uint64, err error) {
	const lengthDelimited = 2
	tag, err := binary.ReadUvarint(r)
	if err == nil && tag&7 != lengthDelimited {
		return 0, 0, fmt.Errorf("the API server's list has a field of wire type %d", tag&7)
	}
	if err == nil {
		size, err = binary.ReadUvarint(r)
	}
	if err != nil {
		return 0, 0, fmt.Errorf("the API server's list ends early: %w", err)
	}
	return tag >> 3, size, nil
}

// take returns the next bytes, which are valid until the next call.
func (r *countingReader) take(size uint64) ([]byte, error) {
	if size > maxObject {
		return nil, fmt.Errorf("the API server's list has an object of %d bytes", size)
	}
	r.buf = slices.Grow(r.buf[:0], int(size))[:size]
	r.read += size
	if _, err := io.ReadFull(r.Reader, r.buf); err != nil {
		return nil, fmt.Errorf("the API server's list ends early: %w", err)
	}
	return r.buf, nil
}
