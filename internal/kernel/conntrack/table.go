// Package conntrack reads the kernel's table of connections, removes the entries that would keep a
// client from its Service, makes those that join a waiting connection to its pod, and sets the table's
// sysctls. It holds one entry at a time, however large the table is. It must not decide which endpoints serve.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// The numbers of linux/netfilter/nfnetlink_conntrack.h.
const (
	msgGet      = netfilter.Type(unix.NFNL_SUBSYS_CTNETLINK<<8 | 1)
	msgDelete   = netfilter.Type(unix.NFNL_SUBSYS_CTNETLINK<<8 | 2)
	msgGetStats = netfilter.Type(unix.NFNL_SUBSYS_CTNETLINK<<8 | 5)

	attrOriginal, attrReply, attrStatus, attrProtoInfo, attrTimeout = 1, 2, 3, 4, 7
	attrID, attrZone, attrFilter, attrStatusMask                    = 12, 18, 25, 26

	tupleIP, tupleProto           = 1, 2
	protoNum, protoSrc, protoDst  = 1, 2, 3
	infoTCP, infoSCTP, infoState  = 1, 3, 1
	filterOriginal, filterByProto = 1, 1 << 3
	statsEntries                  = 1

	statusSeenReply, statusDNAT              = 1 << 1, 1 << 5
	tcpSynSent, tcpSynReceived               = 1, 2
	tcpEstablished, tcpFinWait, tcpCloseWait = 3, 4, 5
	tcpTimeWait, tcpClose                    = 7, 8
	sctpClosed, sctpEstablished              = 1, 4
)

// A Flow is one entry.
type Flow struct {
	ID     uint32
	Client netip.AddrPort
	// Address is what the client connected to, and Server where that led.
	Address rules.Address
	Server  netip.AddrPort
	// Seen is the client as the server sees it.
	Seen netip.AddrPort
	// Translated is set if the destination was changed, and Answered if a reply has been seen.
	Translated, Answered bool
	// Established is set for a TCP or SCTP connection that is open in both directions, and
	// HalfClosed for a TCP one that is open in one.
	Established, HalfClosed bool
	// Closed is set for one that has ended.
	Closed bool
	// Opening is set for a TCP connection in its handshake. Aborted is set for one that was reset after the server's
	// SYN-ACK, with no ACK from the client. The kernel keeps no entry for a SYN that the server refuses.
	Opening, Aborted bool
	// Scales is set for a TCP connection whose handshake has agreed on window scaling. ServerShift is then the server's scale.
	Scales      bool
	ServerShift uint8
	// Joining is set for a SYN that the agent has sent to a pod for a waiting client.
	Joining bool
	// associated is set for an SCTP association that has got past its handshake.
	associated bool
	isRecord   bool
	// Timeout is how long the entry has left. Each packet renews it.
	Timeout time.Duration

	encoded netfilter.Attrs
}

func endpointsOf(tuple netfilter.Attrs) (from, to netip.AddrPort, protocol rules.Protocol) {
	var source, destination netip.Addr
	for attr, value := range tuple.Get(tupleIP).All() {
		// The attributes are source and destination for IPv4, then the same for IPv6.
		if ip, _ := netip.AddrFromSlice(value); attr%2 == 1 {
			source = ip
		} else {
			destination = ip
		}
	}
	proto := tuple.Get(tupleProto)
	return netip.AddrPortFrom(source, uint16(proto.Get(protoSrc).Uint())), netip.AddrPortFrom(destination, uint16(proto.Get(protoDst).Uint())),
		rules.Protocol(proto.Get(protoNum).Uint())
}

func parseFlow(encoded netfilter.Attrs) Flow {
	f := Flow{encoded: encoded}
	var assured, reset bool
	for attr, value := range encoded.All() {
		switch attr {
		case attrOriginal:
			client, to, protocol := endpointsOf(value)
			f.Client = client
			f.Address = rules.AddressOf(protocol, to)
		case attrReply:
			f.Server, f.Seen, _ = endpointsOf(value)
		case attrStatus:
			f.Translated = value.Uint()&statusDNAT != 0
			f.Answered = value.Uint()&statusSeenReply != 0
			assured = value.Uint()&statusAssured != 0
		case attrProtoInfo:
			info := value.Get(infoTCP)
			flags := info.Get(tcpReplyFlags)
			f.Scales = len(flags) > 0 && flags[0]&tcpFlagScales != 0
			f.ServerShift = uint8(info.Get(tcpReplyShift).Uint())
			tcp := info.Get(infoState).Uint()
			f.Opening = tcp == tcpSynSent || tcp == tcpSynReceived
			reset = tcp == tcpClose
			f.HalfClosed = tcp == tcpFinWait || tcp == tcpCloseWait
			sctp := value.Get(infoSCTP).Get(infoState).Uint()
			f.Established = tcp == tcpEstablished || sctp == sctpEstablished
			f.Closed = tcp == tcpTimeWait || tcp == tcpClose || sctp == sctpClosed
			f.associated = sctp >= sctpEstablished
		case attrTimeout:
			f.Timeout = time.Duration(value.Uint()) * time.Second
		case attrLabels:
			f.Joining = naming.HasLabel(value, naming.JoiningLabel)
		case attrZone:
			f.isRecord = value.Uint() == naming.WaitingZone
		case attrID:
			f.ID = uint32(value.Uint())
		}
	}
	f.Aborted = reset && f.Answered && !assured
	return f
}

// Walk calls each for every flow. A Flow is valid only during its call.
func Walk(each func(Flow)) error {
	return walk(unix.NFPROTO_UNSPEC, func(*netfilter.Buffer) {}, each)
}

// walk leaves out the Records, which carry no client's packets.
func walk(family uint8, filter func(*netfilter.Buffer), each func(Flow)) error {
	return dump(family, filter, func(entry netfilter.Attrs) {
		if flow := parseFlow(entry); !flow.isRecord {
			each(flow)
		}
	})
}

func dump(family uint8, filter func(*netfilter.Buffer), each func(netfilter.Attrs)) error {
	conn, err := netfilter.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var request netfilter.Buffer
	start := request.Begin(msgGet, unix.NLM_F_DUMP, family, 0)
	filter(&request)
	request.End(start)
	if err := conn.Do(request, func(m netfilter.Message) { each(m.Attrs()) }); err != nil {
		return fmt.Errorf("reading the conntrack table: %w", err)
	}
	return nil
}

// count returns how many flows the table has.
func count(conn *netfilter.Conn) (flows int, err error) {
	var request netfilter.Buffer
	request.End(request.Begin(msgGetStats, unix.NLM_F_ACK, unix.NFPROTO_UNSPEC, 0))
	if err := conn.Do(request, func(m netfilter.Message) { flows = int(m.Attrs().Get(statsEntries).Uint()) }); err != nil {
		return 0, fmt.Errorf("counting the conntrack entries: %w", err)
	}
	return flows, nil
}

// A scope is the part of the table that one sweep reads.
type scope struct {
	family   rules.Family
	protocol rules.Protocol
	// answered includes the TCP connections that have had an answer, which are most of the table.
	answered bool
}

// filter spares copying. A kernel that is too old for it ignores it.
func (s scope) filter(b *netfilter.Buffer) {
	tuple := b.Open(attrOriginal)
	proto := b.Open(tupleProto)
	b.Bytes(protoNum, []byte{byte(s.protocol)})
	b.Close(proto)
	b.Close(tuple)
	filter := b.Open(attrFilter)
	b.HostUint32(filterOriginal, filterByProto)
	b.Close(filter)
	if s.protocol == rules.TCP && !s.answered {
		b.Uint32(attrStatus, 0)
		b.Uint32(attrStatusMask, statusSeenReply)
	}
}

// deletion returns the request to delete a flow. The ID spares most newer ones with the same addresses.
func (f Flow) deletion() (b netfilter.Buffer) {
	start := b.Begin(msgDelete, unix.NLM_F_ACK, rules.FamilyOf(f.Address.IP).Netfilter(), 0)
	b.Bytes(attrOriginal|unix.NLA_F_NESTED, f.encoded.Get(attrOriginal))
	b.Uint32(attrID, f.ID)
	if zone := f.encoded.Get(attrZone); zone != nil {
		b.Bytes(attrZone, zone)
	}
	b.End(start)
	return b
}

// remove deletes a flow, unless it has expired since it was read.
func (f Flow) remove(conn *netfilter.Conn) error { return sendDeletion(conn, f.deletion()) }

func sendDeletion(conn *netfilter.Conn, request netfilter.Buffer) error {
	if err := conn.Do(request, nil); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("deleting a conntrack entry: %w", err)
	}
	return nil
}

func appendTuple(b *netfilter.Buffer, attr uint16, from netip.AddrPort, to rules.Address) {
	family := rules.FamilyOf(to.IP)
	tuple := b.Open(attr)
	ips := b.Open(tupleIP)
	b.Bytes(1+2*uint16(family), from.Addr().AsSlice())
	b.Bytes(2+2*uint16(family), to.IP.AsSlice())
	b.Close(ips)
	proto := b.Open(tupleProto)
	b.Bytes(protoNum, []byte{byte(to.Protocol)})
	b.Bytes(protoSrc, binary.BigEndian.AppendUint16(nil, from.Port()))
	b.Bytes(protoDst, binary.BigEndian.AppendUint16(nil, to.Port))
	b.Close(proto)
	b.Close(tuple)
}

// find reads the flow that has packets from one address to another, in either direction, if there is one.
func find(conn *netfilter.Conn, from netip.AddrPort, to rules.Address) (f Flow, found bool, err error) {
	var get netfilter.Buffer
	start := get.Begin(msgGet, unix.NLM_F_ACK, rules.FamilyOf(to.IP).Netfilter(), 0)
	appendTuple(&get, attrOriginal, from, to)
	get.End(start)
	err = conn.Do(get, func(m netfilter.Message) {
		f = parseFlow(slices.Clone(m.Attrs()))
		found = true
	})
	if errors.Is(err, unix.ENOENT) {
		err = nil
	}
	return f, found, err
}
