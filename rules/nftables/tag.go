package nftables

import "encoding/binary"

// A tag is a part of each key in a map that Services share, and says whose the element is. It comes from a
// cryptographic hash, so that no tenant can choose another's.
type tag uint64

// fields load a tag in a rule.
func (t tag) fields() tuple { return tuple{constant(uint32(t >> 32)), constant(uint32(t))} }

// appendTo appends a tag to a key, as its fields would load it.
func (t tag) appendTo(b []byte) []byte {
	b = binary.NativeEndian.AppendUint32(b, uint32(t>>32))
	return binary.NativeEndian.AppendUint32(b, uint32(t))
}

// tagIn undoes appendTo. It returns 0 for a key that has none.
func tagIn(b []byte) tag {
	if len(b) < 8 {
		return 0
	}
	return tag(binary.NativeEndian.Uint32(b))<<32 | tag(binary.NativeEndian.Uint32(b[4:]))
}
