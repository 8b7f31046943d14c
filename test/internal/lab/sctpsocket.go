package lab

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// These are real SCTP sockets, of the kind that Go can take for TCP's. Each is bound to one address: with more,
// an association would tell its peer of some that no Service translates.

func sockaddr(at netip.AddrPort) (family int, _ unix.Sockaddr) {
	if at.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

// sctpSocket returns a socket that is bound, and that use has made ready.
func (h *Host) sctpSocket(at netip.AddrPort, use func(fd int) error) (*os.File, error) {
	family, address := sockaddr(at)
	var fd int
	var err error
	h.Do(func() { fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP) })
	if err != nil {
		return nil, err
	}
	err = unix.Bind(fd, address)
	if err == nil {
		err = use(fd)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "sctp"), nil
}

// ListenSCTP opens a port until the test ends.
func (h *Host) ListenSCTP(t T, at netip.AddrPort) net.Listener {
	t.Helper()
	file, err := h.sctpSocket(at, func(fd int) error { return unix.Listen(fd, unix.SOMAXCONN) })
	Must(t, err)
	defer file.Close()
	l, err := net.FileListener(file)
	Must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// DialSCTP opens an association until the test ends.
func (c Client) DialSCTP(t T, to netip.AddrPort) (net.Conn, error) {
	file, err := c.sctpSocket(netip.AddrPortFrom(c.Address(to), 0), func(fd int) error {
		_, address := sockaddr(to)
		return unix.Connect(fd, address) // the kernel gives up after a few minutes
	})
	if err != nil {
		return nil, err
	}
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(Patience))
}
