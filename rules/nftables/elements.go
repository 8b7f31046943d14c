package nftables

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// maxElementList leaves room for one more element below the 64 KiB that an attribute can hold.
const maxElementList = 60 << 10

// An elementWriter appends elements, and starts a new message when the set changes or the list is
// full. Nothing else may be appended to the batch until it is closed.
type elementWriter struct {
	*batch
	family *family
	form   elementForm
	set    *set
	list   int
}

// makeRoom is called ahead of each element.
func (w *elementWriter) makeRoom(s *set) {
	if s != w.set || len(w.Buffer)-w.list > maxElementList {
		w.close()
		kind := unix.NFT_MSG_NEWSETELEM
		flags := uint16(unix.NLM_F_CREATE)
		if w.form == keyOnly {
			kind = unix.NFT_MSG_DELSETELEM
			flags = 0
		}
		w.message(w.family, kind, flags, func() { w.Text(unix.NFTA_SET_ELEM_LIST_SET, s.name) })
		w.set = s
		w.list = w.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	}
}

func (w *elementWriter) close() {
	if w.set != nil {
		w.Close(w.list)
		w.End(w.last)
		w.set = nil
	}
}

func (t *batch) elements(f *family, form elementForm, elements []element) {
	w := elementWriter{batch: t, family: f, form: form}
	for _, e := range elements {
		w.makeRoom(e.set)
		e.encode(&t.Buffer, form)
	}
	w.close()
}

func (t *batch) addElements(f *family, elements []element)    { t.elements(f, whole, elements) }
func (t *batch) deleteElements(f *family, elements []element) { t.elements(f, keyOnly, elements) }

func (t *batch) deleteKeys(f *family, elements []staleElement) {
	w := elementWriter{batch: t, family: f, form: keyOnly}
	for _, e := range elements {
		w.makeRoom(e.set)
		item := t.Open(unix.NFTA_LIST_ELEM)
		if e.key == "" {
			t.Uint32(unix.NFTA_SET_ELEM_FLAGS, catchAll)
		} else {
			encodeValue(&t.Buffer, unix.NFTA_SET_ELEM_KEY, []byte(e.key))
		}
		t.Close(item)
	}
	w.close()
}

// bind adds a client to an affinity map.
func (t *batch) bind(f *family, bound binding) {
	t.message(f, unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, func() {
		t.Text(unix.NFTA_SET_ELEM_LIST_SET, bound.set.name)
		list := t.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		item := t.Open(unix.NFTA_LIST_ELEM)
		encodeValue(&t.Buffer, unix.NFTA_SET_ELEM_KEY, bound.key().appendKey(nil))
		encodeValue(&t.Buffer, unix.NFTA_SET_ELEM_DATA, bound.endpoint.AsSlice())
		t.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(bound.left.Milliseconds()))
		t.Close(item)
		t.Close(list)
	})
}

type elementForm bool

const (
	keyOnly elementForm = false
	whole   elementForm = true
)

// maxKeySize is that of a sticky endpoint in IPv6.
const maxKeySize = 40

func (e element) encode(b *netfilter.Buffer, form elementForm) {
	var scratch [maxKeySize]byte
	item := b.Open(unix.NFTA_LIST_ELEM)
	encodeValue(b, unix.NFTA_SET_ELEM_KEY, e.appendKey(scratch[:0]))
	switch {
	case form == keyOnly:
	case e.set.value != nil:
		encodeValue(b, unix.NFTA_SET_ELEM_DATA, e.appendValue(scratch[:0]))
	case e.set.hasVerdicts():
		data := b.Open(unix.NFTA_SET_ELEM_DATA)
		v := b.Open(unix.NFTA_DATA_VERDICT)
		b.Uint32(unix.NFTA_VERDICT_CODE, uint32(e.verdict.kind))
		if e.verdict.chain != "" {
			b.Text(unix.NFTA_VERDICT_CHAIN, e.verdict.chain)
		}
		b.Close(v)
		b.Close(data)
	}
	if form == whole && e.set.hasLabels() {
		b.Bytes(unix.NFTA_SET_ELEM_USERDATA, comment(e.label))
	}
	b.Close(item)
}

// appendKey pads each field of a concatenation to 4 bytes.
func (e element) appendKey(b []byte) []byte {
	switch e.set.kind {
	case ipSet, affinityMap, recentSet:
		b = appendIP(b, e.address.IP)
		if e.set.isSharedAffinityMap() {
			b = e.tag.appendTo(b)
		}
		return b
	case tableMap:
		return binary.NativeEndian.AppendUint32(e.tag.appendTo(b), e.slot)
	case shardMap:
		return e.set.key[0].typ.appendValue(b, e.slot)
	case hairpinSet:
		return appendIP(appendIP(b, e.address.IP), e.address.IP)
	default:
		if !e.address.IsNodePort() {
			b = appendIP(b, e.address.IP)
		}
		b = appendPort(append(b, byte(e.address.Protocol), 0, 0, 0), e.address.Port)
		if e.set.kind == endpointMap {
			b = binary.NativeEndian.AppendUint32(b, e.slot) // as numgen makes it
		}
		if e.set.kind == memberSet {
			b = appendIP(b, e.endpoint.Addr())
		}
		return b
	}
}

func appendIP(b []byte, ip netip.Addr) []byte {
	all := ip.As16()
	if rules.FamilyOf(ip) == rules.IPv4 {
		return append(b, all[12:]...)
	}
	return append(b, all[:]...)
}

func appendPort(b []byte, port uint16) []byte { return append(b, byte(port>>8), byte(port), 0, 0) }

// appendValue appends that of a slot, and nothing for any other element.
func (e element) appendValue(b []byte) []byte {
	switch e.set.kind {
	case endpointMap:
		return appendPort(appendIP(b, e.endpoint.Addr()), e.endpoint.Port())
	case tableMap:
		return appendIP(b, e.endpoint.Addr())
	default:
		return b
	}
}

func encodeValue(b *netfilter.Buffer, attr uint16, value []byte) {
	start := b.Open(attr)
	b.Bytes(unix.NFTA_DATA_VALUE, value)
	b.Close(start)
}
