package cluster

import (
	"bytes"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// A pruning cuts from an encoded object the fields that the agent does not read, and that would be half of the work of
// decoding a list. The numbers are those of k8s.io/api's generated.proto, which never change.
type pruning struct {
	cut    []protowire.Number
	within []innerPruning
	// unless, if it is not nil, spares each message that has these bytes.
	unless []byte
}

type innerPruning struct {
	field protowire.Number
	pruning
}

// ofMetadata cuts generateName, ownerReferences and managedFields.
var ofMetadata = innerPruning{1, pruning{cut: []protowire.Number{2, 13, 17}}}

// ofServices also cuts the selector of the spec.
var ofServices = pruning{within: []innerPruning{ofMetadata, {2, pruning{cut: []protowire.Number{2}}}}}

// ofSlices also cuts the targetRef and the zone of each endpoint that is on another node.
func ofSlices(node string) pruning {
	const endpoints, targetRef, nodeName, zone = 2, 4, 6, 7
	here := protowire.AppendString(protowire.AppendTag(nil, nodeName, protowire.BytesType), node)
	return pruning{within: []innerPruning{ofMetadata, {endpoints, pruning{cut: []protowire.Number{targetRef, zone}, unless: here}}}}
}

// apply returns the shorter message, which it writes over the given one. It leaves what is malformed for the decoder to refuse.
func (p *pruning) apply(message []byte) []byte {
	if p.unless != nil && bytes.Contains(message, p.unless) {
		return message
	}
	kept := message[:0]
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			break
		}
		field := message[:size]
		message = message[size:]
		inner := slices.IndexFunc(p.within, func(i innerPruning) bool { return i.field == number })
		switch {
		case slices.Contains(p.cut, number):
		case inner >= 0 && kind == protowire.BytesType:
			_, _, tagSize := protowire.ConsumeTag(field)
			value, _ := protowire.ConsumeBytes(field[tagSize:])
			kept = protowire.AppendBytes(protowire.AppendTag(kept, number, kind), p.within[inner].apply(value))
		default:
			kept = append(kept, field...)
		}
	}
	return append(kept, message...)
}
