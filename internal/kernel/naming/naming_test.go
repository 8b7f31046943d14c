package naming

import (
	"strings"
	"testing"

	"github.com/wakeproxy/wakeproxy/rules"
)

func TestLabelLetsNoSyntaxThrough(t *testing.T) {
	if got := Label(rules.Name{Namespace: "a\" -j DROP", Name: "b\n#;{}$"}, "é\\"); got != "a__-j_DROP/b______:__" {
		t.Errorf("got %q", got)
	}
	long := strings.Repeat("n", 63)
	if got := Label(rules.Name{Namespace: long, Name: long}, long); len(got) != maxLabel {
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
