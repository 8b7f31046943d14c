package unidler

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/node/plainhttp"
	"github.com/wakeproxy/wakeproxy/internal/node/relay"
	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/rules"
)

// heldBuffer is asked for as a held socket's receive buffer, which the kernel doubles. It grows once the relay reads.
const heldBuffer = 8 << 10

// ServePort holds the connections that the rules send to a listener, until ctx ends. The listener must be
// plain TCP: a Multipath TCP socket cannot be asked what its client connected to.
func (u *Unidler) ServePort(ctx context.Context, l *net.TCPListener) {
	shrinkBuffers(l)
	defer l.Close()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	select {
	case <-ctx.Done():
	case <-u.synced: // until then connections wait in the backlog
	}
	for complained := false; ctx.Err() == nil; {
		conn, err := l.AcceptTCP()
		if err == nil {
			complained = false
			u.accept(conn)
		} else if ctx.Err() == nil {
			// Out of descriptors, most likely. The connection stays in the backlog meanwhile.
			if !complained {
				klog.ErrorS(err, "Could not accept a connection; trying again")
			}
			complained = true
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// shrinkBuffers makes the window that a client is first offered small. Setting the size alone would fix it,
// and the window's scale, for good. So before Linux 5.14, which can undo that, it is left alone.
func shrinkBuffers(l *net.TCPListener) {
	raw, err := l.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		unlock := func() error { return unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0) }
		if unlock() == nil && unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, heldBuffer) == nil {
			_ = unlock()
		}
	})
}

// A socket is a held TCP connection.
type socket struct {
	waiter
	conn *net.TCPConn
	// ctx ends when the waiter has its outcome.
	ctx context.Context
	// turn says which endpoint it last tried, and is 0 before the first.
	turn uint64
	// pageAt is when to see whether it is a browser's, or zero.
	pageAt time.Time
}

func (u *Unidler) accept(conn *net.TCPConn) {
	relay.ResetOnClose(conn)
	to, err := originalDestination(conn)
	// A connection made straight to this port was not translated, and is not ours to pass on.
	if err != nil || to == addrPort(conn.LocalAddr()) {
		_ = conn.Close()
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	s, address := u.lookUp(rules.AddressOf(rules.TCP, to))
	if s == nil {
		u.passOn(conn, to)
		return
	}
	client := addrPort(conn.RemoteAddr())
	u.dropAttempt(flow{client: client, to: rules.AddressOf(rules.TCP, to)})
	ctx, cancel := context.WithCancel(context.Background())
	k := &socket{conn: conn, ctx: ctx}
	k.waiter = waiter{service: s, address: address, client: client.Addr(), cost: socketCost, mayGo: k.interrupt}
	k.ended = func(o outcome) {
		s.metrics.count(o)
		cancel()
		k.interrupt()
	}
	if u.mayFilterHealthChecks(k) {
		u.tasks.Go(func() { u.filterHealthChecks(k) })
		return
	}
	u.admitSocket(k)
}

// answers needs the lock. It is nil unless the node may speak HTTP at the socket's address.
func (k *socket) answers() *plainhttp.Service { return k.service.targets[k.address].answers }

// admitSocket needs the lock.
func (u *Unidler) admitSocket(k *socket) {
	if answers := k.answers(); answers != nil && answers.WaitingPage {
		k.pageAt = time.Now().Add(pageTime)
	}
	if !u.admit(&k.waiter) {
		_ = k.conn.Close()
		return
	}
	u.tasks.Go(func() { u.hold(k) })
}

func (u *Unidler) passOn(conn *net.TCPConn, to netip.AddrPort) {
	if u.config.Stray == nil {
		_ = conn.Close()
		return
	}
	u.tasks.Go(func() { u.config.Stray(conn, to) })
}

func (k *socket) interrupt() { _ = k.conn.SetReadDeadline(time.Unix(1, 0)) }

// hold waits for an endpoint, dials until one answers, and relays.
func (u *Unidler) hold(k *socket) {
	for backoff := redialBackoff; k.ctx.Err() == nil; {
		if !k.pageAt.IsZero() && !time.Now().Before(k.pageAt) && u.offerPage(k) {
			return
		}
		if !u.await(k) {
			continue
		}
		server, busy := u.dial(k)
		if server != nil {
			u.relay(k, server)
			return
		}
		if busy {
			continue
		}
		// A pod can be ready before it listens.
		pause.For(k.ctx, backoff.Step())
	}
	_ = k.conn.Close()
}

// relayed is a connection that has been released.
type relayed struct {
	endpoint netip.Addr
	reset    func()
}

func (u *Unidler) relay(k *socket, server *net.TCPConn) {
	ctx, reset := context.WithCancel(u.ctx)
	defer reset()
	u.mu.Lock()
	k.service.relays[k] = relayed{addrPort(server.RemoteAddr()).Addr(), reset}
	u.mu.Unlock()
	// A client's close stays behind the part of its request that the held socket had no room for.
	if peekNow(k.conn).speaksHTTP {
		u.copier.RunUnlessAbandoned(ctx, k.conn, server)
	} else {
		u.copier.Run(ctx, k.conn, server)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(k.service.relays, k)
	u.take(k.service, socketCost.negated())
}

// resetRelays ends the connections whose endpoint has gone, if their port asks for that.
func (s *service) resetRelays() {
	for k, r := range s.relays {
		if port := s.targets[k.address].port; port != nil && port.Resets && !rules.Has(s.Present, r.endpoint) {
			r.reset()
		}
	}
}

// await reports whether the connection may go now. If not, it waits for that to change. It reads
// nothing: what the client has sent stays in the kernel, which slows the client down in turn.
func (u *Unidler) await(k *socket) bool {
	u.mu.Lock()
	_ = k.conn.SetReadDeadline(k.pageAt)
	over := k.place == nil
	mayGo := len(k.service.destinations(k.address)) > 0
	u.mu.Unlock()
	raw, err := k.conn.SyscallConn()
	if over || err != nil {
		return false
	}
	// The function is called at once, and again whenever something comes, until the read deadline.
	_ = raw.Read(func(fd uintptr) bool {
		over = !u.stillWaits(k, int(fd), mayGo)
		return over || mayGo
	})
	return mayGo && !over
}

// stillWaits ends a connection that its client has reset, or that has sent more than there is room for. A
// client that has only closed its side may still want its answer, unless it speaks HTTP.
func (u *Unidler) stillWaits(k *socket, fd int, mayGo bool) bool {
	failure, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	received, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MEMINFO) // the first of its numbers
	gaveUp := hasGivenUp(fd)
	u.mu.Lock()
	defer u.mu.Unlock()
	more := amount{memory: received - k.cost[memory]}
	switch {
	case k.place == nil:
	case err != nil || failure != 0 || gaveUp:
		u.finish(&k.waiter, abandoned)
	case more[memory] > 0 && !mayGo && !u.hasRoom(k.service, more):
		u.finish(&k.waiter, refused)
	default:
		k.cost = k.cost.plus(more)
		u.take(k.service, more)
	}
	return k.place != nil
}

func addrPort(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	both := tcp.AddrPort()
	return netip.AddrPortFrom(both.Addr().Unmap().WithZone(""), both.Port())
}

// originalDestination asks conntrack what the client connected to.
func originalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	var sockaddr [unix.SizeofSockaddrInet6]byte
	level := unix.SOL_IP
	ip := sockaddr[4:8]
	if addrPort(conn.LocalAddr()).Addr().Is6() {
		level = unix.SOL_IPV6
		ip = sockaddr[8:24]
	}
	var failure error
	err = raw.Control(func(fd uintptr) {
		size := uint32(len(sockaddr))
		if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), unix.SO_ORIGINAL_DST,
			uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
			failure = errno
		}
	})
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(sockaddr[2:])), errors.Join(err, failure)
}
