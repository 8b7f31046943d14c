// Package plainhttp tells health checks and page loads from other plain HTTP/1 requests, by their first bytes. The
// unidler and the tap both ask here, so that they agree. It does no I/O, and must keep nothing of a request.
package plainhttp

import (
	"bufio"
	"bytes"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
)

// MaxHead bounds the head of a message. A held socket's window is about as large.
const MaxHead = 8 << 10

// A Service is what a node needs to answer for one that has no pods. It must not be changed once it is passed on.
type Service struct {
	HealthChecks HealthChecks
	WaitingPage  bool
	Stage        Stage
	// WakeFailed is set if its last wake did, or it had no ready pod when it went to sleep.
	WakeFailed bool
	// UsualWake is 0 if it is not known.
	UsualWake time.Duration
}

// A Stage is how far a Service with no ready pod has got.
type Stage int

// The stages.
const (
	// Unavailable is one that does not sleep, and so should have a ready pod.
	Unavailable Stage = iota
	Asleep
	// Starting is one that has been scaled up, and Warming one whose pod has an address.
	Starting
	Warming
)

// HealthChecks says which requests only ask whether an application is up.
type HealthChecks struct {
	Paths []string
	// Agents are names or patterns, as IsAgent takes them.
	Agents []string
}

// Any reports whether some request can match.
func (p HealthChecks) Any() bool { return len(p.Paths) > 0 || len(p.Agents) > 0 }

// Match reports whether a request is a health check.
func (p HealthChecks) Match(r *http.Request) bool {
	if r.Method != http.MethodGet && r.Method != http.MethodHead || !isBare(r) {
		return false
	}
	return slices.Contains(p.Paths, r.URL.EscapedPath()) || IsAgent(r.UserAgent(), p.Agents...)
}

// isBare reports whether a request is over with its head, and the connection stays HTTP/1.
func isBare(r *http.Request) bool { return r.ContentLength == 0 && r.Header.Get("Upgrade") == "" }

// IsPageLoad reports whether a browser is going to show the answer as a page.
func IsPageLoad(r *http.Request) bool {
	if r.Method != http.MethodGet || !isBare(r) {
		return false
	}
	if mode := r.Header.Get("Sec-Fetch-Mode"); mode != "" {
		return mode == "navigate"
	}
	// Browsers send that header only over TLS. Many a program accepts HTML, but none asks for this.
	return r.Header.Get("Upgrade-Insecure-Requests") == "1" && strings.Contains(r.Header.Get("Accept"), "text/html")
}

var requestStart = regexp.MustCompile(`^[A-Z]{1,10}( |$)`)

// MayBecomeRequest reports whether more bytes could make these the head of a request.
func MayBecomeRequest(start []byte) bool {
	_, ended := head(start)
	return !ended && len(start) < MaxHead && (len(start) == 0 || requestStart.Match(start))
}

// requestLine takes any method, and HTTP/2's preface. A line that is too long to be seen whole has only its start.
var requestLine = regexp.MustCompile(`^[A-Z][A-Z_-]* (\S+ HTTP/\d\.\d\r?\n|/[!-~]{1000}[!-~]*$)`)

// BeginsRequest reports whether a client that has sent these bytes speaks HTTP, however its request goes on.
func BeginsRequest(start []byte) bool { return requestLine.Match(start) }

func head(start []byte) (whole []byte, ended bool) {
	const end = "\r\n\r\n"
	at := bytes.Index(start[:min(len(start), MaxHead)], []byte(end))
	if at < 0 {
		return nil, false
	}
	return start[:at+len(end)], true
}

func readerOf(head []byte) *bufio.Reader {
	return bufio.NewReaderSize(bytes.NewReader(head), len(head))
}

// ParseRequest returns the request that some bytes begin with, and the length of its head. It returns nil if
// they do not have all of one.
func ParseRequest(start []byte) (r *http.Request, length int) {
	whole, _ := head(start)
	reader := readerOf(whole)
	r, err := http.ReadRequest(reader)
	// The parser also ends a head at bare line feeds, and what follows those is another request.
	if err != nil || r.ProtoMajor != 1 || reader.Buffered() > 0 {
		return nil, 0
	}
	return r, len(whole)
}

// ParseResponse is as ParseRequest, for the answer to a request with a method.
func ParseResponse(start []byte, method string) (r *http.Response, length int) {
	whole, _ := head(start)
	reader := readerOf(whole)
	r, err := http.ReadResponse(reader, &http.Request{Method: method})
	if err != nil || reader.Buffered() > 0 {
		return nil, 0
	}
	return r, len(whole)
}

// KeepAliveTime is how long a connection stays open after the node has answered a health check on it. Most ingress
// controllers close theirs sooner.
const KeepAliveTime = 2 * time.Minute
