package nftables

import (
	"errors"
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// Constants that x/sys lacks.
const (
	attrChainUserdata      = 12
	attrSetExpression      = 17
	attrElementExpressions = 11
	catchAll               = 2
	accept                 = 1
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

// reset begins another transaction in the same memory.
func (t *batch) reset() {
	*t = batch{Buffer: t.Buffer[:0], table: t.table}
	t.BeginBatch()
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
			seal := t.expressions(f, r)
			t.Bytes(unix.NFTA_RULE_USERDATA, seal)
		})
	}
}

// expressions appends those of a rule, and returns its seal.
func (t *batch) expressions(f *family, r piece) userdata {
	list := t.Open(unix.NFTA_RULE_EXPRESSIONS)
	for _, e := range r.exprs {
		item := t.Open(unix.NFTA_LIST_ELEM)
		t.expression(f, e)
		t.Close(item)
	}
	t.Close(list)
	return seal(t.Buffer[list:])
}

// seals returns those that a chain's rules get, joined.
func (c *chain) seals(f *family) string {
	var scratch batch
	var joined userdata
	for _, r := range c.rules {
		joined = append(joined, scratch.expressions(f, r)...)
	}
	return string(joined)
}

func (t *batch) expression(f *family, e expr.Any) {
	// The library omits the direction for the keys of one family's addresses.
	if ct, ok := e.(*expr.Ct); ok && (ct.Key == expr.CtKeyPROTODST || ct.Key == expr.CtKey(f.originalDaddr)) {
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

// addSet states no GC interval, with which nft 1.0.6 cannot load its own listing of a map.
func (t *batch) addSet(f *family, s *set) {
	t.message(f, unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, func() {
		t.Text(unix.NFTA_SET_NAME, s.name)
		t.setID++
		t.Uint32(unix.NFTA_SET_ID, t.setID)
		d := s.definition()
		t.Uint32(unix.NFTA_SET_FLAGS, d.flags)
		t.Uint32(unix.NFTA_SET_KEY_TYPE, d.keyType)
		t.Uint32(unix.NFTA_SET_KEY_LEN, d.keySize)
		if d.valueType != 0 {
			t.Uint32(unix.NFTA_SET_DATA_TYPE, d.valueType)
		}
		if d.valueSize != 0 {
			t.Uint32(unix.NFTA_SET_DATA_LEN, d.valueSize)
		}
		if s.size != 0 {
			description := t.Open(unix.NFTA_SET_DESC)
			t.Uint32(unix.NFTA_SET_DESC_SIZE, s.size)
			t.Close(description)
		}
		t.Bytes(unix.NFTA_SET_USERDATA, s.userdata())
		if d.counted {
			each := t.Open(attrSetExpression)
			t.expression(f, &expr.Counter{})
			t.Close(each)
		}
	})
}

func (t *batch) deleteSet(f *family, name string) {
	t.message(f, unix.NFT_MSG_DELSET, 0, func() { t.Text(unix.NFTA_SET_NAME, name) })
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
