package rules

import (
	"strings"
	"testing"
)

func TestLabelLetsNoSyntaxThrough(t *testing.T) {
	if got := Label(Name{"a\" -j DROP", "b\n#;{}$"}, "é\\"); got != "a__-j_DROP/b______:__" {
		t.Errorf("got %q", got)
	}
	long := strings.Repeat("n", 63)
	if got := Label(Name{long, long}, long); len(got) != maxLabel {
		t.Errorf("got %d bytes", len(got))
	}
}

// A release finds the affinity that an earlier one left in the kernel by these names.
func TestDigestNeverChanges(t *testing.T) {
	if got := Digest("default/web", "http", "tcp"); got != "nasgyrvyayjgdmxw" {
		t.Errorf("got %s", got)
	}
	if Digest("a", "bc") == Digest("ab", "c") {
		t.Error("parts run together")
	}
}
