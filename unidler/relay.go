package unidler

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// relay copies both ways until both ends have closed. Each learns of the other's half-close or
// reset. There is no age limit; TCP keep-alive finds an end that has vanished.
func relay(ctx context.Context, client, server *net.TCPConn) {
	abort := func() {
		reset(client)
		reset(server)
	}
	defer context.AfterFunc(ctx, abort)()
	var broke [2]bool
	var wg sync.WaitGroup
	wg.Go(func() { broke[0] = forward(server, client, abort) })
	broke[1] = forward(client, server, abort)
	wg.Wait()
	if broke[0] || broke[1] {
		abort()
	} else {
		_, _ = client.Close(), server.Close()
	}
}

// spliceFrom is the size from which a splice is worth its pipe.
const spliceFrom = 4 << 10

var buffers = sync.Pool{New: func() any { return new([spliceFrom]byte) }}

// forward copies one way, and reports whether that broke off. It takes a pipe or a buffer only
// while there are bytes to move: io.Copy would keep two descriptors for each idle direction.
func forward(to, from *net.TCPConn, abort func()) (broke bool) {
	for {
		n, err := readable(from)
		if err != nil {
			abort()
			return false
		}
		if n == 0 {
			return to.CloseWrite() != nil
		}
		if n >= spliceFrom {
			_, err = to.ReadFrom(&io.LimitedReader{R: from, N: int64(n)})
		} else {
			buffer := buffers.Get().(*[spliceFrom]byte)
			n, err = from.Read(buffer[:])
			if err == nil {
				_, err = to.Write(buffer[:n])
			}
			buffers.Put(buffer)
		}
		if err != nil {
			// Either end may have gone. The other direction gets a moment to deliver what was sent
			// before that, such as the reason for refusing an upload.
			_ = to.SetReadDeadline(time.Now().Add(time.Second))
			return true
		}
	}
}

// readable waits for bytes, and returns how many there are, or 0 at the end of the stream.
func readable(conn *net.TCPConn) (n int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		var one [1]byte
		n, _, failure = unix.Recvfrom(int(fd), one[:], unix.MSG_PEEK)
		if failure == nil && n > 0 {
			n, failure = unix.IoctlGetInt(int(fd), unix.SIOCINQ)
			n = max(n, 1)
		}
		return !errors.Is(failure, unix.EAGAIN)
	})
	return n, errors.Join(err, failure)
}
