package slots

import (
	"net/netip"
	"testing"
)

func TestOnlyAddressesThatPileUpAreNotScattered(t *testing.T) {
	var inARow, piled []netip.AddrPort
	for ip := netip.MustParseAddr("10.0.0.1"); len(piled) < 1500; ip = ip.Next() {
		endpoint := netip.AddrPortFrom(ip, 8080)
		inARow = append(inARow, endpoint)
		if mixed(endpoint)>>58 == 0 {
			piled = append(piled, endpoint)
		}
	}
	if scattered(piled) != nil {
		t.Error("those that pile up are scattered")
	}
	for size := range 2000 {
		if got := scattered(inARow[:size]) != nil; got != (size >= leastScattered) {
			t.Errorf("whether %d in a row are scattered is %v", size, got)
		}
	}
}
