package tcp

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

var asSegments = cmp.Options{cmpopts.EquateComparable(netip.AddrPort{}), cmpopts.EquateEmpty()}

// linuxSYN has Linux's options, in its order: MSS, SACK, timestamps, a filler and the window scale.
const linuxSYN = "4500003c0000400040060000" + "0af40102" + "0a60000a" + "c0000050" + "00000064" + "00000000" + "a0c2faf0" + "00000000" +
	"020405b4" + "0402" + "080a0000000100000000" + "01" + "030307"

func TestParse(t *testing.T) {
	packet, _ := hex.DecodeString(linuxSYN)
	got, ok := Parse(packet)
	want := Segment{
		From: netip.MustParseAddrPort("10.244.1.2:49152"), To: netip.MustParseAddrPort("10.96.0.10:80"), Seq: 100, Flags: 0xc0 | SYN, Window: 64240,
		Options: Options{MSS: 1460, SACK: true, Scales: true, Shift: 7},
	}
	if diff := cmp.Diff(want, got, asSegments); !ok || diff != "" || !got.Is(SYN) {
		t.Errorf("it is whole: %v\n%s", ok, diff)
	}
	if Intact(packet) {
		t.Error("a checksum of zero passes")
	}
	for length := range len(packet) {
		if _, ok := Parse(packet[:length]); ok {
			t.Errorf("its first %d bytes pass for a segment", length)
		}
	}
}

// What is parsed can be written, and reads the same again.
func FuzzParse(f *testing.F) {
	packet, _ := hex.DecodeString(linuxSYN)
	f.Add(packet)
	six := Segment{From: netip.MustParseAddrPort("[fd00::1]:1"), To: netip.MustParseAddrPort("[fd00::2]:2"), Flags: ACK, Payload: []byte("odd")}
	f.Add(six.Packet())
	f.Fuzz(func(t *testing.T, packet []byte) {
		first, ok := Parse(packet)
		if !ok {
			return
		}
		written := first.Packet()
		second, _ := Parse(written)
		if diff := cmp.Diff(first, second, asSegments); diff != "" || !Intact(written) {
			t.Errorf("its checksum is right: %v\n%s", Intact(written), diff)
		}
	})
}
