package cluster

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxObject is well above the largest object that etcd stores.
const maxObject = 32 << 20

// protobufMagic starts every reply in Kubernetes' protobuf encoding.
const protobufMagic = "k8s\x00"

// decodeList reads a list, and passes on each item as it arrives. An item is valid until the next. client-go would hold
// the whole reply and every decoded object at once, which in a large cluster is several times all else that the agent keeps.
func decodeList[A any, PA apiObject[A]](body io.Reader, unread pruning, meta *metav1.ListMeta, item func(*A)) error {
	r := bufio.NewReaderSize(body, 64<<10)
	// A reply that is too short to tell fails as JSON.
	if start, _ := r.Peek(len(protobufMagic)); string(start) != protobufMagic {
		return decodeJSONList(r, meta, item)
	}
	object := new(A)
	return decodeProtobufList(&countingReader{Reader: r}, meta, func(encoded []byte) error {
		empty(object)
		if err := PA(object).Unmarshal(unread.apply(encoded)); err != nil {
			return err
		}
		item(object)
		return nil
	})
}

// empty readies an object for the next item. It keeps a slice's room for endpoints, which would be a sixth of a start's garbage.
func empty[A any](object *A) {
	if slice, isSlice := any(object).(*discoveryv1.EndpointSlice); isSlice {
		*slice = discoveryv1.EndpointSlice{Endpoints: slice.Endpoints[:0]}
		return
	}
	*object = *new(A)
}

func decodeProtobufList(r *countingReader, meta *metav1.ListMeta, item func([]byte) error) error {
	const (
		envelopeRaw      = 2
		listMeta, anItem = 1, 2
	)
	if _, err := r.take(uint64(len(protobufMagic))); err != nil {
		return err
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
