package tcp

import (
	"encoding/binary"
	"iter"
)

// The kinds of option.
const (
	endOfOptions, noOperation, maxSegmentSize, windowScale, sackPermitted, timestamps = 0, 1, 2, 3, 4, 8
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

// eachOption yields the kind and the value of each option, up to the first that is malformed.
func eachOption(b []byte) iter.Seq2[byte, []byte] {
	return func(yield func(byte, []byte) bool) {
		for len(b) >= 2 && b[0] != endOfOptions {
			length := int(b[1])
			if b[0] == noOperation {
				length = 1
			} else if length < 2 || length > len(b) || !yield(b[0], b[2:length]) {
				return
			}
			b = b[length:]
		}
	}
}

func parseOptions(b []byte) (o Options) {
	for kind, value := range eachOption(b) {
		switch {
		case kind == maxSegmentSize && len(value) == 2:
			o.MSS = binary.BigEndian.Uint16(value)
		case kind == windowScale && len(value) == 1:
			o.Scales = true
			o.Shift = min(value[0], MaxShift)
		case kind == sackPermitted && len(value) == 0:
			o.SACK = true
		}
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

// Timestamps are the option of RFC 7323. A peer that has agreed on them may drop a segment that has none.
type Timestamps struct {
	Present     bool
	Value, Echo uint32
}

func parseTimestamps(b []byte) Timestamps {
	for kind, value := range eachOption(b) {
		if kind == timestamps && len(value) == 8 {
			return Timestamps{true, binary.BigEndian.Uint32(value), binary.BigEndian.Uint32(value[4:])}
		}
	}
	return Timestamps{}
}

func (t Timestamps) encode() []byte {
	if !t.Present {
		return nil
	}
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte{noOperation, noOperation, timestamps, 10}, t.Value), t.Echo)
}
