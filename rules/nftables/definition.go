package nftables

import (
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// A definition is what the kernel knows of a set, besides its name and its elements.
type definition struct {
	flags            uint32
	keyType, keySize uint32
	// A verdict has a type and no size.
	valueType, valueSize uint32
	// counted is set if each element has an expression, and bounded if there can be only so many elements.
	counted, bounded bool
}

// wire returns nft's number for a tuple's type, and its size. Only the fields of a concatenation are padded.
func (t tuple) wire() (id, size uint32) {
	if len(t) == 1 {
		return t[0].typ.id, t[0].typ.size
	}
	for _, f := range t {
		id = id<<6 | f.typ.id
		size += f.typ.padded()
	}
	return id, size
}

func (s *set) definition() (d definition) {
	d.keyType, d.keySize = s.key.wire()
	d.valueType, d.valueSize = s.value.wire()
	if s.hasVerdicts() {
		d.valueType = unix.NFT_DATA_VERDICT
	}
	if d.valueType != 0 {
		d.flags = unix.NFT_SET_MAP
	}
	if s.isFilledByPackets() {
		d.flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
	}
	d.counted = s.kind == counterSet
	return d
}

// definitionIn reads one from a listing.
func definitionIn(a netfilter.Attrs) definition {
	number := func(attr uint16) uint32 { return uint32(a.Get(attr).Uint()) }
	d := definition{
		flags:   number(unix.NFTA_SET_FLAGS),
		keyType: number(unix.NFTA_SET_KEY_TYPE), keySize: number(unix.NFTA_SET_KEY_LEN),
		valueType: number(unix.NFTA_SET_DATA_TYPE),
		counted:   a.Get(attrSetExpression) != nil,
	}
	if d.valueType != unix.NFT_DATA_VERDICT {
		d.valueSize = number(unix.NFTA_SET_DATA_LEN)
	}
	// The kernel itself bounds a set that packets fill.
	if d.flags&unix.NFT_SET_EVAL == 0 {
		d.bounded = a.Get(unix.NFTA_SET_DESC).Get(unix.NFTA_SET_DESC_SIZE).Uint() != 0
	}
	return d
}
