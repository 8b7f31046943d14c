package handshake

import (
	"crypto/rand"
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/conntrack"
	"github.com/wakeproxy/wakeproxy/internal/kernel/tcp"
)

// recordMargin is how much longer a record lasts than its connection may wait, so that an agent that starts late can
// still reset the connection.
const recordMargin = time.Minute

// terms are what the agent and a client have agreed on in their handshake.
type terms struct {
	Client, Service netip.AddrPort
	// ourSYN and clientSYN are the first sequence numbers.
	ourSYN, clientSYN uint32
	// offer is the client's, and shift is the window scale that the client expects of the pod.
	offer tcp.Options
	shift uint8
}

// newTerms draws our sequence number at random. So only a client that has had our answer can go on, and unlike
// a cookie, that needs no key which the next agent would have to find.
func newTerms(syn *tcp.Segment, shift uint8) terms {
	var random [4]byte
	_, _ = rand.Read(random[:]) // it never fails
	t := terms{Client: syn.From, Service: syn.To, ourSYN: binary.BigEndian.Uint32(random[:]), clientSYN: syn.Seq, offer: syn.Options}
	if t.offer.Scales {
		t.shift = shift
	}
	return t
}

// The notes of a record are the two sequence numbers, the client's MSS, a byte with both shifts, and a byte of these.
const (
	noteSACK = 1 << iota
	noteScales
)

func (t terms) record(timeout time.Duration) conntrack.Record {
	r := conntrack.Record{Client: t.Client, Service: t.Service, Timeout: timeout + recordMargin}
	binary.BigEndian.PutUint32(r.Notes[0:], t.ourSYN)
	binary.BigEndian.PutUint32(r.Notes[4:], t.clientSYN)
	binary.BigEndian.PutUint16(r.Notes[8:], t.offer.MSS)
	r.Notes[10] = t.offer.Shift<<4 | t.shift
	if t.offer.SACK {
		r.Notes[11] |= noteSACK
	}
	if t.offer.Scales {
		r.Notes[11] |= noteScales
	}
	return r
}

// termsOf also returns how long the connection may still wait.
func termsOf(r conntrack.Record) (terms, time.Duration) {
	return terms{
		Client: r.Client, Service: r.Service,
		ourSYN: binary.BigEndian.Uint32(r.Notes[0:]), clientSYN: binary.BigEndian.Uint32(r.Notes[4:]),
		offer: tcp.Options{
			MSS: binary.BigEndian.Uint16(r.Notes[8:]), Shift: r.Notes[10] >> 4,
			SACK: r.Notes[11]&noteSACK != 0, Scales: r.Notes[11]&noteScales != 0,
		},
		shift: r.Notes[10] & 0xf,
	}, max(0, r.Timeout-recordMargin)
}
