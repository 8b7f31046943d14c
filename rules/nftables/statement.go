package nftables

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/clienthash"
	"github.com/wakeproxy/wakeproxy/rules/internal/rate"
)

// A piece is a match or a statement in both of its forms, so that the dump cannot drift from the
// kernel. A rule is pieces joined.
type piece struct {
	text  string
	exprs []expr.Any
}

func rule(pieces ...piece) piece {
	var r piece
	for _, p := range pieces {
		if r.text != "" && p.text != "" {
			r.text += " "
		}
		r.text += p.text
		r.exprs = append(r.exprs, p.exprs...)
	}
	return r
}

func says(text string, exprs ...expr.Any) piece { return piece{text, exprs} }

// Registers are 4 bytes each, and a longer value takes several. Every piece starts from the first.
const first = unix.NFT_REG32_00

// A field is something that can be loaded from a packet.
type field struct {
	text string
	typ  datatype
	load func(register uint32) expr.Any
	// inputs are loaded first, into the same register and those after it.
	inputs tuple
	// typeof describes the field to nft, for the sets that are declared by expression.
	typeof userdata
}

func payload(base expr.PayloadBase, offset, size uint32) func(uint32) expr.Any {
	return func(r uint32) expr.Any { return &expr.Payload{DestRegister: r, Base: base, Offset: offset, Len: size} }
}

func meta(key expr.MetaKey) func(uint32) expr.Any {
	return func(r uint32) expr.Any { return &expr.Meta{Key: key, Register: r} }
}

func conntrack(key expr.CtKey) func(uint32) expr.Any {
	return func(r uint32) expr.Any { return &expr.Ct{Key: key, Register: r} }
}

func (f *family) saddr() field {
	return field{
		text: f.name + " saddr", typ: f.addr, typeof: typeofPayload(f.headerID, f.saddrID),
		load: payload(expr.PayloadBaseNetworkHeader, f.saddrAt, f.addr.size),
	}
}

func (f *family) daddr() field {
	return field{
		text: f.name + " daddr", typ: f.addr, typeof: typeofPayload(f.headerID, f.daddrID),
		load: payload(expr.PayloadBaseNetworkHeader, f.daddrAt, f.addr.size),
	}
}

func (f *family) originalAddress() field {
	return field{text: "ct original " + f.name + " daddr", typ: f.addr, load: conntrack(expr.CtKey(f.originalDaddr))}
}

var (
	l4proto      = field{text: "meta l4proto", typ: protocolType, load: meta(expr.MetaKeyL4PROTO), typeof: typeofMeta(unix.NFT_META_L4PROTO)}
	dport        = field{text: "th dport", typ: portType, load: payload(expr.PayloadBaseTransportHeader, 2, 2), typeof: typeofPayload(transportHeaderID, dportID)}
	sport        = field{text: "th sport", typ: portType, load: payload(expr.PayloadBaseTransportHeader, 0, 2)}
	originalPort = field{text: "ct original proto-dst", typ: portType, load: conntrack(expr.CtKeyPROTODST)}
)

func numgen(name string, kind uint32, n int) field {
	return field{text: fmt.Sprintf("numgen %s mod %d", name, n), typ: slotType, load: func(r uint32) expr.Any {
		return &expr.Numgen{Register: r, Modulus: uint32(n), Type: kind}
	}}
}

func random(n int) field {
	f := numgen("random", unix.NFT_NG_RANDOM, n)
	f.typeof = typeofRandom(uint32(n))
	return f
}

// constant is a draw with one outcome, since nft takes no plain number in a concatenation.
func constant(n uint32) field {
	return field{text: fmt.Sprintf("numgen random mod 1 offset %d", n), typ: slotType, load: func(r uint32) expr.Any {
		return &expr.Numgen{Register: r, Modulus: 1, Type: unix.NFT_NG_RANDOM, Offset: n}
	}}
}

// inTurn counts from 0, and each rule that has it counts by itself.
func inTurn(n int) field { return numgen("inc", unix.NFT_NG_INCREMENTAL, n) }

func (t tuple) hashed(n int) field {
	_, size := t.wire()
	return field{text: fmt.Sprintf("jhash %s mod %d seed %#x", t, n, clienthash.Seed), typ: slotType, inputs: t, load: func(r uint32) expr.Any {
		return &expr.Hash{Type: expr.HashTypeJenkins, SourceRegister: r, DestRegister: r, Length: size, Modulus: uint32(n), Seed: clienthash.Seed}
	}}
}

// A tuple is a concatenation of fields.
type tuple []field

func (t tuple) join(part func(field) string) string {
	parts := make([]string, len(t))
	for i, f := range t {
		parts[i] = part(f)
	}
	return strings.Join(parts, " . ")
}

func (t tuple) String() string { return t.join(func(f field) string { return f.text }) }

func (t tuple) loadAt(register uint32) (exprs []expr.Any) {
	for _, f := range t {
		exprs = append(exprs, f.inputs.loadAt(register)...)
		exprs = append(exprs, f.load(register))
		register += f.typ.padded() / 4
	}
	return exprs
}

func (t tuple) in(s *set) piece {
	return piece{fmt.Sprintf("%s @%s", t, s.name), append(t.loadAt(first), &expr.Lookup{SourceRegister: first, SetName: s.name})}
}

func (t tuple) lookUp(s *set, into uint32) []expr.Any {
	return append(t.loadAt(first), &expr.Lookup{SourceRegister: first, SetName: s.name, IsDestRegSet: true, DestRegister: into})
}

func (t tuple) vmap(s *set) piece {
	return piece{fmt.Sprintf("%s vmap @%s", t, s.name), t.lookUp(s, unix.NFT_REG_VERDICT)}
}

// maskedVmap looks up some of the bits of a field's last byte.
func (f field) maskedVmap(bits uint32, s *set) piece {
	return says(fmt.Sprintf("%s & %s vmap @%s", f.text, f.typ.text(bits), s.name),
		f.load(first),
		bitwise(f.typ.appendValue(nil, bits), f.typ.appendValue(nil, 0)),
		&expr.Lookup{SourceRegister: first, SetName: s.name, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
}

func equals(value []byte) *expr.Cmp { return &expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: value} }

// compare returns a comparison, and what to write before its value.
func compare(equal bool, value []byte) (*expr.Cmp, string) {
	if equal {
		return equals(value), ""
	}
	return &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: value}, "!= "
}

func bitwise(and, xor []byte) *expr.Bitwise {
	return &expr.Bitwise{SourceRegister: first, DestRegister: first, Len: uint32(len(and)), Mask: and, Xor: xor}
}

func host32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
func net16(v uint16) []byte  { return binary.BigEndian.AppendUint16(nil, v) }

// anyBit matches if the loaded word has one of the bits.
func anyBit(text string, load expr.Any, bits uint32) piece {
	nonzero, _ := compare(false, host32(0))
	return says(text, load, bitwise(host32(bits), host32(0)), nonzero)
}

// within matches addresses in the prefix, or if inside is false those outside it.
func (f field) within(inside bool, p netip.Prefix) piece {
	cmp, op := compare(inside, p.Addr().AsSlice())
	if p.IsSingleIP() {
		return says(f.text+" "+op+p.Addr().String(), f.load(first), cmp)
	}
	mask := bitwise(net.CIDRMask(p.Bits(), p.Addr().BitLen()), make([]byte, f.typ.size))
	return says(f.text+" "+op+p.String(), f.load(first), mask, cmp)
}

func (f field) is(ip netip.Addr) piece { return f.within(true, netip.PrefixFrom(ip, ip.BitLen())) }

func protocolIs(p rules.Protocol) piece {
	return says("meta l4proto "+p.String(), l4proto.load(first), equals([]byte{byte(p)}))
}

func portIs(port uint16) piece {
	return says(fmt.Sprintf("th dport %d", port), dport.load(first), equals(net16(port)))
}

// fromPod matches what the detector calls a pod, or if pod is false everything else.
func (f *family) fromPod(pod bool, d rules.Detector) piece {
	if d.CIDR.IsValid() {
		return f.saddr().within(pod, d.CIDR)
	}
	name := []byte(d.Interface)
	text := d.Interface + "*"
	if !d.Wildcard {
		name = append(name, make([]byte, unix.IFNAMSIZ-len(name))...)
		text = d.Interface
	}
	cmp, op := compare(pod, name)
	return says(`iifname `+op+`"`+text+`"`, meta(expr.MetaKeyIIFNAME)(first), cmp)
}

const (
	tcpFlags = 13
	syn, ack = 0x02, 0x10
)

func byteAt(offset uint32) expr.Any {
	return payload(expr.PayloadBaseTransportHeader, offset, 1)(first)
}

// flagsAre matches the TCP packets that, of the flags in mask, have just those in set. text is how nft writes that.
func flagsAre(text string, mask, set byte) piece {
	return rule(protocolIs(rules.TCP), says("tcp flags & "+text, byteAt(tcpFlags), bitwise([]byte{mask}, []byte{0}), equals([]byte{set})))
}

// midConnection matches the TCP packets that cannot start a connection.
var midConnection = flagsAre("syn == 0", syn, 0)

var isSYNACK = flagsAre("(syn | ack) == syn | ack", syn|ack, syn|ack)

// opensConnection matches the packets of a protocol that can start a connection.
func opensConnection(p rules.Protocol) piece {
	const initChunk = 1
	switch p {
	case rules.TCP:
		return flagsAre("(syn | ack) == syn", syn|ack, syn)
	case rules.SCTP:
		return rule(protocolIs(p), says("@th,96,8 1", byteAt(12), equals([]byte{initChunk})))
	default:
		return piece{}
	}
}

const statusDNAT = 1 << 5 // IPS_DST_NAT

var (
	fromNode   = says("fib saddr type local", &expr.Fib{Register: first, FlagSADDR: true, ResultADDRTYPE: true}, equals(host32(unix.RTN_LOCAL)))
	toNode     = says("fib daddr type local", &expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true}, equals(host32(unix.RTN_LOCAL)))
	translated = anyBit("ct status dnat", conntrack(expr.CtKeySTATUS)(first), statusDNAT)
	masquerade = says("masquerade fully-random", &expr.Masq{FullyRandom: true})
	reset      = says("reject with tcp reset", &expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
)

func (f *family) reject() piece {
	return says("reject", &expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: f.portUnreachable})
}

func marked(bit uint32) piece {
	return anyBit(fmt.Sprintf("meta mark & %#x != 0", bit), meta(expr.MetaKeyMARK)(first), bit)
}

func changeMark(op string, bit, keep uint32) piece {
	return says(fmt.Sprintf("meta mark set meta mark %s %#x", op, bit), meta(expr.MetaKeyMARK)(first),
		bitwise(host32(keep), host32(bit)), &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: first})
}

func setMark(bit uint32) piece  { return changeMark("|", bit, ^bit) }
func flipMark(bit uint32) piece { return changeMark("^", bit, ^uint32(0)) }

// A verdict ends a rule, or is the value of an element.
type verdict struct {
	kind  expr.VerdictKind
	chain string
}

var (
	drop = verdict{kind: expr.VerdictDrop}
	back = verdict{kind: expr.VerdictReturn}
)

func jump(chain string) verdict { return verdict{expr.VerdictJump, chain} }
func goTo(chain string) verdict { return verdict{expr.VerdictGoto, chain} }

func (v verdict) String() string {
	switch v.kind {
	case expr.VerdictJump:
		return "jump " + v.chain
	case expr.VerdictGoto:
		return "goto " + v.chain
	case expr.VerdictReturn:
		return "return"
	default:
		return "drop"
	}
}

func (v verdict) now() piece { return says(v.String(), &expr.Verdict{Kind: v.kind, Chain: v.chain}) }

// portRegister follows an address in the first register.
func (f *family) portRegister() uint32 { return first + f.addr.size/4 }

func (f *family) dnat() *expr.NAT {
	return &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.proto), RegAddrMin: first, RegProtoMin: f.portRegister()}
}

// dnatByMap translates to the address and port that a map gives.
func (f *family) dnatByMap(key tuple, s *set) piece {
	return piece{fmt.Sprintf("dnat %s to %s map @%s", f.name, key, s.name), append(key.lookUp(s, first), f.dnat())}
}

// dnatToPort translates to a fixed port of the address that has been loaded. nft wants the
// protocol matched before it takes a port.
func (f *family) dnatToPort(p rules.Protocol, port uint16, address piece) piece {
	nat := f.dnat()
	nat.Specified = true
	return rule(protocolIs(p), says("dnat to"), address, says("", &expr.Immediate{Register: f.portRegister(), Data: net16(port)}, nat))
}

func (f *family) dnatTo(p rules.Protocol, to netip.AddrPort) piece {
	return f.dnatToPort(p, to.Port(), says(to.String(), &expr.Immediate{Register: first, Data: to.Addr().AsSlice()}))
}

// dnatByMapToPort translates to a fixed port of the address that a map gives.
func (f *family) dnatByMapToPort(p rules.Protocol, key tuple, s *set, port uint16) piece {
	return f.dnatToPort(p, port, piece{fmt.Sprintf("%s map @%s : %d", key, s.name, port), key.lookUp(s, first)})
}

// recall translates to the endpoint that the client is bound to.
func (a affinity) recall(p rules.Protocol) piece {
	return a.family.dnatByMapToPort(p, a.key(), a.set, a.port)
}

// remember binds the client to the packet's destination, or renews the binding that it has.
func (a affinity) remember(timeout time.Duration) piece {
	key := a.key()
	_, keySize := key.wire()
	return piece{
		fmt.Sprintf("update @%s { %s timeout %ds : %s }", a.set.name, key, timeout/time.Second, a.set.value),
		append(slices.Concat(key, a.set.value).loadAt(first), &expr.Dynset{
			Operation: unix.NFT_DYNSET_OP_UPDATE, SetName: a.set.name, Timeout: timeout,
			SrcRegKey: first, SrcRegData: first + keySize/4,
		}),
	}
}

// note adds the packet's key to a set, or renews its element.
func note(s *set, timeout time.Duration) piece {
	return piece{
		fmt.Sprintf("update @%s { %s timeout %ds }", s.name, s.key, timeout/time.Second),
		append(s.key.loadAt(first), &expr.Dynset{Operation: unix.NFT_DYNSET_OP_UPDATE, SetName: s.name, Timeout: timeout, SrcRegKey: first}),
	}
}

// enqueue hands the packet to user space. With nobody listening it is dropped.
func enqueue(queue uint16, viaXtables bool) piece {
	text := fmt.Sprintf("queue num %d", queue)
	if !viaXtables {
		return says(text, &expr.Queue{Num: queue, Total: 1})
	}
	info := make(xt.Unknown, 8) // struct xt_NFQ_info_v3, padded
	binary.NativeEndian.PutUint16(info, queue)
	binary.NativeEndian.PutUint16(info[2:], 1)
	return says(text, &expr.Target{Name: "NFQUEUE", Rev: 3, Info: &info})
}

// atMost matches packets until a limit is reached.
func atMost(l rate.Limit) piece {
	return says(fmt.Sprintf("limit rate %d/second burst %d packets", l.PerSecond, l.Burst),
		&expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(l.PerSecond), Unit: expr.LimitTimeSecond, Burst: l.Burst})
}

// from matches packets once a time has come.
func from(t time.Time) piece {
	const metaTime = 30 // NFT_META_TIME_NS
	return says(fmt.Sprintf("meta time >= %d", t.Unix()), meta(metaTime)(first),
		&expr.Byteorder{SourceRegister: first, DestRegister: first, Op: expr.ByteorderHton, Len: 8, Size: 8},
		&expr.Cmp{Op: expr.CmpOpGte, Register: first, Data: binary.BigEndian.AppendUint64(nil, uint64(t.Unix())*uint64(time.Second))})
}
