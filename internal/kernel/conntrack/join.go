package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// More numbers of linux/netfilter/nfnetlink_conntrack.h.
const (
	msgNew = netfilter.Type(unix.NFNL_SUBSYS_CTNETLINK << 8)

	attrSourceNAT, attrMark, attrDestinationNAT, attrReplyOffset, attrLabels = 6, 8, 13, 16, 22

	natProto, natMinPort, natMaxPort               = 3, 1, 2
	offsetPosition, offsetBefore, offsetAfter      = 1, 2, 3
	tcpReplyShift, tcpOriginalFlags, tcpReplyFlags = 3, 4, 5

	statusAssured, statusConfirmed, statusFixedTimeout = 1 << 2, 1 << 3, 1 << 10
	tcpFlagScales, tcpFlagLiberal                      = 1 << 0, 1 << 3
)

// joinedTimeout stands until the next packet of a joined connection, which gives the entry the usual one.
const joinedTimeout = 5 * time.Minute

func (f Flow) labelsWithout(unwanted ...int) []byte {
	labels := naming.Labels()
	copy(labels, f.encoded.Get(attrLabels))
	for i, bits := range naming.Labels(unwanted...) {
		labels[i] &^= bits
	}
	return labels
}

// Join replaces the entry of a TCP connection by one that is established, has the same translation, and adds an
// offset to the server's sequence numbers. The kernel gives an offset only to a new entry.
func (f *Finder) Join(flow Flow, offset uint32) error {
	service := netip.AddrPortFrom(flow.Address.IP, flow.Address.Port)
	var b netfilter.Buffer
	start := beginEstablished(&b, flow.Client, service, joinedTimeout, 0)
	appendNAT(&b, attrDestinationNAT, flow.Server)
	appendNAT(&b, attrSourceNAT, flow.Seen)
	offsets := b.Open(attrReplyOffset)
	b.Uint32(offsetPosition, 0)
	b.Uint32(offsetBefore, offset)
	b.Uint32(offsetAfter, offset)
	b.Close(offsets)
	// Policy enforcers and routing rules keep their own notes in the mark and the labels.
	if mark := flow.encoded.Get(attrMark); mark != nil {
		b.Bytes(attrMark, mark)
	}
	b.Bytes(attrLabels, flow.labelsWithout(naming.QueuedLabel, naming.JoiningLabel))
	b.End(start)
	return f.try(func(conn *netfilter.Conn) error {
		if err := flow.remove(conn); err != nil {
			return err
		}
		if err := conn.Do(b, nil); err != nil {
			return fmt.Errorf("making a conntrack entry with a sequence offset: %w", err)
		}
		return nil
	})
}

// beginEstablished starts the request for a new TCP entry. Conntrack has not seen the connection's handshake, and
// so must not judge its windows.
func beginEstablished(b *netfilter.Buffer, client, service netip.AddrPort, timeout time.Duration, status uint32) (start int) {
	start = b.Begin(msgNew, unix.NLM_F_ACK|unix.NLM_F_CREATE|unix.NLM_F_EXCL, rules.FamilyOf(client.Addr()).Netfilter(), 0)
	appendTuple(b, attrOriginal, client, rules.AddressOf(rules.TCP, service))
	appendTuple(b, attrReply, service, rules.AddressOf(rules.TCP, client))
	b.Uint32(attrTimeout, uint32(timeout/time.Second))
	b.Uint32(attrStatus, status|statusSeenReply|statusAssured|statusConfirmed)
	info := b.Open(attrProtoInfo)
	tcp := b.Open(infoTCP)
	b.Bytes(infoState, []byte{tcpEstablished})
	b.Bytes(tcpOriginalFlags, []byte{tcpFlagLiberal, tcpFlagLiberal})
	b.Bytes(tcpReplyFlags, []byte{tcpFlagLiberal, tcpFlagLiberal})
	b.Close(tcp)
	b.Close(info)
	return start
}

func appendNAT(b *netfilter.Buffer, attr uint16, to netip.AddrPort) {
	nat := b.Open(attr)
	lowest := [...]uint16{rules.IPv4: 1, rules.IPv6: 4}[rules.FamilyOf(to.Addr())]
	b.Bytes(lowest, to.Addr().AsSlice())
	b.Bytes(lowest+1, to.Addr().AsSlice())
	proto := b.Open(natProto)
	port := binary.BigEndian.AppendUint16(nil, to.Port())
	b.Bytes(natMinPort, port)
	b.Bytes(natMaxPort, port)
	b.Close(proto)
	b.Close(nat)
}

// A Record is the entry of a waiting connection, in naming.WaitingZone. It makes the agent's packets to the client
// replies of an established connection, which firewalls let by. It also outlasts the agent.
type Record struct {
	Client, Service netip.AddrPort
	// Notes are the agent's own. They take the place of the entry's first labels.
	Notes [12]byte
	// Timeout is how long the entry has left, in whole seconds. No packet renews it.
	Timeout time.Duration
}

// AddRecord makes a Record's entry, in place of any with the same addresses.
func (f *Finder) AddRecord(r Record) error {
	var b netfilter.Buffer
	start := beginEstablished(&b, r.Client, r.Service, r.Timeout, statusFixedTimeout)
	b.Bytes(attrZone, waitingZone)
	labels := naming.Labels()
	copy(labels, r.Notes[:])
	b.Bytes(attrLabels, labels)
	b.End(start)
	return f.try(func(conn *netfilter.Conn) error {
		err := conn.Do(b, nil)
		if errors.Is(err, unix.EEXIST) && r.remove(conn) == nil {
			err = conn.Do(b, nil)
		}
		if err != nil {
			return fmt.Errorf("making a conntrack entry in zone %d: %w", naming.WaitingZone, err)
		}
		return nil
	})
}

var waitingZone = binary.BigEndian.AppendUint16(nil, naming.WaitingZone)

// RemoveRecord deletes the entry with a Record's addresses, if there is one.
func (f *Finder) RemoveRecord(r Record) error { return f.try(r.remove) }

func (r Record) remove(conn *netfilter.Conn) error {
	var b netfilter.Buffer
	start := b.Begin(msgDelete, unix.NLM_F_ACK, rules.FamilyOf(r.Client.Addr()).Netfilter(), 0)
	appendTuple(&b, attrOriginal, r.Client, rules.AddressOf(rules.TCP, r.Service))
	b.Bytes(attrZone, waitingZone)
	b.End(start)
	return sendDeletion(conn, b)
}

// Records returns those that the kernel has.
func Records() (records []Record, err error) {
	filter := func(b *netfilter.Buffer) {
		b.Uint32(attrStatus, statusFixedTimeout)
		b.Uint32(attrStatusMask, statusFixedTimeout)
	}
	err = dump(unix.NFPROTO_UNSPEC, filter, func(entry netfilter.Attrs) {
		if flow := parseFlow(entry); flow.isRecord {
			r := Record{Client: flow.Client, Service: netip.AddrPortFrom(flow.Address.IP, flow.Address.Port), Timeout: flow.Timeout}
			copy(r.Notes[:], entry.Get(attrLabels))
			records = append(records, r)
		}
	})
	return records, err
}
