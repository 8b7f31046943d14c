package rules

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestARangeWithinAnotherNeedsNoRule(t *testing.T) {
	var p Port
	for text := range strings.FieldsSeq("9.0.0.1/32 10.0.0.0/8 10.0.0.0/16 10.1.2.3/32 11.0.0.0/24 11.0.1.0/24") {
		p.Ignore = append(p.Ignore, netip.MustParsePrefix(text))
	}
	if got, want := fmt.Sprint(p.IgnoredRanges()), "[9.0.0.1/32 10.0.0.0/8 11.0.0.0/24 11.0.1.0/24]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
