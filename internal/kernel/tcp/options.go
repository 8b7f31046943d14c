package tcp

import "encoding/binary"

// The kinds of option.
const (
	endOfOptions, noOperation, maxSegmentSize, windowScale, sackPermitted = 0, 1, 2, 3, 4
)

// MaxShift is the largest window scale that RFC 7323 allows.
const MaxShift = 14

// Options are what one side offers in its SYN.
type Options struct {
	// MSS is 0 if the SYN names none.
	MSS  uint16
	SACK bool
	// Scales is set if the side offers window scaling. Its own windows are then in units of 2^Shift bytes.
	Scales bool
	Shift  uint8
}

func parseOptions(b []byte) (o Options) {
	for len(b) >= 2 && b[0] != endOfOptions {
		length := int(b[1])
		switch {
		case b[0] == noOperation:
			length = 1
		case length < 2 || length > len(b):
			return o
		case b[0] == maxSegmentSize && length == 4:
			o.MSS = binary.BigEndian.Uint16(b[2:])
		case b[0] == windowScale && length == 3:
			o.Scales = true
			o.Shift = min(b[2], MaxShift)
		case b[0] == sackPermitted && length == 2:
			o.SACK = true
		}
		b = b[length:]
	}
	return o
}

func (o Options) encode() (b []byte) {
	if o.MSS != 0 {
		b = binary.BigEndian.AppendUint16(append(b, maxSegmentSize, 4), o.MSS)
	}
	if o.SACK {
		b = append(b, noOperation, noOperation, sackPermitted, 2)
	}
	if o.Scales {
		b = append(b, noOperation, windowScale, 3, o.Shift)
	}
	return b
}
