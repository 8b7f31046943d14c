package clienthash

import (
	"fmt"
	"net/netip"
	"testing"
)

// Nodes of different releases must agree, so these never change. test/e2e shows that the kernel agrees too.
func TestTheHashIsAStoredFormat(t *testing.T) {
	for text, want := range map[string]string{
		"203.0.113.1:20000":      "555 504 516618",
		"10.244.1.2:65535":       "595 238 244271",
		"[fd00::cb00:7101]:4711": "805 139 143246",
	} {
		client := netip.MustParseAddrPort(text)
		if got := fmt.Sprint(OfSource(client.Addr(), 1024), OfFlow(client, 1024), OfFlow(client, 1<<20)); got != want {
			t.Errorf("%s: the slots are %s, want %s", text, got, want)
		}
	}
}
