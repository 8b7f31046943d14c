package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

// Constants that x/sys lacks.
const (
	attrChainUserdata = 12
	accept            = 1
)

// A batch is one transaction being encoded. google/nftables encodes the expressions. It cannot
// write the rest as nft needs it, and it wraps element lists of over 64 KiB silently.
type batch struct {
	netfilter.Buffer
	table string
	last  int // where the last message starts, or 0 if there is none
	setID uint32
	err   error
}

func newBatch() *batch {
	t := &batch{table: tableName}
	t.BeginBatch()
	return t
}

func (t *batch) empty() bool { return t.last == 0 }

func (t *batch) finish() netfilter.Buffer {
	t.EndBatch(t.last)
	return t.Buffer
}

// message appends a message about the table, which is attribute 1 of every kind.
func (t *batch) message(f *family, kind int, flags uint16, body func()) {
	t.last = t.Begin(netfilter.Nftables(kind), flags, f.proto, 0)
	t.Text(unix.NFTA_TABLE_NAME, t.table)
	body()
	t.End(t.last)
}

func (t *batch) addTable(f *family) {
	// Stating the flags wakes a table that someone made dormant.
	t.message(f, unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, func() { t.Uint32(unix.NFTA_TABLE_FLAGS, 0) })
}

// deleteTable succeeds whether or not the table exists.
func (t *batch) deleteTable(f *family) {
	t.message(f, unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, func() {})
	t.message(f, unix.NFT_MSG_DELTABLE, 0, func() {})
}

// flushTable deletes every rule, and leaves the chains and sets.
func (t *batch) flushTable(f *family) { t.message(f, unix.NFT_MSG_DELRULE, 0, func() {}) }

func (t *batch) addChain(f *family, c *chain) {
	t.message(f, unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, func() {
		t.Text(unix.NFTA_CHAIN_NAME, c.name)
		if c.label != "" {
			t.Bytes(attrChainUserdata, comment(c.label))
		}
		if c.hook != nil {
			h := t.Open(unix.NFTA_CHAIN_HOOK)
			t.Uint32(unix.NFTA_HOOK_HOOKNUM, c.hook.number)
			t.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(c.hook.priority))
			t.Close(h)
			t.Uint32(unix.NFTA_CHAIN_POLICY, accept)
			t.Text(unix.NFTA_CHAIN_TYPE, c.hook.kind)
		}
	})
}

func (t *batch) flushChain(f *family, name string) {
	t.message(f, unix.NFT_MSG_DELRULE, 0, func() { t.Text(unix.NFTA_RULE_CHAIN, name) })
}

func (t *batch) deleteChain(f *family, name string) {
	t.message(f, unix.NFT_MSG_DELCHAIN, 0, func() { t.Text(unix.NFTA_CHAIN_NAME, name) })
}

func (t *batch) addRules(f *family, c *chain) {
	for _, r := range c.rules {
		t.message(f, unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, func() {
			t.Text(unix.NFTA_RULE_CHAIN, c.name)
			list := t.Open(unix.NFTA_RULE_EXPRESSIONS)
			for _, e := range r.exprs {
				item := t.Open(unix.NFTA_LIST_ELEM)
				t.expression(f, e)
				t.Close(item)
			}
			t.Close(list)
		})
	}
}

func (t *batch) expression(f *family, e expr.Any) {
	// The library omits the direction for the keys of one family's addresses.
	if ct, ok := e.(*expr.Ct); ok && ct.Key != expr.CtKeySTATUS {
		t.Text(unix.NFTA_EXPR_NAME, "ct")
		data := t.Open(unix.NFTA_EXPR_DATA)
		t.Uint32(unix.NFTA_CT_KEY, uint32(ct.Key))
		t.Uint32(unix.NFTA_CT_DREG, ct.Register)
		t.Bytes(unix.NFTA_CT_DIRECTION, []byte{0}) // original
		t.Close(data)
		return
	}
	encoded, err := expr.Marshal(f.proto, e)
	t.Buffer = append(t.Buffer, encoded...)
	t.err = errors.Join(t.err, err)
}

// wire returns nft's number for a tuple's type, and its size.
func (t tuple) wire() (id, size uint32) {
	for _, f := range t {
		id = id<<6 | f.typ.id
		size += f.typ.padded()
	}
	return id, size
}

// addSet states no size, which would be a hard limit, and no GC interval, with which nft 1.0.6
// cannot load its own listing of a map.
func (t *batch) addSet(f *family, s *set) {
	t.message(f, unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, func() {
		t.Text(unix.NFTA_SET_NAME, s.name)
		t.setID++
		t.Uint32(unix.NFTA_SET_ID, t.setID)
		id, size := s.key.wire()
		t.Uint32(unix.NFTA_SET_KEY_TYPE, id)
		t.Uint32(unix.NFTA_SET_KEY_LEN, size)
		var flags uint32
		if s.kind == verdictMap {
			flags = unix.NFT_SET_MAP
			t.Uint32(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
		} else if id, size := s.value.wire(); size > 0 {
			flags = unix.NFT_SET_MAP
			t.Uint32(unix.NFTA_SET_DATA_TYPE, id)
			t.Uint32(unix.NFTA_SET_DATA_LEN, size)
		}
		if s.kind == affinityMap {
			flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
		}
		t.Uint32(unix.NFTA_SET_FLAGS, flags)
		t.Bytes(unix.NFTA_SET_USERDATA, s.userdata())
	})
}

func (t *batch) flushSet(f *family, name string) {
	t.message(f, unix.NFT_MSG_DELSETELEM, 0, func() { t.Text(unix.NFTA_SET_ELEM_LIST_SET, name) })
}

func (t *batch) deleteSet(f *family, name string) {
	t.message(f, unix.NFT_MSG_DELSET, 0, func() { t.Text(unix.NFTA_SET_NAME, name) })
}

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

func (w *elementWriter) write(e element) {
	if e.set != w.set || len(w.Buffer)-w.list > maxElementList {
		w.close()
		kind := unix.NFT_MSG_NEWSETELEM
		flags := uint16(unix.NLM_F_CREATE)
		if w.form == keyOnly {
			kind = unix.NFT_MSG_DELSETELEM
			flags = 0
		}
		w.message(w.family, kind, flags, func() { w.Text(unix.NFTA_SET_ELEM_LIST_SET, e.set.name) })
		w.set = e.set
		w.list = w.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	}
	e.encode(&w.Buffer, w.form)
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
		w.write(e)
	}
	w.close()
}

func (t *batch) addElements(f *family, elements []element)    { t.elements(f, whole, elements) }
func (t *batch) deleteElements(f *family, elements []element) { t.elements(f, keyOnly, elements) }

// bind adds a client to an affinity map.
func (t *batch) bind(a affinity, client, endpoint netip.Addr, timeout time.Duration) {
	t.message(a.family, unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, func() {
		t.Text(unix.NFTA_SET_ELEM_LIST_SET, a.set.name)
		list := t.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		item := t.Open(unix.NFTA_LIST_ELEM)
		encodeValue(&t.Buffer, unix.NFTA_SET_ELEM_KEY, client.AsSlice())
		encodeValue(&t.Buffer, unix.NFTA_SET_ELEM_DATA, endpoint.AsSlice())
		t.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(timeout.Milliseconds()))
		t.Close(item)
		t.Close(list)
	})
}

type elementForm bool

const (
	keyOnly elementForm = false
	whole   elementForm = true
)

func (e element) encode(b *netfilter.Buffer, form elementForm) {
	var scratch [48]byte
	item := b.Open(unix.NFTA_LIST_ELEM)
	encodeValue(b, unix.NFTA_SET_ELEM_KEY, e.appendKey(scratch[:0]))
	switch {
	case form == keyOnly:
	case e.set.kind == endpointMap:
		encodeValue(b, unix.NFTA_SET_ELEM_DATA, appendEndpoint(scratch[:0], e.endpoint))
	case e.set.kind == verdictMap:
		data := b.Open(unix.NFTA_SET_ELEM_DATA)
		v := b.Open(unix.NFTA_DATA_VERDICT)
		b.Uint32(unix.NFTA_VERDICT_CODE, uint32(e.verdict.kind))
		if e.verdict.chain != "" {
			b.Text(unix.NFTA_VERDICT_CHAIN, e.verdict.chain)
		}
		b.Close(v)
		b.Close(data)
		b.Bytes(unix.NFTA_SET_ELEM_USERDATA, comment(e.label))
	}
	b.Close(item)
}

// appendKey pads each field of a concatenation to 4 bytes.
func (e element) appendKey(b []byte) []byte {
	switch e.set.kind {
	case ipSet, affinityMap:
		return appendIP(b, e.address.IP)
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

func appendEndpoint(b []byte, e netip.AddrPort) []byte {
	return appendPort(appendIP(b, e.Addr()), e.Port())
}

func encodeValue(b *netfilter.Buffer, attr uint16, value []byte) {
	start := b.Open(attr)
	b.Bytes(unix.NFTA_DATA_VALUE, value)
	b.Close(start)
}

// describe says what a refused message asked for.
func describe(m netfilter.Message) string {
	for _, known := range []struct {
		kind int
		what string
		name uint16
	}{
		{unix.NFT_MSG_NEWTABLE, "adding table", unix.NFTA_TABLE_NAME},
		{unix.NFT_MSG_DELTABLE, "deleting table", unix.NFTA_TABLE_NAME},
		{unix.NFT_MSG_NEWCHAIN, "adding chain", unix.NFTA_CHAIN_NAME},
		{unix.NFT_MSG_DELCHAIN, "deleting chain", unix.NFTA_CHAIN_NAME},
		{unix.NFT_MSG_NEWRULE, "adding a rule to chain", unix.NFTA_RULE_CHAIN},
		{unix.NFT_MSG_DELRULE, "flushing chain", unix.NFTA_RULE_CHAIN},
		{unix.NFT_MSG_NEWSET, "adding set", unix.NFTA_SET_NAME},
		{unix.NFT_MSG_DELSET, "deleting set", unix.NFTA_SET_NAME},
		{unix.NFT_MSG_NEWSETELEM, "adding elements to", unix.NFTA_SET_ELEM_LIST_SET},
		{unix.NFT_MSG_DELSETELEM, "deleting elements from", unix.NFTA_SET_ELEM_LIST_SET},
	} {
		if m.Type == netfilter.Nftables(known.kind) {
			return fmt.Sprintf("%s %s", known.what, m.Attrs().Get(known.name).Text())
		}
	}
	return "committing"
}
