package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// replyTimeout bounds the wait for a reply. The kernel answers before the request's system call
// returns, so only a lost reply gets this far.
const replyTimeout = 10 * time.Second

var noDeadline time.Time

// A Conn is a netfilter socket, for one goroutine at a time. After an error other than a
// *RequestError, replies may be left in it: close it.
type Conn struct {
	conn     *netlink.Conn
	raw      syscall.RawConn
	buf      []byte
	sendRoom int
	// interrupted is set by a reply which says that what was being dumped has changed.
	interrupted bool
}

// Dial opens a socket in the calling thread's network namespace.
func Dial() (*Conn, error) { return dialFor(64 << 10) }

func dialFor(longestReply int) (*Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("opening a netfilter socket: %w", err)
	}
	// Without this, an error carries a copy of the whole message that failed.
	err = conn.SetOption(netlink.CapAcknowledge, true)
	raw, rawErr := conn.SyscallConn()
	err = errors.Join(err, rawErr)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &Conn{conn: conn, raw: raw, buf: make([]byte, longestReply)}
	Reserve(raw, 32<<20)
	return c, nil
}

// Close closes the socket, and ends a Listen.
func (c *Conn) Close() error { return c.conn.Close() }

// Port returns the number by which notifications name this socket as their cause.
func (c *Conn) Port() uint32 { return c.conn.PID() }

// Reserve lets the kernel queue so many bytes for a socket to read, as far as it is allowed to.
func Reserve(socket syscall.RawConn, size int) {
	setBuffer(socket, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, size)
}

func setBuffer(socket syscall.RawConn, force, capped, size int) {
	// A buffer that stays too small shows as EMSGSIZE or ENOBUFS, where it is reported.
	_ = socket.Control(func(fd uintptr) {
		// Forcing needs CAP_NET_ADMIN outside any user namespace.
		if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, force, size) != nil {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, capped, size)
		}
	})
}

// A RequestError is the kernel's refusal of one message.
type RequestError struct {
	Errno   syscall.Errno
	Request Message
}

func (e *RequestError) Error() string { return e.Errno.Error() }
func (e *RequestError) Unwrap() error { return e.Errno }

// Do sends requests and passes the replies to each, which may be nil, until a dump ends or an
// acknowledgement arrives. Exactly one of the requests, the last, must ask for either. It returns
// the first refusal.
func (c *Conn) Do(requests Buffer, each func(Message)) error {
	refusals, err := c.exchange(requests, each)
	if err == nil && len(refusals) > 0 {
		return refusals[0]
	}
	return err
}

func (c *Conn) exchange(requests Buffer, each func(Message)) (refusals []*RequestError, err error) {
	if err := c.conn.SetDeadline(noDeadline); err != nil {
		return nil, err
	}
	if err := c.send(requests); err != nil {
		return nil, err
	}
	for done := false; ; {
		if err := c.conn.SetReadDeadline(time.Now().Add(replyTimeout)); err != nil {
			return nil, err
		}
		// A failed batch draws any number of errors, so read on until nothing is left.
		b, err := c.receive(!done)
		if done && errors.Is(err, unix.EAGAIN) {
			return refusals, nil
		}
		if err != nil {
			return nil, fmt.Errorf("reading the kernel's reply: %w", err)
		}
		for m := range messages(b) {
			c.interrupted = c.interrupted || m.flags&unix.NLM_F_DUMP_INTR != 0
			if m.Type == unix.NLMSG_ERROR || m.Type == unix.NLMSG_DONE {
				done = true
				if refusal := refusalIn(m, requests); refusal != nil {
					refusals = append(refusals, refusal)
				}
			} else if each != nil {
				each(m)
			}
		}
	}
}

func refusalIn(m Message, requests Buffer) *RequestError {
	if len(m.body) < 4 || binary.NativeEndian.Uint32(m.body) == 0 {
		return nil
	}
	e := &RequestError{Errno: syscall.Errno(-int32(binary.NativeEndian.Uint32(m.body)))}
	if len(m.body) >= 4+unix.NLMSG_HDRLEN {
		offset := min(int(binary.NativeEndian.Uint32(m.body[4+8:])), len(requests))
		for e.Request = range messages(requests[offset:]) {
			break
		}
	}
	return e
}

func (c *Conn) send(b []byte) error {
	if need := len(b) + 4096; need > c.sendRoom {
		c.sendRoom = max(need, 1<<20)
		setBuffer(c.raw, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, c.sendRoom)
	}
	var err error
	if pollErr := c.raw.Write(func(fd uintptr) bool {
		err = unix.Sendto(int(fd), b, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
		return !errors.Is(err, unix.EAGAIN)
	}); pollErr != nil {
		return pollErr
	}
	if errors.Is(err, unix.EMSGSIZE) {
		c.sendRoom = 0
		return fmt.Errorf("a transaction of %d bytes does not fit the socket's buffer, which a user namespace cannot force: raise the sysctl net.core.wmem_max: %w", len(b), err)
	}
	return err
}

func (c *Conn) receive(wait bool) ([]byte, error) {
	var n int
	var err error
	if pollErr := c.raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), c.buf)
		return !wait || !errors.Is(err, unix.EAGAIN)
	}); pollErr != nil {
		return nil, pollErr
	}
	return c.buf[:max(n, 0)], err
}
