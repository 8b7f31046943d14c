package nftables

import (
	"encoding/binary"
	"fmt"
	"iter"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/connections"
)

// countersOf returns a port's addresses, each of which has counters of its own.
func countersOf(_ rules.Name, p *rules.Port) []rules.Address {
	addresses := make([]rules.Address, len(p.Frontends))
	for i, f := range p.Frontends {
		addresses[i] = f.Address
	}
	return addresses
}

// readCounters has a socket of its own, so that a scrape holds up no sync.
func (b *Backend) readCounters(iter.Seq[rules.Address]) (connections.Reading[rules.Address], error) {
	reading := connections.NewReading[rules.Address]()
	conn, err := netfilter.Dial()
	if err != nil {
		return reading, err
	}
	defer conn.Close()
	for _, f := range b.stacks {
		l := newLayout(rules.Node{}, rules.Stack{Family: f}, false)
		for _, n := range l.lanes() {
			for kind, s := range n.counters {
				if err := l.readSet(conn, s, reading[kind]); err != nil {
					return reading, err
				}
			}
		}
	}
	return reading, nil
}

// readSet puts the count of each address of a set into a map.
func (l *layout) readSet(conn *netfilter.Conn, s *set, into map[rules.Address]uint64) error {
	_, keySize := s.key.wire()
	err := conn.Dump(unix.NFT_MSG_GETSETELEM, l.proto, tableName, s.name, func(list netfilter.Attrs) {
		for _, e := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			if key := e.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE); len(key) == int(keySize) {
				into[l.addressIn(key)] = e.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).Uint()
			}
		}
	})
	if err != nil {
		return fmt.Errorf("nftables: reading set %s: %w", s.name, err)
	}
	return nil
}

// addressIn undoes appendKey. The protocol and the port take the last 4 bytes each.
func (l *layout) addressIn(key []byte) rules.Address {
	at := len(key) - 8
	ip, hasIP := netip.AddrFromSlice(key[:at])
	if !hasIP {
		ip = l.stack.Family.Unspecified()
	}
	return rules.Address{IP: ip, Protocol: rules.Protocol(key[at]), Port: binary.BigEndian.Uint16(key[at+4:])}
}
