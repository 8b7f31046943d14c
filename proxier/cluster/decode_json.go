package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// decodeJSONList is for a server, or a proxy before it, that speaks no protobuf.
func decodeJSONList[A any](body io.Reader, meta *metav1.ListMeta, item func(*A)) error {
	d := json.NewDecoder(body)
	var kind string
	err := eachMember(d, '{', func() error {
		key, err := d.Token()
		if err != nil {
			return err
		}
		switch key {
		case "kind":
			return d.Decode(&kind)
		case "metadata":
			return d.Decode(meta)
		case "items":
			return eachMember(d, '[', func() error {
				object := new(A)
				if err := d.Decode(object); err != nil {
					return err
				}
				item(object)
				return nil
			})
		}
		return d.Decode(new(json.RawMessage))
	})
	if err != nil {
		return fmt.Errorf("the API server's reply is no whole list, in protobuf or JSON: %w", err)
	}
	// Taking another object for an empty list would delete every Service.
	if !strings.HasSuffix(kind, "List") {
		return fmt.Errorf("the API server's reply has the kind %.50q; want a list", kind)
	}
	return nil
}

// eachMember reads an object or an array to its end, with a call of read for each member. A null has none.
func eachMember(d *json.Decoder, open json.Delim, read func() error) error {
	first, err := d.Token()
	if err != nil || first == nil {
		return err
	}
	if first != open {
		return errors.New("want " + open.String())
	}
	for d.More() {
		if err := read(); err != nil {
			return err
		}
	}
	_, err = d.Token()
	return err
}
