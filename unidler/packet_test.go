package unidler

import (
	"encoding/hex"
	"fmt"
	"testing"
)

const v6Addresses = "fd000000000000000000000000000001" + "fd000000000000000000000000000002"

var packets = map[string]string{
	"45000028000040004006" + "0000" + "0af40102" + "0a60000a" + "c0000050":                  "{10.244.1.2:49152 10.96.0.10:80/tcp} true",
	"4600002c000040004011" + "0000" + "0af40102" + "0a60000a" + "01010101" + "c0000035":     "{10.244.1.2:49152 10.96.0.10:53/udp} true",
	"6000000000088440" + v6Addresses + "c0000050":                                           "{[fd00::1]:49152 [fd00::2]:80/sctp} true",
	"6000000000183c40" + v6Addresses + "2c00000000000000" + "1100000100000001" + "c0000035": "{[fd00::1]:49152 [fd00::2]:53/udp} true",
	"45000028000040004006" + "0000" + "0af40102" + "0a60000a" + "c000":                      "false",
	"41000028000040004006" + "0000" + "0af40102" + "0a60000a" + "c0000050":                  "false",
	"6000000000080040" + v6Addresses + "06ff":                                               "false",
	"": "false",
}

func TestParsePacket(t *testing.T) {
	for text, want := range packets {
		packet, _ := hex.DecodeString(text)
		got := "false"
		if f, ok := parsePacket(packet); ok {
			got = fmt.Sprintf("{%s %s} true", f.client, f.to)
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func FuzzParsePacket(f *testing.F) {
	for text := range packets {
		packet, _ := hex.DecodeString(text)
		f.Add(packet)
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		if f, ok := parsePacket(packet); ok && (!f.to.IP.IsValid() || f.client.Addr().BitLen() != f.to.IP.BitLen()) {
			t.Errorf("%+v", f)
		}
	})
}
