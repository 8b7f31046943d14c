// Package relay copies between two TCP connections, so that each end sees what it would have seen without it. It
// must not know who they are.
package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// spliceFrom is the size from which a splice is worth its pipe.
	spliceFrom = 4 << 10
	// maxSplices bounds the pipes, whose descriptors no connection has set aside.
	maxSplices = 64
	bufferSize = 16 << 10
	// lastWords is how long one direction gets once the other has broken off, to deliver what was sent
	// before that, such as the reason for refusing an upload.
	lastWords = time.Second
)

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// A side is one of a relay's two sockets.
type side struct {
	*net.TCPConn
	// shut is set once the end of the stream has been passed on to it.
	shut atomic.Bool
}

// A Copier runs any number of relays, which share its pipes.
type Copier struct{ splices chan struct{} }

// NewCopier returns a Copier.
func NewCopier() *Copier { return &Copier{make(chan struct{}, maxSplices)} }

// Run copies both ways until both sides have closed or ctx ends, and closes them. Each learns of the other's
// half-close or reset. There is no age limit; TCP keep-alive finds a side that has vanished.
func (c *Copier) Run(ctx context.Context, client, server *net.TCPConn) {
	(&relay{Copier: c, client: side{TCPConn: client}, server: side{TCPConn: server}}).run(ctx)
}

// RunUnlessAbandoned is Run for a client that has given up on its request if it closes its side while some of
// the request is still to be passed on, and the server has not begun to answer. Both sides are then reset.
// A close arrives with the last bytes that were stuck ahead of it, so the server never has the whole request.
func (c *Copier) RunUnlessAbandoned(ctx context.Context, client, server *net.TCPConn) {
	r := &relay{Copier: c, client: side{TCPConn: client}, server: side{TCPConn: server}}
	r.mayAbandon.Store(true)
	r.run(ctx)
}

type relay struct {
	*Copier
	client, server side
	// mayAbandon is set while a close by the client ends the relay.
	mayAbandon atomic.Bool
}

func (r *relay) run(ctx context.Context) {
	defer context.AfterFunc(ctx, r.abort)()
	var broke [2]bool
	var wg sync.WaitGroup
	wg.Go(func() { broke[0] = r.forward(&r.server, &r.client) })
	broke[1] = r.forward(&r.client, &r.server)
	wg.Wait()
	if broke[0] || broke[1] {
		r.abort()
		return
	}
	CloseCleanly(r.client.TCPConn)
	CloseCleanly(r.server.TCPConn)
}

func (r *relay) abort() {
	_ = r.client.Close()
	_ = r.server.Close()
}

// forward copies one way, and reports whether that broke off.
func (r *relay) forward(to, from *side) (broke bool) {
	for {
		n, err := from.readable()
		if from == &r.server {
			r.mayAbandon.Store(false)
		}
		if err != nil || n > 0 && r.mayAbandon.Load() && from.peerHasClosed() {
			r.abort()
			return true
		}
		if n == 0 {
			to.shut.Store(true)
			err = to.CloseWrite()
		} else {
			err = r.move(to.TCPConn, from.TCPConn, n)
		}
		if err != nil {
			// The other direction may be waiting to read, or to write to a side that reads only once it has sent all.
			_ = to.SetReadDeadline(time.Now().Add(lastWords))
			_ = from.SetWriteDeadline(time.Now().Add(lastWords))
			return true
		}
		if n == 0 {
			return false
		}
	}
}

// move takes a pipe or a buffer only while there are bytes to move: io.Copy would keep two descriptors
// for each idle direction.
func (r *relay) move(to, from *net.TCPConn, n int) error {
	if n >= spliceFrom {
		select {
		case r.splices <- struct{}{}:
			defer func() { <-r.splices }()
			_, err := to.ReadFrom(&io.LimitedReader{R: from, N: int64(n)})
			return err
		default:
		}
	}
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	n, err := from.Read(buffer[:min(n, bufferSize)])
	if err == nil {
		_, err = to.Write(buffer[:n])
	}
	return err
}

// readable waits for bytes, and returns how many there are, or 0 at the end of the stream.
func (s *side) readable() (n int, err error) {
	raw, err := s.SyscallConn()
	if err != nil {
		return 0, err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		var one [1]byte
		n, _, failure = unix.Recvfrom(int(fd), one[:], unix.MSG_PEEK)
		switch {
		case failure != nil:
		case n > 0:
			n, failure = unix.IoctlGetInt(int(fd), unix.SIOCINQ)
			n = max(n, 1)
		case isClosed(int(fd)) && !s.shut.Load():
			// The kernel tells of a reset once, and it has told a write. To a read it then looks like a clean end.
			failure = unix.ECONNRESET
		}
		return !errors.Is(failure, unix.EAGAIN)
	})
	return n, errors.Join(err, failure)
}

func (s *side) peerHasClosed() (closed bool) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { closed = PeerHasClosed(int(fd)) }) // if it fails, so does the next read
	}
	return closed
}

// PeerHasClosed reports whether a socket's peer has closed its side, though some of what it sent may be unread.
func PeerHasClosed(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	return err == nil && info.State == unix.BPF_TCP_CLOSE_WAIT
}

func isClosed(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	return err != nil || info.State == unix.BPF_TCP_CLOSE
}

// ResetOnClose is for both sides of a relay. It also holds when the process is killed, so that no peer takes a cut
// for a clean end.
func ResetOnClose(conn *net.TCPConn) { _ = conn.SetLinger(0) }

// CloseCleanly closes a connection without the reset that ResetOnClose has asked for.
func CloseCleanly(conn *net.TCPConn) {
	_ = conn.SetLinger(-1)
	_ = conn.Close()
}
