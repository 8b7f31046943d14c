package nftables

import (
	"hash/fnv"
	"slices"
)

// userdata is what nft keeps in the kernel for itself: a sequence of type, length and value, with
// a byte for each of the first two. Without it the host's nft cannot list our maps, and a host
// that saves its firewall could not load it again. The numbers are those of nft 1.0.6; later
// versions read them, whereas what later versions write crashes it.
type userdata []byte

func entry(kind byte, value ...userdata) userdata {
	joined := slices.Concat(value...)
	return append(userdata{kind, byte(len(joined))}, joined...)
}

func number(kind byte, n uint32) userdata { return entry(kind, host32(n)) }

func comment(text string) userdata { return entry(0, append(userdata(text), 0)) }

// seal returns what tells a rule of ours from any other, since the kernel does not list one as it was written. A rule
// cannot be edited, only replaced. nft ignores an entry of this type, and so does not copy it.
func seal(expressions []byte) userdata {
	const unknownToNft = 0x77
	sum := fnv.New64a()
	sum.Write(expressions)
	return entry(unknownToNft, sum.Sum(nil))
}

const (
	transportHeaderID = 11
	dportID           = 2

	payloadExpression = 7
	metaExpression    = 9
	concatExpression  = 13
	numgenExpression  = 23

	keyByteOrder   = 0
	valueByteOrder = 1
	keyTypeof      = 3
	valueTypeof    = 4
	bigEndian      = 2
)

func expression(kind uint32, details ...userdata) userdata {
	return slices.Concat(number(0, kind), entry(1, details...))
}

func typeofPayload(header, field uint32) userdata {
	return expression(payloadExpression, number(0, header), number(1, field))
}

func typeofMeta(key uint32) userdata { return expression(metaExpression, number(0, key)) }

func typeofRandom(modulus uint32) userdata {
	return expression(numgenExpression, number(0, 1), number(1, modulus), number(2, 0))
}

func (t tuple) typeof() userdata {
	if len(t) == 1 {
		return t[0].typeof
	}
	parts := make([]userdata, len(t))
	for i, f := range t {
		parts[i] = entry(byte(i), f.typeof)
	}
	return expression(concatExpression, parts...)
}

func (t tuple) byteOrder() uint32 {
	if len(t) == 1 {
		return bigEndian
	}
	return 0 // a concatenation has none
}

func (s *set) userdata() userdata {
	u := slices.Concat(number(keyByteOrder, s.key.byteOrder()), number(valueByteOrder, s.value.byteOrder()))
	if s.isDeclaredByExpression() {
		u = slices.Concat(u, entry(keyTypeof, s.key.typeof()), entry(valueTypeof, s.value.typeof()))
	}
	return u
}
