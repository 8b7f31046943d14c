package tap

import (
	"bytes"
	"math"
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

// A phase is how far a connection has got with its last request.
type phase int

const (
	// unknown is one that is not plain HTTP/1, or of which something has been missed. Its next request ends that.
	unknown phase = iota
	// fresh is one that has been opened, and has carried nothing.
	fresh
	idle
	// checking is one whose health check has no answer yet, and passed one whose health check has had a good one.
	checking
	passed
	// asked is one whose real request has no answer yet. The next two are in that answer's body.
	asked
	inBody
	inChunks
)

// An exchange follows one connection. It has no byte of it, only positions in its two streams.
type exchange struct {
	phase phase
	// used is set by anything but a health check and its answer, until it is asked about.
	used bool
	// requested is the same for the head of a real request.
	requested bool
	// usedUnasked and requestedUnasked are what the two were in the last interval, if nobody asked about it then.
	usedUnasked, requestedUnasked bool
	// headOnly is set if the answer is to have no body, whatever it says.
	headOnly   bool
	lastPacket time.Time

	fromClient, fromServer stream
	// left is how much is still to come of a request's body while it is asked, and then of the answer's.
	left int64
}

// A stream is one direction of a connection.
type stream struct {
	next  uint32
	known bool
}

// advance returns what is new in a segment, and whether it follows on from the last.
func (s *stream) advance(seq uint32, payload []byte) (unseen []byte, follows bool) {
	if !s.known {
		*s = stream{seq, true}
	}
	repeated := int(int32(s.next - seq))
	if repeated >= len(payload) {
		return nil, true
	}
	s.next = seq + uint32(len(payload))
	return payload[max(0, repeated):], repeated >= 0
}

func (e *exchange) doubt() {
	e.phase = unknown
	e.used = true
}

// carryOver keeps use for one more interval if nobody has asked. The connection may have been made just after the
// pass over the conntrack table, and only its entry there tells who the client is.
func (e *exchange) carryOver(isAsked bool) {
	if isAsked {
		e.used = e.used || e.usedUnasked
		e.requested = e.requested || e.requestedUnasked
	}
	e.usedUnasked = e.used && !isAsked
	e.requestedUnasked = e.requested && !isAsked
}

// see takes in a segment, and reports whether it was use.
func (e *exchange) see(s segment, isHealthCheck func(*http.Request) bool) (use bool) {
	usedBefore := e.used
	e.used = false
	switch {
	case s.Has(tcp.SYN) && s.toServer:
		*e = exchange{phase: fresh, requested: e.requested, fromClient: stream{s.Seq + 1, true}}
		if len(s.Payload) > 0 {
			e.doubt()
		}
	case s.Has(tcp.SYN):
	case s.toServer:
		e.seeClient(s, isHealthCheck)
	default:
		e.seeServer(s)
	}
	use = e.used
	e.used = use || usedBefore
	return use
}

func (e *exchange) seeClient(s segment, isHealthCheck func(*http.Request) bool) {
	data, follows := e.fromClient.advance(s.Seq, s.Payload)
	switch {
	case len(data) == 0:
	case !follows || e.phase == checking:
		e.doubt()
	case e.phase == asked:
		e.used = true
		e.left -= int64(len(data))
		if e.left < 0 { // it does not wait for the answer before its next request
			e.doubt()
		}
	default:
		e.beginRequest(data, isHealthCheck)
	}
}

func (e *exchange) beginRequest(data []byte, isHealthCheck func(*http.Request) bool) {
	r, length := plainhttp.ParseRequest(data)
	if r != nil && length == len(data) && isHealthCheck(r) {
		e.phase = checking
		return
	}
	e.doubt()
	e.requested = e.requested || r != nil
	if r == nil || r.Method == http.MethodConnect {
		return
	}
	e.headOnly = r.Method == http.MethodHead
	e.left = r.ContentLength - int64(len(data)-length)
	if r.ContentLength < 0 {
		e.left = math.MaxInt64
	}
	if e.left >= 0 {
		e.phase = asked
	}
}

func (e *exchange) seeServer(s segment) {
	data, follows := e.fromServer.advance(s.Seq, s.Payload)
	// The server may have had bytes that the filter did not pass, as in fragments. A FIN counts as one.
	missedRequest := e.fromClient.known && int32(s.Ack-e.fromClient.next) > 1
	switch {
	case len(data) == 0:
	case !follows || missedRequest:
		e.doubt()
	case e.phase == passed:
	case e.phase == checking:
		e.answerHealthCheck(data)
	case e.phase == asked:
		e.beginAnswer(data)
	case e.phase == inBody || e.phase == inChunks:
		e.continueAnswer(data)
	default:
		e.doubt()
	}
}

// answerHealthCheck takes a health check that fails for use. The application would sleep, and the node would answer that it is well.
func (e *exchange) answerHealthCheck(data []byte) {
	r, length := plainhttp.ParseResponse(data, http.MethodHead)
	if r == nil {
		e.doubt()
		return
	}
	defer r.Body.Close()
	switch {
	case r.StatusCode >= http.StatusOK:
		e.phase = passed
		e.used = r.StatusCode >= http.StatusBadRequest
	case r.StatusCode == http.StatusSwitchingProtocols || length < len(data):
		e.doubt()
	}
}

func (e *exchange) beginAnswer(data []byte) {
	method := http.MethodGet
	if e.headOnly {
		method = http.MethodHead
	}
	r, length := plainhttp.ParseResponse(data, method)
	if r == nil {
		e.doubt()
		return
	}
	defer r.Body.Close()
	e.used = true
	switch {
	case r.StatusCode == http.StatusSwitchingProtocols:
		e.doubt()
	case r.StatusCode < http.StatusOK:
		if length < len(data) {
			e.doubt()
		}
	case r.Body == http.NoBody:
		e.phase = idle
	case r.ContentLength >= 0:
		e.phase = inBody
		e.left = r.ContentLength
		e.continueAnswer(data[length:])
	case len(r.TransferEncoding) > 0:
		e.phase = inChunks
		e.continueAnswer(data[length:])
	default: // it ends as the connection does
		e.doubt()
	}
}

// continueAnswer finds the last chunk only at the end of a segment. If that is a chunk's data after all, the
// next segment puts the connection in doubt.
func (e *exchange) continueAnswer(data []byte) {
	const lastChunk = "0\r\n\r\n"
	e.used = true
	e.left -= int64(len(data))
	switch {
	case e.phase == inBody && e.left == 0:
		e.phase = idle
	case e.phase == inChunks && (string(data) == lastChunk || bytes.HasSuffix(data, []byte("\r\n"+lastChunk))):
		e.phase = idle
	}
}
