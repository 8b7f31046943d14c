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
	frontendSet                // address, with its label
	verdictMap                 // address : verdict
	shardMap                   // shard : verdict
	endpointMap                // address . slot : endpoint
	tableMap                   // tag . slot : ip
	memberSet                  // address . endpoint's ip
	ipSet                      // ip
	hairpinSet                 // ip . ip
	affinityMap                // client : ip or client . tag : ip, filled by packets
	recentSet                  // ip, filled by packets
	counterSet                 // address, with a counter of its look-ups
)

// A set's name determines what its elements mean. A layout that gives them another meaning must use another name, so
// that an upgrade can fill the new set while the old one serves.
type set struct {
	name       string
	kind       setKind
	key, value tuple
	// size bounds a set that packets fill. With 0, the kernel allows 65,535 elements.
	size uint32
}

func (s *set) hasVerdicts() bool { return s.kind == verdictMap || s.kind == shardMap }

func (s *set) isFilledByPackets() bool { return s.kind == affinityMap || s.kind == recentSet }

// isDeclaredByExpression reports whether the key has a number from numgen, which has no type name.
func (s *set) isDeclaredByExpression() bool {
	return s.kind == endpointMap || s.kind == tableMap || s.isSharedAffinityMap()
}

// hasLabels reports whether elements carry their label into the kernel. Endpoints are too many for that, and
// other elements have a frontend with the same key.
func (s *set) hasLabels() bool { return s.kind == verdictMap || s.kind == frontendSet }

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
	slot     uint32 // or shard
	tag      tag
	endpoint netip.AddrPort
	verdict  verdict
	label    string
}

// A sharedElement names one that any number of Services can need.
type sharedElement struct {
	set   *set
	ip    netip.Addr
	shard uint32
}

func (e element) shared() (key sharedElement, isShared bool) {
	return sharedElement{e.set, e.address.IP, e.slot}, e.set.kind == hairpinSet || e.set.kind == shardMap
}

// A sink takes the objects that the layout makes. An object may come more than once: it is then
// shared, and lasts until its last user goes.
type sink interface {
	set(*set)
	chain(*chain)
	element(element)
}
