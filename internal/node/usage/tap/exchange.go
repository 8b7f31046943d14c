package tap

import (
	"net/http"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
)

// A phase is how far a connection has got with its last request.
type phase int

const (
	// unknown is one of which something has been missed, or not understood. Earlier requests may still wait for their
	// answers, so only a health check with a whole answer ends that.
	unknown phase = iota
	// opaque is one that has pipelined its requests, or has left HTTP/1. It stays so.
	opaque
	// fresh is one that has been opened, and has carried nothing.
	fresh
	// idle is one whose last request and its answer have both been seen to their ends.
	idle
	// checking is one whose health check has no answer yet, and passed one that is in the body of that answer.
	checking
	passed
	// asked and answering are the same for a real request.
	asked
	answering
)

// An exchange follows one connection. It has no byte of it, only positions in its two streams.
type exchange struct {
	phase phase
	// inStep is set while the next answer is known to be that of the last request.
	inStep bool
	// used is set by anything but a health check and its answer, until it is asked about.
	used bool
	// requested is the same for the head of a real request.
	requested bool
	// usedUnasked and requestedUnasked are what the two were in the last interval, if nobody asked about it then.
	usedUnasked, requestedUnasked bool
	// headOnly is set if the answer is to have no body, whatever it says.
	headOnly bool
	// clientSpokeLast is set if the server has sent no data since the client did.
	clientSpokeLast bool
	lastPacket      time.Time

	fromClient, fromServer stream
	request, answer        body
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
	if e.phase != opaque {
		e.phase = unknown
	}
	e.inStep = false
	e.used = true
}

func (e *exchange) giveUp() {
	e.phase = opaque
	e.doubt()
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
	case s.Is(tcp.SYN) && s.Window == 0 && len(s.Payload) == 0: // the agent's own, ahead of its keep-alives
	case s.Has(tcp.SYN) && s.toServer:
		*e = exchange{phase: fresh, inStep: true, requested: e.requested, fromClient: stream{s.Seq + 1, true}}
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
	if len(data) == 0 {
		return
	}
	switch {
	case !follows:
		e.doubt()
	case e.phase == checking || e.phase == passed:
		e.giveUp()
	case e.phase == asked || e.phase == answering:
		e.continueRequest(data)
	default:
		e.beginRequest(data, isHealthCheck)
	}
	e.clientSpokeLast = true
}

func (e *exchange) beginRequest(data []byte, isHealthCheck func(*http.Request) bool) {
	r, length := plainhttp.ParseRequest(data)
	if r == nil {
		e.doubt()
		return
	}
	checks := length == len(data) && isHealthCheck(r)
	e.requested = e.requested || !checks
	e.headOnly = r.Method == http.MethodHead
	e.request = bodyOf(r.ContentLength, r.TransferEncoding)
	switch {
	case e.phase == opaque || e.phase == unknown && e.clientSpokeLast || r.Method == http.MethodConnect:
		e.giveUp()
	case checks:
		e.phase = checking
	default:
		e.phase = asked
		e.continueRequest(data[length:])
	}
}

func (e *exchange) continueRequest(data []byte) {
	e.used = true
	if e.request.skip(data) > 0 { // the client does not wait for the answer before its next request
		e.giveUp()
	}
	e.endIfComplete()
}

func (e *exchange) seeServer(s segment) {
	data, follows := e.fromServer.advance(s.Seq, s.Payload)
	if len(data) == 0 {
		return
	}
	e.clientSpokeLast = false
	// The server may have had bytes that the filter did not pass, as in fragments. A FIN counts as one.
	missedRequest := e.fromClient.known && int32(s.Ack-e.fromClient.next) > 1
	switch {
	case !follows || missedRequest:
		e.doubt()
	case e.phase == checking || e.phase == asked:
		e.beginAnswer(data)
	case e.phase == passed || e.phase == answering:
		e.continueAnswer(data)
	default:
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
	// A health check that fails is use. The application would sleep, and the node would answer that it is well.
	e.used = e.phase == asked || r.StatusCode >= http.StatusBadRequest
	switch {
	case r.StatusCode == http.StatusSwitchingProtocols:
		e.giveUp()
		return
	case r.StatusCode < http.StatusOK:
		if length < len(data) {
			e.doubt()
		}
		return
	case e.phase == checking:
		e.phase = passed
	default:
		e.phase = answering
	}
	e.answer = body{}
	if r.Body != http.NoBody {
		e.answer = bodyOf(r.ContentLength, r.TransferEncoding)
	}
	e.continueAnswer(data[length:])
}

func (e *exchange) continueAnswer(data []byte) {
	e.used = e.used || e.phase == answering
	if e.answer.skip(data) > 0 { // it answers a request that was not seen
		e.giveUp()
	} else if e.answer.expects == malformed {
		e.doubt()
	}
	e.endIfComplete()
}

// endIfComplete waits for the request too, as a server may answer before it has all of that.
func (e *exchange) endIfComplete() {
	switch {
	case !e.request.ended() || !e.answer.ended():
	case e.phase == passed || e.phase == answering && e.inStep:
		e.phase = idle
		e.inStep = true
	case e.phase == answering:
		e.doubt()
	}
}
