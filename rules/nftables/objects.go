package nftables

import (
	"net/netip"

	"github.com/wakeproxy/wakeproxy/rules"
)

// tableName is the one table that wakeproxy owns in each family.
const tableName = "wakeproxy"

// A setKind says what a set's elements are made of.
type setKind uint8

const (
	addressSet  setKind = iota // address
	verdictMap                 // address : verdict
	endpointMap                // address . slot : endpoint
	memberSet                  // address . endpoint's ip
	ipSet                      // ip
	hairpinSet                 // ip . ip
	affinityMap                // client : ip, filled by packets
)

type set struct {
	name       string
	kind       setKind
	key, value tuple
}

// A chain's name determines its rules, for a given Node. So a chain is made and deleted, never
// edited, and any number of Services can share it.
type chain struct {
	name  string
	hook  *hook
	label string // of the one Service port that it is for, if any
	rules []piece
}

type hook struct {
	kind, name string
	number     uint32
	priority   int32
}

// An element is one entry of a set. Which fields count depends on the set's kind.
type element struct {
	set      *set
	address  rules.Address
	slot     uint32
	endpoint netip.AddrPort
	verdict  verdict
	label    string
}

// A sink takes the objects that the layout makes. An object may come more than once: it is then
// shared, and lasts until its last user goes.
type sink interface {
	set(*set)
	chain(*chain)
	element(element)
}
