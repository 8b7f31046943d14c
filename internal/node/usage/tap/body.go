package tap

import "strconv"

// A body finds the end of one HTTP/1 message. The zero body has ended.
type body struct {
	expects part
	// left is how much is still to come of the content or of a chunk. In a chunk's size line, it is the size so far.
	left int64
}

// A part is what the next byte of a body belongs to.
type part int

const (
	nothing part = iota
	content
	// endless is a body that ends only as its connection does.
	endless
	firstDigit
	chunkSize
	chunkExtension
	sizeLF
	chunkData
	dataCR
	dataLF
	trailerStart
	trailer
	trailerLF
	lastLF
	malformed
)

// maxChunk keeps a size from overflowing.
const maxChunk = 1 << 48

// bodyOf takes the ContentLength and TransferEncoding of a parsed head.
func bodyOf(length int64, encodings []string) body {
	switch {
	case len(encodings) > 0: // the parser accepts none but chunked
		return body{expects: firstDigit}
	case length < 0:
		return body{expects: endless}
	case length > 0:
		return body{expects: content, left: length}
	}
	return body{}
}

func (b *body) ended() bool { return b.expects == nothing }

// skip takes in the next bytes of the stream, and returns how many of them come after the body's end.
func (b *body) skip(data []byte) (after int) {
	for len(data) > 0 {
		switch b.expects {
		case nothing:
			return len(data)
		case endless, malformed:
			return 0
		case content, chunkData:
			taken := min(b.left, int64(len(data)))
			b.left -= taken
			data = data[taken:]
			if b.left == 0 && b.expects == content {
				b.expects = nothing
			} else if b.left == 0 {
				b.expects = dataCR
			}
		default:
			b.expects = b.afterFraming(data[0])
			data = data[1:]
		}
	}
	return 0
}

// afterFraming takes in one byte of the lines around a chunk's data.
func (b *body) afterFraming(c byte) part {
	is := func(expected part, want byte) bool { return b.expects == expected && c == want }
	if b.expects == firstDigit || b.expects == chunkSize {
		if digit, err := strconv.ParseUint(string(rune(c)), 16, 8); err == nil && b.left < maxChunk {
			b.left = b.left<<4 | int64(digit)
			return chunkSize
		}
	}
	switch {
	case is(chunkSize, '\r'), is(chunkExtension, '\r'):
		return sizeLF
	case is(sizeLF, '\n') && b.left > 0:
		return chunkData
	case is(sizeLF, '\n'), is(trailerLF, '\n'):
		return trailerStart
	case is(dataCR, '\r'):
		return dataLF
	case is(dataLF, '\n'):
		return firstDigit
	case is(trailerStart, '\r'):
		return lastLF
	case is(trailer, '\r'):
		return trailerLF
	case is(lastLF, '\n'):
		return nothing
	case c == '\n':
		return malformed
	case is(chunkSize, ';'), is(chunkSize, ' '), b.expects == chunkExtension:
		return chunkExtension
	case b.expects == trailerStart, b.expects == trailer:
		return trailer
	}
	return malformed
}
