package nftables

import (
	"errors"
	"fmt"
	"hash/maphash"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

// A survey is how the kernel's table differs from the one that is wanted.
type survey struct {
	*table
	found contents
	// live is set if packets meet any of the rules that were found.
	live bool

	newSets []*set
	// emptyChains are out of any packet's reach, have no rules yet, and may not exist. alteredChains are the others that are not as wanted.
	emptyChains, alteredChains []*chain
	// missing and stale are elements of the sets that exist. The stale ones are by owner.
	missing map[setMember]bool
	stale   map[owner][]staleElement
	// kept has the affinity maps that exist.
	kept []*set
}

// A fingerprint stands for an element with its value. A million of them take less memory than the elements would.
type fingerprint uint64

type setMember struct {
	set *set
	fingerprint
}

type staleElement struct {
	set *set
	// key is empty for the element that matches every key.
	key string
}

// The seed is secret, so that no tenant can choose two elements with one fingerprint.
var fingerprintSeed = maphash.MakeSeed()

// errMisfit is for what cannot be put right in place.
var errMisfit = errors.New("it is not as wakeproxy makes it")

// survey fills a table that was empty, and reads the elements of what was found.
func (b *Backend) survey(t *table, all []fragments, found contents) (*survey, error) {
	s := &survey{table: t, found: found, live: found.isLive(), missing: map[setMember]bool{}, stale: map[owner][]staleElement{}}
	wanted := map[*set][]fingerprint{}
	objects := t.fill(all, func(e element) {
		if s.has(e.set) {
			wanted[e.set] = append(wanted[e.set], e.fingerprint())
		}
	})
	for _, c := range objects.chains {
		if err := s.compareChain(c); err != nil {
			return nil, fmt.Errorf("nftables: chain %s: %w", c.name, err)
		}
	}
	for _, set := range objects.sets {
		var err error
		switch {
		case !s.has(set):
			s.newSets = append(s.newSets, set)
		case found.sets[set.name] != set.definition():
			err = errMisfit
		case set.kind == affinityMap:
			s.kept = append(s.kept, set)
		case !set.isFilledByPackets():
			err = s.compareElements(b.conn, set, wanted[set])
		}
		if err != nil {
			return nil, fmt.Errorf("nftables: set %s: %w", set.name, err)
		}
	}
	return s, nil
}

func (s *survey) has(set *set) bool {
	_, exists := s.found.sets[set.name]
	return exists
}

func (s *survey) compareChain(c *chain) error {
	found, exists := s.found.chains[c.name]
	if exists && !c.hook.is(found.Hook) {
		return errMisfit
	}
	seals := s.found.seals[c.name]
	reachable := c.hook != nil || exists && s.live
	switch {
	case seals == "" && !reachable:
		s.emptyChains = append(s.emptyChains, c)
	case found.Drops || seals != c.seals(s.family):
		s.alteredChains = append(s.alteredChains, c)
	}
	return nil
}

func (h *hook) is(found *netfilter.Hook) bool {
	if h == nil || found == nil {
		return h == nil && found == nil
	}
	return *found == netfilter.Hook{Type: h.kind, Number: h.number, Priority: h.priority}
}

func (s *survey) compareElements(conn *netfilter.Conn, set *set, wanted []fingerprint) error {
	slices.Sort(wanted)
	present := make([]bool, len(wanted))
	stale := map[string]bool{} // a listing can repeat elements
	err := conn.Dump(unix.NFT_MSG_GETSETELEM, s.proto, tableName, set.name, func(list netfilter.Attrs) {
		for _, e := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			key, listed := readElement(set, e)
			if at, isWanted := slices.BinarySearch(wanted, listed); isWanted {
				present[at] = true
			} else {
				stale[string(key)] = true
			}
		}
	})
	if err != nil {
		return err
	}
	for key := range stale {
		whose := ownerOf(set, []byte(key))
		s.stale[whose] = append(s.stale[whose], staleElement{set, key})
	}
	for at, f := range wanted {
		if !present[at] {
			s.missing[setMember{set, f}] = true
		}
	}
	return nil
}

// An owner is a frontend, which has elements in many sets, or else one element of one set.
type owner struct {
	set  *set
	key  [maxKeySize]byte
	size int
}

func ownerOf(set *set, key []byte) (o owner) {
	switch set.kind {
	case endpointMap, tableMap, memberSet:
		_, addressSize := set.key[:len(set.key)-1].wire()
		key = key[:min(len(key), int(addressSize))]
	case ipSet, hairpinSet, shardMap, affinityMap, recentSet:
		o.set = set
	case addressSet, frontendSet, verdictMap, counterSet:
	}
	o.size = copy(o.key[:], key)
	return o
}

func (e element) fingerprint() fingerprint {
	var scratch [128]byte
	parts := e.appendValue(e.appendKey(scratch[:0]))
	if e.set.hasVerdicts() {
		parts = append(parts, byte(e.verdict.kind))
		parts = append(parts, e.verdict.chain...)
	}
	if e.set.hasLabels() {
		parts = append(parts, comment(e.label)...)
	}
	return fingerprint(maphash.Bytes(fingerprintSeed, parts))
}

// readElement returns the key of a listed element, and the fingerprint that it would have if we had made it.
func readElement(set *set, listed netfilter.Attrs) ([]byte, fingerprint) {
	var key, data, label, expression netfilter.Attrs
	for attr, value := range listed.All() {
		switch attr {
		case unix.NFTA_SET_ELEM_KEY:
			key = value.Get(unix.NFTA_DATA_VALUE)
		case unix.NFTA_SET_ELEM_DATA:
			data = value
		case unix.NFTA_SET_ELEM_USERDATA:
			label = value
		case unix.NFTA_SET_ELEM_EXPR, attrElementExpressions:
			expression = value
		}
	}
	var scratch [128]byte
	parts := append(scratch[:0], key...)
	parts = append(parts, data.Get(unix.NFTA_DATA_VALUE)...)
	if v := data.Get(unix.NFTA_DATA_VERDICT); v != nil {
		parts = append(parts, byte(v.Get(unix.NFTA_VERDICT_CODE).Uint()))
		parts = append(parts, v.Get(unix.NFTA_VERDICT_CHAIN).Text()...)
	}
	parts = append(parts, label...)
	if set.kind != counterSet {
		parts = append(parts, expression...)
	}
	return key, fingerprint(maphash.Bytes(fingerprintSeed, parts))
}

func (s *survey) elementsDiffer() bool { return len(s.missing)+len(s.stale) > 0 }

// obsoleteChains returns those that nothing needs, either with a hook or without.
func (s *survey) obsoleteChains(hooked bool) (names []string) {
	for name, c := range s.found.chains {
		if s.chains[name] == 0 && (c.Hook != nil) == hooked {
			names = append(names, name)
		}
	}
	return names
}

// altersLiveRules reports whether rules that packets meet have to change, and not only elements.
func (s *survey) altersLiveRules() bool {
	return s.live && len(s.alteredChains)+len(s.obsoleteChains(true)) > 0
}
