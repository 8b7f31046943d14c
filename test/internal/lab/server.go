package lab

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// The first word of a server's greeting.
const served, stray = "served", "stray"

// greeting says who was reached, and by whom. A TCP server speaks it first and then echoes; the
// others put it before each echo.
func greeting(kind string, server, client netip.AddrPort) []byte {
	plain := func(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }
	return fmt.Appendf(nil, "%s %s %s\n", kind, plain(server), plain(client))
}

// inPod stands for the namespace of a real pod, from inside it, where no other can be entered.
var inPod = &Host{Name: "pod"}

// ServeInPod makes a real pod answer as the lab's endpoints do. finish returns once it has greeted every connection
// that the kernel has accepted for it so far. On a busy machine those can wait for seconds, and an exit resets them.
func ServeInPod() (finish func()) {
	script := &Script{}
	ports := []uint16{8080, 8081}
	inPod.serve(script, served, ports...)
	return func() {
		// A listener's connections are greeted in their order, so this one comes after all others.
		for _, port := range ports {
			last := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)
			Must(script, Client{Host: inPod}.Patient().Try(TCP, last).Is(Answered))
		}
	}
}

func (h *Host) serve(t T, kind string, ports ...uint16) {
	for _, port := range ports {
		l := h.Listen(t, fmt.Sprint(":", port))
		go serveTCP(l, kind)
		h.serveUDP(t, kind, port)
	}
	h.serveSCTP(t, kind, ports)
}

// Listen opens a TCP port until the test ends.
func (h *Host) Listen(t T, address string) (l net.Listener) {
	t.Helper()
	var err error
	h.Do(func() { l, err = net.Listen("tcp", address) })
	Must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// Echo greets and echoes on a listener until it is closed, and then ends its connections.
func Echo(l net.Listener) { serveTCP(l, served) }

func serveTCP(l net.Listener, kind string) {
	var open sync.Map
	for {
		conn, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			for c := range open.Range {
				_ = c.(net.Conn).Close()
			}
			return
		} else if err != nil { // out of descriptors
			time.Sleep(10 * time.Millisecond)
			continue
		}
		// Not in the goroutine, or on a busy machine a pod that stops could close the connection first.
		_, _ = conn.Write(greeting(kind, conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()))
		open.Store(conn, nil)
		go func() {
			defer open.Delete(conn)
			defer conn.Close()
			// The wrappers keep io.Copy from splicing, which would take two more descriptors.
			_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 8<<10))
		}()
	}
}

func (h *Host) serveUDP(t T, kind string, port uint16) {
	for _, network := range []string{"udp4", "udp6"} {
		var conn net.PacketConn
		var err error
		h.Do(func() { conn, err = net.ListenPacket(network, fmt.Sprint(":", port)) })
		Must(t, err)
		go answer(t, conn, func(request []byte, to netip.Addr, from net.Addr) []byte {
			return append(greeting(kind, netip.AddrPortFrom(to, port), from.(*net.UDPAddr).AddrPort()), request...)
		})()
	}
}

// answer returns a loop that replies to each packet from the address that it was sent to.
func answer(t T, conn net.PacketConn, reply func(request []byte, to netip.Addr, from net.Addr) []byte) func() {
	t.Cleanup(func() { _ = conn.Close() })
	v4, v6 := ipv4.NewPacketConn(conn), ipv6.NewPacketConn(conn)
	is6 := v6.SetControlMessage(ipv6.FlagDst, true) == nil
	if !is6 {
		Must(t, v4.SetControlMessage(ipv4.FlagDst, true))
	}
	respond := func(request []byte, to net.IP, from net.Addr) {
		ip, _ := netip.AddrFromSlice(to)
		if text := reply(request, ip, from); text != nil && is6 {
			_, _ = v6.WriteTo(text, &ipv6.ControlMessage{Src: to}, from)
		} else if text != nil {
			_, _ = v4.WriteTo(text, &ipv4.ControlMessage{Src: to}, from)
		}
	}
	return func() {
		buf := make([]byte, 16<<10)
		for err := error(nil); !errors.Is(err, net.ErrClosed); {
			var n int
			var from net.Addr
			var c4 *ipv4.ControlMessage
			var c6 *ipv6.ControlMessage
			if is6 {
				if n, c6, from, err = v6.ReadFrom(buf); err == nil && c6 != nil {
					respond(buf[:n], c6.Dst, from)
				}
			} else if n, c4, from, err = v4.ReadFrom(buf); err == nil && c4 != nil {
				respond(buf[:n], c4.Dst, from)
			}
		}
	}
}
