// Package netfilter is a thin layer over netfilter's netlink socket. It encodes into one buffer
// and decodes in place, because a rule set or a conntrack table can have a million entries and the
// general libraries allocate for each attribute. It must not know what the messages mean to
// wakeproxy.
package netfilter

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

const (
	attrHeaderLen = 4
	headerLen     = unix.NLMSG_HDRLEN + 4 // nlmsghdr and nfgenmsg
)

func align(n int) int { return (n + 3) &^ 3 }

// A Type is a netfilter subsystem and one of its messages.
type Type uint16

// Nftables returns the type of an nftables message.
func Nftables(msg int) Type { return Type(unix.NFNL_SUBSYS_NFTABLES<<8 | msg) }

// A Buffer is a sequence of messages or attributes being encoded.
type Buffer []byte

// Begin starts a request, which End must finish.
func (b *Buffer) Begin(t Type, flags uint16, family uint8, resource uint16) (start int) {
	start = len(*b)
	var h [headerLen]byte
	binary.NativeEndian.PutUint16(h[4:], uint16(t))
	binary.NativeEndian.PutUint16(h[6:], flags|unix.NLM_F_REQUEST)
	h[16] = family
	binary.BigEndian.PutUint16(h[18:], resource)
	*b = append(*b, h[:]...)
	b.setSequence(start, uint32(start)) // so that an error leads back to its message
	return start
}

func (b *Buffer) setSequence(start int, sequence uint32) {
	binary.NativeEndian.PutUint32((*b)[start+8:], sequence)
}

// End finishes the message that began at start.
func (b *Buffer) End(start int) {
	binary.NativeEndian.PutUint32((*b)[start:], uint32(len(*b)-start))
}

// Ack asks the kernel to acknowledge the message that began at start.
func (b *Buffer) Ack(start int) {
	flags := (*b)[start+6:]
	binary.NativeEndian.PutUint16(flags, binary.NativeEndian.Uint16(flags)|unix.NLM_F_ACK)
}

// BeginBatch starts an nftables transaction.
func (b *Buffer) BeginBatch() {
	b.End(b.Begin(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES))
}

// EndBatch finishes a transaction, whose last message began at last.
func (b *Buffer) EndBatch(last int) {
	b.Ack(last)
	b.End(b.Begin(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES))
}

// Open starts a nested attribute, which Close must finish.
func (b *Buffer) Open(attr uint16) (start int) {
	start = len(*b)
	*b = binary.NativeEndian.AppendUint16(append(*b, 0, 0), attr|unix.NLA_F_NESTED)
	return start
}

// Close finishes the attribute that began at start. Its length has 16 bits.
func (b *Buffer) Close(start int) {
	n := len(*b) - start
	if n > 0xffff {
		panic("netfilter: attribute longer than 64 KiB")
	}
	binary.NativeEndian.PutUint16((*b)[start:], uint16(n))
}

// Bytes appends an attribute.
func (b *Buffer) Bytes(attr uint16, value []byte) {
	*b = binary.NativeEndian.AppendUint16(*b, uint16(attrHeaderLen+len(value)))
	*b = binary.NativeEndian.AppendUint16(*b, attr)
	*b = append(*b, value...)
	*b = append(*b, make([]byte, align(len(value))-len(value))...)
}

// Text appends an attribute that holds a C string.
func (b *Buffer) Text(attr uint16, value string) { b.Bytes(attr, append([]byte(value), 0)) }

// Uint32 appends an attribute in network byte order.
func (b *Buffer) Uint32(attr uint16, value uint32) {
	var v [4]byte
	binary.BigEndian.PutUint32(v[:], value)
	b.Bytes(attr, v[:])
}

// HostUint32 appends an attribute in the host's byte order.
func (b *Buffer) HostUint32(attr uint16, value uint32) {
	b.Bytes(attr, binary.NativeEndian.AppendUint32(nil, value))
}

// Uint64 appends an attribute in network byte order.
func (b *Buffer) Uint64(attr uint16, value uint64) {
	b.Bytes(attr, binary.BigEndian.AppendUint64(nil, value))
}

// A Message is a view of one message. It is valid only until the callback that got it returns.
type Message struct {
	Type Type
	// Port identifies the socket whose request caused the message.
	Port     uint32
	sequence uint32
	flags    uint16
	body     []byte
}

// Family returns the message's protocol family.
func (m Message) Family() uint8 {
	if len(m.body) == 0 {
		return unix.NFPROTO_UNSPEC
	}
	return m.body[0]
}

// Attrs returns the message's attributes.
func (m Message) Attrs() Attrs { return m.body[min(4, len(m.body)):] }

func messages(b []byte) iter.Seq[Message] {
	return func(yield func(Message) bool) {
		for len(b) >= unix.NLMSG_HDRLEN {
			n := int(binary.NativeEndian.Uint32(b))
			if n < unix.NLMSG_HDRLEN || n > len(b) {
				return
			}
			m := Message{
				Type: Type(binary.NativeEndian.Uint16(b[4:])), flags: binary.NativeEndian.Uint16(b[6:]),
				sequence: binary.NativeEndian.Uint32(b[8:]), Port: binary.NativeEndian.Uint32(b[12:]), body: b[unix.NLMSG_HDRLEN:n],
			}
			if !yield(m) {
				return
			}
			b = b[min(align(n), len(b)):]
		}
	}
}

// Attrs is a sequence of encoded attributes, or the value of one.
type Attrs []byte

// All yields each attribute's type and value.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for len(a) >= attrHeaderLen {
			n := int(binary.NativeEndian.Uint16(a))
			if n < attrHeaderLen || n > len(a) {
				return
			}
			attr := binary.NativeEndian.Uint16(a[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if !yield(attr, a[attrHeaderLen:n]) {
				return
			}
			a = a[min(align(n), len(a)):]
		}
	}
}

// Get returns the value of the first attribute of a type, or nil.
func (a Attrs) Get(attr uint16) Attrs {
	for t, value := range a.All() {
		if t == attr {
			return value
		}
	}
	return nil
}

// Text returns a value that is a C string.
func (a Attrs) Text() string { return unix.ByteSliceToString(a) }

// Uint returns a value that is a number in network byte order. A missing value is 0.
func (a Attrs) Uint() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
