package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
)

// lockAddress is an abstract socket: like the rules it belongs to the network namespace, and the
// kernel frees it however its process ends. Every release must use the same name.
var lockAddress = &net.UnixAddr{Net: "unix", Name: "@wakeproxy"}

// errLocked is returned by TryLock while another agent runs.
var errLocked = errors.New("another wakeproxy agent is running on this node")

// TryLock makes this process the one that writes the node's rules, until the result is closed.
func TryLock() (io.Closer, error) { return tryLock(true) }

func tryLock(mayRetry bool) (io.Closer, error) {
	l, err := net.ListenUnix("unix", lockAddress)
	if err == nil {
		go func() {
			for {
				if c, err := l.Accept(); err == nil {
					_ = c.Close()
				} else if errors.Is(err, net.ErrClosed) {
					return
				} else {
					time.Sleep(lockRetry)
				}
			}
		}()
		return l, nil
	}
	if !errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("taking the node's lock: %w", err)
	}
	// Anyone can take an abstract name, and must not be able to keep the node without a proxy. An
	// agent answers, unless it is just starting or ending.
	uid, err := lockOwner()
	if err != nil && mayRetry {
		time.Sleep(10 * lockRetry)
		return tryLock(false)
	}
	if err != nil || uid != 0 && uid != os.Geteuid() {
		klog.ErrorS(err, "Going on without the node's lock, which a process that is not an agent has taken", "socket", lockAddress.Name)
		return io.NopCloser(nil), nil
	}
	return nil, errLocked
}

const lockRetry = 50 * time.Millisecond

// Lock is TryLock, but waits for the other agent to end.
func Lock(ctx context.Context) (io.Closer, error) {
	for waited := false; ; waited = true {
		lock, err := TryLock()
		if !errors.Is(err, errLocked) {
			return lock, err
		}
		if !waited {
			klog.InfoS("Waiting for the other wakeproxy agent on this node to end")
		}
		if !pause.For(ctx, lockRetry) {
			return nil, ctx.Err()
		}
	}
}

func lockOwner() (uid int, err error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: lockAddress.Name}); err != nil {
		return 0, err
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}
