package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The numbers of linux/netfilter/nfnetlink_queue.h.
const (
	queuePacket  = Type(unix.NFNL_SUBSYS_QUEUE << 8)
	queueVerdict = Type(unix.NFNL_SUBSYS_QUEUE<<8 | 1)
	queueConfig  = Type(unix.NFNL_SUBSYS_QUEUE<<8 | 2)

	queueCommand, queueCopy, queueLength, queueMask, queueFlags = 1, 2, 3, 4, 5
	packetHeader, verdictHeader, packetMark, packetDevice       = 1, 2, 3, 5
	packetBridgePort, packetSender, packetPayload               = 7, 9, 10
	packetLength, packetInfo, packetOwner                       = 13, 14, 16

	bind, copyPacket      = 1, 2
	flagWhole, flagOwner  = 1 << 2, 1 << 3
	infoChecksumIsMissing = 1 << 0
	infoIsSeveral         = 1 << 1
)

// A Queue is the socket of a netfilter queue. The libraries for that do not tell whether a verdict found
// its packet. One goroutine may listen while any others give verdicts.
type Queue struct {
	conn   *Conn
	number uint16
	giving sync.Mutex
}

// A Packet is one that waits in a queue.
type Packet struct {
	// ID numbers a queue's packets from 1. A gap is packets for which the socket had no room, and which were dropped.
	ID uint32
	// Start is the packet's first bytes, and is valid only until the callback that got it returns.
	Start  []byte
	Length int
	// Owned is set if it counts against the send buffer of a socket on this machine.
	Owned bool
	Arrival
}

// An Arrival is how a packet came to the host.
type Arrival struct {
	// Device is 0 for one of the host's own. BridgePort is 0 unless Device is a bridge.
	Device, BridgePort int
	// Sender is empty on a link that has no addresses.
	Sender net.HardwareAddr
	Mark   uint32
	// LacksChecksum is set if its sender left that to a device, and IsSeveral if it has yet to be cut into segments.
	LacksChecksum, IsSeveral bool
}

// OpenQueue binds a queue that keeps up to length packets, and tells the first copied bytes of each.
func OpenQueue(number uint16, length, copied uint32) (*Queue, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	Reserve(conn.raw, 64<<20)
	var binding, copying Buffer
	start := binding.Begin(queueConfig, unix.NLM_F_ACK, unix.AF_UNSPEC, number)
	binding.Bytes(queueCommand, []byte{bind, 0, 0, 0})
	binding.Uint32(queueLength, length)
	binding.Uint32(queueMask, flagWhole|flagOwner)
	binding.Uint32(queueFlags, flagWhole|flagOwner)
	binding.End(start)
	// No packet comes until this is set, so none is taken for a reply to the binding.
	start = copying.Begin(queueConfig, 0, unix.AF_UNSPEC, number)
	copying.Bytes(queueCopy, append(binary.BigEndian.AppendUint32(nil, copied), copyPacket))
	copying.End(start)

	err = conn.subscribe(binding)
	if err == nil {
		err = conn.send(copying)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("binding netfilter queue %d, which another program may have: %w", number, err), conn.Close())
	}
	return &Queue{conn: conn, number: number}, nil
}

// subscribe sends a request after which the kernel sends packets of its own accord.
func (c *Conn) subscribe(request Buffer) error {
	if err := c.conn.SetOption(netlink.NoENOBUFS, true); err != nil {
		return err
	}
	if err := c.Do(request, nil); err != nil {
		return err
	}
	return c.conn.SetDeadline(noDeadline)
}

// listen passes on each message until the socket is closed.
func (c *Conn) listen(each func(Message)) {
	for {
		b, err := c.receive(true)
		if _, fromKernel := errors.AsType[unix.Errno](err); err != nil && !fromKernel {
			return
		}
		for m := range messages(b) {
			each(m)
		}
	}
}

// Close has the kernel drop every packet of the queue, and ends Listen.
func (q *Queue) Close() error { return q.conn.Close() }

// An Action is what becomes of a queued packet.
type Action uint8

// Accept lets a packet go on to the next hook, and Repeat has it meet the hook that queued it again.
const (
	Accept Action = iota
	Drop
	Repeat
)

// A Verdict decides about one packet.
type Verdict struct {
	ID     uint32
	Action Action
	// Replacement, unless it is nil, takes the place of the packet's bytes.
	Replacement []byte
	// WantsReceipt asks to be told even if the packet was there.
	WantsReceipt bool
}

// A Receipt says whether a verdict's packet was still in the queue. The kernel drops them all when any
// hook is removed, and those of a link that goes down.
type Receipt struct {
	ID    uint32
	Found bool
}

// Give sends verdicts, which the kernel has carried out in order by the time it returns.
func (q *Queue) Give(verdicts []Verdict) error {
	var b Buffer
	for _, v := range verdicts {
		start := b.Begin(queueVerdict, 0, unix.AF_UNSPEC, q.number)
		b.setSequence(start, v.ID)
		if v.WantsReceipt {
			b.Ack(start)
		}
		b.Uint64(verdictHeader, [...]uint64{Drop: 0, Accept: 1, Repeat: 4}[v.Action]<<32|uint64(v.ID))
		if v.Replacement != nil {
			b.Bytes(packetPayload, v.Replacement)
		}
		b.End(start)
	}
	q.giving.Lock()
	defer q.giving.Unlock()
	return q.conn.send(b)
}

// Listen passes on packets and receipts until the queue is closed.
func (q *Queue) Listen(queued func(Packet), received func(Receipt)) {
	q.conn.listen(func(m Message) {
		switch m.Type {
		case queuePacket:
			queued(packetOf(m.Attrs()))
		case unix.NLMSG_ERROR:
			received(Receipt{ID: m.sequence, Found: refusalIn(m, nil) == nil})
		default: // the kernel sends a queue nothing else
		}
	})
}

func packetOf(attrs Attrs) (p Packet) {
	for attr, value := range attrs.All() {
		switch attr {
		case packetHeader:
			p.ID = uint32(value[:4].Uint())
		case packetPayload:
			p.Start = value
		case packetLength: // it is there only if the packet is cut short
			p.Length = int(value.Uint())
		case packetOwner:
			p.Owned = true
		case packetDevice:
			p.Device = int(value.Uint())
		case packetBridgePort:
			p.BridgePort = int(value.Uint())
		case packetSender:
			p.Sender = slices.Clone(net.HardwareAddr(value[4:][:min(8, value[:2].Uint())]))
		case packetMark:
			p.Mark = uint32(value.Uint())
		case packetInfo:
			p.LacksChecksum = value.Uint()&infoChecksumIsMissing != 0
			p.IsSeveral = value.Uint()&infoIsSeveral != 0
		}
	}
	p.Length = max(p.Length, len(p.Start))
	return p
}
