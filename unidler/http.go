package unidler

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/relay"
)

// answerTimeout is for a client that does not read.
const answerTimeout = time.Second

// A peekResult is what a client has sent, which stays in the kernel for the relay.
type peekResult struct {
	length int
	// speaksHTTP is set if it begins with a request line.
	speaksHTTP bool
	// request is nil unless it begins with a whole head. alone is set if there is nothing after that.
	request *http.Request
	alone   bool
	// mayBecomeRequest is set while it is too early to say.
	mayBecomeRequest bool
	// closed is set once the client has closed its side, and reset once it has reset the connection.
	closed, reset bool
}

func peek(fd int) peekResult {
	// The state comes first, so that all which was sent before a close is seen.
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	g := peekResult{closed: err != nil || info.State != unix.BPF_TCP_ESTABLISHED, reset: err != nil || info.State == unix.BPF_TCP_CLOSE}
	queued, _ := unix.IoctlGetInt(fd, unix.SIOCINQ)
	start := make([]byte, min(queued, plainhttp.MaxHead))
	if n, _, err := unix.Recvfrom(fd, start, unix.MSG_PEEK); queued > 0 && err == nil {
		start = start[:n]
	}
	g.length = len(start)
	request, headLength := plainhttp.ParseRequest(start)
	g.speaksHTTP = plainhttp.BeginsRequest(start)
	g.request = request
	g.alone = headLength == queued
	g.mayBecomeRequest = plainhttp.MayBecomeRequest(start)
	return g
}

// peekNow returns what a client has sent so far.
func peekNow(conn *net.TCPConn) peekResult {
	g := peekResult{closed: true, reset: true}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { g = peek(int(fd)) }) // it fails only once the connection is closed
	}
	return g
}

// peekUntil waits for a peekResult that is enough, and otherwise returns the last one at a deadline.
func peekUntil(conn *net.TCPConn, deadline time.Time, enough func(peekResult) bool) (g peekResult) {
	raw, err := conn.SyscallConn()
	if err != nil || conn.SetReadDeadline(deadline) != nil {
		return peekResult{closed: true, reset: true}
	}
	err = raw.Read(func(fd uintptr) bool {
		g = peek(int(fd))
		return g.closed || enough(g)
	})
	if err != nil { // an agent that was kept from the CPU may meet the deadline before what came in time
		_ = raw.Control(func(fd uintptr) { g = peek(int(fd)) })
	}
	return g
}

// hasGivenUp reports whether a client has sent an HTTP request and closed. Web servers too take that for the end of its
// interest, though it could still read. A client of another protocol may close its side and wait for the answer.
func hasGivenUp(fd int) bool {
	return relay.PeerHasClosed(fd) && peek(fd).speaksHTTP
}

// An answer is one that the node gives in a pod's place.
type answer struct {
	status int
	// state is for the header Wakeproxy-State.
	state  string
	header http.Header
	body   []byte
	// last is set if the connection ends after it.
	last bool
}

// send takes a request out of the kernel, and answers it.
func (a answer) send(conn *net.TCPConn, g peekResult) error {
	if err := conn.SetDeadline(time.Now().Add(answerTimeout)); err != nil {
		return err
	}
	if _, err := io.CopyN(io.Discard, conn, int64(g.length)); err != nil {
		return err
	}
	a.header.Set("Wakeproxy-State", a.state)
	a.header.Set("Cache-Control", "no-store")
	response := http.Response{
		Request: g.request, StatusCode: a.status, ProtoMajor: 1, ProtoMinor: 1, Header: a.header, Close: a.last,
		ContentLength: int64(len(a.body)), Body: io.NopCloser(bytes.NewReader(a.body)),
	}
	var whole bytes.Buffer
	if err := response.Write(&whole); err != nil {
		return err
	}
	if _, err := conn.Write(whole.Bytes()); err != nil {
		return err
	}
	return conn.SetDeadline(time.Time{})
}
