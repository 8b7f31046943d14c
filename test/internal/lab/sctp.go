package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
)

// Not every kernel has SCTP sockets, so the lab speaks the first two packets of an association on
// raw ones. Conntrack checks their tags and checksums.
const (
	chunkInit, chunkInitAck = 1, 2
	initLength              = 32 // the common header, and an INIT with no parameters
)

func sctpPacket(from, to uint16, verificationTag uint32, chunk byte, initiateTag uint32, cookie []byte) []byte {
	be := binary.BigEndian
	var parameter []byte
	if cookie != nil {
		parameter = append(be.AppendUint16([]byte{0, 7}, uint16(4+len(cookie))), cookie...)
	}
	p := be.AppendUint32(be.AppendUint16(be.AppendUint16(nil, from), to), verificationTag)
	p = be.AppendUint16(append(p, 0, 0, 0, 0, chunk, 0), uint16(20+len(parameter)))
	p = append(be.AppendUint32(p, initiateTag), 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1) // window, streams, first sequence number
	p = append(append(p, parameter...), make([]byte, -len(parameter)&3)...)
	binary.LittleEndian.PutUint32(p[8:], crc32.Checksum(p, crc32.MakeTable(crc32.Castagnoli)))
	return p
}

func (h *Host) serveSCTP(t T, kind string, ports []uint16) {
	for _, network := range []string{"ip4:132", "ip6:132"} {
		var conn net.PacketConn
		var err error
		h.Do(func() { conn, err = net.ListenPacket(network, "") })
		Must(t, err)
		go answer(t, conn, func(p []byte, to netip.Addr, from net.Addr) []byte {
			if len(p) < initLength || p[12] != chunkInit || !slices.Contains(ports, binary.BigEndian.Uint16(p[2:])) {
				return nil
			}
			clientPort, port := binary.BigEndian.Uint16(p), binary.BigEndian.Uint16(p[2:])
			client, _ := netip.AddrFromSlice(from.(*net.IPAddr).IP)
			text := greeting(kind, netip.AddrPortFrom(to, port), netip.AddrPortFrom(client, clientPort))
			return sctpPacket(port, clientPort, binary.BigEndian.Uint32(p[16:]), chunkInitAck, 1, text)
		})()
	}
}

var sctpPorts atomic.Uint32

// trySCTP sends an INIT, and waits for its INIT ACK or for an ICMP error that quotes it.
func (c Client) trySCTP(to netip.AddrPort, deadline time.Time) (from uint16, reply []byte, err error) {
	networks := []string{"ip4:132", "ip4:icmp"}
	if to.Addr().Is6() {
		networks = []string{"ip6:132", "ip6:ipv6-icmp"}
	}
	var conns [2]*net.IPConn
	for i, network := range networks {
		c.Do(func() { conns[i], err = net.ListenIP(network, &net.IPAddr{IP: c.source(to).AsSlice()}) })
		if err != nil {
			return 0, nil, err
		}
		defer conns[i].Close()
		_ = conns[i].SetDeadline(deadline)
	}
	from, tag := c.Port, rand.Uint32()|1
	if from == 0 {
		from = uint16(1024 + sctpPorts.Add(1)%28000)
	}
	init := sctpPacket(from, to.Port(), 0, chunkInit, tag, nil)
	// A rule of this very host that drops or refuses the packet fails the write.
	if _, err := conns[0].WriteTo(init, &net.IPAddr{IP: to.Addr().AsSlice()}); err != nil && !errors.Is(err, syscall.EPERM) {
		return from, nil, err
	}
	await := func(conn *net.IPConn, match func([]byte) bool) []byte {
		for buf := make([]byte, 1500); ; {
			if n, _, err := conn.ReadFrom(buf); err != nil {
				return nil
			} else if match(buf[:n]) {
				return buf[:n]
			}
		}
	}
	var refused atomic.Bool
	go func() {
		if await(conns[1], func(p []byte) bool { return p[0] != 5 && p[0] != 137 && bytes.Contains(p, init[12:20]) }) != nil { // redirects aside
			refused.Store(true)
			_ = conns[0].Close()
		}
	}()
	if p := await(conns[0], func(p []byte) bool {
		return len(p) > initLength+4 && p[12] == chunkInitAck && binary.BigEndian.Uint32(p[4:]) == tag
	}); p != nil {
		return from, p[initLength+4:], nil
	} else if refused.Load() {
		return from, nil, syscall.ECONNREFUSED
	}
	return from, nil, os.ErrDeadlineExceeded
}
