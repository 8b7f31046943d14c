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

	"github.com/wakeproxy/wakeproxy/rules"
)

const (
	// maxDials is how many connections to one Service's pods are being made at a time. All at once
	// would overflow the backlog of a pod that has just started.
	maxDials = 64
	// dialTimeout allows for one lost SYN before another endpoint is tried.
	dialTimeout   = 2500 * time.Millisecond
	firstRedial   = 10 * time.Millisecond
	longestRedial = 500 * time.Millisecond
)

// ServePort holds the connections that the rules send to a listener, until ctx ends.
func (u *Unidler) ServePort(ctx context.Context, l *net.TCPListener) {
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

// A socket is a held TCP connection.
type socket struct {
	waiter
	conn *net.TCPConn
	// ctx ends when the waiter has its outcome.
	ctx context.Context
}

func (u *Unidler) accept(conn *net.TCPConn) {
	to, err := originalDestination(conn)
	// A connection made straight to this port was not translated, and is not ours to pass on.
	if err != nil || to == addrPort(conn.LocalAddr()) {
		reset(conn)
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	k := &socket{conn: conn}
	k.client = addrPort(conn.RemoteAddr()).Addr()
	k.service, k.address = u.lookUp(rules.AddressOf(rules.TCP, to))
	var cancel context.CancelFunc
	k.ctx, cancel = context.WithCancel(context.Background())
	k.mayGo = k.interrupt
	k.ended = func(outcome) {
		cancel()
		k.interrupt()
	}
	if k.service == nil || !u.admit(&k.waiter) {
		cancel()
		reset(conn)
		return
	}
	u.tasks.Go(func() { u.hold(k) })
}

func (k *socket) interrupt() { _ = k.conn.SetReadDeadline(time.Unix(1, 0)) }

// hold waits for an endpoint, dials until one answers, and relays.
func (u *Unidler) hold(k *socket) {
	for pause := firstRedial; k.ctx.Err() == nil; {
		if !u.await(k) {
			continue
		}
		if server := u.dial(k); server != nil {
			relay(u.ctx, k.conn, server)
			u.mu.Lock()
			u.addLoad(k.service, -2)
			u.mu.Unlock()
			return
		}
		// A pod can be ready before it listens.
		select {
		case <-k.ctx.Done():
		case <-time.After(pause):
		}
		pause = min(2*pause, longestRedial)
	}
	reset(k.conn)
}

// await reports whether the connection may go now. If not, it waits for that to change. It reads
// nothing: what the client has sent stays in the kernel, which slows the client down in turn.
func (u *Unidler) await(k *socket) bool {
	u.mu.Lock()
	_ = k.conn.SetReadDeadline(time.Time{})
	over := k.place == nil
	mayGo := len(k.service.destinations(k.address)) > 0
	u.mu.Unlock()
	if over {
		return false
	}
	if wasReset(k.conn, !mayGo) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.finish(&k.waiter, abandoned)
		return false
	}
	return mayGo
}

// wasReset reports whether the client has reset the connection. If asked to, it waits for that, or
// for the read deadline. A client that has only closed its side may still want its answer.
func wasReset(conn *net.TCPConn, wait bool) (gone bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return true
	}
	_ = raw.Read(func(fd uintptr) bool {
		pending, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
		gone = err != nil || pending != 0
		return gone || !wait
	})
	return gone
}

// dial tries one endpoint. On success the waiter is released, and the two sockets count as load.
func (u *Unidler) dial(k *socket) *net.TCPConn {
	s := k.service
	select {
	case <-k.ctx.Done():
		return nil
	case s.dials <- struct{}{}:
		defer func() { <-s.dials }()
	}
	endpoint, ok := u.choose(k)
	if !ok {
		return nil
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	server, err := dialer.DialTCP(k.ctx, "tcp", netip.AddrPort{}, endpoint)

	u.mu.Lock()
	defer u.mu.Unlock()
	if err != nil || k.place == nil {
		klog.V(4).InfoS("Could not reach an endpoint", "service", s.name, "endpoint", endpoint, "err", err)
		u.addLoad(s, -1)
		if err == nil {
			reset(server)
		}
		return nil
	}
	u.addLoad(s, 1)
	u.finish(&k.waiter, released)
	_ = k.conn.SetReadDeadline(time.Time{})
	return server
}

// choose picks the next endpoint in turn, and counts the socket that will dial it.
func (u *Unidler) choose(k *socket) (endpoint netip.AddrPort, ok bool) {
	u.mu.Lock()
	s := k.service
	pool := s.destinations(k.address)
	port := s.targets[k.address].port
	name := s.name
	ok = len(pool) > 0 && u.load < u.config.Descriptors
	if ok {
		s.turn++
		endpoint = pool[s.turn%uint(len(pool))]
		u.addLoad(s, 1)
	}
	u.mu.Unlock()
	if ok && port.Affinity > 0 && u.config.Stick != nil {
		if bound, err := u.config.Stick(name, port, k.client, endpoint); err != nil {
			klog.ErrorS(err, "Could not bind a client to its endpoint", "service", name)
		} else if rules.InPool(pool, bound) {
			endpoint = bound
		}
	}
	return endpoint, ok
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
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
